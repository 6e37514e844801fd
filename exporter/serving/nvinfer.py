"""Simulate the preprocessing and postprocessing of DeepStream's nvinfer and DeepStream-Yolo's parser."""

import configparser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import cv2
import msgspec
import numpy as np

from exporter.core.boxes import Floats, Image, Size
from exporter.core.candidates import Candidates
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds, apply_nms
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS, Nms, OutputSpec
from exporter.data.text import read_text
from exporter.errors import InputError

_MAX_FILE_BYTES = 16 << 20
_PROPERTY, _ALL_CLASSES = "property", "class-attrs-all"
_IGNORED_KEYS = {
    *("batch-size", "custom-lib-path", "engine-create-func-name", "gie-unique-id", "gpu-id", "interval"),
    *("model-engine-file", "network-mode", "output-tensor-meta", "strongly-typed", "workspace-size"),
    *("bg-color", "border-color"),
}
"""Keys that do not affect the simulation. Any other unknown key is rejected, as it might change the detections."""
_NO_LIMIT = 1_000_000

Flag = Literal[0, 1]
ClusterMode = Literal[2, 4]
_NMS_MODE: ClusterMode = 2
_NO_CLUSTERING_MODE: ClusterMode = 4


def get_cluster_mode(spec: OutputSpec) -> ClusterMode:
    return _NMS_MODE if spec.suppression == "greedy" else _NO_CLUSTERING_MODE


