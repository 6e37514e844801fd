"""The decode in PyTorch, in place and without synchronization, so that a CUDA graph can capture it."""

from collections.abc import Sequence

import numpy as np
import torch

from exporter.core.boxes import Size
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head


class TorchDecoder:
    def __init__(self, head: Yolov5Head, size: Size, device: torch.device) -> None:
        self._head, self._row_counts = head, head.count_level_rows(size)
        # Logits of zero decode to each row's cell center and anchor.
        zeros = [
            np.zeros((head.num_anchors * head.row_length, *grid), np.float32) for grid in head.get_grid_sizes(size)
        ]
        anchor_boxes = torch.from_numpy(head.decode_maps(zeros)[:, :OBJECTNESS].copy()).to(device)
        strides = torch.tensor(head.strides).repeat_interleave(torch.tensor(self._row_counts))
        self._center_range = 2.0 * strides[:, None].to(device)
        self._origins, self._max_sizes = anchor_boxes[:, :2] - self._center_range / 2, 4 * anchor_boxes[:, 2:]

    def __call__(self, levels: Sequence[torch.Tensor], rows: torch.Tensor) -> None:
        for level, target in zip(levels, torch.split(rows, self._row_counts, dim=1), strict=True):
            logits = level.reshape(len(rows), self._head.num_anchors, self._head.row_length, -1).transpose(2, 3)
            torch.sigmoid(logits, out=target.view(logits.shape))
        rows[..., :2].mul_(self._center_range).add_(self._origins)
        rows[..., 2:OBJECTNESS].square_().mul_(self._max_sizes)
