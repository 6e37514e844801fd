"""The anchor-free head, and its decode in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from exporter.core.activations import compute_min_logit, sigmoid, softmax
from exporter.core.boxes import Floats, Ints, Size
from exporter.core.head import Head, get_cell_centers
from exporter.core.output_spec import BOX_COLUMN_COUNT, OutputSpec
from exporter.core.rotated_boxes import rotate_points
from exporter.families.anchor_free.output_specs import TaskName, make_output_spec

if TYPE_CHECKING:
    from exporter.graph.sparse_branch import SparseBranch

SIDE_COUNT = 4
"""A box is the distances from a cell's center to its left, top, right and bottom sides, in units of the stride."""
LOSS_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
ANGLE_SHIFT = -0.25
"""Before YOLO26, an angle is pi times the sum of a sigmoid and this."""


@dataclass(frozen=True)
class AnchorFreeHead(Head):
    """Its network returns every level's box logits, then class logits, then any extra values, then any prototypes.

    That of a classifier, which has no levels, returns one tensor of logits.
    """

    family_name = "anchor_free"

    strides: tuple[int, ...]
    num_classes: int
    bin_count: int
    """Logits per side. The distance is the mean bin index under their softmax, or with one bin the logit itself."""
    is_one_to_one: bool = False
    """Whether this is the branch that is trained to give one row per object, and so needs no NMS."""
    deepest_stride: int | None = None
    """Set if the backbone has a larger stride than any level."""
    task_name: TaskName = "detect"
    extra_count: int = 0
    """Values per cell besides the box and the classes: mask coefficients, keypoint values, or the angle."""
    keypoint_dimension: int = 0
    mask_stride: int = 4
    has_direct_extras: bool = False
    """Whether, as in YOLO26, a keypoint is an offset from the cell's center, and an angle is in radians."""

    @property
    def task(self) -> str:
        return self.task_name

    @property
    def keypoint_transform(self) -> tuple[float, float]:
        """A keypoint's offset from its cell's center is its value times the first, plus the second."""
        return (1, 0) if self.has_direct_extras else (2, -0.5)

    @property
    def output_spec(self) -> OutputSpec:
        spec = make_output_spec(self.task_name, self.extra_count, self.keypoint_dimension)
        return replace(spec, suppression="top_k") if self.is_one_to_one else spec

    @property
    def max_stride(self) -> int:
        return self.deepest_stride or max(self.strides)

    @property
    def logit_tensor_count(self) -> int:
        return len(self.get_logit_channels()) or 1

    def get_logit_channels(self) -> list[int]:
        """Return the channel count of each tensor of logits."""
        counts = SIDE_COUNT * self.bin_count, self.num_classes, self.extra_count
        return [count for count in counts if count for _ in self.strides]

    def get_logit_shapes(self, size: Size) -> list[tuple[int, int, int]]:
        grids = self.get_grid_sizes(size)
        return [(count, *grids[index % len(grids)]) for index, count in enumerate(self.get_logit_channels())]

    def get_output_shapes(self, size: Size) -> list[tuple[int, ...]]:
        if not self.strides:
            return [(self.num_classes,)]
        shapes: list[tuple[int, ...]] = [
            (BOX_COLUMN_COUNT + self.num_classes + self.extra_count, sum(self.count_level_rows(size)))
        ]
        if self.task_name == "segment":
            shapes.append((self.extra_count, size[0] // self.mask_stride, size[1] // self.mask_stride))
        return shapes

    def decode_distances(self, box_logits: Floats) -> Floats:
        """Convert [rows, sides * bins] to [rows, sides]."""
        if self.bin_count == 1:
            return box_logits
        probabilities = softmax(box_logits.reshape(-1, SIDE_COUNT, self.bin_count))
        return np.einsum("rsb,b->rs", probabilities, np.arange(self.bin_count, dtype=np.float32))  # type: ignore[no-any-return]

    def decode_extras(self, values: Floats, centers: Floats, strides: Floats) -> Floats:
        """Decode [rows, extra values]. `centers` and `strides` are those of the rows, as `make_grid` returns them."""
        if self.task_name == "obb" and not self.has_direct_extras:
            return (sigmoid(values) + np.float32(ANGLE_SHIFT)) * np.float32(np.pi)
        if self.task_name != "pose":
            return values
        keypoints = values.reshape(len(values), self.extra_count // self.keypoint_dimension, self.keypoint_dimension)
        gain, shift = np.array(self.keypoint_transform, np.float32)
        points = (keypoints[..., :2] * gain + (centers + shift)[:, None]) * strides[..., None]
        return np.concatenate([points, sigmoid(keypoints[..., 2:])], axis=2).reshape(values.shape)

    def decode_batch(self, values: Sequence[Floats], conf_thres: float = 0) -> list[list[Floats]]:
        if not self.strides:
            return [list(softmax(values[0]))]
        logits, prototypes = values[: self.logit_tensor_count], values[self.logit_tensor_count :]
        return [[self.decode_maps(maps, conf_thres) for maps in zip(*logits, strict=True)], *map(list, prototypes)]

    def decode_maps(
        self, maps: Sequence[Floats], conf_thres: float = 0, branches: Sequence["SparseBranch | None"] = ()
    ) -> Floats:
        """Decode one image's logits into its first output, without the cells that cannot exceed `conf_thres`.

        Where `branches` has an entry, `maps` has its input features in place of its logits.
        """

        def read_logits(index: int, cells: Ints) -> Floats:
            branch = branches[index] if branches else None
            return branch.compute_cells(maps[index], cells) if branch else _gather_cells(maps[index], cells)

        level_rows, level_count = [], len(self.strides)
        for level, stride in enumerate(self.strides):
            class_map = maps[level_count + level]
            is_skipped = class_map.max(axis=0) < compute_min_logit(conf_thres)  # NaN passes, to be reported
            cells, strides = np.flatnonzero(~is_skipped), np.full((1, 1), stride, np.float32)
            box_logits, class_logits, *extras = (
                read_logits(index, cells) for index in range(level, len(maps), level_count)
            )
            centers = get_cell_centers(cells, class_map.shape[2])
            extras = [self.decode_extras(values, centers, strides) for values in extras]
            boxes = convert_to_boxes(
                self.decode_distances(box_logits), centers, *extras if self.task_name == "obb" else ()
            )
            level_rows.append(np.concatenate([boxes * strides, sigmoid(class_logits), *extras], axis=1))
        return np.concatenate(level_rows).T


def get_anchor_free_head(head: Head) -> AnchorFreeHead:
    """Narrow the type of a head that the registry passed to this family."""
    assert isinstance(head, AnchorFreeHead)
    return head


def convert_to_boxes(distances: Floats, centers: Floats, angles: Floats | None = None) -> Floats:
    """Convert the `distances` from cell `centers` to rows of cx, cy, w, h in the same unit.

    With `angles`, [rows, 1], the distances are along each box's own axes.
    """
    before, after = distances[:, :2], distances[:, 2:]
    offsets = (after - before) / 2
    offsets = offsets if angles is None else rotate_points(offsets, angles[:, 0])
    return np.concatenate([centers + offsets, before + after], axis=1)


def _gather_cells(values: Floats, cells: Ints) -> Floats:
    """Return [cells, channels] from a map of [channels, height, width]."""
    rows = values.reshape(len(values), -1).T
    return rows if len(cells) == len(rows) else rows[cells]
