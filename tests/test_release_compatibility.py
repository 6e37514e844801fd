"""Files that release 0.1.0 wrote, and the names that its docs show. test_docs.py runs its examples."""

import dataclasses
import json
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnx
import pytest

from exporter.core.manifest import METADATA_KEY
from exporter.core.synthetic_images import make_synthetic_image
from exporter.demo import WEIGHTS
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.graph.onnx_file import open_onnx
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from tests.support.checks import assert_contains

FIXTURES = Path(__file__).parent / "fixtures"
DETECTIONS = json.loads((FIXTURES / "release-0.1.0/detections.json").read_text())
"""What release 0.1.0 itself returned for each file."""
DOCUMENTED_NAMES = {
    "exporter.data.live": ["LiveSource.close"],
    "exporter.data.video": ["read_video"],
    "exporter.errors": ["CheckError", "ExporterError", "InputError"],
    "exporter.export": ["EngineOptions", "Int8", "Nms", "export"],
    "exporter.parity.job": ["check_parity"],
    "exporter.runtime": ["Detector.detect_batch", "Detector.name", "Detector.stream", "benchmark", "run"],
    "exporter.training.job": ["resume", "train"],
    "exporter.training.loss": ["by_slot", "compute_loss"],
    "exporter.training.settings": ["Settings"],
    "exporter.training.targets": ["build_targets", "encode", "output_rows"],
}


@pytest.mark.parametrize("name", DETECTIONS)
def test_stored_model_gives_the_detections_of_its_release(name):
    expected = DETECTIONS[name]
    detections = Detector(FIXTURES / name, device="cpu", **expected["options"])(make_synthetic_image(7, (75, 100)))
    rows = np.array(expected["rows"])
    assert detections.class_id.tolist() == rows[:, 5].tolist()
    np.testing.assert_allclose(detections.xyxy, rows[:, :4], atol=0.01)
    np.testing.assert_allclose(detections.confidence, rows[:, 4], atol=1e-5)
    assert [int(mask.array().sum()) for mask in detections.masks] == expected["mask_areas"]


@pytest.mark.parametrize("name", [name for name in DETECTIONS if name.endswith(".onnx")])
def test_stored_manifest_opens_whole_and_reproduces_its_known_answer(name):
    metadata = {entry.key: entry.value for entry in onnx.load(FIXTURES / name).metadata_props}
    manifest = load_or_infer_manifest(open_onnx(FIXTURES / name), None)
    assert_contains(json.loads(manifest.to_json()), json.loads(metadata[METADATA_KEY]))


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_are_callable(module):
    assert all(callable(resolve_name(f"{module}:{name}")) for name in DOCUMENTED_NAMES[module])


def test_documented_checkpoint_fields_exist():
    checkpoint = load_checkpoint(WEIGHTS)
    assert {"network", "head", "loss"} <= {field.name for field in dataclasses.fields(checkpoint)}
    assert callable(checkpoint.head.decode)
