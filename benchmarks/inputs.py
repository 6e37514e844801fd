"""The benchmarks' input files: those given as options, and those generated from them."""

import shutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import av
import cv2
import numpy as np

from benchmarks.processes import make_python_command, measure_command
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image

SourceKind = Literal["photos", "large", "empty", "crowded", "video"]

_WIDTH, _HEIGHT, _FRAME_RATE, _FRAMES_PER_IMAGE = 1920, 1080, 30, 60
_UNTRAINED_CHECKPOINT_PROGRAM = """
import sys, torch
checkout, name, classes = sys.argv[1:]
sys.path.insert(0, checkout)
from models.yolo import Model
from utils.general import check_yaml
model = Model(check_yaml(name + ".yaml"), nc=int(classes))
model.names = {index: str(index) for index in range(int(classes))}
torch.save({"model": model.half()}, "model.pt")
"""


class MissingOptionError(Exception):
    """A benchmark needs an option that was not given. The argument is the option's name."""


@dataclass(frozen=True)
class BenchmarkInputs:
    upstream: Path
    files: dict[str, Path | None]
    """Keyed by option name."""
    image_multiplier: int

    def __getitem__(self, option: str) -> Path:
        if path := self.files[option]:
            return path
        raise MissingOptionError(option)

    def write_checkpoint(self, model: str, classes: int, directory: Path) -> None:
        """Write model.pt. `model` is an option name, or an architecture that upstream builds with random weights."""
        if model in self.files:
            shutil.copyfile(self[model], directory / "model.pt")
        else:
            measure_command(
                make_python_command(_UNTRAINED_CHECKPOINT_PROGRAM, self.upstream, model, str(classes)), directory
            )

    def write_source(self, source_kind: SourceKind, image_count: int, directory: Path) -> str:
        """Write the images or the video, and return the value for `--source`."""
        image_paths = [sample.image for sample in load_dataset(self["data"], "val").samples]
        if source_kind == "video":
            _write_clip(image_paths, image_count * self.image_multiplier, directory / "clip.mp4")
            return "clip.mp4"
        (directory / "images").mkdir()
        for index, path in enumerate(islice(cycle(image_paths), image_count * self.image_multiplier)):
            _write_image(path, source_kind, directory / "images" / f"{index}{path.suffix}")
        return "images"


def _write_image(path: Path, source_kind: SourceKind, target: Path) -> None:
    if source_kind == "photos":
        shutil.copyfile(path, target)
    elif source_kind == "large":
        cv2.imwrite(str(target), cv2.resize(read_image(path), (4000, 3000)))
    else:
        tiles = np.tile(cv2.resize(read_image(path), (213, 160)), (4, 3, 1))
        cv2.imwrite(str(target), tiles if source_kind == "crowded" else np.full_like(tiles, 90))


def _write_clip(image_paths: list[Path], frame_count: int, target: Path) -> None:
    """Pan and zoom over one photograph every two seconds. H.264 at 5 Mbit/s, as cameras and video sites use."""
    with av.open(target, "w") as container:
        stream = container.add_stream("libx264", _FRAME_RATE, {"preset": "veryfast"}, width=_WIDTH, height=_HEIGHT)
        stream.codec_context.bit_rate = 5_000_000
        for index in range(frame_count):
            image_index, step = divmod(index, _FRAMES_PER_IMAGE)
            image = read_image(image_paths[image_index % len(image_paths)])
            scale = max(_WIDTH / image.shape[1], _HEIGHT / image.shape[0]) * (1 + 0.002 * step)
            matrix = np.array([[scale, 0, -step], [0, scale, (_HEIGHT - scale * image.shape[0]) / 2]])
            frame = np.asarray(cv2.warpAffine(image, matrix, (_WIDTH, _HEIGHT)), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
