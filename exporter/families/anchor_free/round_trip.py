"""The target round trip: encodes distances as bins, and decodes them with a graph's own nodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats, Ints, Size
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS
from exporter.errors import ExporterError
from exporter.evaluation.logits import to_logits
from exporter.evaluation.round_trip import check_round_trip_errors
from exporter.families.anchor_free.head import ANGLE_SHIFT, SIDE_COUNT, AnchorFreeHead, convert_to_boxes
from exporter.families.anchor_free.head_probe import find_logits
from exporter.families.anchor_free.loss import encode_distances
from exporter.graph.core import Graph, get_dims
from exporter.graph.decode_isolation import isolate_decode, skip_fp32_cast
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.qdq import QUANTIZE
from exporter.graph.session import Session

_MIN_PROBABILITY = 1e-12
_SYNTHETIC_DISTANCE_RANGE = (-1, 17)
"""Beyond both ends of 16 bins, so that the first and the last bin are reached."""


@dataclass(frozen=True, eq=False)
class RoundTripResult:
    """One entry per tested row. Rows are cx, cy, w, h in pixels, then the scores."""

    row_index: Ints
    distances: Floats
    """As they were encoded, in units of the stride."""
    expected: Floats
    actual: Floats
    extra_values: Floats
    """As they were encoded. It has no columns for a detector."""
    expected_extras: Floats
    actual_extras: Floats

    @property
    def max_extra_error(self) -> float:
        return float(np.abs(self.actual_extras - self.expected_extras).max(initial=0))


class RoundTripRunner:
    """Runs targets through a graph's decode. FP16 in it is rounded as on a GPU."""

    def __init__(self, decode: Graph, head: AnchorFreeHead, size: Size, batch_size: int) -> None:
        self._head, self._size, self._batch_size = head, size, batch_size
        self._inputs, self._session = [value.name for value in decode.inputs], Session(decode.serialize_model())
        self.is_quantized = any(node.op_type == QUANTIZE for node in decode.nodes)
        self.centers, self.strides = head.make_grid(size)
        random = np.random.default_rng(0)
        self._class_logits, self._extra_values = (
            random.random((len(self.centers), count), np.float32) * 8 - 4
            for count in (head.num_classes, head.extra_count)
        )

    def run_every_cell(self) -> RoundTripResult:
        """Give every row a target with random distances."""
        distances = np.random.default_rng(1).uniform(*_SYNTHETIC_DISTANCE_RANGE, (len(self.centers), SIDE_COUNT))
        return self.run_targets(np.arange(len(distances)), distances.astype(np.float32))

    def run_targets(self, row_index: Ints, distances: Floats, extras: Floats | None = None) -> RoundTripResult:
        """Run distinct rows with target `distances`, and target keypoints or angles, which default to random ones.

        Raises `ExporterError` if the decode cannot run them.
        """
        centers, strides, extra_values = self.centers[row_index], self.strides[row_index], self._extra_values.copy()
        if extras is None:
            extras = self._head.decode_extras(extra_values[row_index], centers, strides)
        else:
            extra_values[row_index] = _encode_extras(extras, centers, strides, self._head)
        head, logits = self._head, distances
        if head.bin_count > 1:
            probabilities = encode_distances(torch.from_numpy(distances), head.bin_count).numpy()
            distances = probabilities @ np.arange(head.bin_count, dtype=np.float32)
            logits = np.log(probabilities.clip(min=_MIN_PROBABILITY)).reshape(len(row_index), -1)
        box_logits = np.zeros((len(self.centers), SIDE_COUNT * head.bin_count), np.float32)
        box_logits[row_index] = logits
        branches = (rows for rows in (box_logits, self._class_logits, extra_values) if rows.size)
        maps = [level for rows in branches for level in self._split_levels(rows)]
        (output,) = self._session(dict(zip(self._inputs, maps, strict=True)))
        if output.shape != (self._batch_size, *head.get_output_shapes(self._size)[0]):
            raise ExporterError(f"the decode's output has shape {list(output.shape)}")
        boxes = convert_to_boxes(distances, centers, extras if head.task_name == "obb" else None) * strides
        expected = np.hstack([boxes, sigmoid(self._class_logits[row_index])])
        actual, actual_extras = np.hsplit(output[-1].T[row_index], [expected.shape[1]])
        return RoundTripResult(row_index, distances, expected, actual, extra_values[row_index], extras, actual_extras)

    def _split_levels(self, rows: Floats) -> Iterator[Floats]:
        """Yield each level of [rows, channels] as a batch of maps."""
        levels = np.split(rows, np.cumsum(self._head.count_level_rows(self._size))[:-1])
        for level, grid in zip(levels, self._head.get_grid_sizes(self._size), strict=True):
            yield np.broadcast_to(level.T.reshape(-1, *grid), (self._batch_size, rows.shape[1], *grid))


def _encode_extras(extras: Floats, centers: Floats, strides: Floats, head: AnchorFreeHead) -> Floats:
    """The inverse of `AnchorFreeHead.decode_extras`, for keypoints and angles."""
    if head.task_name == "obb":
        return extras if head.has_direct_extras else to_logits(extras / np.float32(np.pi) - np.float32(ANGLE_SHIFT))
    keypoints, (gain, shift) = extras.reshape(len(extras), -1, head.keypoint_dimension), head.keypoint_transform
    offsets = (keypoints[..., :2] / strides[..., None] - (centers + shift)[:, None]) / gain
    return np.concatenate([offsets, to_logits(keypoints[..., 2:])], axis=2).reshape(extras.shape)


def start_round_trip(graph: Graph, head: AnchorFreeHead, size: Size) -> tuple[RoundTripRunner, RoundTripResult] | None:
    """Return a runner and its result for every cell, or None if the decode cannot be run apart from the network."""
    graph_head = find_logits(graph)
    if graph_head is None or sorted(graph_head.head.strides) != sorted(head.strides):
        return None
    if len(graph_head.logits) != head.logit_tensor_count:
        return None
    # Each tensor is identified by its stride, since the graph's concatenation order is under test.
    strides, batch_size = graph_head.head.strides, get_dims(graph.inputs[0])[0] or 2
    logits = [
        skip_fp32_cast(graph, graph_head.logits[start + strides.index(stride)])
        for start in range(0, len(graph_head.logits), len(strides))
        for stride in head.strides
    ]
    try:
        runner = RoundTripRunner(isolate_decode(simulate_fp16(graph), logits, batch_size, size), head, size, batch_size)
        return runner, runner.run_every_cell()
    except ExporterError:
        return None


def measure_round_trip(graph: Graph, head: AnchorFreeHead, size: Size) -> float:
    if (started := start_round_trip(graph, head, size)) is None:
        return check_round_trip_errors(None)
    error = np.abs(started[1].actual - started[1].expected)
    position_error = float(np.maximum(error[:, BOX_COLUMNS].max(), started[1].max_extra_error))
    return check_round_trip_errors((position_error, float(error[:, SCORE_COLUMNS].max())))
