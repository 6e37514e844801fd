"""Each planted fault fails the gate and is named."""

import shutil

import numpy as np
import onnx
import pytest

from exporter.export import export
from exporter.graph.core import Graph, to_float32, to_int64
from exporter.parity.job import check_parity
from tests.families.anchor_free.test_runtime import append_to_output, save_as_foreign


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    directory = shutil.copytree(shapes.parent, tmp_path_factory.mktemp("gate") / "data")
    for path in sorted(directory.glob("*/val/*")):
        if int(path.stem) >= 106:
            path.unlink()
    (directory / "data.yaml").write_text("val: images/val\nnames: [cat, dog, bird]\n")
    return directory / "data.yaml"


def get_findings(verdict):
    return "\n".join(finding for stage in verdict.stages for finding in stage.findings)


@pytest.mark.parametrize("is_foreign", [False, True], ids=["manifest", "package"])
@pytest.mark.parametrize(("generation", "options"), [("v8", {}), ("12", {"dynamic": True}), ("26", {"end2end": True})])
def test_faithful_export_passes_all_six_stages(
    anchor_free_weights, export_anchor_free, data, generation, options, is_foreign, tmp_path
):
    path = export_anchor_free(generation, **options).onnx
    path = save_as_foreign(tmp_path / "x.onnx", path) if is_foreign else path
    verdicts = [check_parity(anchor_free_weights(generation), path, data=data) for _ in range(2)]
    assert [stage.status for stage in verdicts[0].stages] == ["passed"] * 6
    assert "class targets on other cells 0% (limit 2%)" in verdicts[0]["Target round trip"].summary
    assert verdicts[1].stages[2:4] == verdicts[0].stages[2:4]  # from the cache


def change_constant(name, function):
    def change(graph):
        graph.constants[name] = np.ascontiguousarray(function(graph.constants[name]), np.float32)

    return change


def insert_after(tensor, make_nodes):
    def change(graph):
        index = next(index for index, node in enumerate(graph.nodes) if node.output[0] == tensor)
        later_nodes, graph.nodes = graph.nodes[index + 1 :], graph.nodes[: index + 1]
        graph.rename_last_output("unchanged")
        make_nodes(graph, "unchanged")
        graph.rename_last_output(tensor)
        graph.nodes += later_nodes

    return change


def quantize_tensor(graph, tensor):
    parameters = np.array(0.125, np.float32), np.array(0, np.int8)
    graph.add_node("DequantizeLinear", graph.add_node("QuantizeLinear", tensor, *parameters), *parameters)


def transpose_memory(graph, tensor):
    graph.add_node("Reshape", graph.add_node("Transpose", tensor, perm=(0, 2, 1)), to_int64(1, 7, -1))


FAULTS = {
    "At stride 8, 16, 32 the decode omits the half-cell offset": change_constant(
        "decode.xy.1", lambda centers: centers - 0.5
    ),
    "At stride 16 the decode has a wrong stride: it multiplies by 8": change_constant(
        "decode.boxes.1", lambda strides: np.where(strides == 16, 8, strides)
    ),
    "swapped sides: it reads the distances as top, left, bottom, right": insert_after(
        "decode.mean", lambda graph, tensor: graph.add_node("Gather", tensor, to_int64(1, 0, 3, 2), axis=1)
    ),
    "reads the bins in reversed order": change_constant("decode.terms.1", lambda bins: bins[:, ::-1]),
    "the decode is quantized": insert_after("decode.mean", quantize_tensor),
    "has its grid transposed": change_constant("decode.xy.1", lambda centers: centers[:, ::-1]),
    "has a transposed output": insert_after("output0", transpose_memory),
    "the checkpoint gives [1, 7, 336]: it is transposed": append_to_output(
        "Transpose", perm=(0, 2, 1), shape=[1, 336, 7]
    ),
}


@pytest.mark.parametrize("finding", FAULTS)
def test_decode_fault_is_named(anchor_free_weights, export_anchor_free, data, finding, tmp_path):
    path = save_as_foreign(tmp_path / "x.onnx", export_anchor_free().onnx, FAULTS[finding])
    verdict = check_parity(anchor_free_weights(), path, data=data)
    assert not verdict.passed
    assert finding in get_findings(verdict)


def save_with_manifest(path, graph, source):
    model = graph.to_model()
    model.metadata_props.extend(onnx.load(source).metadata_props)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("end2end", "branch"), [(False, "one-to-one"), (True, "ordinary")])
def test_wrong_branch_is_named(anchor_free_weights, export_anchor_free, data, end2end, branch, tmp_path):
    source, other = (export_anchor_free("v10", end2end=flag).onnx for flag in (end2end, not end2end))
    graph, other_constants = Graph.from_model(onnx.load(source)), Graph.from_model(onnx.load(other)).constants
    by_plain_name = {name.replace("one2one_", ""): array for name, array in other_constants.items()}
    graph.constants |= {
        name: by_plain_name[name.replace("one2one_", "")] for name in graph.constants if "model.11" in name
    }
    verdict = check_parity(
        anchor_free_weights("v10"), save_with_manifest(tmp_path / "x.onnx", graph, source), data=data
    )
    assert f"It has the wrong branch: the checkpoint's {branch} branch" in get_findings(verdict)
    assert [stage.status for stage in verdict.stages[1:4]] == ["failed"] * 3


def test_changed_top_k_selection_fails_the_contract(anchor_free_weights, export_anchor_free, data, tmp_path):
    source = export_anchor_free("26", end2end=True).onnx
    graph = Graph.from_model(onnx.load(source))
    append_to_output("Add", to_float32(0, 0, 0, 0, 0, 1))(graph)
    verdict = check_parity(anchor_free_weights("26"), save_with_manifest(tmp_path / "x.onnx", graph, source), data=data)
    assert verdict["Contract"].status == "failed"
    assert "not the best pairs of row and class" in get_findings(verdict)


def test_first_divergent_layer_is_named_behind_folded_branches(anchor_free_weights, export_anchor_free, data, tmp_path):
    change = change_constant("model.5.cv4.conv.1", lambda weights: weights * 1.5)
    path = save_as_foreign(tmp_path / "x.onnx", export_anchor_free("v9").onnx, change)
    assert "The first layer that diverges is model.5.cv4.conv" in get_findings(
        check_parity(anchor_free_weights("v9"), path, data=data)
    )


@pytest.mark.parametrize(("end2end", "cluster_mode"), [(False, 2), (True, 4)])
def test_deepstream_bundle_passes_in_simulation(anchor_free_weights, data, end2end, cluster_mode, tmp_path):
    weights = anchor_free_weights("26")
    (bundle,) = export(weights, include=["onnx", "deepstream"], end2end=end2end, output_dir=tmp_path).bundles
    config = bundle.directory / "config_infer_primary.txt"
    assert {f"cluster-mode={cluster_mode}", "nms-iou-threshold=0.7", "topk=300"} <= set(config.read_text().split())
    assert check_parity(weights, config, data=data)["Detections"].status == "passed"
    config.write_text(config.read_text().replace(f"cluster-mode={cluster_mode}", f"cluster-mode={6 - cluster_mode}"))
    assert check_parity(weights, config, data=data)["Detections"].status == "failed"
