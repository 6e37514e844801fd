"""Inference benchmarks. yolo-export and upstream each run their own export."""

import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.inputs import BenchmarkInputs, SourceKind
from benchmarks.job import Job
from benchmarks.processes import Command, make_cli_command, make_python_command, measure_command
from benchmarks.upstream import make_upstream_command
from exporter.data.dataset import load_dataset
from exporter.graph.session import Session
from exporter.system.threads import count_available_cores

_UPSTREAM_SCRIPTS = {"segmenter": "segment/predict.py", "classifier": "classify/predict.py"}
_RUN_PROGRAM = """
from exporter.runtime import Detector, run
detector = Detector({model!r}, device="cpu", imgsz={imgsz}, conf_thres={conf})
run(detector, {source!r}, output_dir="api", save_images=not {labels}, save_txt={labels}, **{options})
"""
_BATCH_LOOP_PROGRAM = """
import glob, sys
files = sorted(glob.glob("images/*"))
{load}
for start in range(0, len(files), {batch}):
    detect(files[start : start + {batch}])
"""
_LOAD_DETECTOR_CODE = (
    'from exporter.runtime import Detector; detect = Detector("ours/model.onnx", device="cpu").detect_batch'
)
_LOAD_HUB_MODEL_CODE = (
    'import torch; detect = torch.hub.load(sys.argv[1], "custom", "model.pt", source="local", device="cpu")'
)


@dataclass(frozen=True)
class InferenceBenchmark:
    """yolo-run, compared with detect.py or its counterpart for the task."""

    image_count: int
    source_kind: SourceKind = "photos"
    model: str = "weights"
    classes: int = 80
    imgsz: int = 640
    conf: float | None = None
    save_labels: bool = False
    """Save labels instead of images, and check that both sides' detections agree."""
    export: tuple[str, ...] | None = ()
    """Flags for our export. With None, both sides run the checkpoint."""
    time_network_only: bool = False
    """Time the network alone too."""
    save_crop: bool = False
    track: bool = False
    """Upstream has no tracking, and only detects."""

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        inputs.write_checkpoint(self.model, self.classes, directory)
        exporter_model, upstream_model = self._export_models(inputs, directory)
        source = inputs.write_source(self.source_kind, self.image_count, directory)
        flags = ["--source", source, "--device", "cpu", "--imgsz", str(self.imgsz)]
        if self.save_labels:
            flags += ["--nosave", "--save-txt"]
        if self.save_crop:
            flags.append("--save-crop")
        if self.conf:
            flags += ["--conf-thres", str(self.conf)]

        def make_upstream_run_command(model: str, name: str) -> Command:
            path = _UPSTREAM_SCRIPTS.get(self.model, "detect.py")
            return make_upstream_command(
                inputs.upstream, path, "--weights", model, *flags, "--project", ".", "--name", name, "--exist-ok"
            )

        def make_note() -> str:
            if self.time_network_only:
                seconds = _time_network(
                    directory / exporter_model, self.imgsz, self.image_count * inputs.image_multiplier
                )
                return f"The bare network takes {seconds:.2f} s"
            if not self.save_labels or self.export != () or self.image_count > 500:
                return ""
            measure_command(make_upstream_run_command(exporter_model, "crossed"), directory)
            return _check_agreement(directory)

        program = _RUN_PROGRAM.format(
            model=exporter_model,
            imgsz=self.imgsz,
            conf=self.conf,
            source=source,
            labels=self.save_labels,
            options={"save_crop": self.save_crop, "track": self.track},
        )
        command = make_cli_command(
            "yolo-run", exporter_model, *flags, *(["--track"] if self.track else []), "--output-dir", "command"
        )
        return Job(
            [command],
            [make_python_command(program)],
            [make_upstream_run_command(upstream_model, "upstream")],
            make_note,
        )

    def _export_models(self, inputs: BenchmarkInputs, directory: Path) -> tuple[str, str]:
        """Export on both sides. Upstream's export is FP32 at batch 1: OpenVINO if ours is INT8, otherwise ONNX."""
        if self.export is None:
            return "model.pt", "model.pt"
        flags, int8 = ["--weights", "model.pt", "--imgsz", str(self.imgsz), "--include"], "--int8" in self.export
        calibration_flags = ["--calib", load_dataset(inputs["calib"], "train").samples[0].image.parent] if int8 else []
        measure_command(
            make_cli_command(
                "yolo-export", *flags, "onnx", "--output-dir", "ours", *self.export, *map(str, calibration_flags)
            ),
            directory,
        )
        measure_command(
            make_upstream_command(inputs.upstream, "export.py", *flags, "openvino" if int8 else "onnx"), directory
        )
        return "ours/model.onnx", "model_openvino_model" if int8 else "model.onnx"


@dataclass(frozen=True)
class BatchCallBenchmark:
    """A loop over `detect_batch`, compared with a loop over upstream's `torch.hub` model."""

    image_count: int
    batch: int

    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        shutil.copyfile(inputs["weights"], directory / "model.pt")
        inputs.write_source("photos", self.image_count, directory)
        flags = ["--imgsz", "640", "--include", "onnx", "--output-dir", "ours"]
        measure_command(make_cli_command("yolo-export", "--weights", "model.pt", *flags), directory)
        format_program = partial(_BATCH_LOOP_PROGRAM.format, batch=self.batch)
        return Job(
            [],
            [make_python_command(format_program(load=_LOAD_DETECTOR_CODE))],
            [make_python_command(format_program(load=_LOAD_HUB_MODEL_CODE), inputs.upstream)],
        )


def _time_network(model: Path, imgsz: int, image_count: int) -> float:
    """Time the unmodified file on ONNX Runtime, with one image per core. Loading is excluded."""
    session = Session(model.read_bytes(), threads=1)
    feeds = {"images": np.full((1, 3, imgsz, imgsz), 0.5, np.float32)}
    start = time.perf_counter()
    with ThreadPoolExecutor(count_available_cores()) as pool:
        list(pool.map(lambda _: len(session(feeds)), range(image_count)))
    return time.perf_counter() - start


def _check_agreement(directory: Path) -> str:
    """Check that all runs find the same classes per image, within 1%: video decoders round differently."""
    counts, *other_counts = (
        _count_detections(directory / name / "labels") for name in ("command", "api", "upstream", "crossed")
    )
    if not counts or any((counts & other).total() < 0.99 * (counts | other).total() for other in other_counts):
        raise SystemExit("The runs did not find the same classes in the same images")
    return f"{counts.total():,} detections; upstream finds {(counts & other_counts[1]).total():,} of them"


def _count_detections(labels: Path) -> Counter[tuple[str, str]]:
    """Count detections per file and class. Repeated lines count once, because upstream appends on every run."""
    lines = {(path.name, line) for path in labels.iterdir() for line in path.read_text().splitlines()}
    return Counter((name, line.split()[0]) for name, line in lines)
