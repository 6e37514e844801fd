"""Comparing an exported graph with the model that it came from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from exporter.core.boxes import Floats, Image, Shape, Size, format_shape
from exporter.core.head import Head
from exporter.core.manifest import Precision, Verification
from exporter.core.synthetic_images import make_extreme_images, make_synthetic_image
from exporter.data.images import read_image
from exporter.errors import CheckError
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, measure_outputs, merge_drifts, widen_limits
from exporter.graph.core import Graph
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.outputs import INPUT
from exporter.graph.session import Session
from exporter.model.checkpoint import Checkpoint


def make_verification_images(size: Size, precision: Precision) -> list[Image]:
    """Return synthetic images. FP16 also gets extreme ones, which show how far rounding is amplified."""
    return [
        make_synthetic_image(0, size),
        make_synthetic_image(1, size),
        *(make_extreme_images(size) if precision == "fp16" else []),
    ]


class MismatchError(CheckError):
    """The graph runs, and its output is too far from PyTorch's."""


@dataclass(frozen=True)
class VerificationBatch:
    """Images to run as one batch. They repeat to fill it."""

    label: str
    images: Sequence[Image]
    shape: Shape


def generate_verification_batches(
    shape: Shape, dynamic: bool, stride: int, synthetic_images: Sequence[Image], files: Sequence[Path]
) -> Iterator[VerificationBatch]:
    """Yield synthetic images, other shapes for a dynamic graph, then `files`, which are read lazily."""
    batch_size = shape[0]
    for start in range(0, len(synthetic_images), batch_size):
        yield VerificationBatch("a synthetic image", synthetic_images[start : start + batch_size], shape)
    if dynamic:
        for other_shape in ((3, 3 * stride, 5 * stride), (1, 5 * stride, 3 * stride)):
            yield VerificationBatch(
                f"synthetic images of {format_shape(other_shape)}", synthetic_images[: other_shape[0]], other_shape
            )
    for start in range(0, len(files), batch_size):
        paths = files[start : start + batch_size]
        yield VerificationBatch(", ".join(map(str, paths)), [read_image(path) for path in paths], shape)


def verify_model(
    model: bytes,
    checkpoint: Checkpoint,
    precision: Precision,
    batches: Iterable[VerificationBatch],
    counts: tuple[int, int],
    simulation: Checkpoint | None = None,
) -> Verification:
    """Raise `MismatchError` unless every row of every batch is within the precision's limits.

    `counts` are those of the synthetic images and of the user's, for the record. A quantised graph must be about as
    close to the checkpoint as its `simulation` is.
    """
    onnx.checker.check_model(model, full_check=True)
    sessions = {"on ONNX Runtime": Session(model)}
    if precision != "fp32":  # a CPU keeps FP32 between layers, which would hide what a GPU does
        graph = simulate_fp16(Graph.from_model(onnx.load_from_string(model)))
        sessions["with every layer rounded to FP16"] = Session(graph.serialize_model())
    drifts, shapes = [], []
    for batch in batches:
        size = batch.shape[1:]
        tensor = checkpoint.preprocessing.make_tensor(batch.images, size)
        expected = [[output[0] for output in checkpoint.compute_outputs(image[None])] for image in tensor]
        if not all(np.isfinite(output).all() for outputs in expected for output in outputs):
            raise CheckError(f"the checkpoint itself gives NaN or infinity on {batch.label}. Nothing was written")
        slots = np.arange(batch.shape[0]) % len(tensor)
        for runtime, session in sessions.items():
            for slot, *actual in zip(slots, *session({INPUT: tensor[slots]}), strict=True):
                drifts.append(measure_outputs(actual, expected[slot], checkpoint.head, size))
                problem = find_tolerance_violations(drifts[-1], LIMITS[precision])
                if problem and precision == "fp32":
                    exact = [output[0] for output in checkpoint.compute_outputs(tensor[slot, None], float64=True)]
                    problem = _find_violations_beyond_rounding(
                        actual, expected[slot], exact, checkpoint.head, size, precision
                    )
                elif problem and simulation:
                    rounded = [output[0] for output in simulation.compute_outputs(tensor[slot, None])]
                    problem = _find_violations_beyond_rounding(
                        actual, rounded, expected[slot], checkpoint.head, size, precision
                    )
                if problem:
                    raise MismatchError(f"the export differs from PyTorch {runtime}, on {batch.label}: {problem}")
        shapes.append(batch.shape)
    return Verification(*counts, tuple(dict.fromkeys(shapes)), merge_drifts(drifts))


def _find_violations_beyond_rounding(
    actual: list[Floats], rounded: list[Floats], exact: list[Floats], head: Head, size: Size, precision: Precision
) -> str | None:
    """Compare `actual` with `exact`, allowing for the error of `rounded`, PyTorch's result in this precision."""
    limits = widen_limits(LIMITS[precision], measure_outputs(rounded, exact, head, size))
    return find_tolerance_violations(measure_outputs(actual, exact, head, size), limits)
