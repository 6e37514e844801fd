"""The gate for an oriented-box model. It adds checks of the angles: raw, by ProbIoU on matched boxes, and by mAP."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.output_spec import ImageOutput
from exporter.parity.task_gate import TaskGate


class OrientedBoxGate(TaskGate):
    subject, label_name = "oriented boxes", "polygon"
    tensor_check = "worst angle error relative to pi"
    agreement_check, agreement_summary = (
        "mean ProbIoU error",
        "their oriented boxes have a ProbIoU of {:.4f} (limit {:.4g})",
    )

    def iterate_faults(self, actual: ImageOutput, expected: ImageOutput) -> Iterator[tuple[str, ImageOutput]]:
        angles = expected.extra_columns
        assert angles is not None and actual.extra_columns is not None
        # Degrees would magnify any rounding, so that hypothesis is tested in radians.
        if np.abs(np.radians(actual.extra_columns) - angles).max() / np.pi <= self.limits.raw_ratio:
            yield "Its angle is in degrees, not radians", actual
        for cause, faulty_angles in (
            *(("Its angle is off by a quarter turn", angles + sign * np.pi / 2) for sign in (1, -1)),
            *(("Its angle is off by 45 degrees", angles + sign * np.pi / 4) for sign in (1, -1)),
            ("Its angle has the opposite sign", -angles),
            ("It applies a sigmoid too many to the angle", sigmoid(angles)),
        ):
            yield cause, replace(expected, extra_columns=faulty_angles)
