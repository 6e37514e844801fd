"""A sample of the output for a fixed image, so that a model can be checked without its checkpoint."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

import numpy as np

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.detections import Detections
from exporter.core.head import Head
from exporter.core.letterbox import to_tensor
from exporter.core.manifest import Drift, KnownAnswer, Manifest
from exporter.core.nms import Thresholds, select_detections
from exporter.core.output_spec import Nms, OutputSpec
from exporter.core.synthetic_images import make_synthetic_image
from exporter.evaluation.drift import LIMITS, get_row_strides, measure_drift, measure_outputs, widen_limits
from exporter.evaluation.logits import to_logits

KEPT_DETECTIONS = 32
_ROWS_PER_GRID, _SAMPLES_PER_GRID = 4, 64


def make_probe_input(size: Size) -> Floats:
    """Return the input tensor of a known answer."""
    return to_tensor([make_synthetic_image(0, size)], size)


def record_known_answer(
    output: Floats, head: Head, size: Size, computed_by: Literal["pytorch", "onnxruntime"], nms: Nms | None = None
) -> KnownAnswer:
    """Sample one image's first `output`. From each grid, keep the most confident row and evenly spaced others."""
    digest, spec = hashlib.sha256(make_probe_input(size).tobytes()).hexdigest(), head.output_spec
    rows = spec.get_rows(output)
    if not spec.has_boxes:
        class_ids = np.argsort(-rows, kind="stable")[:KEPT_DETECTIONS]
        return KnownAnswer(computed_by, digest, (), tuple(class_ids.tolist()), (), (), tuple(rows[class_ids].tolist()))
    row_indices: set[int] = set()
    bounds = spec.get_confidence_bound(rows)
    for start, stop in _iterate_grid_ranges(head, size):
        row_indices.add(start + int(bounds[start:stop].argmax()))
        row_indices.update(np.linspace(start, stop - 1, _ROWS_PER_GRID).astype(int).tolist())
    indices = np.array(sorted(row_indices))
    class_ids = spec.get_class_scores(rows[indices]).argmax(axis=1)
    values = tuple(
        tuple(float(f"{value:.7g}") for value in row) for row in _gather_scores(rows, indices, class_ids, spec)
    )
    thresholds = get_selection_thresholds(nms, spec)
    top_detections = list(select_detections(rows, spec, thresholds))[:KEPT_DETECTIONS] if thresholds else []
    detections = tuple(
        (*(round(value, 3) for value in box), round(score, 6), class_id) for box, score, class_id in top_detections
    )
    mean_class_logits = tuple(round(logit, 3) for logit in _compute_mean_class_logits(output, head, size).tolist())
    return KnownAnswer(
        computed_by,
        digest,
        tuple(indices.tolist()),
        tuple(class_ids.tolist()),
        values,
        detections,  # type: ignore[arg-type]
        mean_class_logits=mean_class_logits,
    )


def get_selection_thresholds(nms: Nms | None, spec: OutputSpec) -> Thresholds | None:
    """Return the thresholds that reproduce a model's own NMS or top-k selection, or None if it has neither."""
    if spec.suppression == "top_k":
        return Thresholds.from_defaults(spec.default_thresholds, conf_thres=0)
    return Thresholds.from_defaults(nms) if nms else None


def measure_answer_drift(output: Floats, answer: KnownAnswer, head: Head, size: Size) -> Drift:
    """Compare one image's first `output` with `answer`."""
    spec = head.output_spec
    if not spec.has_boxes:
        return measure_outputs([output[list(answer.class_ids)]], [np.array(answer.logits, np.float32)], head, size)
    strides = get_row_strides(head, size)[list(answer.rows)]
    return measure_drift(gather_answer_rows(output, answer, spec), np.array(answer.values, np.float32), strides, spec)


def find_class_mismatch(output: Floats, manifest: Manifest, limit: float) -> str | None:
    """Describe the class whose mean logit in the probe's first `output` is more than `limit` from the manifest's."""
    if not (expected := manifest.known_answer.mean_class_logits):
        return None
    errors = np.abs(_compute_mean_class_logits(output, manifest.head, manifest.imgsz) - expected)
    class_id = int(errors.argmax())
    if errors[class_id] <= limit:
        return None
    return f"mean logit error of class {manifest.names[class_id]!r} {errors[class_id]:.3g}, limit {limit:.3g}"


def gather_answer_rows(output: Floats, answer: KnownAnswer, spec: OutputSpec) -> Floats:
    """Return the part of one image's first `output` that corresponds to `answer.values`."""
    return _gather_scores(spec.get_rows(output), np.array(answer.rows), np.array(answer.class_ids), spec)


def get_answer_detections(answer: KnownAnswer) -> Detections:
    *corners, confidence, class_id = np.array(answer.detections, np.float32).reshape(-1, 6).T
    return Detections(np.column_stack(corners), confidence, class_id.astype(np.int64))


def get_answer_limits(manifest: Manifest) -> Drift:
    """Return the tolerances between the exported ONNX file and its known answer."""
    limits = LIMITS[manifest.precision]
    if manifest.precision != "fp16" and manifest.verification:
        return widen_limits(limits, manifest.verification.drift)
    return limits


def _iterate_grid_ranges(head: Head, size: Size) -> Iterator[tuple[int, int]]:
    """Yield the first and the end row of each grid. A level with anchors has one grid for each."""
    start = 0
    for (height, width), row_count in zip(head.get_grid_sizes(size), head.count_level_rows(size), strict=True):
        yield from pairwise(range(start, start + row_count + 1, height * width))
        start += row_count


def _compute_mean_class_logits(output: Floats, head: Head, size: Size) -> Floats:
    """Average over a sample of each grid's rows, so that a coarse level counts as much as a fine one."""
    indices = [np.linspace(start, stop - 1, _SAMPLES_PER_GRID) for start, stop in _iterate_grid_ranges(head, size)]
    rows = head.output_spec.get_rows(output)[np.concatenate(indices).astype(int)]
    return np.asarray(to_logits(head.output_spec.get_class_scores(rows)).mean(axis=0))


def _gather_scores(rows: Floats, indices: Ints, class_ids: Ints, spec: OutputSpec) -> Floats:
    return np.column_stack([rows[indices, : spec.first_class_column], spec.get_class_scores(rows)[indices, class_ids]])
