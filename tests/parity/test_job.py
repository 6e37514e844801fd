import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.rounding import run_rounding_gate
from exporter.cli.parity import main
from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.export import Nms, export
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.parity.job import check_parity
from exporter.parity.verdict import DETECTIONS, LOSS, MAP, ROUND_TRIP, TENSORS
from exporter.system.cache import get_cache_directory
from tests.support.checks import run_onnx
from tests.test_real_models import RANDOM_VARIANTS, TRAINED_CHECKPOINTS


def get_statuses(verdict):
    return [stage.status for stage in verdict.stages]


@pytest.mark.parametrize(
    "settings", [{}, {"fp16": True, "dynamic": True}, {"batch_size": 5}, {"nms": True}, {"imgsz": (128, 192)}]
)
def test_correct_export_passes_every_stage(shapes, tmp_path, settings):
    verdict = check_parity(
        WEIGHTS, export(WEIGHTS, include=["onnx"], output_dir=tmp_path, **settings).onnx, data=shapes
    )
    assert (verdict.headline, verdict.images, get_statuses(verdict)) == ("PASSED", 24, ["passed"] * 6)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_simulated_gpu_rounding_is_within_half_of_each_limit(shapes, precision):
    checks = [check for stage in run_rounding_gate(WEIGHTS, shapes, precision, 24) for check in stage.checks]
    assert max(check.value for check in checks) > 0
    assert [str(check) for check in checks if check.value > check.limit / 2] == []


def test_loss_and_map_are_not_run_without_labels(demo_onnx, shapes):
    verdict = check_parity(WEIGHTS, demo_onnx, source=shapes.parent / "images/val")
    assert (verdict.passed, verdict.headline) == (True, f"PASSED; not run: {LOSS}, {MAP}")


def test_dataset_without_label_files_raises(demo_onnx, shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data", ignore=shutil.ignore_patterns("labels")) / "data.yaml"
    with pytest.raises(InputError, match="label file"):
        check_parity(WEIGHTS, demo_onnx, data=data)


def test_unreadable_image_is_reported_and_fails_the_gate(demo_onnx, images):
    (images / "2.png").write_bytes(b"damaged")
    verdict = check_parity(WEIGHTS, demo_onnx, source=images)
    assert (verdict.passed, verdict.culprit, verdict.images) == (False, None, 8)
    assert "2.png" in verdict.failures[0]


def test_no_readable_image_raises(demo_onnx, tmp_path):
    (tmp_path / "a.png").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"no image could be compared: .*a\.png"):
        check_parity(WEIGHTS, demo_onnx, source=tmp_path)


