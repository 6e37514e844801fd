"""Faults injected into a correct graph. The manifest is unchanged, so the gate must detect them from the outputs."""

import copy
import json
import re

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner

from exporter.cli.parity import main
from exporter.demo import WEIGHTS
from exporter.errors import CheckError
from exporter.export import export
from exporter.export import graph_candidates as candidates
from exporter.graph.core import Graph, replace_inputs, to_float32, to_int64
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.parity.job import check_parity
from exporter.parity.verdict import CONTRACT, DETECTIONS, LOSS, MAP, ROUND_TRIP, TENSORS
from tests.support.checkpoints import Model, make_random_model, save_checkpoint, to_upstream

LEVELS = range(3)


def change_constants(*names, transform):
    def mutate_graph(graph):
        for name in names:
            graph.constants[name] = np.ascontiguousarray(transform(graph.constants[name]), np.float32)

    return mutate_graph


def change_level_constants(name, transform):
    return change_constants(*(name.format(level) for level in LEVELS), transform=transform)


def intercept_tensor(tensor, build):
    """Return a mutation that replaces each use of `tensor` with `build(graph, tensor)`."""

    def mutate_graph(graph):
        consumer_indices = [index for index, node in enumerate(graph.nodes) if tensor in node.input]
        if not consumer_indices:
            graph.rename_last_output("before")
            build(graph, "before")
            graph.rename_last_output(tensor)
            return
        graph.nodes, later_nodes = graph.nodes[: consumer_indices[0]], graph.nodes[consumer_indices[0] :]
        replacement = build(graph, tensor)
        graph.nodes += [
            replace_inputs(node, [replacement if name == tensor else name for name in node.input])
            for node in later_nodes
        ]

    return mutate_graph


def swap_levels(graph):
    graph.nodes[-1] = replace_inputs(graph.nodes[-1], [graph.nodes[-1].input[index] for index in (0, 2, 1)])


def remove_half_cell_offset(graph):
    for level in LEVELS:
        change_constants(f"decode.{level}.xy.1", transform=lambda origins, level=level: origins + (4 << level))(graph)


def quantize_tensor(graph, tensor):
    scale, zero = np.array(1 / 127, np.float32), np.array(0, np.int8)
    return graph.add_node("DequantizeLinear", graph.add_node("QuantizeLinear", tensor, scale, zero), scale, zero)


def round_to_fp16(graph, tensor):
    return graph.add_node(
        "Cast", graph.add_node("Cast", tensor, to=onnx.TensorProto.FLOAT16), to=onnx.TensorProto.FLOAT
    )


def shift_half_pixel_right(graph, images):
    left = graph.add_node("Gather", images, to_int64(0, *range(159)), axis=3)
    return graph.add_node("Mul", graph.add_node("Add", images, left), to_float32(0.5))


def rotate_classes(values):
    return values.reshape(3, 8, -1)[:, [0, 1, 2, 3, 4, 6, 7, 5]].reshape(values.shape)


