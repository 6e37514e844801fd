"""The predictions for one image."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from exporter.core.boxes import Floats, Image, Ints
from exporter.core.drawing_style import DrawingStyle
from exporter.core.extras import import_extra
from exporter.core.masks import Mask
from exporter.core.registry import DEFAULT_TASK, TASKS
from exporter.core.rotated_boxes import to_polygons


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Boxes as corners, most confident first. The arrays belong to the caller.

    A classifier gives its five likeliest classes, each with the square that it looked at.
    """

    xyxy: Floats
    confidence: Floats
    class_id: Ints
    masks: tuple[Mask, ...] = ()
    """From a segmentation model, one for each box."""
    keypoints: Floats | None = None
    """From a pose model: [boxes, keypoints, values]. The values are x, y and, if the model has it, a score."""
    xywhr: Floats | None = None
    """From an oriented-box model: cx, cy, w, h, and the clockwise angle in radians. `xyxy` encloses that box."""
    track_id: Ints | None = None
    """From tracking: the same for one object throughout a video."""
    names: tuple[str, ...] = ()
    """The model's class names, by id. Empty if it has none."""
    task: str = DEFAULT_TASK

    def __len__(self) -> int:
        return len(self.confidence)

    def __iter__(self) -> Iterator[tuple[list[float], float, int]]:
        """Yield each detection's box, confidence and class as Python values."""
        return zip(self.xyxy.tolist(), self.confidence.tolist(), self.class_id.tolist(), strict=True)

    def __getitem__(self, key: int | slice | ArrayLike) -> "Detections":
        """Select by index, slice, Boolean mask or indices. The result is a copy, and always a `Detections`."""
        return self.keep_indices(np.atleast_1d(np.arange(len(self))[cast(Any, key)]))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name!r}" for name, count in Counter(self.class_names).most_common())
        return f"Detections({self.task}: {counts or 'none'})"

    @property
    def class_names(self) -> list[str]:
        """The name of each detection's class."""
        return list(map(self.get_name, self.class_id.tolist()))

    def get_name(self, class_id: int) -> str:
        return self.names[class_id] if self.names else str(class_id)

    def keep_indices(self, indices: Ints) -> "Detections":
        arrays: dict[str, Any] = {
            name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, masks=tuple(self.masks[index] for index in indices) if self.masks else (), **arrays)

    def keep_first(self, count: int) -> "Detections":
        """Return the `count` most confident detections."""
        return self[:count]

    def to_json(self) -> str:
        """Return the list that a record of `yolo-run --json` has."""
        (entries,) = TASKS[self.task].make_record(self, self.get_name).values()
        return json.dumps(entries, ensure_ascii=False)

    def plot(
        self, image: Image, *, hide_labels: bool = False, hide_conf: bool = False, line_thickness: int | None = None
    ) -> Image:
        """Return a copy of the BGR `image` with the detections drawn on it."""
        annotated_image, style = np.array(image, order="C"), DrawingStyle(hide_labels, hide_conf, line_thickness)
        TASKS[self.task].draw_detections(annotated_image, self, self.get_name, style)
        return annotated_image

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`. Its `data` has the class names, and any keypoints or rotated corners."""
        supervision = import_extra("supervision", "to_supervision()")
        data: dict[str, Any] = {"class_name": np.array(self.class_names, str)}
        if self.keypoints is not None:
            data["keypoints"] = self.keypoints
        if self.xywhr is not None:
            data["xyxyxyxy"] = to_polygons(self.xywhr)
        masks = np.array([mask.array() for mask in self.masks]) if self.masks else None
        return supervision.Detections(self.xyxy, masks, self.confidence, self.class_id, self.track_id, data)


def concatenate_detections(parts: Sequence[Detections]) -> Detections:
    """Join at least one result of one model, without sorting."""
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], masks=tuple(mask for part in parts for mask in part.masks), **arrays)
