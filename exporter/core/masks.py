"""Instance masks: coefficients times prototypes, cropped to the box, upsampled and thresholded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats, Ints, Size
from exporter.core.letterbox import Letterbox
from exporter.core.output_spec import Window

Bits = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's pixels in the source image. It is stored at the prototypes' resolution and upsampled on demand."""

    cells: Floats
    """Probabilities inside the box, framed by zeros except at the canvas's edge. With `box`, logits around it."""
    corner: Size
    """Of `cells` among the prototypes'."""
    stride: int
    letterbox: Letterbox
    box: tuple[float, float, float, float] | None = None
    """Corners on the canvas, if the mask is cropped after upsampling."""

    @classmethod
    def from_array(cls, bits: Bits) -> "Mask":
        """The inverse of `array`."""
        size, (left, top, width, height) = (bits.shape[0], bits.shape[1]), cv2.boundingRect(bits.view(np.uint8))
        cells = bits[top : top + height, left : left + width].astype(np.float32)
        return cls(cells, (top, left), 1, Letterbox.from_sizes(size, size))

    @classmethod
    def from_union(cls, masks: Sequence["Mask"]) -> "Mask":
        """Return the union of `masks`, which are of one image."""
        windows = [mask.patch[0] for mask in masks]
        top, left = (min(window[axis].start for window in windows) for axis in range(2))
        bottom, right = (max(window[axis].stop for window in windows) for axis in range(2))
        cells, size = np.zeros((bottom - top, right - left), np.float32), masks[0].letterbox.source
        for (rows, columns), bits in (mask.patch for mask in masks):
            cells[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left][bits] = 1
        return cls(cells, (top, left), 1, Letterbox.from_sizes(size, size))

    def translate_to(self, origin: Size, size: Size) -> "Mask":
        """Return this mask of an unscaled tile in the image of `size` where the tile starts at `origin`."""
        top, left = (offset - start for offset, start in zip(self.letterbox.offset, origin, strict=True))
        return replace(self, letterbox=replace(self.letterbox, source=size, offset=(top, left)))

    @cached_property
    def patch(self) -> tuple[Window, Bits]:
        """A window of the image that contains the mask, and the mask in that window."""
        letterbox, scale = self.letterbox, self.letterbox.gain / self.stride
        spans, shifts = [], []
        axes = zip(self.corner, self.cells.shape, letterbox.offset, letterbox.source, strict=True)
        for axis, (first, count, offset, length) in enumerate(axes):
            origin = offset / self.stride - first
            ends = [math.floor(-origin / scale), math.ceil((count - origin) / scale)]
            if self.box:  # the source pixels whose position on the canvas is in the box
                ends = [math.ceil((end - offset + 0.5) / letterbox.gain - 0.5) for end in self.box[1 - axis :: 2]]
            start, stop = (min(max(end, 0), length) for end in (ends[0], max(ends)))
            spans.append(slice(start, stop))
            shifts.append((start + 0.5) * scale + origin - 0.5)
        rows, columns = spans
        size = columns.stop - columns.start, rows.stop - rows.start
        if not min(size) or not self.cells.size:
            return (rows, columns), np.zeros(size[::-1], bool)
        matrix = np.array([[scale, 0, shifts[1]], [0, scale, shifts[0]]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        values = cv2.warpAffine(self.cells, matrix, size, None, flags, cv2.BORDER_REPLICATE)
        return (rows, columns), values > (0 if self.box else 0.5)

    def array(self) -> Bits:
        """Return the mask at the size of the image."""
        mask, (window, bits) = np.zeros(self.letterbox.source, bool), self.patch
        mask[window] = bits
        return mask

    def polygons(self) -> list[Ints]:
        """Return the outer contour of each part, the largest first, as x and y of its border pixels."""
        (rows, columns), bits = self.patch
        if not bits.size:
            return []
        outlines, _ = cv2.findContours(
            bits.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(columns.start, rows.start)
        )
        largest = sorted((outline for outline in outlines if len(outline) > 2), key=cv2.contourArea, reverse=True)
        return [outline.reshape(-1, 2).astype(np.int64) for outline in largest]

    def rle(self) -> dict[str, Any]:
        """Return the exact mask in COCO's compressed run-length encoding."""
        ((rows, columns), bits), (height, width) = self.patch, self.letterbox.source
        row, column = np.nonzero(np.diff(bits, axis=0, prepend=False, append=False))
        positions, counts = np.unique((column + columns.start) * height + row + rows.start, return_counts=True)
        edges = positions[(counts == 1) & (positions < height * width)]  # a run may go on from one column into the next
        return {"size": [height, width], "counts": _encode_runs(np.diff(edges, prepend=0, append=height * width))}


def crop_masks(
    coefficients: Floats,
    boxes: Floats,
    prototypes: Callable[[Window], Floats],
    stride: int,
    letterbox: Letterbox,
    *,
    crops_after_upsampling: bool = False,
) -> tuple[Mask, ...]:
    """Compute a mask for each of `boxes`, corners on the canvas. `prototypes` is called once, for their union."""
    height, width = (side // stride for side in letterbox.canvas)
    margins = np.array([-2, -2, 1, 1]) if crops_after_upsampling else 0  # the cells that interpolation reads
    spans = (np.ceil(boxes / stride) + margins).clip(0, [width, height] * 2).astype(int)
    nonempty_spans = spans[(spans[:, 2:] > spans[:, :2]).all(axis=1)]
    empty = Mask(np.zeros((0, 0), np.float32), (0, 0), stride, letterbox)
    if not len(nonempty_spans):
        return (empty,) * len(boxes)
    (x0, y0), (x1, y1) = nonempty_spans[:, :2].min(axis=0).tolist(), nonempty_spans[:, 2:].max(axis=0).tolist()
    values, masks = prototypes((slice(y0, y1), slice(x0, x1))), []
    for weights, box, (left, top, right, bottom) in zip(coefficients, boxes.tolist(), spans.tolist(), strict=True):
        if right <= left or bottom <= top:
            masks.append(empty)
            continue
        logits = np.einsum("c,cyx->yx", weights, values[:, top - y0 : bottom - y0, left - x0 : right - x0])
        if crops_after_upsampling:
            masks.append(Mask(logits, (top, left), stride, letterbox, tuple(box)))
            continue
        border = int(top > 0), int(bottom < height), int(left > 0), int(right < width)
        cells = np.asarray(cv2.copyMakeBorder(sigmoid(logits), *border, cv2.BORDER_CONSTANT), np.float32)
        masks.append(Mask(cells, (top - border[0], left - border[2]), stride, letterbox))
    return tuple(masks)


def _encode_runs(runs: Ints) -> str:
    """Encode run lengths as COCO does: from the fourth on as a difference, 5 bits per character, low bits first."""
    values = np.concatenate([runs[:3], runs[3:] - runs[1:-2]])
    shifted = values[:, None] >> np.arange(0, 40, 5)
    continues = (shifted < -16) | (shifted > 15)
    used = np.column_stack([np.ones(len(values), bool), continues[:, :-1]])
    return str((48 + (shifted & 31) + 32 * continues)[used].astype(np.uint8).tobytes().decode())