HEAD_CONSTANTS = [f"model.24.m.{level}.{part}" for level in LEVELS for part in (1, 2)]
HALVE_SCORES = intercept_tensor(
    "output0", lambda graph, rows: graph.add_node("Mul", rows, to_float32(1, 1, 1, 1, 0.5, 1, 1, 1))
)
FAULTS = {
    "wrong anchors": (
        change_constants("decode.1.wh.1", transform=lambda sizes: sizes * 1.05),
        CONTRACT,
        "anchors .* at stride 16",
    ),
    "swapped levels": (swap_levels, CONTRACT, r"strides \[8, 32, 16\]"),
    "transposed grid": (
        change_level_constants("decode.{}.xy.1", lambda origins: origins[..., ::-1]),
        ROUND_TRIP,
        "grid is transposed",
    ),
    "missing 0.5 offset": (
        remove_half_cell_offset,
        ROUND_TRIP,
        r"stride 8 the decode shifts centres by \+4.00, \+4.00",
    ),
    "wrong stride": (
        change_constants("decode.0.xy.1", "decode.0.offset.1", transform=lambda values: values * 2),
        ROUND_TRIP,
        "centres by 2",
    ),
    "half-pixel shift": (
        change_level_constants("decode.{}.xy.1", lambda origins: origins + 0.5),
        ROUND_TRIP,
        r"\+0.50, \+0.50",
    ),
    "halved scores": (HALVE_SCORES, ROUND_TRIP, "scores"),
    "quantized decode": (
        intercept_tensor("decode.1.sigmoid", quantize_tensor),
        ROUND_TRIP,
        "stride 16 the decode gives wrong centres",
    ),
    "FP16 decode": (intercept_tensor("output0", round_to_fp16), ROUND_TRIP, "works in FP16"),
    "classes permuted in the decode": (
        intercept_tensor(
            "output0", lambda graph, rows: graph.add_node("Gather", rows, to_int64(0, 1, 2, 3, 4, 6, 5, 7), axis=2)
        ),
        ROUND_TRIP,
        "scores in another order",
    ),
    "classes permuted in the head": (
        change_constants(*HEAD_CONSTANTS, transform=rotate_classes),
        TENSORS,
        r"classes are in another.*model\.24\.m\.0",
    ),
    "BGR": (
        change_constants("model.0.conv.1", transform=lambda kernel: kernel[:, ::-1]),
        TENSORS,
        r"takes BGR.*diverges is model\.0\.conv",
    ),
    "no division by 255": (
        change_constants("model.0.conv.1", transform=lambda kernel: kernel * 255),
        TENSORS,
        "leaves out the division",
    ),
    "a second division by 255": (
        change_constants("model.0.conv.1", transform=lambda kernel: kernel / 255),
        TENSORS,
        "takes 0 to 255",
    ),
    "half-pixel shift of the input": (
        intercept_tensor("images", shift_half_pixel_right),
        TENSORS,
        r"diverges is model\.0\.conv",
    ),
    "one corrupt layer": (
        change_constants("model.6.m.1.cv2.conv.1", transform=lambda kernel: kernel[:, :, ::-1]),
        TENSORS,
        r"diverges is model\.6\.m\.1\.cv2\.conv",
    ),
    "one layer off by 3%": (
        change_constants("model.13.cv3.conv.1", transform=lambda kernel: kernel * 1.03),
        TENSORS,
        r"diverges is model\.13\.cv3",
    ),
    "NaN": (
        change_constants("model.21.conv.2", transform=lambda bias: bias * np.nan),
        TENSORS,
        r"model\.21\.conv.*NaN or infinity: 24",
    ),
}


def save_mutated_model(path, mutate_graph, directory):
    original = onnx.load(path)
    graph = Graph.from_model(original)
    mutate_graph(graph)
    model = graph.to_model()
    model.metadata_props.extend(original.metadata_props)
    onnx.save(model, directory / "mutant.onnx")
    return directory / "mutant.onnx"


def assert_fails_at_stage(verdict, stage, pattern):
    assert (verdict.passed, verdict.culprit) == (False, stage)
    assert re.search(pattern, " ".join([*verdict[stage].findings, *verdict[stage].problems]))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_is_reported_with_stage_and_cause(demo_onnx, shapes, tmp_path, fault):
    mutate_graph, stage, pattern = FAULTS[fault]
    assert_fails_at_stage(
        check_parity(WEIGHTS, save_mutated_model(demo_onnx, mutate_graph, tmp_path), data=shapes), stage, pattern
    )


@pytest.mark.parametrize("fault", ["NaN", "swapped levels", "half-pixel shift"])
def test_command_exits_1_and_writes_reports_without_images(demo_onnx, tmp_path, fault):
    model = save_mutated_model(demo_onnx, FAULTS[fault][0], tmp_path)
    result = CliRunner().invoke(main, ["--weights", str(WEIGHTS), "--model", str(model), "--output-dir", str(tmp_path)])
    assert result.exit_code == 1
    assert re.search(f"FAILED at stage .: {FAULTS[fault][1]}", result.output)
    assert json.loads((tmp_path / "parity.json").read_text())["culprit"] == FAULTS[fault][1]


