"""Assignment of labels to the head's slots, and the logits that decode to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from exporter.core.boxes import Size
from exporter.core.hyperparameters import LossSettings

if TYPE_CHECKING:
    from exporter.families.yolov5.head import Yolov5Head

_CELL_OFFSETS = ((0, 0), (0.5, 0), (0, 0.5), (-0.5, 0), (0, -0.5))
"""The cell that contains the center, then its neighbors to the left, above, to the right and below."""


@dataclass(frozen=True, eq=False)
class Targets:
    """One level's assigned slots, ordered by neighbor, anchor and label. A slot may appear more than once."""

    label: Tensor
    """The index of the label that is assigned to each slot."""
    image: Tensor
    anchor: Tensor
    gj: Tensor
    gi: Tensor
    class_id: Tensor
    box: Tensor
    """The center's offset from the cell's corner, then width and height, in cells."""
    anchor_size: Tensor
    """In cells."""

    def __len__(self) -> int:
        return len(self.label)

    def gather_slots(self, level: Tensor) -> Tensor:
        """Gather the assigned slots from `level`, which is [batch, anchors, ny, nx, ...]."""
        return level[self.image, self.anchor, self.gj, self.gi]


def compute_anchor_ratios(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return, per anchor and size, the largest of their width and height ratios and the reciprocals."""
    ratio = sizes / anchors[:, None]
    return torch.maximum(ratio, 1 / ratio).amax(dim=2)


def build_targets(
    labels: Tensor, head: "Yolov5Head", size: Size, anchor_t: float = LossSettings.anchor_t
) -> list[Targets]:
    """Assign `labels`, rows of image, class and normalized cx, cy, w, h, to each level of an input of `size`."""
    levels = []
    cell_offsets = labels.new_tensor(_CELL_OFFSETS)
    for stride, anchors, (ny, nx) in zip(head.strides, head.anchors, head.get_grid_sizes(size), strict=True):
        grid_size, anchor_sizes = labels.new_tensor([nx, ny]), labels.new_tensor(anchors) / stride
        centers, sizes = labels[:, 2:4] * grid_size, labels[:, 4:6] * grid_size
        edge_distances = torch.cat([centers, grid_size - centers], dim=1).T
        uses_neighbor = (edge_distances % 1 < 0.5) & (edge_distances > 1)
        uses_cell = torch.cat([torch.ones_like(uses_neighbor[:1]), uses_neighbor])
        offset_index, anchor, label = (
            (uses_cell[:, None] & (compute_anchor_ratios(sizes, anchor_sizes) < anchor_t)).nonzero().T
        )
        cell = torch.minimum((centers[label] - cell_offsets[offset_index]).trunc().clamp(min=0), grid_size - 1)
        image, class_id = labels[label, :2].long().T
        gi, gj = cell.long().T
        box = torch.cat([centers[label] - cell, sizes[label]], dim=1)
        levels.append(Targets(label, image, anchor, gj, gi, class_id, box, anchor_sizes[anchor]))
    return levels


def encode(targets: Targets, margin: float | None = None) -> Tensor:
    """Return the four box logits that decode to each target.

    A target outside the decode's range, such as a size of 4 anchors, gives NaN. With a `margin`, its sigmoid is instead
    clamped to [margin, 1 - margin].
    """
    offsets, sizes = targets.box.double().chunk(2, dim=1)
    sigmoids = torch.cat([(offsets + 0.5) / 2, (sizes / targets.anchor_size).sqrt() / 2], dim=1)
    return sigmoids.logit(margin).nan_to_num(torch.nan, torch.nan, torch.nan).to(targets.box.dtype)


def output_rows(levels: Sequence[Targets], head: "Yolov5Head", size: Size) -> list[Tensor]:
    """Return, per level, the row index of each slot in an exported model's output."""
    row_counts = head.count_level_rows(size)
    return [
        sum(row_counts[:index]) + (level.anchor * ny + level.gj) * nx + level.gi
        for index, (level, (ny, nx)) in enumerate(zip(levels, head.get_grid_sizes(size), strict=True))
    ]
