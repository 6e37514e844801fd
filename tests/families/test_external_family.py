"""A family that is only registered, with no other change, is exported, run and gated."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from exporter.core.registry import FAMILIES
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import InputError
from exporter.export import Nms, export
from exporter.graph.session import Session
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.point_family import NAMES, SIZE, save_checkpoint

IMAGE = make_synthetic_image(3, SIZE)
TENSOR = np.ascontiguousarray(IMAGE[None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255))


@pytest.fixture
def checkpoint_path(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES.references, "points", "tests.support.point_family:PointFamily")
    return save_checkpoint(tmp_path / "points.pt")


def compute_expected_rows(checkpoint_path, conf_thres):
    """Return corners, confidence and class of every row above `conf_thres`, best first."""
    rows = [
        [x - w / 2, y - h / 2, x + w / 2, y + h / 2, max(scores), scores.index(max(scores))]
        for x, y, w, h, *scores in load_checkpoint(checkpoint_path).predict(TENSOR)[0].T.tolist()
        if max(scores) > conf_thres
    ]
    assert 0 < len(rows) < 16
    return np.array(sorted(rows, key=lambda row: -row[4]))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"fp16": True}], ids=["static", "dynamic", "fp16"])
def test_export_records_the_family_and_passes_the_gate(checkpoint_path, options):
    report = export(checkpoint_path, include=["onnx"], **options)
    assert (report.manifest.family, report.manifest.outputs.axis_order) == ("points", "columns_first")
    assert Detector(report.onnx).names == NAMES
    verdict = check_parity(checkpoint_path, report.onnx)
    assert [stage.status for stage in verdict.stages] == ["passed", "passed", "not run", "not run", "passed", "not run"]


@pytest.mark.parametrize(
    ("suffix", "backend"), [(".onnx", "onnxruntime"), (".onnx", "openvino"), (".pt", "torch"), (".pt", "auto")]
)
def test_every_backend_applies_its_layout_and_default_threshold(checkpoint_path, suffix, backend):
    export(checkpoint_path, include=["onnx"])
    detections = Detector(checkpoint_path.with_suffix(suffix), backend=backend, device="cpu", iou_thres=1)(IMAGE)
    expected = compute_expected_rows(checkpoint_path, conf_thres=0.6)
    np.testing.assert_allclose(detections.xyxy, expected[:, :4].clip(0, SIZE[0]), atol=1e-3)
    np.testing.assert_allclose(detections.confidence, expected[:, 4], atol=1e-5)
    assert detections.class_id.tolist() == expected[:, 5].tolist()


def test_built_in_nms_reads_its_layout(checkpoint_path):
    report = export(checkpoint_path, include=["onnx"], nms=Nms(0.6, iou_thres=1))
    (((count,),), (boxes,), _, (class_ids,)) = Session(report.onnx.read_bytes())({"images": TENSOR})
    expected = compute_expected_rows(checkpoint_path, conf_thres=0.6)
    np.testing.assert_allclose(boxes[:count], expected[:, :4], atol=1e-3)
    assert class_ids[:count].tolist() == expected[:, 5].tolist()


def test_gate_measures_map_and_fails_a_changed_decode(checkpoint_path, tmp_path):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    cv2.imwrite(str(tmp_path / "images/0.png"), IMAGE)
    *corners, _, class_id = compute_expected_rows(checkpoint_path, conf_thres=0.6)[0]
    x1, y1, x2, y2 = np.clip(corners, 0, SIZE[0]) / SIZE[0]
    (tmp_path / "labels/0.txt").write_text(f"{class_id:.0f} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n")
    (data := tmp_path / "data.yaml").write_text(f"val: images\nnames: {list(NAMES)}\n")
    path = export(checkpoint_path, include=["onnx"]).onnx
    verdict = check_parity(checkpoint_path, path, data=data)
    assert verdict.passed
    assert verdict.stages[-1].summary.startswith("mAP50-95 1.0000 against PyTorch's 1.0000")

    model = onnx.load(path)
    scales = next(tensor for tensor in model.graph.initializer if tensor.name.startswith("output0"))
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * np.float32(0.9), scales.name))
    onnx.save(model, path)
    assert check_parity(checkpoint_path, path, data=data).stages[1].status == "failed"


def test_its_files_are_refused_where_it_is_not_registered(checkpoint_path, monkeypatch):
    path = export(checkpoint_path, include=["onnx"]).onnx
    monkeypatch.delitem(FAMILIES.references, "points")
    with pytest.raises(InputError, match="family='points'"):
        Detector(path)
