"""Track ids for the detections in a video, from trackforge's ByteTrack."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from exporter.core.boxes import compute_iou
from exporter.core.detections import Detections
from exporter.core.extras import import_extra
from exporter.data.frames import Footage, Frame
from exporter.data.images import PathLike
from exporter.errors import InputError
from exporter.runtime.detector import Detector, Result
from exporter.runtime.inputs import ImageInput

_LOW_CONFIDENCE = 0.1
"""ByteTrack continues a track with a detection above this, such as one that is partly hidden."""
_MAX_IOU = 0.7
_LOST_TRACK_SECONDS, _MIN_LOST_STEPS = 1.0, 3


class _SequenceTracker:
    """For one video, or for a series of images. Its motion model advances in steps of `frame_step` frames."""

    def __init__(self, footage: Footage | None, frame_step: int, conf_thres: float) -> None:
        self.footage, self._step_seconds = footage, frame_step / float((footage or Footage("")).rate)
        self._max_lost_steps = max(_MIN_LOST_STEPS, math.ceil(_LOST_TRACK_SECONDS / self._step_seconds))
        self._tracker = import_extra("trackforge", "tracking").BYTETRACK(
            track_thresh=conf_thres, track_buffer=self._max_lost_steps, det_thresh=conf_thres
        )
        self._step: int | None = None

    def assign_ids(self, detections: Detections, frame: Frame | None) -> Detections:
        """Return the detections that belong to a track."""
        if frame:
            previous_step, self._step = self._step, round(frame.seconds / self._step_seconds)
            missed_steps = 0 if previous_step is None else self._step - previous_step - 1
            for _ in range(min(missed_steps, self._max_lost_steps + 1)):  # dropped frames, or a gap
                self._tracker.update([])
        # NMS can keep one object in two classes, and the tracker would follow both.
        is_duplicate = np.triu(compute_iou(detections.xyxy, detections.xyxy) > _MAX_IOU, 1).any(axis=0)
        detections = detections[~is_duplicate]
        boxes = [
            ([x1, y1, max(1.0, x2 - x1), max(1.0, y2 - y1)], confidence, class_id)
            for (x1, y1, x2, y2), confidence, class_id in detections
        ]
        pairs = sorted((index, track_id) for track_id, *_, index in self._tracker.update(boxes) if index is not None)
        indices, track_ids = np.array(pairs, np.int64).reshape(-1, 2).T
        return replace(detections[indices], track_id=track_ids)


def check_tracking(detector: Detector) -> None:
    """Raise `InputError` if the results of `detector` cannot be tracked."""
    if not detector.output_spec.has_boxes:
        raise InputError(f"{detector.model} is a classifier, which has no objects to track")
    import_extra("trackforge", "tracking")


def track_objects(
    detector: Detector,
    images: PathLike | Iterable[ImageInput],
    *,
    on_error: Callable[[InputError], None] | None = None,
    live: bool = False,
) -> Iterator[Result]:
    """Like `Detector.stream`, with a `track_id` for each detection. Ids start at 1 in each video.

    A detection above the detector's `conf_thres` starts or continues a track. A weaker one is returned only if it
    continues one. Images and arrays count as consecutive frames of one video.
    """
    check_tracking(detector)
    conf_thres, tracker = detector.thresholds.conf_thres, None
    with contextlib.suppress(InputError):  # an engine with built-in NMS returns nothing below its own threshold
        detector = detector.copy_with_thresholds(
            replace(detector.thresholds, conf_thres=min(conf_thres, _LOW_CONFIDENCE))
        )
    for result in detector.stream(images, on_error=on_error, live=live):
        start, footage = time.perf_counter(), result.frame.footage if result.frame else None
        if tracker is None or tracker.footage is not footage:
            tracker = _SequenceTracker(footage, footage.stride if footage else 1, conf_thres)
        detections = tracker.assign_ids(result.detections, result.frame)
        yield replace(result, detections=detections, seconds=result.seconds | {"track": time.perf_counter() - start})
