"""Measure a model's latency and throughput, from decoded frames to detections."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Image
from exporter.core.synthetic_images import make_synthetic_image
from exporter.runtime.detector import Detector

END_TO_END_STAGE = "whole"
_SYNTHETIC_FRAME_SIZE = (720, 1280)
_WARMUP_COUNT = 3
_MIN_SAMPLE_COUNT = 5


@dataclass(frozen=True)
class Timing:
    """Latency percentiles in seconds per batch, and the throughput."""

    p50: float
    p99: float
    images_per_second: float


@dataclass(frozen=True)
class Benchmark:
    batch_size: int
    sample_count: int
    stages: dict[str, Timing]
    """One batch at a time: each stage alone, then `END_TO_END_STAGE`, an uninstrumented call."""
    images_per_second: float
    """With batches overlapping, as in `Detector.stream`."""


def benchmark(detector: Detector, images: Sequence[Image] = (), seconds: float = 6) -> Benchmark:
    """Time `detector` for about `seconds`. The default image, a synthetic 720p frame, understates NMS time."""
    images = images or [make_synthetic_image(0, _SYNTHETIC_FRAME_SIZE)]
    frames = itertools.cycle(images)
    batches = [list(itertools.islice(frames, detector.batch_size)) for _ in range(0, len(images), detector.batch_size)]
    for batch in batches * _WARMUP_COUNT:
        detector.time_stages(batch)
        detector.detect_batch(batch)

    samples = defaultdict(list)
    for batch, _ in zip(itertools.cycle(batches), _iterate_for_duration(seconds / 3), strict=False):
        for stage, duration in detector.time_stages(batch).items():
            samples[stage].append(duration)
    for batch, _ in zip(itertools.cycle(batches), _iterate_for_duration(seconds / 3), strict=False):
        start = time.perf_counter()
        detector.detect_batch(batch)
        samples[END_TO_END_STAGE].append(time.perf_counter() - start)
    stages = {
        stage: Timing(*np.percentile(durations, [50, 99]).tolist(), detector.batch_size / float(np.mean(durations)))  # type: ignore[call-arg]
        for stage, durations in samples.items()
    }
    _measure_throughput(detector, batches, seconds / 12)  # warm-up: `stream` loads its own session
    return Benchmark(
        detector.batch_size,
        min(map(len, samples.values())),
        stages,
        _measure_throughput(detector, batches, seconds / 3),
    )


def _measure_throughput(detector: Detector, batches: Sequence[Sequence[Image]], seconds: float) -> float:
    frames = (
        frame
        for batch, _ in zip(itertools.cycle(batches), _iterate_for_duration(seconds), strict=False)
        for frame in batch
    )
    start = time.perf_counter()
    return sum(1 for _ in detector.stream(frames)) / (time.perf_counter() - start)


def _iterate_for_duration(seconds: float) -> Iterator[int]:
    deadline = time.perf_counter() + seconds
    return itertools.takewhile(
        lambda iteration: iteration < _MIN_SAMPLE_COUNT or time.perf_counter() < deadline, itertools.count()
    )
