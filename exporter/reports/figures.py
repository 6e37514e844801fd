"""Plots and annotated images, as data URLs."""

import base64
import io
import warnings
from collections.abc import Sequence

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from exporter.core.boxes import Image
from exporter.core.detections import Detections
from exporter.data.labels import Sample, to_pixels

_THUMBNAIL_SIZE = 520


def render_detections(image: Image, detections: Detections, names: Sequence[str], *, hide_conf: bool = False) -> str:
    """Draw the boxes on a thumbnail."""
    scale = _THUMBNAIL_SIZE / max(image.shape)
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    resized = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
    boxes = Detections(detections.xyxy * scale, detections.confidence, detections.class_id, names=tuple(names))
    resized = boxes.plot(resized, hide_conf=hide_conf)
    return _to_data_url("image/jpeg", cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes())


def render_labels(image: Image, sample: Sample, names: Sequence[str]) -> str:
    boxes, class_ids = to_pixels(sample.labels, (image.shape[0], image.shape[1])), sample.labels[:, 0].astype(np.int64)
    return render_detections(
        image, Detections(boxes, np.ones(len(boxes), np.float32), class_ids), names, hide_conf=True
    )


def encode_figure(figure: Figure) -> str:
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure.savefig(file, format="svg", metadata={"Date": None})
    return _to_data_url("image/svg+xml", file.getvalue())


def _to_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
