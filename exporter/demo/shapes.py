"""Seeded synthetic images of discs, boxes and triangles, with exact labels."""

import cv2
import numpy as np
from numpy.random import Generator

from exporter.core.boxes import Floats, Image, compute_iou, to_centers

NAMES = ("disc", "box", "triangle")
_MAX_SIZE = 160


def draw_scene(seed: int) -> tuple[Image, Floats]:
    """Return an image and its labels, as rows of class and normalized cx, cy, w, h."""
    rng = np.random.default_rng(seed)
    height, width = rng.permutation([_MAX_SIZE, int(rng.integers(_MAX_SIZE * 3 // 4, _MAX_SIZE + 1))]).tolist()
    background = (rng.integers(40, 180, 3) + rng.integers(0, 40, (4, 4, 3))).astype(np.uint8)
    image = np.asarray(cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC), np.uint8)
    for _ in range(rng.integers(4)):
        start, end = rng.integers(0, _MAX_SIZE, (2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(0, 256, 3).tolist(), 1, cv2.LINE_AA)
    boxes: Floats = np.zeros((0, 4), np.float32)
    class_ids = []
    for _ in range(rng.integers(2, 8)):
        size = (np.exp(rng.uniform(np.log(16), np.log(80))) * rng.uniform(0.75, 1.25, 2)).astype(int)
        corner = rng.integers(0, np.array([width, height]) - size)
        box = np.array([[*corner, *(corner + size)]], np.float32)
        if not compute_iou(box, boxes).any():
            boxes = np.vstack([boxes, box])
            class_ids.append(int(rng.integers(len(NAMES))))
            _draw_shape(image, class_ids[-1], box[0].astype(int).tolist(), rng)
    noisy = (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)
    return noisy, np.column_stack([class_ids, to_centers(boxes) / np.array([width, height] * 2)]).astype(np.float32)


def _draw_shape(image: Image, class_id: int, box: list[int], rng: Generator) -> None:
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    color = rng.integers(0, 256, 3)
    while np.abs(color - image[(top + bottom) // 2, (left + right) // 2]).max() < 70:
        color = rng.integers(0, 256, 3)
    if NAMES[class_id] == "disc":
        ellipse = ((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), 0
        cv2.ellipse(image, ellipse, color.tolist(), cv2.FILLED, cv2.LINE_AA)
    elif NAMES[class_id] == "box":
        cv2.rectangle(image, (left, top), (right, bottom), color.tolist(), cv2.FILLED)
    else:
        corners = np.array([[left, bottom], [right, bottom], [rng.integers(left, right), top]])
        cv2.fillConvexPoly(image, corners, color.tolist(), cv2.LINE_AA)
