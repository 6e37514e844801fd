"""Each kernel's grid and arguments. Pointers are device addresses, and the caller performs the launch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trt_plugins.catalog import GATHER, LETTERBOX, LIST_CANDIDATES, SCORE, SUPPRESS, SUPPRESS_ROWS, Kernel

FRAME = np.dtype(
    [
        ("address", np.uint64),
        ("strides", np.int64, 3),
        ("source", np.int64, 2),
        ("resized", np.int64, 2),
        ("offset", np.int64, 2),
        ("scale", np.float64, 2),
    ]
)
"""A uint8 BGR frame of height x width x 3, and its place on the canvas. All zeros gives a canvas of padding."""

Pair = tuple[int, int]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: tuple[int, ...]


NO_COLUMN = 0
"""Column 0 is always cx, and kernel arguments are unsigned."""


class RowLayout(NamedTuple):
    """How a network's output is indexed. Strides are in elements, and a row's first four columns are cx, cy, w, h."""

    row_count: int
    image_stride: int
    row_stride: int
    column_stride: int
    objectness_column: int
    """Or `NO_COLUMN`."""
    first_class_column: int
    class_count: int

    @property
    def column_count(self) -> int:
        return self.image_stride // self.row_count


class CandidateBuffers(NamedTuple):
    """Between the two NMS kernels: corners, float32 [batch, rows, 4], then three 32-bit arrays of [batch, rows]."""

    boxes: int
    confidence: int
    class_id: int
    queue: int


class DetectionBuffers(NamedTuple):
    """int32 [batch, 1], float32 [batch, max_det, 4], float32 [batch, max_det] and int32 [batch, max_det]."""

    num_dets: int
    det_boxes: int
    det_scores: int
    det_classes: int


class RowSelection(NamedTuple):
    """Up to `capacity` rows of each image. The buffers are int32 [batch] and int32 [batch, capacity]."""

    capacity: int
    counts: int
    row_indices: int


def make_frame_record(
    address: int, strides: tuple[int, ...], source: Pair, resized: Pair, offset: Pair
) -> tuple[object, ...]:
    """Return one `FRAME`. Pairs are height then width, and strides are in bytes."""
    scale = [
        1 / (resized_length / source_length) for source_length, resized_length in zip(source, resized, strict=True)
    ]  # rounded twice, as in OpenCV
    return address, strides, source, resized, offset, scale


def make_letterbox_launch(frames: int, batch: int, size: Pair, pad_value: int, tensor: int, dtype: str) -> Launch:
    kernel = LETTERBOX[dtype]
    grid = (-(-size[1] // kernel.constants["COLUMNS"]), -(-size[0] // kernel.constants["ROWS"]), batch)
    return Launch(kernel, grid, (frames, *size, pad_value, tensor))


def make_score_launch(
    rows: int,
    batch: int,
    dtype: str,
    layout: RowLayout,
    class_mask: int,
    conf_thres: float,
    outputs: CandidateBuffers,
) -> Launch:
    kernel, arguments = SCORE[dtype], (rows, class_mask, *layout, _to_float_bits(conf_thres), *outputs[:3])
    return Launch(kernel, (-(-layout.row_count // kernel.constants["TILE"]), batch, 1), arguments)


def make_nms_launch(
    candidates: CandidateBuffers,
    batch: int,
    rows: int,
    max_det: int,
    iou_thres: float,
    agnostic: bool,
    outputs: DetectionBuffers,
    *,
    writes_rows: bool = False,
) -> Launch:
    """With `writes_rows`, `outputs.det_classes` receives the kept rows' indices."""
    kernel, scalars = SUPPRESS_ROWS if writes_rows else SUPPRESS, pack_nms_settings(max_det, iou_thres, agnostic)
    return Launch(kernel, (batch, 1, 1), (*candidates[:3], rows, *scalars, *outputs, candidates.queue))


def make_list_launch(candidates: CandidateBuffers, batch: int, selection: RowSelection) -> Launch:
    """Select every candidate. `selection.capacity` must be the number of rows."""
    return Launch(LIST_CANDIDATES, (batch, 1, 1), (candidates.confidence, *selection))


def make_gather_launch(
    rows: int, batch: int, dtype: str, layout: RowLayout, selection: RowSelection, gathered: int
) -> Launch:
    """`gathered` is float32 [batch, selection.capacity, layout.column_count]."""
    kernel, strides = GATHER[dtype], (layout.image_stride, layout.row_stride, layout.column_stride)
    grid = (
        -(-selection.capacity // kernel.constants["SLOTS"]),
        -(-layout.column_count // kernel.constants["COLUMNS"]),
        batch,
    )
    return Launch(kernel, grid, (rows, *strides, layout.column_count, *selection, gathered))


def pack_nms_settings(max_det: int, iou_thres: float, agnostic: bool) -> tuple[int, int, int]:
    return max_det, _to_float_bits(iou_thres), int(agnostic)


def _to_float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))
