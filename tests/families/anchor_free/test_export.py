import ast

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from exporter.cli.export import main
from exporter.core.letterbox import to_tensor
from exporter.errors import InputError
from exporter.export import Int8, Nms, export
from exporter.graph.core import Graph
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from tests.support.anchor_free import GENERATIONS, make_random_detector, save_package_checkpoint, to_package_tree
from tests.support.checks import run_onnx


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_decode_follows_the_definition(export_anchor_free):
    """Cell (1, 2) at stride 16 has its center at (24, 40), and distances of 1, 2, 3 and 4.5 strides."""
    report = export_anchor_free()
    graph, head = Graph.from_model(onnx.load(report.onnx)), report.manifest.head
    maps = [np.zeros((1, *shape), np.float32) for shape in head.get_logit_shapes((128, 128))]
    maps[1][0, [1, 16 + 2, 32 + 3, 48 + 4, 48 + 5], 2, 1], maps[4][0, 2, 2, 1] = 40, np.log(3)
    logits = report.manifest.outputs.logit_tensors
    graph.inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in logits]
    (output,) = Session(graph.serialize_model())(dict(zip(logits, maps, strict=True)))
    expected = [(8 + 72) / 2, (8 + 112) / 2, 64, 104, 0.5, 0.5, 0.75]
    for actual in (output[0], head.decode_maps([values[0] for values in maps])):
        np.testing.assert_allclose(actual[:, 16 * 16 + 2 * 8 + 1], expected, atol=1e-4)


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("opset", [11, 18])
def test_dynamic_export_matches_pytorch_at_a_new_shape(anchor_free_weights, export_anchor_free, generation, opset):
    tensor = np.random.default_rng(0).random((2, 3, 192, 64), np.float32)
    expected = load_checkpoint(anchor_free_weights(generation)).predict(tensor)
    actual = run_onnx(export_anchor_free(generation, dynamic=True, opset=opset).onnx, tensor)
    assert actual.shape == (2, 7, 252)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_metadata_is_the_packages(export_anchor_free):
    metadata = read_metadata(export_anchor_free("26", end2end=True).onnx)
    assert metadata.pop("task") == "detect"
    assert {key: ast.literal_eval(value) for key, value in metadata.items() if not key.startswith("yolo_export")} == {
        "names": {0: "cat", 1: "dog", 2: "bird"},
        "stride": 32,
        "batch": 1,
        "channels": 3,
        "imgsz": [128, 128],
        "end2end": True,
        "args": {"batch": 1, "dynamic": False, "nms": False},
    }


@pytest.mark.parametrize(
    ("options", "size", "row_count"), [({}, 128, 300), ({"imgsz": 64}, 64, 84), ({"dynamic": True}, 64, 300)]
)
def test_end2end_output_is_the_best_pairs_of_cell_and_class(
    anchor_free_weights, export_anchor_free, sample_images, options, size, row_count
):
    whole, tensor = load_checkpoint(anchor_free_weights("v10")), to_tensor(sample_images[:1], (size, size))
    rows = whole.head.family.select_one_to_one_branch(whole).predict(tensor)[0].T.tolist()
    pairs = [
        [x - w / 2, y - h / 2, x + w / 2, y + h / 2, score, class_id]
        for x, y, w, h, *scores in rows
        for class_id, score in enumerate(scores)
    ]
    expected = np.array(sorted(pairs, key=lambda pair: -pair[4]))
    (actual,) = run_onnx(export_anchor_free("v10", end2end=True, **options).onnx, tensor)
    assert actual.shape == (row_count, 6)
    np.testing.assert_allclose(actual[:20], expected[:20], atol=2e-3)
    np.testing.assert_allclose(actual[: len(expected), 4], expected[:row_count, 4], atol=1e-5)
    assert not actual[len(expected) :, 4].any()


def test_nms_has_the_familys_defaults_and_also_the_packages_rows(anchor_free_weights, sample_images, tmp_path):
    path = tmp_path / "x.onnx"
    arguments = [
        "--weights",
        anchor_free_weights(),
        "--nms",
        "--conf-thres",
        0.3,
        "--include",
        "onnx",
        "--output",
        path,
    ]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    assert open_onnx(path).manifest.nms == Nms(0.3, 0.7, 300)
    assert ast.literal_eval(read_metadata(path)["args"])["nms"] is True
    (rows,), ((count,),), (boxes,), (scores,), (class_ids,) = Session(path.read_bytes())(
        {"images": to_tensor(sample_images[1:2], (128, 128))}
    )
    np.testing.assert_array_equal(rows, np.column_stack([boxes, scores, class_ids]))
    assert 0 < count == len(Detector(path)(sample_images[1]))


@pytest.mark.parametrize(
    ("generation", "options", "cause"),
    [
        ("v8", {"end2end": True}, "has none. Use --nms"),
        ("26", {"end2end": True, "nms": True}, "needs no NMS"),
        ("v8", {"nms": {"iou": 0.5}}, "nms has no setting 'iou'"),
    ],
)
def test_inapplicable_option_is_rejected(anchor_free_weights, generation, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        export(anchor_free_weights(generation), include=["onnx"], output_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("gain", "expected_layers"), [(1, ()), (12, ("model.7.attn",))])
def test_fp16_keeps_the_decode_and_large_attention_scores_in_fp32(gain, expected_layers, tmp_path):
    tree = to_package_tree(make_random_detector("v10"))
    tree.model[7].attn.qkv.bn.bias.data.view(2, 8)[:, :4] *= gain
    report = export(save_package_checkpoint(tmp_path / "x.pt", tree), fp16=True, include=["onnx"])
    assert report.manifest.fp32_layers == expected_layers
    values = onnx.shape_inference.infer_shapes(onnx.load(report.onnx)).graph.value_info
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    assert {dtype for name, dtype in types.items() if name.startswith("decode.")} == {onnx.TensorProto.FLOAT}
    assert (types["model.7.attn.softmax"] == onnx.TensorProto.FLOAT) == bool(expected_layers)
    assert types["model.7.attn.attended"] == onnx.TensorProto.FLOAT16


@pytest.mark.slow
@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_rtx_builds_every_generation(anchor_free_weights, shapes, generation, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = {"fp16": True} if precision == "fp16" else {"int8": Int8(calib=shapes.parent / "images/val", max_lost=1)}
    report = export(
        anchor_free_weights(generation),
        include=["onnx", "engine"],
        dynamic=precision == "fp16",
        end2end=generation in ("v10", "26"),
        output_dir=tmp_path,
        **options,
    )
    assert (report.manifest.precision, report.engine.stat().st_size) == (precision, report.manifest.engine.size)
    if precision == "int8":
        nodes = onnx.load(report.onnx).graph.node
        producers = {name: node for node in nodes for name in node.output}
        for node in nodes:
            is_depthwise = node.op_type == "Conv" and any(
                item.name == "group" and item.i > 1 for item in node.attribute
            )
            assert not is_depthwise or node.input[1] not in producers
            assert node.op_type != "Split" or ".act" not in node.input[0]
            assert node.op_type != "QuantizeLinear" or not node.input[0].startswith("decode.")
