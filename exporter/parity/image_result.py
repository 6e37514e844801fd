"""The output of the model or the reference for one image, reduced to what the stages need."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints
from exporter.core.candidates import filter_rows
from exporter.core.detections import Detections
from exporter.core.head import Head
from exporter.core.hyperparameters import LossSettings
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.core.registry import TASKS
from exporter.evaluation.loop import postprocess_for_map
from exporter.evaluation.metrics import Matches, match_detections
from exporter.parity.case import Case, OutputLoss

THRESHOLD_MARGIN = 0.05
"""Detections are kept this far below the confidence threshold, to distinguish a threshold flip from a loss."""
_TOP_ROW_COUNT, _RANDOM_ROW_COUNT = 16, 16
"""Per level."""


@dataclass(frozen=True, eq=False)
class ImageResult:
    indices: Ints
    rows: Floats
    """The output at `indices`."""
    relaxed_detections: Detections
    """The detections at the thresholds from `relax_thresholds`, in input pixels."""
    loss: OutputLoss | None = None
    matches: Matches | None = None
    task_matches: Matches | None = None
    candidates: Detections | None = None
    """The boxes before NMS, in input pixels. Only the reference has them."""

    def get_deployed_mask(self, thresholds: Thresholds) -> NDArray[np.bool_]:
        """Return which of `relaxed_detections` pass `thresholds`. In NMS, a box never affects a more confident one."""
        return np.logical_and(
            self.relaxed_detections.confidence > thresholds.conf_thres,
            np.arange(len(self.relaxed_detections)) < thresholds.max_det,
        )


def choose_rows(output: Floats, head: Head, case: Case) -> Ints:
    """Return the indices of each level's most confident rows and of random rows, seeded by the image name."""
    random, indices, start = np.random.default_rng(list(case.sample.image.name.encode(errors="replace"))), [], 0
    for count in head.count_level_rows(case.size):
        bounds = head.output_spec.get_confidence_bound(output[start : start + count])
        top_indices = np.argpartition(-bounds, min(_TOP_ROW_COUNT, count - 1))
        indices += [start + top_indices[:_TOP_ROW_COUNT], start + random.integers(count, size=_RANDOM_ROW_COUNT)]
        start += count
    return np.unique(np.concatenate(indices))


def relax_thresholds(thresholds: Thresholds) -> Thresholds:
    """Return the thresholds for `ImageResult.relaxed_detections`."""
    conf_thres = max(thresholds.conf_thres - THRESHOLD_MARGIN, thresholds.conf_thres / 2)
    return replace(thresholds, conf_thres=conf_thres, max_det=2 * thresholds.max_det)


def filter_candidates(rows: Floats, spec: OutputSpec, thresholds: Thresholds) -> Detections:
    """Return the input of the NMS that gives `ImageResult.relaxed_detections`."""
    return filter_rows(rows, spec, relax_thresholds(thresholds).conf_thres).to_detections()


def make_image_result(
    output: ImageOutput, indices: Ints, case: Case, head: Head, settings: LossSettings, thresholds: Thresholds
) -> ImageResult:
    rows, sample, letterbox = output.rows, case.sample, case.letterbox
    relaxed_detections = TASKS[head.task].postprocess_output(
        output, head.output_spec, letterbox, relax_thresholds(thresholds)
    )
    if not case.labeled:
        return ImageResult(indices, rows[indices], relaxed_detections)
    detections = postprocess_for_map(output, head, letterbox)
    return ImageResult(
        indices,
        rows[indices],
        relaxed_detections,
        head.family.compute_output_loss(output, case, head, settings),
        match_detections(sample, letterbox.source, detections),
        TASKS[head.task].match_labels(sample, letterbox.source, detections),
    )
