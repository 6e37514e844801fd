import numpy as np
import pytest

from calib import search
from exporter.core.nms import Thresholds
from exporter.core.progress import ignore_progress
from exporter.data.dataset import load_dataset
from exporter.data.labels import Sample, to_labels
from exporter.demo import WEIGHTS
from exporter.errors import CheckError
from exporter.export import Int8, export
from exporter.export.int8.budget import AccuracyBudget
from exporter.export.int8.options import split_samples
from exporter.model.checkpoint import load_checkpoint


@pytest.mark.parametrize(("options", "missed"), [({}, True), ({"max_lost": 1}, False), ({"max_map_drop": 100}, False)])
def test_zero_reference_map_does_not_disable_the_budget(shapes, options, missed):
    checkpoint = load_checkpoint(WEIGHTS)
    elsewhere = to_labels([(0, 0, 0, 0.01, 0.01)])
    samples = [Sample(item.image, elsewhere) for item in load_dataset(shapes, "val").samples[:4]]
    budget = AccuracyBudget(
        checkpoint, checkpoint.imgsz, samples, Int8(data=shapes, **options), Thresholds(), ignore_progress
    )
    agreement, problem = budget.evaluate_model(lambda tensor: [np.zeros_like(checkpoint.predict(tensor))])
    assert (agreement.map_fp32, agreement.lost) == (0, agreement.detections)
    assert ("detections are lost" in (problem or "")) == missed
    assert budget.evaluate_model(checkpoint.compute_outputs)[1] is None


@pytest.mark.parametrize(
    ("labeled", "blank_count", "message", "inconclusive"),
    [(True, 1, "mAP50-95 falls", True), (True, 12, "mAP50-95 falls", False), (False, 2, "are lost", True)],
)
def test_loss_above_the_budget_is_reported(shapes, labeled, blank_count, message, inconclusive):
    checkpoint, samples = load_checkpoint(WEIGHTS), load_dataset(shapes, "val").samples[:16]
    samples = samples if labeled else [Sample(sample.image) for sample in samples]
    budget = AccuracyBudget(checkpoint, checkpoint.imgsz, samples, Int8(data=shapes), Thresholds(), ignore_progress)
    is_kept = iter(np.arange(len(samples)) >= blank_count)
    _, problem = budget.evaluate_model(lambda tensor: [checkpoint.predict(tensor) * next(is_kept)])
    assert message in problem
    assert (budget.required_images or 0) > len(samples) if inconclusive else budget.required_images is None


@pytest.mark.slow
def test_inconclusive_export_holds_out_more_images_then_says_how_many_it_needs(shapes, monkeypatch):
    image_counts, judge = [], AccuracyBudget.evaluate_model

    def judge_inconclusive(budget, predict):
        agreement, _ = judge(budget, predict)
        image_counts.append(agreement.images)
        budget.required_images = 300
        return agreement, "too many are lost"

    monkeypatch.setattr(
        "exporter.export.int8.calibrate.split_samples",
        lambda samples, size, limit=3: split_samples(samples, size, limit),
    )
    monkeypatch.setattr(search, "INT8_FRACTIONS", (0.8, 0.7))
    monkeypatch.setattr(AccuracyBudget, "evaluate_model", judge_inconclusive)
    with pytest.raises(CheckError, match=r"^INCONCLUSIVE.*about 300 held-out images"):
        export(WEIGHTS, imgsz=96, int8=Int8(calib=shapes.parent / "images/train"), include=["onnx"], output_dir="out")
    assert image_counts == [3, 3, 6]
