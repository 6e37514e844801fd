"""The layout of a model's outputs. Code outside a family reads columns only through `OutputSpec`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from exporter.core.activations import softmax
from exporter.core.boxes import Floats, Ints, Size, to_corners

Window = tuple[slice, slice]
"""A range of rows and a range of columns."""

BOX_COLUMN_COUNT = 4
CENTER_COLUMNS, SIZE_COLUMNS = slice(0, 2), slice(2, BOX_COLUMN_COUNT)
BOX_COLUMNS, SCORE_COLUMNS = slice(0, BOX_COLUMN_COUNT), slice(BOX_COLUMN_COUNT, None)
"""Of the rows that `OutputSpec.get_rows` returns."""
_CLASS_INDEX_COLUMN, FINAL_COLUMN_COUNT = BOX_COLUMN_COUNT + 1, BOX_COLUMN_COUNT + 2
"""Of the layout that `OutputSpec.to_final_rows` returns."""
MASK_COEFFICIENTS, KEYPOINTS, ANGLE = "mask_coefficients", "keypoints", "angle"
"""The groups of `OutputSpec.extra_columns`. The angle is in radians, and rotates the box about its center."""
_MIN_PROBABILITY = 1e-7
"""An FP16 output cannot hold much less."""
SCORE_TOLERANCE = 1e-3
"""How far rounding may take a score outside the range 0 to 1."""


@dataclass(frozen=True)
class Nms:
    """Score filter and NMS settings: those built into a model, or a family's defaults."""

    conf_thres: float = 0.25
    iou_thres: float = 0.45
    max_det: int = 1000
    agnostic_nms: bool = False


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """A per-image output of shape [channels, height / stride, width / stride], such as mask prototypes."""

    stride: int
    read_window: Callable[[Window], Floats]
    """A backend may compute the values only when this is called."""

    @classmethod
    def from_array(cls, values: Floats, stride: int) -> "FeatureMap":
        return cls(stride, lambda window: values[:, window[0], window[1]])


