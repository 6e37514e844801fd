"""Benchmarks of export, calibration, the gate and training."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.inputs import BenchmarkInputs
from benchmarks.job import Job
from benchmarks.processes import Command, make_cli_command, make_python_command, measure_command
from benchmarks.upstream import copy_dataset, make_upstream_command

_EXPORT_PROGRAM = 'from exporter.export import *; export("model.pt", imgsz={}, include=["onnx"], output_dir="api", {})'
_GATE_PROGRAM = """
from exporter.parity.job import check_parity
assert check_parity("model.pt", "model.onnx", data="data.yaml", output_dir="api", device="cpu", cache={}).passed
"""
_TRAIN_PROGRAM = """
from exporter.training.job import ExecutionOptions, train
from exporter.training.settings import Settings
settings = Settings(weights="model.pt", imgsz=320, batch_size=16, epochs={}, noval=True)
train("data.yaml", settings, machine=ExecutionOptions(device="cpu"))
"""


def _make_export_command(imgsz: int, *flags: str) -> Command:
    """Pass --overwrite, because with --repeats upstream's model.onnx from the previous round is in the directory."""
    return make_cli_command(
        "yolo-export", "--weights", "model.pt", "--imgsz", str(imgsz), "--include", "onnx", "--overwrite", *flags
    )


def _make_upstream_export_command(inputs: BenchmarkInputs, imgsz: int, *flags: str) -> Command:
    return make_upstream_command(
        inputs.upstream, "export.py", "--weights", "model.pt", "--imgsz", str(imgsz), "--include", *flags
    )


@dataclass(frozen=True)
class HelpBenchmark:
    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        return Job(
            [make_cli_command("yolo-run", "--help")],
            [],
            [make_upstream_command(inputs.upstream, "detect.py", "--help")],
        )


@dataclass(frozen=True)
class ExportBenchmark:
    """Upstream always exports in FP32, because its FP16 export needs a GPU."""

    model: str = "weights"
    imgsz: int = 640
    fp16: bool = False

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        inputs.write_checkpoint(self.model, 80, directory)
        return Job(
            [_make_export_command(self.imgsz, *(["--fp16"] if self.fp16 else []))],
            [make_python_command(_EXPORT_PROGRAM.format(self.imgsz, f"fp16={self.fp16}"))],
            [_make_upstream_export_command(inputs, self.imgsz, "onnx")],
        )


@dataclass(frozen=True)
class CalibrationBenchmark:
    """Compared with upstream's INT8 export for OpenVINO, which calls NNCF."""

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        inputs.write_checkpoint("weights", 80, directory)
        copy_dataset(inputs["calib"], directory, ("train", "val"), inputs.image_multiplier)
        clear_cache = make_python_command("import shutil; shutil.rmtree('yolo-export', ignore_errors=True)")
        return Job(
            [clear_cache, _make_export_command(640, "--int8", "--calib", "images/train")],
            [clear_cache, make_python_command(_EXPORT_PROGRAM.format(640, 'int8=Int8(calib="images/train")'))],
            [_make_upstream_export_command(inputs, 640, "openvino", "--int8", "--data", "data.yaml")],
        )


@dataclass(frozen=True)
class GateBenchmark:
    """Compared with val.py on the checkpoint and then on the ONNX file."""

    imgsz: int = 640
    cached: bool = False

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        inputs.write_checkpoint("weights", 80, directory)
        copy_dataset(inputs["data"], directory, ["val"], inputs.image_multiplier)
        measure_command(_make_export_command(self.imgsz), directory)
        flags = ["--data", "data.yaml", "--device", "cpu", "--imgsz", str(self.imgsz)]
        gate = make_cli_command("yolo-parity", "--weights", "model.pt", "--model", "model.onnx", *flags)
        if self.cached:
            measure_command(gate, directory)
        upstream_commands = [
            make_upstream_command(inputs.upstream, "val.py", "--weights", model, *flags, "--project", ".")
            for model in ("model.pt", "model.onnx")
        ]
        return Job(
            [[*gate, "--cache" if self.cached else "--no-cache"]],
            [make_python_command(_GATE_PROGRAM.format(self.cached))],
            upstream_commands,
        )


@dataclass(frozen=True)
class TrainingBenchmark:
    epochs: int

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        shutil.copyfile(inputs["weights"], directory / "model.pt")
        copy_dataset(inputs["train"], directory, ("train", "val"), inputs.image_multiplier)
        flags = ["--data", "data.yaml", "--imgsz", "320", "--batch-size", "16", "--device", "cpu"]
        flags += ["--weights", "model.pt", "--epochs", str(self.epochs), "--noval"]

        def make_note() -> str:
            exporter_row, upstream_row = (
                _read_last_row(directory / run_directory / "results.csv")
                for run_directory in ("runs/train/exp", "upstream")
            )
            exporter_map, upstream_map = float(exporter_row["map50_95"]), float(upstream_row["metrics/mAP_0.5:0.95"])
            return f"mAP50-95 {100 * exporter_map:.1f}; upstream's {100 * upstream_map:.1f}"

        upstream_command = make_upstream_command(
            inputs.upstream, "train.py", *flags, "--project", ".", "--name", "upstream", "--cache"
        )
        return Job(
            [make_cli_command("yolo-train", *flags)],
            [make_python_command(_TRAIN_PROGRAM.format(self.epochs))],
            [upstream_command],
            make_note,
        )


def _read_last_row(path: Path) -> dict[str, str]:
    *_, last_row = csv.DictReader(path.read_text().splitlines())
    return {key.strip(): value for key, value in last_row.items()}
