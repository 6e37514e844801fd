"""Drawing detections on an image."""

import colorsys
from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from exporter.core.boxes import Floats, Image
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle

_GOLDEN_RATIO = 0.618034


def draw_masks(image: Image, detections: Detections) -> None:
    """Blend each mask into `image` in place, the most confident on top."""
    for mask, class_id in reversed(list(zip(detections.masks, detections.class_id.tolist(), strict=True))):
        window, bits = mask.patch
        if bits.size:
            blend_matrix = np.column_stack([np.eye(3), get_class_color(class_id)]) / 2
            cv2.copyTo(cv2.transform(image[window], blend_matrix), bits.view(np.uint8), image[window])


def draw_boxes(
    image: Image,
    detections: Detections,
    get_name: Callable[[int], str],
    style: DrawingStyle,
    polygons: Floats | None = None,
) -> None:
    """Draw on `image` in place, the most confident detection on top. `polygons` replace the upright boxes."""
    height, width = image.shape[:2]
    line_width = style.get_line_width(image)
    for index, (box, _, class_id) in reversed(list(enumerate(detections))):
        left, top, right, bottom = map(round, box)
        color = get_class_color(class_id)
        if polygons is None:
            cv2.rectangle(image, (left, top), (right, bottom), color, line_width)
        else:
            cv2.polylines(image, [polygons[index].round().astype(np.int32)], True, color, line_width, cv2.LINE_AA)
        if style.hide_labels:
            continue
        label = _render_label(detections, index, get_name, style, line_width)[:height, :width]
        top = top - len(label) if top >= len(label) else min(top, height - len(label))
        left = max(0, min(left - line_width // 2, width - label.shape[1]))
        image[top : top + len(label), left : left + label.shape[1]] = label


def draw_classes(image: Image, top_classes: Detections, get_name: Callable[[int], str], style: DrawingStyle) -> None:
    """Draw a classifier's top classes in the top left corner of `image`, in place."""
    top = 0
    for index in range(0 if style.hide_labels else len(top_classes)):
        label = _render_label(top_classes, index, get_name, style, style.get_line_width(image))
        region = image[top : top + len(label), : label.shape[1]]
        region[:] = label[: len(region), : region.shape[1]]
        top += len(label)


def _render_label(
    detections: Detections, index: int, get_name: Callable[[int], str], style: DrawingStyle, line_width: int
) -> Image:
    """Each part is rendered on its own, so that it can be cached."""
    class_id, confidence = int(detections.class_id[index]), detections.confidence[index]
    texts = [get_name(class_id)] if style.hide_conf else [get_name(class_id), f"{confidence:.2f}"]
    if detections.track_id is not None:
        texts.insert(0, f"#{detections.track_id[index]}")
    return np.hstack([_render_text(text, get_class_color(class_id), max(10, 8 * line_width)) for text in texts])


@lru_cache(maxsize=1024)
def get_class_color(class_id: int) -> tuple[int, ...]:
    """Return a color that is light enough for black text and differs in hue from those of adjacent ids."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.3 + class_id * _GOLDEN_RATIO) % 1, 0.6, 1))


@lru_cache(maxsize=512)
def _render_text(text: str, color: tuple[int, ...], size: int) -> Image:
    font, margin = cv2.FontFace("sans"), size // 6
    width = cv2.getTextSize((0, 0), text, (0, 0), font, size)[2]
    patch = np.empty((size + 2 * margin, width + 2 * margin, 3), np.uint8)
    patch[:] = color
    cv2.putText(patch, text, (margin, size - margin // 2), (0, 0, 0), font, size)
    return patch
