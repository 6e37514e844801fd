"""Writing the synthetic scenes as a dataset."""

from collections.abc import Iterable
from pathlib import Path

import cv2

from exporter.demo import WEIGHTS
from exporter.demo.shapes import NAMES, draw_scene
from exporter.system.atomic_write import write_atomically
from exporter.system.ownership import ChecksumIndex, check_replaceable

_TRAIN_SEEDS, _VAL_SEEDS = range(1_000_000, 1_002_000), range(2_000_000, 2_000_200)
"""The seeds of the demo model's training and validation scenes. All other seeds are held out."""
_HYPERPARAMETERS = b"lr0: 0.004\nwarmup_bias_lr: 0\nwarmup_epochs: 1\n"


def write_dataset(directory: Path, train: Iterable[int] = _TRAIN_SEEDS, val: Iterable[int] = _VAL_SEEDS) -> Path:
    """Write one scene per seed, and the demo model's training hyperparameters as hyp.yaml. Return data.yaml's path."""
    write_atomically(directory, _make_dataset_files(train, val))
    return directory / "data.yaml"


def unpack_demo(directory: Path, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Write the demo model and held-out labeled scenes. Return the checkpoint and the validation image directory."""
    files = _make_dataset_files(train=range(100, 132), val=range(32)) | {WEIGHTS.name: WEIGHTS.read_bytes()}
    contents, index = {directory / name: data for name, data in files.items()}, ChecksumIndex(directory)
    check_replaceable(
        contents, lambda path: path.read_bytes() == contents[path] or index.verify_file(path), overwrite=overwrite
    )
    write_atomically(directory, files)
    index.record_files(files)
    return directory / WEIGHTS.name, directory / "images" / "val"


def _make_dataset_files(train: Iterable[int], val: Iterable[int]) -> dict[str, bytes]:
    config = f"train: images/train\nval: images/val\nnames: [{', '.join(NAMES)}]\n"
    files = {"data.yaml": config.encode(), "hyp.yaml": _HYPERPARAMETERS}
    for split, seeds in (("train", train), ("val", val)):
        for seed in seeds:
            image, rows = draw_scene(seed)
            labels = "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)
            files[f"images/{split}/{seed}.png"] = cv2.imencode(".png", image)[1].tobytes()
            files[f"labels/{split}/{seed}.txt"] = labels.encode()
    return files