@pytest.mark.parametrize("settings", [{"batch_size": 4}, {"dynamic": True}])
def test_broadcast_of_first_batch_image_is_diagnosed(shapes, tmp_path, settings):
    def broadcast_first_image(graph, images):
        return graph.add_node("Expand", graph.add_node("Gather", images, to_int64(0)), graph.add_node("Shape", images))

    correct_model = export(WEIGHTS, include=["onnx"], output_dir=tmp_path, **settings).onnx
    verdict = check_parity(
        WEIGHTS,
        save_mutated_model(correct_model, intercept_tensor("images", broadcast_first_image), tmp_path),
        data=shapes,
    )
    assert_fails_at_stage(verdict, TENSORS, "Only the first image of a batch")


def test_raw_instead_of_ema_weights_is_diagnosed(shapes, tmp_path):
    demo = load_checkpoint(WEIGHTS)
    ema = to_upstream(Model(demo.network, demo.head), demo.names)
    raw = copy.deepcopy(ema)
    torch.manual_seed(0)
    for parameter in raw.parameters():
        parameter.data *= 1 + 0.02 * torch.randn_like(parameter)
    raw_model = export(save_checkpoint(tmp_path / "raw.pt", raw, imgsz=160), include=["onnx"]).onnx
    verdict = check_parity(save_checkpoint(tmp_path / "both.pt", raw, imgsz=160, ema=ema), raw_model, data=shapes)
    assert_fails_at_stage(verdict, TENSORS, "raw weights, not its EMA")


def test_shape_mismatch_fails_contract_and_skips_later_stages(onnx_file, tmp_path):
    four_class_weights = save_checkpoint(
        tmp_path / "x.pt", to_upstream(make_random_model(classes=4), ["cat", "fox", "bird", "eel"])
    )
    verdict = check_parity(four_class_weights, onnx_file, output_dir=tmp_path)
    assert_fails_at_stage(verdict, CONTRACT, r"\[1, 1008, 8\].*\[1, 1008, 9\].*Class 1 is 'dog', and 'fox'")
    assert [stage.status for stage in verdict.stages[1:]] == ["not run"] * 5


def test_halved_scores_pass_map_and_fail_detections(demo_onnx, shapes, tmp_path):
    verdict = check_parity(WEIGHTS, save_mutated_model(demo_onnx, HALVE_SCORES, tmp_path), data=shapes)
    assert (verdict[MAP].status, verdict[DETECTIONS].status, verdict[LOSS].status) == ("passed", "failed", "failed")
    assert verdict[DETECTIONS].problems[0].startswith("lost detections")
    assert "only PyTorch detects it" in verdict[DETECTIONS].findings[0]


def test_shifted_boxes_fail_map(demo_onnx, shapes, tmp_path):
    assert (
        check_parity(WEIGHTS, save_mutated_model(demo_onnx, remove_half_cell_offset, tmp_path), data=shapes)[MAP].status
        == "failed"
    )


def test_export_rejects_decode_with_half_pixel_shift(tmp_path, monkeypatch):
    """The reference rows get the same shift, so that only the round trip can detect it."""
    decode, outputs = candidates.append_outputs, Checkpoint.compute_outputs

    def append_shifted_outputs(graph, *arguments):
        decode(graph, *arguments)
        FAULTS["half-pixel shift"][0](graph)
        return graph

    monkeypatch.setattr(candidates, "append_outputs", append_shifted_outputs)
    monkeypatch.setattr(
        Checkpoint, "compute_outputs", lambda *arguments, **_: [outputs(*arguments)[0] + to_float32(0.5, 0.5, *[0] * 6)]
    )
    with pytest.raises(CheckError, match="training targets"):
        export(WEIGHTS, output_dir=tmp_path)
