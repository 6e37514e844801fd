"""Time an anchor-free detector beside the `ultralytics` package. Run `python -m benchmarks.anchor_free`."""

import csv
import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.processes import EXISTING_PATH, Command, make_cli_command, measure_command, measure_jobs
from benchmarks.upstream import copy_dataset
from exporter.core.progress import ignore_progress
from exporter.data.dataset import load_dataset
from exporter.model.checkpoint import load_checkpoint
from exporter.system.threads import count_available_cores
from exporter.training.image_cache import ImageCache
from exporter.training.validate import validate_network

_PACKAGE_PROGRAM = """
import json, os, sys
threads, model, method, arguments = sys.argv[1:]
os.environ["OMP_NUM_THREADS"] = threads
import torch
from ultralytics import YOLO, settings
settings.update(sync=False)
model = YOLO(model)
model.add_callback("on_train_start", lambda _: torch.set_num_threads(int(threads)))  # or it leaves a core idle
result = getattr(model, method)(**json.loads(arguments))
if method == "predict":
    for _ in result:
        pass
"""
_TRAINING_SIZE, _TRAINING_BATCH_SIZE, _TRAINING_EPOCHS = 320, 16, 20


@dataclass(frozen=True)
class Comparison:
    command: Command
    package_commands: Sequence[Command]
    """One for each setting. The fastest counts."""
    make_note: Callable[[], str] = str


@dataclass(frozen=True)
class Workspace:
    """A directory with `model.pt`, in which both tools run."""

    directory: Path
    package_python: Path
    files: dict[str, Path]

    def make_package_commands(self, model: str, method: str, **arguments: object) -> list[Command]:
        """Return the call with one thread for PyTorch, and with one for each core."""
        text = json.dumps(arguments | {"device": "cpu"})
        thread_counts = sorted({1, count_available_cores()})
        return [
            [self.package_python, "-c", _PACKAGE_PROGRAM, str(count), model, method, text] for count in thread_counts
        ]

    def compare_export(self) -> Comparison:
        return Comparison(_make_export_command(), self.make_package_commands("model.pt", "export", format="onnx"))

    def compare_prediction(self, package_format: str, *export_flags: str | Path) -> Comparison:
        """Save the labels of the validation images, each tool with its own export."""
        copy_dataset(self.files["data"], self.directory, ["val"])
        measure_command(_make_export_command(*export_flags), self.directory)
        measure_command(self.make_package_commands("model.pt", "export", format=package_format)[0], self.directory)
        flags = "--source", "images/val", "--device", "cpu", "--nosave", "--save-txt", "--output-dir", "labels_ours"
        package_commands = self.make_package_commands(
            "model.onnx" if package_format == "onnx" else "model_openvino_model",
            "predict",
            source="images/val",
            stream=True,
            save_txt=True,
            verbose=False,
            project=str(self.directory),
        )

        def count_labels() -> str:
            counts = [
                sum(len(path.read_text().splitlines()) for path in (self.directory / name).rglob("*.txt"))
                for name in ("labels_ours", "predict")
            ]
            return f"{counts[0]:,} detections; the package {counts[1]:,}"

        return Comparison(make_cli_command("yolo-run", "ours/model.onnx", *flags), package_commands, count_labels)

    def compare_validation(self) -> Comparison:
        """Measure our ONNX file with each tool. Both draw plots."""
        copy_dataset(self.files["data"], self.directory, ["val"])
        measure_command(_make_export_command(), self.directory)
        flags = "--data", "data.yaml", "--device", "cpu", "--output-dir", "report"
        return Comparison(
            make_cli_command("yolo-val", "ours/model.onnx", *flags),
            self.make_package_commands("ours/model.onnx", "val", data="data.yaml", project=str(self.directory)),
            lambda: f"mAP50-95 {100 * json.loads((self.directory / 'report/val.json').read_text())['map50_95']:.2f}",
        )

    def compare_training(self) -> Comparison:
        """Fine-tune with each tool's defaults and one validation. Both results are measured by our validation."""
        copy_dataset(self.files["train"], self.directory, ["train", "val"])
        settings = {
            "data": "data.yaml",
            "imgsz": _TRAINING_SIZE,
            "batch": _TRAINING_BATCH_SIZE,
            "epochs": _TRAINING_EPOCHS,
        }
        flags = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
        flags += ["--weights", "model.pt", "--noval", "--device", "cpu", "--output-dir", "ours", "--overwrite"]
        package_commands = self.make_package_commands(
            "model.pt",
            "train",
            **settings,
            cache="ram",
            val=False,
            plots=False,
            project=str(self.directory),
            exist_ok=True,
        )

        def compare_accuracy() -> str:
            images = ImageCache(
                load_dataset(self.directory / "data.yaml", "val").samples, _TRAINING_SIZE, 0, ignore_progress
            )
            ours, package = (
                100
                * validate_network(model.network, model.head, images, _TRAINING_BATCH_SIZE, ignore_progress).map50_95
                for model in (
                    load_checkpoint(self.directory / path) for path in ("ours/best.pt", "train/weights/best.pt")
                )
            )
            *_, last_row = csv.DictReader((self.directory / "train/results.csv").read_text().splitlines())
            reported = 100 * float(last_row["metrics/mAP50-95(B)"])
            return f"mAP50-95 {ours:.1f}; the package {package:.1f}, or {reported:.1f} by its own validation"

        return Comparison(make_cli_command("yolo-train", *flags), package_commands[-1:], compare_accuracy)


