"""The GPU pipeline's speed beside its baselines, from decoded frames to detections on the host."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu_baselines import THRESHOLDS, make_host_baseline, make_upstream_baseline, run_torchvision_nms
from exporter.core.boxes import Image
from exporter.data.images import find_images, read_image
from exporter.export import Int8, export
from exporter.runtime.gpu.cuda import Stream, open_device
from exporter.runtime.gpu.engine_file import open_engine
from exporter.runtime.gpu.load import load_checkpoint, load_engine
from exporter.runtime.gpu.network import Tensor
from exporter.runtime.gpu.nms_stage import NmsStage
from exporter.runtime.gpu.pipeline import GpuPipeline
from exporter.runtime.interfaces import CoreAllocation
from exporter.system.gpu import Gpu

ResultRow = tuple[str, str, str]
DetectFunction = Callable[[Sequence[Image]], Sequence[Any]]
INPUT_SIZE, BATCH_SIZES = (640, 640), (1, 32)
_MIN_MEASUREMENT_SECONDS = 1.5


def measure_targets(gpu: Gpu, weights: Path, image_directory: Path, upstream: Path | None) -> Iterator[ResultRow]:
    files = itertools.islice(itertools.cycle(find_images(image_directory).images), max(BATCH_SIZES))
    images = list(map(read_image, files))
    device = torch.device("cuda", gpu.index)
    baselines = {
        precision: make_upstream_baseline(upstream, weights, INPUT_SIZE, device, fp16=precision == "FP16")
        for precision in ("FP32", "FP16")
        if upstream
    }
    if not baselines:
        yield "Against upstream", "skipped", "needs --upstream"

    for batch in BATCH_SIZES:
        batches = [images[start : start + batch] for start in range(0, len(images), batch)]
        seconds = {precision: _measure_median_seconds(baseline, batches) for precision, baseline in baselines.items()}
        for stage in ("torch FP32", "engine FP16", "engine INT8"):
            label = f"Batch {batch}, {stage}"
            pipeline = _load_pipeline(stage, gpu, weights, image_directory, batch)
            if isinstance(pipeline, str):
                yield label, "skipped", pipeline
                continue
            if baselines:  # an engine races the faster of upstream's precisions
                precision = "FP32" if stage == "torch FP32" else min(seconds, key=seconds.__getitem__)
                name = f"{label}, against upstream in {precision}"
                yield _compare_latency(name, 4, _make_detect_function(pipeline), baselines[precision], batches)
            yield from _compare_on_same_network(label, gpu, pipeline, batches)
            stages = [
                pipeline.time_stages(frames, THRESHOLDS, CoreAllocation(1, 1))
                for frames in batches * (96 // len(batches))
            ]
            medians = (
                f"{name} {1000 * statistics.median(timing[name] for timing in stages):.3f}" for name in stages[0]
            )
            yield f"{label}, stages", "measured", f"{', '.join(medians)} ms"


def _load_pipeline(stage: str, gpu: Gpu, weights: Path, calibration_images: Path, batch: int) -> GpuPipeline | str:
    """Return the pipeline, or the reason that no engine can be built. Each engine is built for its batch size."""
    if stage == "torch FP32":
        pipeline = load_checkpoint(weights, gpu, INPUT_SIZE, batch)
    else:
        int8 = Int8(calib=calibration_images) if stage == "engine INT8" else None
        with tempfile.TemporaryDirectory() as directory:
            report = export(weights, imgsz=INPUT_SIZE, batch_size=batch, fp16=True, int8=int8, output_dir=directory)
            if report.engine is None:
                return "; ".join(str(report.no_engine_because).splitlines())
            pipeline = load_engine(open_engine(report.engine), gpu, INPUT_SIZE, batch)
    assert isinstance(pipeline, GpuPipeline), "the targets are for detectors"
    return pipeline


def _make_detect_function(pipeline: GpuPipeline) -> DetectFunction:
    return lambda frames: pipeline.detect_frames(frames, THRESHOLDS, CoreAllocation(1, 1))[0]


def _compare_on_same_network(
    label: str, gpu: Gpu, pipeline: GpuPipeline, batches: Sequence[Sequence[Image]]
) -> list[ResultRow]:
    """Give the baseline the same network stage, also in a CUDA graph."""
    device = open_device(gpu)
    with device.activate_context():
        stream = Stream(device)
        execution, nms_stage = pipeline.network.create_execution(stream), NmsStage(stream, pipeline.output_spec)
        tensor, outputs = execution.bind_shape((pipeline.batch, *INPUT_SIZE))
        execution.enqueue_inference()
        network = execution.capture_graph(execution.enqueue_inference) or execution.enqueue_inference
        nms_stage.bind_outputs(outputs, THRESHOLDS)

        def run_nms_kernels(frames: Sequence[Image]) -> Sequence[Any]:
            nms_stage.enqueue_nms()
            nms_stage.enqueue_download()
            stream.synchronize_stream()
            return nms_stage.read_results(len(frames), pipeline.size)

        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, gpu.index)):  # type: ignore[no-untyped-call]
            rows = _to_torch(outputs[0])
            baseline = make_host_baseline(_to_torch(tensor), network, rows)
            pipeline_row = _compare_latency(
                f"{label}, against CPU letterbox and torchvision", 2, _make_detect_function(pipeline), baseline, batches
            )
            baseline(
                max(batches, key=lambda frames: _count_detections(baseline(frames)))
            )  # leaves the busiest batch's rows
            nms = _compare_latency(
                f"{label}, NMS alone against torchvision",
                2,
                run_nms_kernels,
                lambda _: run_torchvision_nms(rows),
                batches[:1],
            )
            stream.synchronize_stream()
    return [pipeline_row, nms]


def _to_torch(tensor: Tensor) -> torch.Tensor:
    interface = {"shape": tensor.shape, "typestr": "<f4", "data": (tensor.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _compare_latency(
    label: str, target: float, candidate: DetectFunction, baseline: DetectFunction, batches: Sequence[Sequence[Image]]
) -> ResultRow:
    """Time both sides. The row fails unless their detection counts are within 5%."""
    detections = [sum(_count_detections(side(batch)) for batch in batches) for side in (candidate, baseline)]
    candidate_seconds, baseline_seconds = (_measure_median_seconds(side, batches) for side in (candidate, baseline))
    details = f"{baseline_seconds / candidate_seconds:.2f}x of {target}x: "
    details += f"{1000 * candidate_seconds:.3f} ms against {1000 * baseline_seconds:.3f}"
    details += f"; {detections[0]} detections against {detections[1]}"
    if not min(detections) > 0.95 * max(detections):
        return label, "FAILED", details
    return label, "met" if baseline_seconds / candidate_seconds >= target else "missed", details


def _count_detections(detections: Sequence[Sized]) -> int:
    return sum(map(len, detections))


def _measure_median_seconds(detect: DetectFunction, batches: Sequence[Sequence[Image]]) -> float:
    for batch in [*batches] * 3:
        detect(batch)
    samples: list[float] = []
    while sum(samples) < _MIN_MEASUREMENT_SECONDS or len(samples) < 10:
        start = time.perf_counter()
        detect(batches[len(samples) % len(batches)])
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
