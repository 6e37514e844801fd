"""Benchmarks of yolo-val and of tiles."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from benchmarks.inputs import BenchmarkInputs
from benchmarks.job import Job
from benchmarks.processes import make_cli_command, make_python_command, measure_command
from benchmarks.upstream import copy_dataset, make_upstream_command
from exporter.core.boxes import to_corners
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image
from exporter.evaluation.matching import compute_class_iou, match_greedily

_VALIDATION_PROGRAM = """
from exporter.validation import validate_models
validate_models("model.onnx", "data.yaml", device="cpu", output_dir="api")
"""
_TILE_PROGRAM = """
from exporter.runtime import Detector, run
run(Detector("model.onnx", device="cpu", tile=True), "images", output_dir="api", save_images=False, save_txt=True)
"""
_MOSAIC_SIZE, _CELL_SIZE = (3000, 4000), 333
_SLICER_SETTINGS = ("200", "non_max_merge", "IOS")
"""The overlap, filter and metric that gave the best F1."""


def _export_model(inputs: BenchmarkInputs, directory: Path) -> None:
    shutil.copyfile(inputs["weights"], directory / "model.pt")
    measure_command(
        make_cli_command("yolo-export", "--weights", "model.pt", "--imgsz", "640", "--include", "onnx"), directory
    )


@dataclass(frozen=True)
class ValidationBenchmark:
    """Compared with val.py on the same ONNX file, with PyTorch on one thread, which is faster. Both draw plots."""

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        _export_model(inputs, directory)
        copy_dataset(inputs["data"], directory, ["val"], inputs.image_multiplier)
        flags = "--weights", "model.onnx", "--data", "data.yaml", "--device", "cpu", "--project", ".", "--exist-ok"
        return Job(
            [make_cli_command("yolo-val", *flags, "--name", "command")],
            [make_python_command(_VALIDATION_PROGRAM)],
            [["env", "OMP_NUM_THREADS=1", *make_upstream_command(inputs.upstream, "val.py", *flags)]],
            lambda: f"mAP50-95 {100 * json.loads((directory / 'command/val.json').read_text())['map50_95']:.2f}",
        )


@dataclass(frozen=True)
class TileBenchmark:
    """Compared with supervision's InferenceSlicer on the same ONNX file, on mosaics of half-size photographs."""

    mosaic_count: int

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        _export_model(inputs, directory)
        write_mosaics(inputs["data"], self.mosaic_count * inputs.image_multiplier, directory)
        flags = "--source", "images", "--tile", "--device", "cpu", "--nosave", "--save-txt", "--output-dir", "command"
        slicer = [
            sys.executable,
            str(Path(__file__).with_name("slicer.py")),
            "model.onnx",
            "images",
            "slicer/labels",
            *_SLICER_SETTINGS,
        ]

        def compare_f1() -> str:
            scores = (compute_f1(directory / name / "labels", directory / "labels") for name in ("command", "slicer"))
            return "F1 {:.3f}; InferenceSlicer {:.3f}".format(*scores)

        return Job(
            [make_cli_command("yolo-run", "model.onnx", *flags)],
            [make_python_command(_TILE_PROGRAM)],
            [slicer],
            compare_f1,
        )


def write_mosaics(data: Path, count: int, directory: Path) -> None:
    """Write images and labels from the val split of `data`."""
    samples, extent = load_dataset(data, "val").samples, np.array(_MOSAIC_SIZE[::-1])
    origins = _CELL_SIZE * np.indices(extent // _CELL_SIZE).reshape(2, -1).T
    for kind in ("images", "labels"):
        (directory / kind).mkdir()
    for index in range(count):
        mosaic, rows = np.full((*_MOSAIC_SIZE, 3), 114, np.uint8), []
        for cell_index, (left, top) in enumerate(origins.tolist(), index * len(origins)):
            sample = samples[cell_index % len(samples)]
            image = read_image(sample.image)
            scale = min(0.5, _CELL_SIZE / max(image.shape))
            cell = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            mosaic[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
            pixels = sample.labels * [1, *cell.shape[1::-1] * 2] + [0, left, top, 0, 0]
            rows.append(pixels / [1, *extent, *extent])
        cv2.imwrite(str(directory / f"images/{index}.jpg"), mosaic)
        np.savetxt(directory / f"labels/{index}.txt", np.vstack(rows), "%g")


def compute_f1(predictions: Path, labels: Path) -> float:
    """Match the label files of two directories one to one, by class and at IoU 0.5."""
    hit_count = total = 0
    for path in labels.iterdir():
        expected, actual = (np.loadtxt(side, np.float32, ndmin=2) for side in (path, predictions / path.name))
        expected_boxes, actual_boxes = (
            to_corners(rows[:, 1:] * np.array(_MOSAIC_SIZE[::-1] * 2, np.float32)) for rows in (expected, actual)
        )
        iou = compute_class_iou(
            expected_boxes, expected[:, 0].astype(np.int64), actual_boxes, actual[:, 0].astype(np.int64)
        )
        hit_count, total = hit_count + len(match_greedily(iou)[0]), total + len(expected) + len(actual)
    return 2 * hit_count / total
