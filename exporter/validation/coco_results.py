"""Detections in COCO's results format."""

from pathlib import Path

import msgspec

from exporter.core.detections import Detections
from exporter.core.task import Task
from exporter.data.dataset import Dataset

_COCO_CATEGORY_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class CocoEncoder:
    """Uses the ids of the dataset's COCO JSON. Otherwise an image's id is its file's stem, as a number if it is one.

    A category's id is then the class id, or the official one for COCO's own 80 classes.
    """

    def __init__(self, dataset: Dataset, task: Task) -> None:
        self._task, self._image_ids, names = task, dataset.coco_ids.images, dataset.names
        is_coco = (len(names), names[0], names[-1]) == (len(_COCO_CATEGORY_IDS), "person", "toothbrush")
        default_ids = _COCO_CATEGORY_IDS if is_coco else range(len(names))
        self._category_ids = list(map(dataset.coco_ids.categories.get, names, default_ids))

    def encode_image(self, image: Path, detections: Detections) -> bytes:
        """Return the entries of one image, separated by commas."""
        image_id = self._image_ids.get(image, int(image.stem) if image.stem.isdecimal() else image.stem)
        entries = [
            {
                "image_id": image_id if isinstance(image_id, int) else image_id.encode(errors="replace").decode(),
                "category_id": self._category_ids[class_id],
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(confidence, 6),
                **fields,
            }
            for ((x1, y1, x2, y2), confidence, class_id), fields in zip(
                detections, self._task.make_coco_fields(detections), strict=True
            )
        ]
        return msgspec.json.encode(entries)[1:-1]


def join_results(images: list[bytes]) -> bytes:
    """Return the file for the results of `CocoEncoder.encode_image`."""
    return b"[" + b",".join(filter(None, images)) + b"]\n"
