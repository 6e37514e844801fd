"""Stages that download an image's selected rows, which the host postprocesses as its task requires."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.runtime.gpu.cuda import Memory, Stream
from exporter.runtime.gpu.network import Tensor
from exporter.runtime.gpu.nms_stage import NmsStage, StageResult
from exporter.runtime.interfaces import Model
from trt_plugins import launches
from trt_plugins.launches import RowSelection


def get_stage_type(network: Model, thresholds: Thresholds) -> type[NmsStage]:
    spec = network.output_spec
    if spec.suppression == "built_in":
        return FinalRowsStage
    return NmsStage if network.nms or (spec.is_plain_detector and not thresholds.multi_label) else GatherStage


class _RowStage(NmsStage):
    _outputs: Sequence[Tensor] = ()

    def _make_output(self, rows: Floats, image: int, size: Size) -> ImageOutput:
        """Add any feature map, which is downloaded only for an image that has rows."""
        outputs = [rows, *(self._read_feature_map(tensor, image, len(rows)) for tensor in self._outputs[1:])]
        return replace(self._spec, axis_order="rows_first").read_image_output(outputs, size)

    def _read_feature_map(self, tensor: Tensor, image: int, row_count: int) -> Floats:
        return tensor.read_image(self._stream, image) if row_count else np.zeros(tensor.shape[1:], np.float32)


class FinalRowsStage(_RowStage):
    """For a network whose first output is rows of detections."""

    def bind_outputs(self, outputs: Sequence[Tensor], thresholds: Thresholds) -> None:
        self._outputs, size = outputs, outputs[0].nbytes
        self._copies = [(self._pinned.reserve_bytes(size), outputs[0].address, size)]

    def read_results(self, image_count: int, size: Size) -> Sequence[StageResult]:
        tensor = self._outputs[0]
        images = self._pinned.to_array()[: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)[:image_count]
        return [self._make_output(rows, image, size) for image, rows in enumerate(images.astype(np.float32))]


class GatherStage(_RowStage):
    """Gathers the rows that the NMS kernel keeps, or every candidate if that kernel does not apply."""

    def __init__(self, stream: Stream, spec: OutputSpec) -> None:
        super().__init__(stream, spec)
        self._gathered, self._gathered_tensor = Memory(stream.device), Tensor(0, (), "")

    def bind_outputs(self, outputs: Sequence[Tensor], thresholds: Thresholds) -> None:
        self._outputs, output, batch = outputs, outputs[0], outputs[0].shape[0]
        if self._spec.suppression == "greedy" and not thresholds.multi_label:
            layout, candidates = self._bind_score_kernel(output, thresholds)
            buffers = self._bind_nms_kernel(candidates, batch, layout.row_count, thresholds, writes_rows=True)
            selection = RowSelection(min(thresholds.max_det, layout.row_count), buffers.num_dets, buffers.det_classes)
        else:  # a class other than a row's best may be selected, so the host filters by class
            layout, candidates = self._bind_score_kernel(output, replace(thresholds, classes=None))
            selection = RowSelection(layout.row_count, self._detections.reserve_bytes(4 * batch), candidates.queue)
            self._launches.append(launches.make_list_launch(candidates, batch, selection))
        tensor = Tensor(0, (batch, selection.capacity, layout.column_count), "float32")
        self._gathered_tensor = replace(tensor, address=self._gathered.reserve_bytes(tensor.nbytes))
        self._launches.append(
            launches.make_gather_launch(output.address, batch, output.dtype, layout, selection, self._gathered.address)
        )
        self._copies = [(self._pinned.reserve_bytes(4 * batch), selection.counts, 4 * batch)]

    def read_results(self, image_count: int, size: Size) -> Sequence[StageResult]:
        counts = self._pinned.to_array()[: 4 * image_count].view(np.int32).tolist()
        return [
            count
            if count < 0
            else self._make_output(self._gathered_tensor.read_image(self._stream, image, count), image, size)
            for image, count in enumerate(counts)
        ]
