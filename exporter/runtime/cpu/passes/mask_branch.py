"""Running the prototypes' layers apart from the network, and only under the boxes that NMS kept.

They are a third of a small model's work. Each of their cells sees only a few cells of the finest level's features, so
a window of those with a margin gives the same values as the whole map.
"""

from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Floats
from exporter.core.output_spec import Window
from exporter.graph.core import Graph, declare_tensor, get_attributes
from exporter.graph.geometry import PER_PIXEL, has_constant_map, trace_geometry
from exporter.graph.session import Session
from exporter.runtime.cpu.passes.subpixel import fold_upsampling, is_doubling


@dataclass(frozen=True)
class MaskBranch:
    features: str
    """The tensor that it reads."""
    session: Session
    margin: int
    scale: int
    stride: int
    """Of the prototypes."""

    def __call__(self, features: Floats, window: Window) -> Floats:
        """Compute one image's prototypes in `window`."""
        top, left = (max(0, span.start // self.scale - self.margin) for span in window)
        bottom, right = (-(-span.stop // self.scale) + self.margin for span in window)
        (values,) = self.session({self.features: np.ascontiguousarray(features[None, :, top:bottom, left:right])})
        rows, columns = (
            slice(span.start - start * self.scale, span.stop - start * self.scale)
            for span, start in zip(window, (top, left), strict=True)
        )
        return values[0, :, rows, columns]


def split_mask_branch(graph: Graph, features: str, stride: int) -> MaskBranch | None:
    """Return the branch, or None unless the prototypes depend only on nearby cells of `features`, a map of `stride`."""
    branch, channels = graph.copy_graph(), trace_geometry(graph)[features].channels
    branch.inputs, branch.outputs = (
        [declare_tensor(features, [1, channels, None, None])],
        [declare_tensor(graph.outputs[-1].name, None)],
    )
    branch, margin, scale = branch.prune_unused(), 0, 1
    for node in branch.nodes:
        options = get_attributes(node)
        if graph.inputs[0].name in node.input:
            return None
        if node.op_type == "Conv":
            side, *others = options.get("kernel_shape", [0])
            steps = {*options.get("strides", []), *options.get("dilations", []), 1}
            if others != [side] or side % 2 == 0 or steps != {1} or options.get("pads", [0] * 4) != [side // 2] * 4:
                return None
            margin += side // 2
        elif is_doubling(node, branch):
            scale *= 2
        elif node.op_type not in PER_PIXEL or has_constant_map(node, branch):
            return None
    return MaskBranch(
        features,
        Session(fold_upsampling(branch).serialize_model(), threads=1),
        margin,
        scale,
        stride // scale,
    )
