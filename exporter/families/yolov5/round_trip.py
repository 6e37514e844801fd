"""The target round trip: encodes labels as training targets and logits, and decodes them with a graph's own nodes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats, Ints, Size
from exporter.errors import ExporterError
from exporter.evaluation.round_trip import (
    MAX_LABELS_PER_SLOT,
    check_round_trip_errors,
    count_earlier_duplicates,
)
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.graph.core import Graph, get_dims
from exporter.graph.decode_isolation import find_last_convolutions, isolate_decode, skip_fp32_cast
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.geometry import trace_geometry
from exporter.graph.session import Session
from exporter.training.targets import build_targets, encode, output_rows

_LABEL_CENTERS = (
    (0, 0),
    (1, 0),
    (0, 1),
    (1, 1),
    (0.37, 0.001),
    (0.999, 0.61),
    (0.002, 0.43),
    (0.71, 0.998),
    (0.29, 0.53),
)
_SIZE_FACTORS = (0.3, 1, 3.7)


@dataclass(frozen=True, eq=False)
class RoundTripResult:
    """One entry per assigned slot. Rows are cx, cy, w, h in pixels, then the scores."""

    level: Ints
    expected: Floats
    actual: Floats

    @property
    def max_box_error(self) -> float:
        return float(np.abs(self.actual - self.expected)[:, :4].max(initial=0))

    @property
    def max_score_error(self) -> float:
        return float(np.abs(self.actual - self.expected)[:, 4:].max(initial=0))


def make_synthetic_labels(head: Yolov5Head, size: Size) -> Tensor:
    """Return labels for every anchor: in each corner, on each border and inside, at three sizes per axis."""
    shapes = list(product(_SIZE_FACTORS, _SIZE_FACTORS))
    return torch.tensor(
        [
            [0, 0, x, y, width * shapes[index][0] / size[1], height * shapes[index][1] / size[0]]
            for anchors in head.anchors
            for width, height in anchors
            for index, (x, y) in enumerate(_LABEL_CENTERS)
        ],
        dtype=torch.float64,
    )


class RoundTripRunner:
    """Runs batches of labels through a graph's decode. FP16 in it is rounded as on a GPU.

    The decode treats each slot by itself, so a slot is tested with its first `MAX_LABELS_PER_SLOT` labels only. That
    bounds the number of runs, however many labels share a slot.
    """

    def __init__(self, graph: Graph, head: Yolov5Head, size: Size) -> None:
        self._graph, self._head, self._size = graph, head, size
        self._inputs = _find_level_logits(graph, head) or []
        self._batch_size = get_dims(graph.inputs[0])[0] or 2
        self._label_counts = np.zeros(sum(head.count_level_rows(size)), np.int64)

    @cached_property
    def _session(self) -> Session:
        decode = isolate_decode(simulate_fp16(self._graph), self._inputs, self._batch_size, self._size)
        return Session(decode.serialize_model())

    def run_labels(self, labels: Tensor) -> RoundTripResult | None:
        """Return None if the graph's decode cannot be run apart from its network."""
        if not self._inputs:
            return None
        head, size, labels = self._head, self._size, labels.double()
        levels = build_targets(labels, head, size)
        rows = torch.cat(output_rows(levels, head, size)).numpy()
        occurrences = count_earlier_duplicates(rows)
        selected = self._label_counts[rows] + occurrences < MAX_LABELS_PER_SLOT
        rows, occurrences = rows[selected], occurrences[selected]
        np.add.at(self._label_counts, rows, 1)
        level = np.repeat(np.arange(len(levels)), [len(targets) for targets in levels])[selected]
        label, anchor, gj, gi = (
            torch.cat([getattr(targets, name) for targets in levels]).numpy()[selected]
            for name in ("label", "anchor", "gj", "gi")
        )
        scores = np.random.default_rng(0).random((len(rows), head.row_length - OBJECTNESS), np.float32) * 8 - 4
        logits = np.hstack([torch.cat([encode(targets) for targets in levels]).float().numpy()[selected], scores])
        expected = np.hstack([(labels[label, 2:].numpy() * (size[::-1] * 2)).astype(np.float32), sigmoid(scores)])
        expected[:, head.first_mask_column :] = logits[:, head.first_mask_column :]

        # Labels that share a slot are distributed over the images of the batch, and then over further runs.
        batch = self._batch_size
        run_indices, image = np.divmod(occurrences, batch)
        logit_maps = [
            np.zeros((batch, head.num_anchors, head.row_length, *grid), np.float32)
            for grid in head.get_grid_sizes(size)
        ]
        feeds = {
            name: values.reshape(batch, -1, *values.shape[3:])
            for name, values in zip(self._inputs, logit_maps, strict=True)
        }
        actual = np.empty_like(expected)
        try:
            for run_index in range(run_indices.max(initial=-1) + 1):
                in_run = run_indices == run_index
                for index, values in enumerate(logit_maps):
                    in_level = in_run & (level == index)
                    values[image[in_level], anchor[in_level], :, gj[in_level], gi[in_level]] = logits[in_level]
                (output,) = self._session(feeds)
                actual[in_run] = output[image[in_run], rows[in_run]]
        except (ExporterError, IndexError, ValueError):  # the decode has other inputs or other output shapes
            return None
        return RoundTripResult(level, expected, actual)


def _find_level_logits(graph: Graph, head: Yolov5Head) -> list[str] | None:
    """Return each level's logit tensor, identified by stride, since the graph's concatenation order is under test."""
    geometry, convs = trace_geometry(graph), [conv.output[0] for conv in find_last_convolutions(graph)]
    by_stride = {geometry[name].stride: name for name in convs}
    if len(convs) != len(head.strides):
        return None
    names = [by_stride[stride] for stride in head.strides] if set(by_stride) == set(head.strides) else convs
    return [skip_fp32_cast(graph, name) for name in names]


def measure_round_trip(graph: Graph, head: Yolov5Head, size: Size) -> float:
    result = RoundTripRunner(graph, head, size).run_labels(make_synthetic_labels(head, size))
    return check_round_trip_errors((result.max_box_error, result.max_score_error) if result else None)