class FrameTransform(msgspec.Struct, frozen=True, rename="kebab"):
    """The config keys for preprocessing a frame and restoring its boxes, with nvinfer's defaults."""

    net_scale_factor: float = 1
    model_color_format: Flag = 0
    """0 is RGB, 1 is BGR."""
    maintain_aspect_ratio: Flag = 0
    symmetric_padding: Flag = 0
    scaling_filter: Flag = 0
    """0 is nearest neighbor, 1 is bilinear."""
    crop_objects_to_roi_boundary: Flag = 0

    def detect_objects(
        self,
        network: Callable[[Floats], Floats],
        size: Size,
        image: Image,
        threshold_sets: Sequence[Thresholds],
        cluster_mode: ClusterMode = _NMS_MODE,
    ) -> list[Detections]:
        """Return the detections for each of `threshold_sets`. `network` maps one input tensor to its candidates."""
        tensor, offset, gain = self._preprocess_image(image, size)
        candidates = network(tensor)
        if cluster_mode == _NO_CLUSTERING_MODE:
            threshold_sets = [replace(thresholds, iou_thres=1) for thresholds in threshold_sets]
        detections = [_postprocess_candidates(candidates, size, thresholds) for thresholds in threshold_sets]
        return [self._restore_boxes(boxes, offset, gain, (image.shape[0], image.shape[1])) for boxes in detections]

    def _preprocess_image(self, image: Image, size: Size) -> tuple[Floats, Floats, Floats]:
        """Return the input tensor, and the offset and gain of the image in it.

        An odd last row or column is cropped, the scaled size is rounded down, and the padding is black.
        """
        height, width = (max(1, side // 2 * 2) for side in image.shape[:2])
        rows, columns = size
        if self.maintain_aspect_ratio and size[1] * height <= size[0] * width:
            rows = max(1, size[1] * height // width)
        elif self.maintain_aspect_ratio:
            columns = max(1, size[0] * width // height)
        top, left = ((size[0] - rows) // 2, (size[1] - columns) // 2) if self.symmetric_padding else (0, 0)
        interpolation = cv2.INTER_LINEAR if self.scaling_filter else cv2.INTER_NEAREST
        canvas = np.zeros((*size, 3), np.float32)
        canvas[top : top + rows, left : left + columns] = cv2.resize(
            image[:height, :width], (columns, rows), interpolation=interpolation
        )
        planes = canvas.transpose(2, 0, 1)[:: 1 if self.model_color_format else -1]
        tensor = np.ascontiguousarray(planes * np.float32(self.net_scale_factor))
        return tensor, np.array([left, top], np.float32), np.array([columns / width, rows / height], np.float32)

    def _restore_boxes(self, detections: Detections, offset: Floats, gain: Floats, source_size: Size) -> Detections:
        """Convert boxes to source pixels. One that starts above or left of the frame is shifted and keeps its size."""
        start = np.maximum((detections.xyxy[:, :2] - offset) / gain, 0)
        end = start + (detections.xyxy[:, 2:] - detections.xyxy[:, :2]) / gain
        if self.crop_objects_to_roi_boundary:
            return replace(
                detections, xyxy=np.hstack([start, end]).clip(max=np.array(source_size[::-1] * 2, np.float32))
            )
        return replace(detections, xyxy=np.hstack([start, end])).keep_indices(
            np.flatnonzero(end[:, 1] <= source_size[0])
        )


RECOMMENDED_TRANSFORM = FrameTransform(
    net_scale_factor=1 / 255,
    maintain_aspect_ratio=1,
    symmetric_padding=1,
    scaling_filter=1,
    crop_objects_to_roi_boundary=1,
)


class _ConfigKeys(FrameTransform, frozen=True, kw_only=True, forbid_unknown_fields=True):
    onnx_file: str
    labelfile_path: str
    num_detected_classes: int
    parse_bbox_func_name: Literal["NvDsInferParseYolo", "NvDsInferParseYoloCuda"]
    cluster_mode: ClusterMode
    network_type: Literal[0] = 0
    process_mode: Literal[1] = 1
    pre_cluster_threshold: float = 0.2
    nms_iou_threshold: float = 0.3
    topk: int = -1


@dataclass(frozen=True)
class Config:
    frame_transform: FrameTransform
    onnx_path: Path
    labels: tuple[str, ...]
    num_classes: int
    nms: Nms
    cluster_mode: ClusterMode


def read_config(path: Path) -> Config:
    parser = configparser.ConfigParser(interpolation=None, strict=False, delimiters="=", comment_prefixes="#")
    try:
        parser.read_string(read_text(path, _MAX_FILE_BYTES), str(path))
        if unknown_groups := set(parser.sections()) - {_PROPERTY, _ALL_CLASSES}:
            raise InputError(f"{path}: the group [{min(unknown_groups)}] cannot be simulated")
        values = {key: value for group in parser.values() for key, value in group.items() if key not in _IGNORED_KEYS}
        keys = msgspec.convert(values, _ConfigKeys, strict=False)
        lines = read_text(path.parent / keys.labelfile_path, _MAX_FILE_BYTES).split("\n")
    except configparser.Error as error:
        raise InputError(f"{path}: not an nvinfer config ({error})") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{path} cannot be simulated: {error}") from error
    nms = Nms(keys.pre_cluster_threshold, keys.nms_iou_threshold, _NO_LIMIT if keys.topk < 0 else keys.topk)
    labels = tuple(line.partition(";")[0] for line in lines if line)
    return Config(keys, path.parent / keys.onnx_file, labels, keys.num_detected_classes, nms, keys.cluster_mode)


def _postprocess_candidates(candidates: Floats, size: Size, thresholds: Thresholds) -> Detections:
    """Clip boxes to the input size and drop those under one pixel, as the parser does. Then apply NMS."""
    corners, confidence, class_id = candidates[:, BOX_COLUMNS], *candidates[:, SCORE_COLUMNS].T
    corners = corners.clip(0, np.array(size[::-1] * 2, np.float32))
    (indices,) = np.nonzero((confidence > thresholds.conf_thres) & (corners[:, 2:] - corners[:, :2] >= 1).all(axis=1))
    indices = indices[np.argsort(-confidence[indices], kind="stable")]
    parsed = Candidates(corners[indices], confidence[indices], class_id[indices].astype(np.int64), indices)
    return parsed[apply_nms(parsed, thresholds)].to_detections()