def _make_export_command(*flags: str | Path) -> Command:
    return make_cli_command("yolo-export", "--weights", "model.pt", "--include", "onnx", "--output-dir", "ours", *flags)


_COMPARISONS: dict[str, Callable[[Workspace], Comparison]] = {
    "Export": Workspace.compare_export,
    "Predict, FP32": lambda workspace: workspace.compare_prediction("onnx"),
    "Predict, INT8": lambda workspace: workspace.compare_prediction(
        "openvino", "--int8", "--calib", workspace.files["calib"]
    ),
    "Validate": Workspace.compare_validation,
    "Train": Workspace.compare_training,
}


@click.command()
@click.option("--package-python", type=Path, required=True, help="The Python of an environment with ultralytics.")
@click.option("--weights", type=EXISTING_PATH, required=True, help="An anchor-free detector's checkpoint.")
@click.option("--data", type=EXISTING_PATH, required=True, help="A data.yaml for it, whose val split is run.")
@click.option("--calib", type=EXISTING_PATH, required=True, help="A directory of other images.")
@click.option("--train", type=EXISTING_PATH, required=True, help="A data.yaml to fine-tune on.")
@click.option("--only", metavar="PATTERN", default="*", help="Rows by name, such as 'Predict*'.")
@click.option("--repeats", default=1, show_default=True)
def main(package_python: Path, weights: Path, only: str, repeats: int, **files: Path) -> None:
    """Print the table. The package's environment needs onnx, onnxslim, onnxruntime and openvino."""
    print("| Job | Command | Package | Speed-up | |\n|---|---|---|---|---|")
    for label in fnmatch.filter(_COMPARISONS, only):
        with tempfile.TemporaryDirectory() as name:
            os.environ["XDG_CACHE_HOME"], directory = name, Path(name)
            shutil.copyfile(weights, directory / "model.pt")
            comparison = _COMPARISONS[label](Workspace(directory, package_python.absolute(), files))
            jobs = [[command] for command in (comparison.command, *comparison.package_commands)]
            ours, *package_usages = filter(None, measure_jobs(jobs, directory, repeats))
            package = min(package_usages, key=lambda usage: usage.seconds)
            cells = label, ours, package, f"{package.seconds / ours.seconds:.2f}x", comparison.make_note()
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
