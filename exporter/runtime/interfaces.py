"""The interfaces between a Detector and its backends."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from numpy.typing import NDArray

from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, Nms, OutputSpec

Feeds = dict[str, NDArray[Any]]
StageSeconds = dict[str, float]
"""Time spent on a batch, by stage."""
T = TypeVar("T")

_MAX_STREAMS = 16
"""Each stream holds an image and the network's activations, so additional cores add threads to the streams."""


@dataclass(frozen=True)
class CoreAllocation:
    """The division of `core_count` CPU cores among `stream_count` concurrent inferences."""

    core_count: int
    stream_count: int

    @classmethod
    def allocate_for_throughput(cls, core_count: int) -> "CoreAllocation":
        return cls(core_count, min(core_count, _MAX_STREAMS))


class Model(Protocol):
    description: str
    task: str
    output_spec: OutputSpec
    names: tuple[str, ...]
    num_classes: int | None
    size: Size
    batch: int
    """The maximum number of images in one call."""

    @property
    def nms(self) -> Nms | None:
        """Return the settings of the model's built-in NMS, if it has one."""


class Pipeline(Model, Protocol):
    """Converts frames to detections. A frame is a BGR array or a result of `import_gpu_frame`."""

    def check_thresholds(self, thresholds: Thresholds) -> None:
        """Raise `InputError` if `thresholds` cannot be applied."""

    def get_worker_count(self, cores: CoreAllocation) -> int:
        """Return the number of threads that should read and run batches concurrently."""

    def import_gpu_frame(self, array: Any) -> Any:
        """Copy a GPU array into a frame that the pipeline owns."""

    def detect_frames(
        self, frames: Sequence[Any], thresholds: Thresholds, cores: CoreAllocation
    ) -> tuple[list[Detections], StageSeconds]:
        """Return each frame's detections in source pixels, and the stage durations."""

    def time_stages(self, frames: Sequence[Any], thresholds: Thresholds, cores: CoreAllocation) -> StageSeconds:
        """Run `detect_frames` and time every stage, even if that slows it."""


class Backend(Model, Protocol):
    """A network whose input and output are in host memory."""

    def prepare_feeds(self, images: Sequence[Image], conf_thres: float) -> Feeds:
        """Letterbox the images."""

    def run_inference(
        self, feeds: Feeds, conf_thres: float, images: int, cores: CoreAllocation
    ) -> Sequence[ImageOutput]:
        """Return each image's logits, or its decoded rows in order. Rows below `conf_thres` may be omitted."""


class SessionCache(Generic[T]):
    """One session for each `CoreAllocation`, because a backend fixes its thread count when it loads a graph."""

    def __init__(self, load_session: Callable[[CoreAllocation], T]) -> None:
        self._load_session = load_session
        self._sessions: dict[CoreAllocation, T] = {}
        self._lock = threading.Lock()

    def __getitem__(self, cores: CoreAllocation) -> T:
        with self._lock:
            if cores not in self._sessions:
                self._sessions[cores] = self._load_session(cores)
            return self._sessions[cores]
