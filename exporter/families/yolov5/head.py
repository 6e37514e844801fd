"""YOLOv5's head, and its decode in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exporter.core.activations import compute_min_logit, sigmoid
from exporter.core.boxes import Floats, Ints, Size
from exporter.core.head import Head
from exporter.core.output_spec import MASK_COEFFICIENTS, OutputSpec

OBJECTNESS = 4
"""A row is cx, cy, w, h, objectness, then one score per class, then any mask coefficients."""
DETECTION_SPEC = OutputSpec(score_rule="objectness_times_class")
CLASSIFICATION_SPEC = OutputSpec(box_format=None, score_rule="softmax")


def make_segmentation_spec(num_masks: int) -> OutputSpec:
    return OutputSpec(
        names=("output0", "output1"),
        score_rule="objectness_times_class",
        extra_columns={MASK_COEFFICIENTS: num_masks},
    )


@dataclass(frozen=True)
class Yolov5Head(Head):
    family_name = "yolov5"

    strides: tuple[int, ...]
    anchors: tuple[tuple[tuple[float, float], ...], ...]
    """Per level, each anchor's width and height in pixels."""
    num_classes: int
    deepest_stride: int | None = None
    """Set if the backbone has a larger stride than any level."""
    num_masks: int = 0
    """The number of prototypes of a segmentation model."""
    mask_stride: int = 4
    is_yolov7: bool = False

    @property
    def task(self) -> str:
        return "classify" if not self.strides else "segment" if self.num_masks else "detect"

    @property
    def output_spec(self) -> OutputSpec:
        if not self.strides:
            return CLASSIFICATION_SPEC
        if self.is_yolov7 and self.num_classes == 1:  # its single class logit is never trained
            return OutputSpec(score_rule="objectness")
        return make_segmentation_spec(self.num_masks) if self.num_masks else DETECTION_SPEC

    @property
    def num_anchors(self) -> int:
        return len(self.anchors[0])

    @property
    def first_mask_column(self) -> int:
        return OBJECTNESS + 1 + self.num_classes

    @property
    def row_length(self) -> int:
        return self.first_mask_column + self.num_masks

    @property
    def max_stride(self) -> int:
        return self.deepest_stride or max(self.strides)

    def count_level_rows(self, size: Size) -> list[int]:
        return [self.num_anchors * ny * nx for ny, nx in self.get_grid_sizes(size)]

    def get_output_shapes(self, size: Size) -> list[tuple[int, ...]]:
        if not self.strides:
            return [(self.num_classes,)]
        shapes: list[tuple[int, ...]] = [(sum(self.count_level_rows(size)), self.row_length)]
        if self.num_masks:
            shapes.append((self.num_masks, size[0] // self.mask_stride, size[1] // self.mask_stride))
        return shapes

    def decode(self, logits: Floats, slots: Ints) -> Floats:
        """Decode rows of logits. `slots` holds their levels, anchors, grid rows and grid columns: [4, rows]."""
        level, anchor, gj, gi = slots
        rows = sigmoid(logits)
        rows[:, self.first_mask_column :] = logits[:, self.first_mask_column :]
        stride = np.array(self.strides, np.float32)[level]
        rows[:, 0] = (rows[:, 0] * 2 - 0.5 + gi) * stride
        rows[:, 1] = (rows[:, 1] * 2 - 0.5 + gj) * stride
        rows[:, 2:4] = (rows[:, 2:4] * 2) ** 2 * np.array(self.anchors, np.float32)[level, anchor]
        return rows

    def decode_maps(self, maps: Sequence[Floats], min_logit: float = -np.inf) -> Floats:
        """Decode one image's logits, [anchors * row length, ny, nx] per level, into rows in output order.

        Rows whose objectness logit is below `min_logit` are omitted.
        """
        logits, slots = [], []
        for level, values in enumerate(maps):
            values = values.reshape(self.num_anchors, self.row_length, *values.shape[1:])
            anchor, gj, gi = np.nonzero(~(values[:, OBJECTNESS] < min_logit))  # NaN passes, to be reported
            logits.append(values[anchor, :, gj, gi])
            slots.append(np.stack([np.full_like(anchor, level), anchor, gj, gi]))
        return self.decode(np.concatenate(logits), np.concatenate(slots, axis=1))

    def decode_batch(self, values: Sequence[Floats], conf_thres: float = 0) -> list[list[Floats]]:
        levels, outputs = values[: len(self.strides)], [list(batch) for batch in values[len(self.strides) :]]
        if levels:
            min_logit = compute_min_logit(conf_thres)
            outputs.insert(0, [self.decode_maps(maps, min_logit) for maps in zip(*levels, strict=True)])
        return outputs


def get_yolov5_head(head: Head) -> Yolov5Head:
    """Narrow the type of a head that the registry passed to this family."""
    assert isinstance(head, Yolov5Head)
    return head
