"""From a network's outputs to detections on the host: the NMS kernels, unless the network has its own, and the copy."""

import itertools
from collections.abc import Sequence

import numpy as np

from exporter.core.boxes import Size
from exporter.core.built_in_nms import unpack_nms_outputs
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.runtime.gpu.cuda import Memory, Stream
from exporter.runtime.gpu.network import Tensor
from trt_plugins import launches
from trt_plugins.launches import NO_COLUMN, CandidateBuffers, DetectionBuffers, Launch, RowLayout

StageResult = Detections | ImageOutput | int
"""One image's boxes on the canvas, or the rows that remain for the host to postprocess, or a negative `num_dets`."""


def get_row_layout(spec: OutputSpec, shape: tuple[int, ...]) -> RowLayout:
    """Describe an output of `shape`, which has dense rows, for the score kernel."""
    row_count, column_count = shape[1:] if spec.axis_order == "rows_first" else shape[:0:-1]
    strides = (column_count, 1) if spec.axis_order == "rows_first" else (1, row_count)
    objectness_column, first_class_column = spec.objectness_column or NO_COLUMN, spec.first_class_column
    if spec.score_rule == "objectness":  # the objectness is the only class's score
        objectness_column, first_class_column = NO_COLUMN, objectness_column
    class_count = spec.count_classes(column_count)
    return RowLayout(row_count, row_count * column_count, *strides, objectness_column, first_class_column, class_count)


class NmsStage:
    """For a detector with dense rows or with the four outputs of built-in NMS."""

    def __init__(self, stream: Stream, spec: OutputSpec) -> None:
        self._stream, self._spec = stream, spec
        self._class_mask, self._candidates, self._detections = (Memory(stream.device) for _ in range(3))
        self._pinned = Memory(stream.device, pinned=True)
        self._launches: list[Launch] = []
        self._copies: list[tuple[int, int, int]] = []
        self._starts: list[int] = []

    def bind_outputs(self, outputs: Sequence[Tensor], thresholds: Thresholds) -> None:
        """Prepare the launches and copies for `outputs`, which `Execution.bind_shape` returned."""
        batch = outputs[0].shape[0]
        if len(outputs) > 1:
            sizes = self._arrange_fields(batch, outputs[1].shape[1])
            pinned, fields = self._pinned.reserve_bytes(sum(sizes)), zip(self._starts, outputs, sizes, strict=False)
            self._copies = [(pinned + start, tensor.address, size) for start, tensor, size in fields]
            return
        layout, candidates = self._bind_score_kernel(outputs[0], thresholds)
        buffers = self._bind_nms_kernel(candidates, batch, layout.row_count, thresholds)
        self._copies = [(self._pinned.reserve_bytes(self._starts[-1]), buffers.num_dets, self._starts[-1])]

    @property
    def has_kernels(self) -> bool:
        return bool(self._launches)

    def enqueue_nms(self) -> None:
        for launch in self._launches:
            self._stream.launch_kernel(launch)

    def enqueue_download(self) -> None:
        for copy in self._copies:
            self._stream.copy_memory(*copy)

    def read_results(self, image_count: int, size: Size) -> Sequence[StageResult]:
        """Synchronize the stream first. `size` is that of the input."""
        block = self._pinned.to_array()
        counts, boxes, scores, classes = (block[start:stop] for start, stop in itertools.pairwise(self._starts))
        batch = len(counts) // 4
        return unpack_nms_outputs(
            counts.view(np.int32)[:image_count],
            boxes.view(np.float32).reshape(batch, -1, 4),
            scores.view(np.float32).reshape(batch, -1),
            classes.view(np.int32).reshape(batch, -1),
        )

    def _arrange_fields(self, batch: int, max_det: int) -> list[int]:
        """Set the offsets of `DetectionBuffers` in one block, and return their sizes."""
        sizes = [4 * batch * count for count in (1, 4 * max_det, max_det, max_det)]
        self._starts = [0, *itertools.accumulate(sizes)]
        return sizes

    def _bind_score_kernel(self, output: Tensor, thresholds: Thresholds) -> tuple[RowLayout, CandidateBuffers]:
        batch, layout = output.shape[0], get_row_layout(self._spec, output.shape)
        class_mask, plane = (
            self._upload_class_mask(layout.class_count, thresholds.classes),
            4 * batch * layout.row_count,
        )
        base = self._candidates.reserve_bytes(7 * plane)
        candidates = CandidateBuffers(*(base + planes * plane for planes in (0, 4, 5, 6)))
        self._launches = [
            launches.make_score_launch(
                output.address, batch, output.dtype, layout, class_mask, thresholds.conf_thres, candidates
            )
        ]
        return layout, candidates

    def _bind_nms_kernel(
        self, candidates: CandidateBuffers, batch: int, rows: int, thresholds: Thresholds, *, writes_rows: bool = False
    ) -> DetectionBuffers:
        max_det = min(thresholds.max_det, rows)
        address = self._detections.reserve_bytes(sum(self._arrange_fields(batch, max_det)))
        buffers = DetectionBuffers(*(address + start for start in self._starts[:-1]))
        settings = max_det, thresholds.iou_thres, thresholds.agnostic_nms
        self._launches.append(
            launches.make_nms_launch(candidates, batch, rows, *settings, buffers, writes_rows=writes_rows)
        )
        return buffers

    def _upload_class_mask(self, num_classes: int, classes: tuple[int, ...] | None) -> int:
        source, target = self._pinned.reserve_bytes(num_classes), self._class_mask.reserve_bytes(num_classes)
        self._pinned.to_array()[:num_classes] = True if classes is None else np.isin(np.arange(num_classes), classes)
        self._stream.copy_memory(target, source, num_classes)
        self._stream.synchronize_stream()
        return target
