"""The four outputs of a model that ends in NMS."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.core.output_spec import Nms
from exporter.errors import InputError

OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes")
NON_FINITE = -1
"""`num_dets` when the network gave NaN or infinity."""
OVERFLOW = -2
"""`num_dets` when the runtime's NMS left candidates out that might have been kept."""


def unpack_nms_outputs(
    num_dets: NDArray[Any], boxes: Floats, scores: Floats, classes: NDArray[Any]
) -> list[Detections | int]:
    """Return a copy of each image's detections, or its `num_dets` if that is negative."""
    return [
        Detections(boxes[image, :count].copy(), scores[image, :count].copy(), classes[image, :count].astype(np.int64))
        if count >= 0
        else count
        for image, count in enumerate(num_dets.ravel().tolist())
    ]


def check_built_in_thresholds(nms: Nms, thresholds: Thresholds, model: object) -> None:
    """Raise `InputError` unless `thresholds` can be applied to the output of an engine that ends in `nms`."""
    built_in = Thresholds.from_defaults(nms)
    conf_thres, max_det = max(built_in.conf_thres, thresholds.conf_thres), min(built_in.max_det, thresholds.max_det)
    if thresholds != replace(built_in, conf_thres=conf_thres, max_det=max_det):
        raise InputError(
            f"{model} has NMS built in, with confidence {built_in.conf_thres}, IoU {built_in.iou_thres} and at most "
            f"{built_in.max_det} detections. Only a higher --conf-thres or a lower --max-det can be applied to it. "
            "For anything else, export again, or without --nms"
        )
