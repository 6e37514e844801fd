import json

from exporter.engine.layers import parse_layer_precisions


def test_reads_the_inspectors_of_tensorrt_10_and_11():
    def layer(name, key, *types):
        return {"Name": name, "Inputs": [{key: item} for item in types]}

    layers = [
        layer("a", "Format/Datatype", "Channel major FP16 format where channel % 8 == 0"),
        layer(
            "b", "Format/Datatype", "Row major linear FP32", "Thirty-two wide channel vectorized row major Int8 format"
        ),
        layer("c", "Datatype", "Half"),
        layer("d", "Datatype", "Float", "UInt8"),
        layer("e", "Datatype", "Int32"),
        "f",
    ]
    expected = {"FP16": ("a", "c"), "INT8": ("b",), "FP32": ("d",), "other": ("e",), "unknown": ("f",)}
    assert parse_layer_precisions(json.dumps({"Layers": layers})) == expected
