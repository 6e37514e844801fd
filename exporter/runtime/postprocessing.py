"""From one image's decoded output to checked detections in source pixels."""

import numpy as np

from exporter.core.boxes import Floats
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.nms import Thresholds
from exporter.core.output_spec import SCORE_TOLERANCE, ImageOutput, OutputSpec
from exporter.core.registry import TASKS
from exporter.errors import CheckError, InputError


class Postprocessor:
    def __init__(self, task: str, spec: OutputSpec, model: object, backend: str) -> None:
        """`model` and `backend` are for messages."""
        self._task, self._spec, self._model, self._backend = TASKS[task], spec, model, backend

    def __call__(self, output: ImageOutput, letterbox: Letterbox, thresholds: Thresholds) -> Detections:
        self._check_finite_values(output.rows)
        if output.extra_columns is not None:
            self._check_finite_values(output.extra_columns)
        if self._spec.has_boxes:
            scores = self._spec.get_scores(output.rows)
            if scores.min(initial=0) < -SCORE_TOLERANCE or scores.max(initial=0) > 1 + SCORE_TOLERANCE:
                raise InputError(f"{self._model} returned scores outside 0 to 1, so its output is not decoded rows")
        detections = self._task.postprocess_output(
            output, self._spec, letterbox, thresholds, multi_label=thresholds.multi_label
        )
        for mask in detections.masks:
            self._check_finite_values(mask.cells)
        return self._task.restore_detections(detections, letterbox)

    def _check_finite_values(self, values: Floats) -> None:
        if not np.isfinite(values).all():
            raise CheckError(
                f"{self._model} returned NaN or infinity on {self._backend}, so its results cannot be used"
            )
