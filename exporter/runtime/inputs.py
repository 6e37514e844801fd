"""What a `Detector` takes, and how sources expand to images and frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from exporter.core.boxes import Image
from exporter.data.frames import Footage, Frame
from exporter.data.images import PathLike, is_video
from exporter.errors import InputError

if TYPE_CHECKING:
    import PIL.Image


@runtime_checkable
class GpuArray(Protocol):
    """A torch or CuPy array, a decoder's surface, or any other object that supports DLPack."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


ImageInput: TypeAlias = "PathLike | bytes | PIL.Image.Image | Image | GpuArray | Frame"
"""An image file or its bytes, a PIL image, a video's frame, or a BGR array on the host or the GPU."""


def expand_videos(
    items: Iterable[ImageInput], stride: int, on_error: Callable[[InputError], None]
) -> Iterator[ImageInput]:
    """Replace each video's path with every `stride`th frame. A video that is incomplete goes to `on_error`."""
    for item in items:
        if isinstance(item, str | os.PathLike) and is_video(Path(item)):
            footage = Footage(os.fspath(item), Path(item))
            yield from read_frames(footage, stride, on_error)
            if footage.problem:
                on_error(InputError(f"{footage.name}: {footage.problem}"))
        else:
            yield item


def read_frames(footage: Footage, stride: int, on_error: Callable[[InputError], None]) -> Iterator[Frame]:
    """Read the file of `footage`. If it cannot be opened, the error goes to `on_error`."""
    from exporter.data.video import read_video  # imports PyAV

    try:
        yield from read_video(footage.name, stride, footage)
    except InputError as error:
        on_error(error)
