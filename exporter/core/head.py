"""The interface of a head's description. Each family implements it as a frozen dataclass that the manifest stores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.output_spec import OutputSpec
from exporter.core.registry import FAMILIES

if TYPE_CHECKING:
    from exporter.core.family import Family


class Head(ABC):
    """Its network returns `logit_tensor_count` tensors of logits, then the outputs that need no decode."""

    family_name: ClassVar[str]
    strides: tuple[int, ...]
    """One per level, in output order. A classifier has no levels."""
    num_classes: int

    @property
    def family(self) -> "Family":
        return FAMILIES[self.family_name]

    @property
    @abstractmethod
    def task(self) -> str:
        """A name in `TASKS`."""

    @property
    @abstractmethod
    def output_spec(self) -> OutputSpec: ...

    @property
    def max_stride(self) -> int:
        """The input's height and width must be multiples of this."""
        return max(self.strides)

    @property
    def logit_tensor_count(self) -> int:
        return len(self.strides)

    def get_grid_sizes(self, size: Size) -> list[Size]:
        return [(size[0] // stride, size[1] // stride) for stride in self.strides]

    def count_level_rows(self, size: Size) -> list[int]:
        return [height * width for height, width in self.get_grid_sizes(size)]

    def make_grid(self, size: Size) -> tuple[Floats, Floats]:
        """Return each row's cell center as x and y in units of its stride, [rows, 2], and that stride, [rows, 1]."""
        row_counts = self.count_level_rows(size)
        levels = zip(self.get_grid_sizes(size), row_counts, strict=True)
        centers = [get_cell_centers(np.arange(count) % (height * width), width) for (height, width), count in levels]
        return np.concatenate(centers), np.repeat(np.array(self.strides, np.float32), row_counts)[:, None]

    @abstractmethod
    def get_output_shapes(self, size: Size) -> list[tuple[int, ...]]:
        """Return the shape of each output for one image of `size`."""

    @abstractmethod
    def decode_batch(self, values: Sequence[Floats], conf_thres: float = 0) -> list[list[Floats]]:
        """Decode the network's `values` for a batch into each output, indexed by image.

        Rows that cannot exceed `conf_thres` may be omitted.
        """


def get_cell_centers(cells: Ints, grid_width: int) -> Floats:
    """Return x and y, in units of the stride, of flat indices into a grid."""
    rows, columns = np.divmod(cells, grid_width)
    return np.stack([columns, rows], axis=1).astype(np.float32) + np.float32(0.5)


@dataclass(frozen=True)
class GraphHead:
    """A head whose decode is known to be the one in an ONNX graph."""

    head: Head
    logits: list[str]
    """The names of the tensors that the decode reads, in the network's order."""
