"""One image of the gate, with its labels and letterbox, and the training targets that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from exporter.core.boxes import Floats, Ints, Size, to_centers
from exporter.core.letterbox import Letterbox
from exporter.data.labels import Sample, to_pixels


@dataclass(frozen=True, eq=False)
class Case:
    sample: Sample
    letterbox: Letterbox
    labeled: bool

    @property
    def size(self) -> Size:
        return self.letterbox.canvas

    @property
    def boxes(self) -> Floats:
        """The labels as corner coordinates in input pixels."""
        return self.letterbox.to_canvas(to_pixels(self.sample.labels, self.letterbox.source))

    @property
    def labels(self) -> torch.Tensor:
        """Rows of image index, class, cx, cy, w, h, normalized to the input size: the format of `build_targets`."""
        boxes = to_centers(self.boxes) / np.array(self.size[::-1] * 2, np.float32)
        return torch.from_numpy(np.column_stack([np.zeros(len(boxes), np.float32), self.sample.labels[:, 0], boxes]))


@dataclass(frozen=True, eq=False)
class Assignment:
    """The output rows that training would assign to one image's labels, given one model's predictions."""

    row_index: Ints
    label_index: Ints
    class_target: Floats


@dataclass(frozen=True, eq=False)
class OutputLoss:
    terms: Floats
    """One value for each of `Family.get_loss_terms`."""
    assignment: Assignment | None = None
    """Set if it depends on the predictions."""


@dataclass(frozen=True, eq=False)
class GateTargets:
    """The labeled images of a gate. The losses are empty, or have one entry for each of `cases`."""

    cases: Sequence[Case]
    actual_losses: Sequence[OutputLoss]
    expected_losses: Sequence[OutputLoss]
