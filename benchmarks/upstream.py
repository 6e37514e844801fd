"""What upstream's scripts need in order to run offline."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from benchmarks.processes import Command, make_python_command
from exporter.data.dataset import load_dataset

_OFFLINE_LAUNCHER_PROGRAM = """
import os, runpy, sys
import torch  # first, as in each script: once ultralytics is imported, PyTorch would start with one thread
sys.path.insert(0, sys.argv.pop(1))
script = os.path.join(sys.path[0], sys.argv.pop(1))
import utils.general
utils.general.check_online = lambda: False
runpy.run_path(script, run_name="__main__")
"""


def make_upstream_command(checkout: Path, name: str, *arguments: str | Path) -> Command:
    return make_python_command(_OFFLINE_LAUNCHER_PROGRAM, checkout, name, *arguments)


def copy_dataset(data: Path, directory: Path, splits: Sequence[str], repeat_count: int = 1) -> None:
    """Copy `splits` and write a new data.yaml, because upstream writes into a dataset and needs exact paths."""
    for split in splits:
        dataset = load_dataset(data, split)
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for index, sample in enumerate(dataset.samples * repeat_count):
            shutil.copyfile(sample.image, directory / "images" / split / f"{index}{sample.image.suffix}")
            rows = "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in sample.labels)
            (directory / "labels" / split / f"{index}.txt").write_text(rows)
    config = {"path": str(directory), "train": f"images/{splits[0]}", "val": "images/val", "names": dataset.names}
    (directory / "data.yaml").write_text(json.dumps(config))
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    for config_directory in (directory, directory / "Ultralytics"):
        config_directory.mkdir(exist_ok=True)
        shutil.copyfile(font, config_directory / "Arial.ttf")  # or upstream downloads it
