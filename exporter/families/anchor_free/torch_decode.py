"""The decode in PyTorch: for the loss, and without synchronization for a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from exporter.core.boxes import Size
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS
from exporter.families.anchor_free.head import SIDE_COUNT, AnchorFreeHead


class TorchDecoder:
    def __init__(self, head: AnchorFreeHead, size: Size, device: torch.device) -> None:
        self._head = head
        self.centers, self.strides = (torch.from_numpy(array).to(device) for array in head.make_grid(size))
        """As `AnchorFreeHead.make_grid` returns them."""
        self._bins = torch.arange(head.bin_count, dtype=torch.float32, device=device)[:, None]

    def decode_distances(self, box_logits: Tensor) -> Tensor:
        """Convert [..., sides * bins, rows] to [..., rows, sides]."""
        if len(self._bins) > 1:
            box_logits = (torch.unflatten(box_logits, -2, (SIDE_COUNT, -1)).softmax(dim=-2) * self._bins).sum(dim=-2)
        return box_logits.mT

    def decode_boxes(self, box_logits: Tensor) -> Tensor:
        """Convert [batch, sides * bins, rows] to [batch, rows, 4]: cx, cy, w, h in pixels."""
        return convert_to_boxes(self.decode_distances(box_logits), self.centers) * self.strides

    def __call__(self, logits: Sequence[Tensor], output: Tensor) -> None:
        box_logits, class_logits = concatenate_levels(logits, self._head)
        output[:, BOX_COLUMNS] = self.decode_boxes(box_logits).mT
        torch.sigmoid(class_logits, out=output[:, SCORE_COLUMNS])


def concatenate_levels(logits: Sequence[Tensor], head: AnchorFreeHead) -> list[Tensor]:
    """Return each branch's logits as [batch, channels, rows]."""
    level_count = len(head.strides)
    return [
        torch.cat([level.flatten(2) for level in logits[start : start + level_count]], 2)
        for start in range(0, len(logits), level_count)
    ]


def convert_to_boxes(distances: Tensor, centers: Tensor) -> Tensor:
    """Convert the `distances` from cell `centers` to rows of cx, cy, w, h in the same unit."""
    before, after = distances.chunk(2, dim=-1)
    return torch.cat([centers + (after - before) / 2, before + after], dim=-1)


def convert_to_distances(boxes: Tensor, centers: Tensor) -> Tensor:
    """The inverse of `convert_to_boxes`."""
    offset, half_size = boxes[..., :2] - centers, boxes[..., 2:] / 2
    return torch.cat([half_size - offset, half_size + offset], dim=-1)
