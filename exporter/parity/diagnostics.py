"""Diagnosis of tensor mismatches. A cause is reported only if reversing it makes the outputs agree."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats
from exporter.core.head import Head
from exporter.core.input_spec import IMAGENET
from exporter.core.output_spec import OutputSpec
from exporter.errors import InputError
from exporter.evaluation.tolerances import Tolerances
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.stages.tensors import are_outputs_close

_MEAN, _STD = np.array([IMAGENET.mean, IMAGENET.deviation], np.float32)[..., None, None]


def diagnose_mismatch(
    model: ModelUnderTest, checkpoint: Checkpoint, weights: Path, tensor: Floats, limits: Tolerances
) -> str | None:
    """Return the cause of the mismatch on the batch `tensor`, or None if no known cause is confirmed."""
    actual, expected = model.compute_first_output(tensor), checkpoint.predict(tensor)

    def are_close(first: Floats, second: Floats) -> bool:
        return are_outputs_close(first, second, checkpoint.head, model.size, limits)

    def iterate_causes() -> Iterator[tuple[str, bool]]:
        if len(tensor) > 1:
            unbatched = np.concatenate([model.compute_first_output(image[None]) for image in tensor[1:3]])
            yield (
                "Only the first image of a batch is right",
                are_close(actual[:1], expected[:1]) and are_close(unbatched, expected[1:3]),
            )
        yield from iterate_input_faults(model, tensor[:1], lambda output: are_close(output, expected[:1]))
        if checkpoint.weights == "ema":
            with contextlib.suppress(InputError):
                raw_checkpoint = load_checkpoint(weights, ema=False)
                if raw_checkpoint.head == checkpoint.head:
                    yield (
                        "It has the checkpoint's raw weights, not its EMA weights",
                        are_close(actual, raw_checkpoint.predict(tensor)),
                    )
        with contextlib.suppress(InputError):
            for branch in _load_other_branches(weights, checkpoint.head):
                names = ("ordinary", "one-to-one")[:: 1 if checkpoint.head.output_spec.suppression == "top_k" else -1]
                yield (
                    f"It has the wrong branch: the checkpoint's {names[0]} branch, not its {names[1]} branch",
                    are_close(actual, branch.predict(tensor)),
                )
        yield (
            "It applies a sigmoid too many to the class scores",
            are_close(actual, _apply_sigmoid(expected, checkpoint.head.output_spec)),
        )
        yield (
            "Its classes are in another order",
            are_close(*(_sort_class_scores(output, checkpoint.head.output_spec) for output in (actual, expected))),
        )

    if are_close(actual, expected):
        return None
    return next((cause for cause, is_confirmed in iterate_causes() if is_confirmed), None)


def iterate_input_faults(
    model: ModelUnderTest, tensor: Floats, is_expected: Callable[[Floats], bool]
) -> Iterator[tuple[str, bool]]:
    """Yield each known fault of the input, and whether correcting `tensor` for it gives the expected first output."""
    for cause, corrected_input in (
        ("It takes BGR, not RGB", tensor[:, ::-1]),
        ("It multiplies its input by 255, or leaves out the division", tensor / 255),
        ("It takes 0 to 255, not 0 to 1", tensor * 255),
        ("It normalises its input with ImageNet's mean and deviation", tensor * _STD + _MEAN),
    ):
        yield cause, is_expected(model.compute_first_output(np.ascontiguousarray(corrected_input, np.float32)))


def _load_other_branches(weights: Path, head: Head) -> list[Checkpoint]:
    whole = load_checkpoint(weights)
    branches = (whole, whole.head.family.select_one_to_one_branch(whole))
    return [branch for branch in branches if branch and branch.head != head]


def _apply_sigmoid(output: Floats, spec: OutputSpec) -> Floats:
    output = output.copy()
    scores = spec.get_class_scores(spec.get_rows(output))
    scores[:] = sigmoid(scores)
    return output


def _sort_class_scores(output: Floats, spec: OutputSpec) -> Floats:
    output = output.copy()
    spec.get_class_scores(spec.get_rows(output)).sort()
    return output
