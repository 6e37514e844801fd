"""A classifier through export, the runner and the gate."""

import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch

from exporter.errors import CheckError, InputError
from exporter.export import Int8, export
from exporter.parity.job import check_parity
from exporter.parity.model_under_test import open_onnx_model
from exporter.runtime import Detector
from tests.support.checkpoints import make_foreign_class, make_random_classifier, save_checkpoint, to_upstream
from tests.support.checks import run_command

NAMES = list("abcdefg")
MEAN, STD = (0.1, 0.5, 0.3), (0.2, 0.4, 0.6)


def make_transform(name, **attributes):
    instance = make_foreign_class(name, object)()
    vars(instance).update(attributes)
    return instance


@pytest.fixture(scope="module")
def classifier():
    return make_random_classifier()


@pytest.fixture(scope="module")
def weights(classifier, tmp_path_factory):
    tree = to_upstream(classifier, NAMES)
    steps = [
        make_transform("utils.augmentations.CenterCrop", h=96, w=96),
        make_transform("torchvision.transforms.transforms.Normalize", mean=MEAN, std=STD),
    ]
    tree.nc, tree.transforms = 1000, make_transform("torchvision.transforms.transforms.Compose", transforms=steps)
    return save_checkpoint(tmp_path_factory.mktemp("cls") / "cls.pt", tree)


@pytest.fixture(scope="module")
def onnx_path(weights):
    return export(weights, batch_size=2, include=["onnx"]).onnx


def compute_probabilities(classifier, image):
    """Return the reference probabilities for a 333x500 `image`."""
    square = cv2.resize(image[:, 83:416], (96, 96))[..., ::-1] / 255
    with torch.no_grad():
        (logits,) = classifier.network(torch.tensor((square - MEAN) / STD).permute(2, 0, 1)[None].float())
    return logits[0].softmax(0).numpy()


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch", "auto"])
def test_top5_uses_checkpoint_preprocessing(classifier, weights, onnx_path, sample_images, backend):
    detections = Detector(weights if backend in ("torch", "auto") else onnx_path, backend=backend)(sample_images[5])
    expected = compute_probabilities(classifier, sample_images[5])
    assert detections.class_id.tolist() == np.argsort(-expected)[:5].tolist()
    np.testing.assert_allclose(detections.confidence, expected[detections.class_id], atol=1e-4)


def test_command_writes_top5(classifier, onnx_path, images, sample_images, tmp_path):
    result = run_command(
        "yolo-run", onnx_path, "--source", images, "--json", "-", "--save-txt", "--output-dir", tmp_path
    )
    expected, entries = (
        compute_probabilities(classifier, sample_images[5]),
        json.loads(result.stdout.splitlines()[5])["top5"],
    )
    best = int(expected.argmax())
    assert entries[0] == {"confidence": pytest.approx(expected[best], abs=1e-4), "class_id": best, "name": NAMES[best]}
    assert (tmp_path / "labels/5.txt").read_text().splitlines()[0] == f"{expected[best]:.2f} {NAMES[best]}"
    assert (len(entries), (cv2.imread(str(tmp_path / "5.png")) != sample_images[5]).any()) == (5, True)
    with pytest.raises(InputError, match="classifier"):
        Detector(onnx_path, classes=[1])


def test_fp16_builds_from_the_checkpoint_and_again_from_the_onnx_file(weights, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = export(weights, fp16=True, dynamic=True, include=["onnx"], output_dir=tmp_path)
    assert (report.manifest.task, report.manifest.imgsz, report.manifest.names) == ("classify", (96, 96), tuple(NAMES))
    assert export(report.onnx).engine.exists()


def test_int8_is_calibrated_and_run_with_the_same_preprocessing(classifier, weights, shapes, sample_images, tmp_path):
    report = export(
        weights, int8=Int8(calib=shapes.parent / "images/train", max_lost=1), include=["onnx"], output_dir=tmp_path
    )
    expected = compute_probabilities(classifier, sample_images[5])
    for backend in ("onnxruntime", "openvino"):
        detections = Detector(report.onnx, backend=backend)(sample_images[5])
        np.testing.assert_allclose(detections.confidence, expected[detections.class_id], atol=0.03)


def test_gate_compares_top1_agreement_and_accuracy(weights, onnx_path, images, tmp_path):
    detector = Detector(onnx_path)
    for path in images.iterdir():
        class_directory = tmp_path / "data/test" / NAMES[detector(path).class_id[0]]
        class_directory.mkdir(parents=True, exist_ok=True)
        path.rename(class_directory / path.name)
    verdict = check_parity(weights, onnx_path, data=tmp_path / "data", output_dir=tmp_path / "report")
    assert (verdict.passed, verdict["Accuracy"].summary) == (True, "Top-1 1.0000 against PyTorch's 1.0000")
    assert verdict["Top-1 agreement"].summary.startswith("100.0% of 9 agree")

    with pytest.raises(InputError, match="is a classifier"):
        check_parity(weights, onnx_path, data=tmp_path / "data", conf_thres=0.5)

    model = onnx.load(onnx_path)
    model.graph.node[-1].op_type = "Neg"
    onnx.save(model, tmp_path / "wrong.onnx")
    negated_verdict = check_parity(weights, tmp_path / "wrong.onnx", data=tmp_path / "data")
    assert [stage.status for stage in negated_verdict.stages] == ["passed", "failed", "failed", "failed"]
    assert negated_verdict.headline == "FAILED at stage 2: Tensors"
    (tmp_path / "data/test/zebra").mkdir()
    with pytest.raises(InputError, match="zebra is not named after"):
        check_parity(weights, onnx_path, data=tmp_path / "data")


def test_engine_classifies_only_if_probe_output_matches(onnx_path, pretend_engine, libraries, sample_images):
    """TensorRT is a mock, so this tests only the control flow."""
    engine, expected = pretend_engine(onnx_path), Detector(onnx_path, device="cpu")(sample_images[0])
    np.testing.assert_allclose(Detector(engine)(sample_images[0]).confidence, expected.confidence, atol=1e-4)
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0] / 2]
    with pytest.raises(CheckError, match="does not give the answer"):
        Detector(engine)


@pytest.mark.parametrize(("factor", "problems"), [(1, []), (2, ["runners that disagree: 1, limit 0"])])
def test_engine_output_is_cross_checked_with_polygraphy(weights, onnx_path, monkeypatch, factor, problems):
    """ONNX Runtime replaces both runners."""
    model_under_test = open_onnx_model(onnx_path, None, (96, 96))
    model_under_test = replace(
        model_under_test, run_in_polygraphy=lambda tensor: model_under_test.run(tensor)[0] * factor
    )
    monkeypatch.setattr("exporter.parity.job.open_engine_model", lambda *_: model_under_test)
    assert check_parity(weights, "cls.engine")["Tensors"].problems == problems