@pytest.mark.slow
def test_reference_cache_is_keyed_by_content(demo_onnx, shapes, tmp_path):
    data, weights = (
        shutil.copytree(shapes.parent, tmp_path / "data") / "data.yaml",
        Path(shutil.copy(WEIGHTS, tmp_path)),
    )

    def run_gate(**options):
        verdict = check_parity(weights, demo_onnx, data=data, **options)
        return verdict, sum(int(note.split()[3]) for note in verdict.notes if "cache" in note)

    (first, cold_hit_count), (second, warm_hit_count) = run_gate(), run_gate()
    assert (cold_hit_count, warm_hit_count, second.stages) == (0, 24, first.stages)
    next(get_cache_directory().rglob("*.npz")).write_bytes(b"PK")
    assert run_gate()[1] == 23
    shutil.copy(data.parent / "images/train/0.png", data.parent / "images/val/100.png")
    (data.parent / "labels/val/101.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert (run_gate()[1], run_gate(conf_thres=0.5)[1], run_gate(cache=False)[1]) == (22, 0, 0)
    changed = load_checkpoint(weights)
    changed.network.model[5].conv.weight.data[0, 0, 0, 0] += 0.01
    weights.write_bytes(serialize_checkpoint(changed))
    assert run_gate()[1] == 0


def test_a_toml_file_overrides_the_tolerances(shapes, tmp_path):
    model, limits = export(WEIGHTS, fp16=True, include=["onnx"], output_dir=tmp_path).onnx, tmp_path / "limits.toml"
    limits.write_bytes(b"\xef\xbb\xbfloss_ratio = 0\r\n")
    assert check_parity(WEIGHTS, model, data=shapes, tolerances=limits).culprit == LOSS
    for text, cause in [
        ("lost = 1", "none of the tolerances"),
        ("score = '1'", "a number"),
        ("score = 0,1", "not valid TOML"),
    ]:
        limits.write_text(text)
        with pytest.raises(InputError, match=cause):
            check_parity(WEIGHTS, model, tolerances=limits)


def test_engine_without_gpu_exits_2(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    engine = export(WEIGHTS, output_dir=tmp_path).engine
    result = CliRunner().invoke(main, ["--weights", str(WEIGHTS), "--model", str(engine), "--device", "cpu"])
    assert (result.exit_code, Path("runs").exists()) == (2, False)
    assert "needs an NVIDIA GPU" in result.output


class TestMockedEngine:
    """The GPU, TensorRT and Polygraphy's runner are mocks, so this tests only the control flow."""

    @pytest.fixture
    def gate(self, pretend_engine, demo_onnx, shapes, tmp_path, monkeypatch):
        class MockRunner(contextlib.nullcontext):
            offset = 0

            def __init__(self, engine, allocation_strategy):
                pass

            def __enter__(self):
                return self

            def infer(self, feeds):
                return {"output0": run_onnx(demo_onnx, feeds["images"]) + MockRunner.offset}

        monkeypatch.setattr("polygraphy.backend.trt.TrtRunner", MockRunner)
        monkeypatch.setattr(os, "environ", {**os.environ})
        monkeypatch.setattr("exporter.parity.engine_under_test._add_cudart_to_library_path", lambda: True)
        monkeypatch.setattr("torch.version.cuda", None)
        engine = pretend_engine(demo_onnx, onnx_sha256=hashlib.sha256(demo_onnx.read_bytes()).hexdigest())
        shutil.copy(demo_onnx, tmp_path / "model.onnx")
        return lambda: check_parity(WEIGHTS, engine, data=shapes), MockRunner

    def test_correct_engine_passes_and_round_trip_requires_its_source_onnx(self, gate, tmp_path, onnx_file):
        assert get_statuses(gate[0]()) == ["passed"] * 6
        shutil.copy(onnx_file, tmp_path / "model.onnx")
        assert gate[0]().headline == f"PASSED; not run: {ROUND_TRIP}"

    def test_engine_fault_is_not_attributed_to_the_onnx_graph(self, gate, libraries):
        libraries["tensorrt"].tamper = lambda outputs: [outputs[0] * np.float32([1, 1, 1, 1, 0.5, 1, 1, 1])]
        verdict = gate[0]()
        assert (verdict.culprit, verdict[ROUND_TRIP].status, verdict[LOSS].status) == (TENSORS, "passed", "failed")
        assert verdict[TENSORS].findings[0].startswith("Every convolution of the ONNX graph is within")

    def test_polygraphy_mismatch_fails(self, gate):
        gate[1].offset = 1
        assert gate[0]()[TENSORS].problems == ["runners that disagree: 1, limit 0"]


class TestEngineWithBuiltInNms:
    """The GPU and TensorRT are mocks."""

    @pytest.fixture
    def gate(self, pretend_engine, libraries, shapes, tmp_path, monkeypatch):
        monkeypatch.setattr("torch.version.cuda", None)
        engine = pretend_engine(export(WEIGHTS, nms=True, batch_size=2, include=["onnx"], output_dir=tmp_path).onnx)

        def run(fault=None, **options):
            libraries["tensorrt"].tamper = fault or libraries["tensorrt"].tamper
            return check_parity(WEIGHTS, engine, data=shapes, **options)

        return run

    def test_only_contract_detections_and_map_are_run(self, gate):
        assert get_statuses(gate()) == ["passed", "not run", "not run", "not run", "passed", "passed"]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "fault",
        [
            lambda outputs: [*outputs[:3], (outputs[3] + 1) % 3],
            lambda outputs: [outputs[0] * np.int32([[1], [0]]), *outputs[1:]],
        ],
        ids=["wrong classes", "an empty slot"],
    )
    def test_fault_fails_detections_and_map(self, gate, fault):
        assert get_statuses(gate(fault))[4:] == ["failed", "failed"]

    def test_threshold_below_built_in_nms_raises(self, gate):
        with pytest.raises(InputError, match="has NMS built in"):
            gate(conf_thres=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("fp16", [False, True])
def test_a_real_engine_passes(gpu, shapes, tmp_path, fp16):
    report = export(WEIGHTS, fp16=fp16, dynamic=True, output_dir=tmp_path)
    if report.engine is None:
        pytest.skip(report.no_engine_because)
    assert get_statuses(check_parity(WEIGHTS, report.engine, data=shapes)) == ["passed"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("name", [*TRAINED_CHECKPOINTS, *(f"variants/{name}" for name in RANDOM_VARIANTS)])
def test_exports_of_real_checkpoints_pass(real, tmp_path, name, fp16):
    weights, images = real / f"weights/{name}.pt", sorted((real / "coco128/images/train2017").iterdir())[:6]
    model = export(weights, imgsz=320, fp16=fp16, include=["onnx"], output_dir=tmp_path).onnx
    verdict = check_parity(weights, model, source=images)
    assert [stage.problems for stage in verdict.stages] == [[]] * 6
    assert verdict[ROUND_TRIP].status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "column", "expected_map", "tolerance"),
    [
        ("official/yolov5n", "coco500", 2, 0.2875, 0.001),
        ("user/cornpest_4cls", "cornpest", 1, 0.962, 0.02),
        ("user/crops_6cls", "crops", 1, 0.891, 0.02),
    ],
)
def test_map_matches_published_value(real, tmp_path, name, data, column, expected_map, tolerance):
    weights = real / f"weights/{name}.pt"
    verdict = check_parity(
        weights, export(weights, include=["onnx"], output_dir=tmp_path).onnx, data=real / data / "data.yaml"
    )
    assert (verdict.headline, verdict[DETECTIONS].status) == ("PASSED", "passed")
    assert [row[column] for row in verdict[MAP].tables[0].rows] == pytest.approx([expected_map] * 2, abs=tolerance)


def test_overriding_one_threshold_keeps_the_other_exported_thresholds(tmp_path):
    model = export(WEIGHTS, nms=Nms(conf_thres=0.999), include=["onnx"], output_dir=tmp_path).onnx
    assert check_parity(WEIGHTS, model, max_det=50)[DETECTIONS].summary == "Neither side finds anything above 0.999"
