"""The gate for a classifier: contract, logits, top-1 agreement and accuracy."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from exporter.core.activations import sigmoid, softmax
from exporter.core.boxes import Floats, Ints
from exporter.core.error_text import format_with_limit
from exporter.core.progress import Progress
from exporter.data.labels import Sample
from exporter.evaluation.drift import measure_raw_error
from exporter.evaluation.loop import Batch
from exporter.evaluation.sampling_error import estimate_required_images
from exporter.evaluation.tolerances import Tolerances
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.parity.count_checks import check_count
from exporter.parity.diagnostics import iterate_input_faults
from exporter.parity.gate import Gate, GateResult
from exporter.parity.image_result import THRESHOLD_MARGIN
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.stages.contract import probe_contract
from exporter.parity.stages.tensors import cross_check_with_polygraphy
from exporter.parity.verdict import ACCURACY, NO_LABELS_MESSAGE, SHAPE_MISMATCH_MESSAGE, TENSORS, TOP_1
from exporter.reports.stages import Cell, Check, Stage, Table
from exporter.tasks.classify.task import TOP_K

_ImageOutputs = tuple[Sample, Floats, Floats]
"""A sample, the model's output and the reference's output."""


class ClassificationGate(Gate):
    def run_stages(self, progress: Progress) -> GateResult:
        model, reference, images, limits = self.model, self.reference, self.images, self.limits
        checkpoint = reference.checkpoint
        contract, is_comparable = probe_contract(model, checkpoint)
        if not is_comparable:
            return GateResult([contract, *(Stage(name, SHAPE_MISMATCH_MESSAGE) for name in (TENSORS, TOP_1, ACCURACY))])

        check_batch_norm_statistics(checkpoint, [sample.image for sample in images.samples])

        def evaluate_batch(batch: Batch) -> list[_ImageOutputs]:
            tensor = checkpoint.preprocessing.make_tensor(batch.images, model.size)
            expected_outputs = [reference.compute_outputs(image)[0] for image in tensor]
            return list(zip(batch.samples, model.compute_first_output(tensor), expected_outputs, strict=True))

        results: list[_ImageOutputs] = []
        failures = images.evaluate_batches(model.batch, evaluate_batch, results.extend, progress)
        samples, actual_outputs, expected_outputs = zip(*results, strict=True)
        spec = checkpoint.head.output_spec
        actual, expected = (spec.to_logits(np.array(outputs)) for outputs in (actual_outputs, expected_outputs))
        tensor = checkpoint.preprocessing.make_tensor([images.read(samples[0])] * model.batch, model.size)

        def are_close(first: Floats, second: Floats) -> bool:
            return _check_logits(spec.to_logits(first), spec.to_logits(second), limits).status != "failed"

        tensors = _check_logits(actual, expected, limits)
        if tensors.status == "failed":
            causes = _iterate_causes(model, tensor[:1], expected_outputs[0][None], are_close)
            tensors = replace(tensors, findings=[cause for cause, is_confirmed in causes if is_confirmed][:1])
        stages = [
            contract,
            cross_check_with_polygraphy(tensors, model, tensor, are_close),
            _check_top1_agreement(
                actual, expected, [str(sample.image) for sample in samples], checkpoint.names, limits
            ),
            _check_accuracy(actual, expected, np.array([sample.labels[0, 0] for sample in samples], np.int64), limits)
            if images.labeled
            else Stage(ACCURACY, NO_LABELS_MESSAGE),
        ]
        return GateResult(stages, len(samples), failures)


def _iterate_causes(
    model: ModelUnderTest, tensor: Floats, expected: Floats, are_close: Callable[[Floats, Floats], bool]
) -> Iterator[tuple[str, bool]]:
    """Yield each known fault, and whether it explains the output for the one image in `tensor`."""
    actual = model.compute_first_output(tensor)
    if not are_close(actual, expected):
        yield from iterate_input_faults(model, tensor, lambda output: are_close(output, expected))
        yield "It applies a softmax too many", are_close(actual, softmax(expected))
        yield "It applies a sigmoid too many", are_close(actual, sigmoid(expected))


def _check_logits(actual: Floats, expected: Floats, limits: Tolerances) -> Stage:
    drift = float(np.max(list(map(measure_raw_error, actual, expected))))
    score = float(np.abs(softmax(actual) - softmax(expected)).max())
    checks = [
        Check("worst relative logit error", drift, limits.raw_ratio),
        Check("worst score error", score, limits.score),
    ]
    logit_text, score_text = (format_with_limit(check.value, check.limit) for check in checks)
    return Stage(
        TENSORS, f"Worst of {len(actual):,} images: relative logit error {logit_text}, score {score_text}", checks
    )


def _check_top1_agreement(
    actual: Floats, expected: Floats, files: list[str], names: tuple[str, ...], limits: Tolerances
) -> Stage:
    """Compare the top-1 classes. A swap between classes that PyTorch scores nearly equally is counted separately."""
    actual_classes, expected_classes, scores = actual.argmax(axis=1), expected.argmax(axis=1), softmax(expected)
    margin = scores.max(axis=1) - scores[np.arange(len(scores)), actual_classes]
    changed_count, tie_count = (
        int((margin > THRESHOLD_MARGIN).sum()),
        int(((actual_classes != expected_classes) & (margin <= THRESHOLD_MARGIN)).sum()),
    )
    rows: list[tuple[Cell, ...]] = [
        (files[index], names[expected_classes[index]], names[actual_classes[index]], float(margin[index]))
        for index in np.flatnonzero(actual_classes != expected_classes)
    ]
    return Stage(
        TOP_1,
        f"{(actual_classes == expected_classes).mean():.1%} of {len(files)} agree: "
        f"{changed_count} changed, {tie_count} near ties swapped",
        [check_count("changed first choices", changed_count, len(files), limits.lost_share, len(files))],
        tables=[Table("Disagreements", ("Image", "PyTorch", "Export", "PyTorch's margin"), rows)] if rows else [],
    )


def _check_accuracy(actual: Floats, expected: Floats, labels: Ints, limits: Tolerances) -> Stage:
    """Compare top-1 accuracy. The sampling error is two standard deviations, from images where the sides differ."""
    actual_hits, expected_hits = (
        np.argsort(-side, axis=1, kind="stable")[:, :TOP_K] == labels[:, None] for side in (actual, expected)
    )
    lost_count, gained_count = (
        int((expected_hits[:, 0] & ~actual_hits[:, 0]).sum()),
        int((actual_hits[:, 0] & ~expected_hits[:, 0]).sum()),
    )
    drop, margin = (lost_count - gained_count) / len(labels), 2 * (lost_count + gained_count) ** 0.5 / len(labels)
    required_images = estimate_required_images(drop, drop - margin, limits.map_drop, len(labels))
    rows: list[tuple[Cell, ...]] = [
        (name, float(side[:, 0].mean()), float(side.any(axis=1).mean()))
        for name, side in (("PyTorch", expected_hits), ("Export", actual_hits))
    ]
    return Stage(
        ACCURACY,
        f"Top-1 {actual_hits[:, 0].mean():.4f} against PyTorch's {expected_hits[:, 0].mean():.4f}",
        [Check("drop in top-1 accuracy", max(0, drop), limits.map_drop, required_images)],
        tables=[Table("Accuracy", ("Side", "Top-1", "Top-5"), rows)],
    )
