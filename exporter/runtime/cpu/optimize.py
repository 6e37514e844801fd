"""Preparing an ONNX file for fast inference with the same detections. The file itself is not changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from exporter.core.boxes import Floats, Image, Size
from exporter.core.head import Head
from exporter.core.letterbox import Letterbox
from exporter.core.model_contract import ModelContract
from exporter.core.output_spec import FeatureMap, ImageOutput
from exporter.graph.core import Array, Graph, get_dtype, is_flat_standard_graph
from exporter.graph.onnx_file import OnnxFile
from exporter.runtime.cpu.passes.mask_branch import MaskBranch
from exporter.runtime.cpu.passes.pipeline import PASSES, PassState, SparseHead, Target
from exporter.runtime.cpu.passes.skip_padding import CELLS_INPUT, CanvasTrimmer


@dataclass(frozen=True)
class OptimizedGraph:
    """A serialized graph, with the methods that make its feeds and read its outputs."""

    model: bytes
    input_name: str
    dtype: np.dtype[np.floating]
    size: Size
    batch: int | None
    """The batch size that the graph needs, if it needs one."""
    contract: ModelContract
    head: Head | None = None
    """Set if the decode is known."""
    sparse_head: SparseHead | None = None
    trimmer: CanvasTrimmer | None = None
    weights: dict[str, Array] | None = None
    """Constants that are not in `model`, for ONNX Runtime to take as they are."""
    mask_branch: MaskBranch | None = None
    applied_passes: tuple[str, ...] = ()

    def make_feeds(self, images: Sequence[Image], conf_thres: float) -> dict[str, Array]:
        feeds: dict[str, Array] = {}
        if self.trimmer:
            (image,) = images
            letterbox, feeds[CELLS_INPUT] = self.trimmer(
                Letterbox.from_sizes((image.shape[0], image.shape[1]), self.size)
            )
            tensor: Floats = np.empty((1, 3, *letterbox.canvas), np.float32)
            letterbox.fill_tensor(image, tensor[0])
        else:
            tensor = self.contract.input_spec.make_tensor(images, self.size, self.batch)
        if self.sparse_head:
            feeds |= self.sparse_head.make_feeds(conf_thres)
        return feeds | {self.input_name: tensor.astype(self.dtype, copy=False)}

    def read_outputs(self, outputs: Sequence[Array], conf_thres: float, image_count: int) -> Sequence[ImageOutput]:
        spec = self.contract.output_spec
        if self.sparse_head:
            first_outputs = self.sparse_head.decode_outputs(outputs, self.size, conf_thres, image_count)
        else:
            first_outputs = list(outputs[0][:image_count].astype(np.float32, copy=False))
        if len(spec.names) == 1:
            return spec.read_batch_outputs([first_outputs], self.size)
        maps = outputs[-1][:image_count].astype(np.float32, copy=False)
        if not (branch := self.mask_branch):
            return spec.read_batch_outputs([first_outputs, maps], self.size)
        return [
            replace(output, feature_map=FeatureMap(branch.stride, partial(branch, features)))
            for output, features in zip(spec.read_batch_outputs([first_outputs], self.size), maps, strict=True)
        ]


def optimize_graph(file: OnnxFile, size: Size, target: Target) -> OptimizedGraph:
    """Run every pass that applies to `target`. A graph with custom operators or subgraphs is left as it is."""
    graph = Graph.from_model(file.model)
    if not is_flat_standard_graph(file.model):
        file.family.check_graph(file, graph, has_standard_decode=False)
        model = file.model.SerializeToString()
        return OptimizedGraph(model, file.input.name, get_dtype(file.input), size, file.batch, file.contract)
    del graph.outputs[file.num_outputs :]
    graph_head = file.find_head(graph, size)
    file.family.check_graph(file, graph, has_standard_decode=graph_head is not None)
    state = PassState(file, size, target, graph, graph_head, file.batch)
    applied_passes = tuple(name for name, run_pass in PASSES.items() if run_pass(state))
    if target == "onnxruntime":
        model, weights = state.graph.serialize_with_external_weights()
    else:
        model, weights = state.graph.serialize_model(), None
    return OptimizedGraph(
        model,
        file.input.name,
        get_dtype(state.graph.inputs[0]),
        size,
        state.batch_size,
        file.contract,
        head=graph_head.head if graph_head else None,
        sparse_head=state.sparse_head,
        trimmer=state.trimmer,
        weights=weights,
        mask_branch=state.mask_branch,
        applied_passes=applied_passes,
    )
