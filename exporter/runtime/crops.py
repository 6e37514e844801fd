"""The image of each detection, and its path under the crops directory."""

import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from exporter.core.boxes import Image
from exporter.core.detections import Detections

_MAX_NAME_BYTES = 100


def make_crop_path(label_name: Path, class_name: str, index: int) -> Path:
    """Return CLASS/NAME-NUMBER.jpg, for the image whose labels are NAME.txt. CLASS is a safe directory name."""
    directory = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", class_name).encode(errors="replace")[:_MAX_NAME_BYTES]
    return Path(directory.decode(errors="ignore") or "_", label_name.with_name(f"{label_name.stem}-{index + 1}.jpg"))


def get_label_name(crop_path: Path) -> Path | None:
    """Return the `label_name` for which `make_crop_path` can give `crop_path`, if there is one."""
    match = re.fullmatch(r"(.+)-[1-9][0-9]*\.jpg", crop_path.name, re.DOTALL)
    return Path(*crop_path.parts[1:-1], f"{match[1]}.txt") if match and len(crop_path.parts) > 1 else None


def crop_detections(image: Image, detections: Detections) -> Iterator[Image]:
    """Yield each detection's pixels, at least one. A rotated box is turned upright."""
    if detections.xywhr is not None:
        for x, y, width, height, angle in detections.xywhr.tolist():
            size = np.clip(np.round([width, height]), 1, sum(image.shape[:2])).astype(int)
            matrix = cv2.getRotationMatrix2D((x - 0.5, y - 0.5), np.degrees(angle), 1)
            matrix[:, 2] += size / 2 - (x, y)
            yield np.asarray(cv2.warpAffine(image, matrix, size.tolist()))
        return
    starts = np.minimum(np.floor(detections.xyxy[:, :2]), np.array(image.shape[1::-1]) - 1).astype(int)
    ends = np.maximum(np.ceil(detections.xyxy[:, 2:]).astype(int), starts + 1)
    for (left, top), (right, bottom) in zip(starts.tolist(), ends.tolist(), strict=True):
        yield image[top:bottom, left:right]
