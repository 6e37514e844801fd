"""Drawing keypoints, and for COCO's 17 the skeleton that connects them."""

import cv2

from exporter.core.boxes import Floats, Image
from exporter.core.keypoints import COCO_KEYPOINT_COUNT
from exporter.tasks.drawing import get_class_color

_MIN_SCORE = 0.5
_COCO_SKELETON = (
    *((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
    *((5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12)),
    *((11, 12), (11, 13), (13, 15), (12, 14), (14, 16)),
)


def draw_keypoints(image: Image, keypoints: Floats, line_width: int) -> None:
    """Draw on `image` in place. A keypoint whose score is under one half is left out."""
    skeleton = _COCO_SKELETON if keypoints.shape[1] == COCO_KEYPOINT_COUNT else ()
    for object_keypoints in keypoints[::-1].tolist():
        points = {
            index: (round(x), round(y))
            for index, (x, y, *score) in enumerate(object_keypoints)
            if min(score, default=1) >= _MIN_SCORE
        }
        for start, end in skeleton:
            if start in points and end in points:
                cv2.line(image, points[start], points[end], get_class_color(end), line_width, cv2.LINE_AA)
        for index, point in points.items():
            cv2.circle(image, point, line_width + 1, get_class_color(index), cv2.FILLED, cv2.LINE_AA)