@dataclass(frozen=True, eq=False)
class ImageOutput:
    """A model's outputs for one image."""

    rows: Floats
    """As `OutputSpec.get_rows` returns them."""
    extra_columns: Floats | None = None
    feature_map: FeatureMap | None = None


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Per row, the first output has a box in input pixels, its scores, then any extra columns.

    Without a box, it has one value per class. A second output is a feature map.
    """

    names: tuple[str, ...] = ("output0",)
    axis_order: Literal["rows_first", "columns_first"] = "rows_first"
    box_format: Literal["cxcywh", "xyxy"] | None = "cxcywh"
    score_rule: Literal["objectness_times_class", "objectness", "class", "class_index", "softmax", "probability"]
    """With "objectness", the class column is ignored. With "class_index", a row has a confidence and a class id.
    A classifier returns logits for "softmax", or else their "probability"."""
    suppression: Literal["greedy", "matrix", "top_k", "built_in"] = "greedy"
    """With "top_k", the best pairs of row and class are the detections. With "built_in", the rows already are.
    With "matrix", a box is suppressed by any more confident one, even one that is suppressed itself."""
    center_source: Literal["cell_offset", "side_distances"] = "cell_offset"
    """What the network predicts a box's center from, which sets the unit of its error."""
    extra_columns: dict[str, int] = field(default_factory=dict)
    """The number of columns in each group, in order."""
    keypoint_shape: tuple[int, int] | None = None
    """The number of keypoints, and of the values of each: x, y and optionally a score."""
    mask_rule: Literal["crop_probabilities", "crop_upsampled_logits"] = "crop_probabilities"
    """Whether a mask is cropped to its box before or after it is upsampled from the prototypes' size."""
    default_thresholds: Nms = Nms()
    logit_tensors: tuple[str, ...] = ()
    """The graph's tensors that the decode reads. Empty if the graph is unknown."""
    decode_sha256: str | None = None
    """Of the nodes from `logit_tensors` to the first output. Another tool may edit them and keep the metadata."""

    @property
    def has_boxes(self) -> bool:
        return self.box_format is not None

    @property
    def extra_column_count(self) -> int:
        return sum(self.extra_columns.values())

    @property
    def has_dense_rows(self) -> bool:
        """Whether the first output has a box for every grid cell."""
        return self.has_boxes and self.suppression != "built_in"

    @property
    def has_only_boxes(self) -> bool:
        """Whether a detection is a box, a confidence and a class, and nothing else."""
        return self.has_boxes and not self.extra_columns and len(self.names) == 1

    @property
    def is_plain_detector(self) -> bool:
        """Whether greedy NMS on the boxes is all of its postprocessing."""
        return self.has_only_boxes and self.suppression == "greedy"

    @property
    def objectness_column(self) -> int | None:
        return BOX_COLUMN_COUNT if self.score_rule in ("objectness_times_class", "objectness") else None

    @property
    def confidence_bound_name(self) -> str:
        """What `get_confidence_bound` returns, for messages."""
        return "best score" if self.objectness_column is None else "objectness"

    @property
    def first_class_column(self) -> int:
        return BOX_COLUMN_COUNT + (self.objectness_column is not None) if self.has_boxes else 0

    @property
    def column_axis(self) -> int:
        """Of the first output."""
        return -2 if self.axis_order == "columns_first" else -1

    def count_classes(self, column_count: int) -> int:
        """Return 0 if the columns do not tell."""
        if self.score_rule == "class_index":
            return 0
        return column_count - self.first_class_column - self.extra_column_count

    def get_rows(self, output: Floats) -> Floats:
        """Return a view of the first output, with or without a batch axis, as [..., rows, box and scores]."""
        rows = output.swapaxes(self.column_axis, -1)
        return rows[..., : rows.shape[-1] - self.extra_column_count]

    def to_logits(self, output: Floats) -> Floats:
        """Return values whose softmax is the probabilities of a classifier's `output`."""
        return np.log(output.clip(min=_MIN_PROBABILITY)) if self.score_rule == "probability" else output

    def to_probabilities(self, output: Floats) -> Floats:
        return output if self.score_rule == "probability" else softmax(output)

    def get_class_scores(self, rows: Floats) -> Floats:
        return rows[..., self.first_class_column : _CLASS_INDEX_COLUMN if self.score_rule == "class_index" else None]

    def get_scores(self, rows: Floats) -> Floats:
        """Return the columns that must lie between 0 and 1."""
        return self.get_class_scores(rows) if self.objectness_column is None else rows[..., SCORE_COLUMNS]

    def read_class_ids(self, rows: Floats) -> Ints:
        """Return the last column of `rows`, which is a class id under the score rule "class_index"."""
        return rows[:, _CLASS_INDEX_COLUMN].astype(np.int64)

    def get_corners(self, rows: Floats) -> Floats:
        return rows[:, BOX_COLUMNS] if self.box_format == "xyxy" else to_corners(rows[:, BOX_COLUMNS])

    def get_confidence_bound(self, rows: Floats) -> Floats:
        """Return a value per row that none of its confidences exceeds: its objectness, or its best class score."""
        if self.objectness_column is None:
            return np.asarray(self.get_class_scores(rows).max(axis=-1))
        return rows[..., self.objectness_column]

    def compute_confidence(self, rows: Floats, class_scores: Floats) -> Floats:
        """Apply the score rule to `class_scores`, [rows, any number of classes], which come from `rows`."""
        if self.objectness_column is None:
            return class_scores
        objectness = rows[:, self.objectness_column, None]
        return objectness if self.score_rule == "objectness" else objectness * class_scores

    def to_final_rows(self) -> "OutputSpec":
        """Return the layout after a selection in the model: rows of box, confidence, class id and extra columns.

        The box is x1, y1, x2, y2, unless it is rotated.
        """
        box_format: Literal["cxcywh", "xyxy"] = "cxcywh" if ANGLE in self.extra_columns else "xyxy"
        return replace(
            self, axis_order="rows_first", box_format=box_format, score_rule="class_index", suppression="built_in"
        )

    def read_image_output(self, outputs: Sequence[Floats], size: Size) -> ImageOutput:
        """Split one image's `outputs`, which have no batch axis. `size` is that of the input."""
        rows = self.get_rows(outputs[0])
        extra_columns = outputs[0].swapaxes(self.column_axis, -1)[:, rows.shape[-1] :] if self.extra_columns else None
        if len(outputs) == 1:
            return ImageOutput(rows, extra_columns)
        return ImageOutput(rows, extra_columns, FeatureMap.from_array(outputs[1], size[0] // outputs[1].shape[1]))

    def read_batch_outputs(self, outputs: Sequence[Sequence[Floats] | Floats], size: Size) -> list[ImageOutput]:
        """Split `outputs`, each of which is indexed by image."""
        return [self.read_image_output(image_outputs, size) for image_outputs in zip(*outputs, strict=True)]
