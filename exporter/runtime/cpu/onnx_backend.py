"""What the backends for ONNX files have in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from exporter.core.boxes import Image
from exporter.core.output_spec import ImageOutput
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import InputError
from exporter.graph.core import Array
from exporter.graph.onnx_file import OnnxFile
from exporter.runtime.cpu.optimize import OptimizedGraph
from exporter.runtime.interfaces import CoreAllocation, Feeds
from exporter.system.threads import count_available_cores


class OnnxBackend(ABC):
    def __init__(self, file: OnnxFile, graph: OptimizedGraph, runtime: str) -> None:
        self.graph = graph
        self.task, self.output_spec, self._family = file.contract.task, file.contract.output_spec, file.family
        self._is_layout_known = graph.head is not None or not self.output_spec.has_dense_rows
        self.description = (
            runtime if self._is_layout_known else f"{runtime}, whole graph (its decode is not the usual one)"
        )
        self.names = file.names
        self.nms = file.manifest.nms if file.manifest else None
        self.num_classes = self.graph.head.num_classes if self.graph.head else file.num_classes
        self.size = graph.size
        self.batch = graph.batch or 1
        self._path = file.path
        self._first_run, self._has_run = threading.Lock(), False

    def check_layout(self) -> None:
        """Run one probe image and check its rows, unless the decode was recognized in the graph."""
        if not self._is_layout_known:
            (output,) = self.run_inference(
                self.prepare_feeds([make_synthetic_image(0, self.size)], 0),
                0,
                1,
                CoreAllocation(count_available_cores(), 1),
            )
            self._family.check_rows(output.rows, self.size, self._path)

    def prepare_feeds(self, images: Sequence[Image], conf_thres: float) -> Feeds:
        return self.graph.make_feeds(images, conf_thres)

    def run_inference(
        self, feeds: Feeds, conf_thres: float, images: int, cores: CoreAllocation
    ) -> Sequence[ImageOutput]:
        try:
            # Bindings set themselves up in their first call, and OpenVINO's deadlock if two threads make it at once.
            with self._first_run:
                outputs = None if self._has_run else self._run_graph(feeds, cores)
                self._has_run = True
            return self.graph.read_outputs(outputs or self._run_graph(feeds, cores), conf_thres, images)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error

    @abstractmethod
    def _run_graph(self, feeds: Feeds, cores: CoreAllocation) -> list[Array]: ...
