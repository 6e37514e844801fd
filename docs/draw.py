"""Draw the figures of targets.md."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from exporter.families.yolov5.architectures import ARCHITECTURES
from exporter.training.targets import build_targets

HEAD, IMAGE_SIZE = ARCHITECTURES["yolov5n"].create_head(1), 160
LABEL = (75, 86, 56, 44)
"""Center and size, in pixels."""


def draw_decode() -> Figure:
    logits = np.linspace(-6, 6, 200, dtype=np.float32)
    rows = HEAD.decode(np.repeat(logits[:, None], HEAD.row_length, axis=1), np.zeros((4, len(logits)), np.int64))
    figure = Figure(figsize=(9, 3), layout="constrained")
    center_axes, size_axes = figure.subplots(1, 2)
    center_axes.axhspan(0, 1, color="gold", alpha=0.4, label="Its own cell")
    center_axes.plot(logits, rows[:, 0] / HEAD.strides[0])
    center_axes.set(title="Centre, in cells", xlabel="Logit")
    center_axes.legend()
    size_axes.plot(logits, rows[:, 2] / HEAD.anchors[0][0][0])
    size_axes.set(title="Size, in anchors", xlabel="Logit")
    return figure


def draw_targets() -> Figure:
    x, y, width, height = LABEL
    levels = build_targets(
        torch.tensor([[0, 0, *(value / IMAGE_SIZE for value in LABEL)]]), HEAD, (IMAGE_SIZE, IMAGE_SIZE)
    )
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for axes, level, stride, anchors in zip(figure.subplots(1, 3), levels, HEAD.strides, HEAD.anchors, strict=True):
        for column, row in set(zip(level.gi.tolist(), level.gj.tolist(), strict=True)):
            axes.add_patch(Rectangle((column * stride, row * stride), stride, stride, color="gold", linewidth=0))
        for anchor_width, anchor_height in (anchors[index] for index in level.anchor.unique().tolist()):
            axes.add_patch(
                Rectangle(
                    (x - anchor_width / 2, y - anchor_height / 2),
                    anchor_width,
                    anchor_height,
                    fill=False,
                    color="C0",
                    ls="--",
                )
            )
        axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, fill=False, color="C3", linewidth=2))
        axes.plot(x, y, ".", color="C3")
        grid_lines = range(0, IMAGE_SIZE + 1, stride)
        axes.set(
            title=f"Stride {stride}: {len(level)} slots",
            xticks=grid_lines,
            yticks=grid_lines,
            ylim=(IMAGE_SIZE, 0),
            aspect=1,
        )
        axes.tick_params(length=0, labelbottom=False, labelleft=False)
        axes.grid(linewidth=0.4)
    figure.supxlabel("Red: the label. Yellow: its cells. Dashed: the anchors that match it", fontsize="medium")
    return figure


if __name__ == "__main__":
    for name, draw_figure in (("decode", draw_decode), ("targets", draw_targets)):
        draw_figure().savefig(Path(__file__).with_name("pictures") / f"{name}.png", dpi=90)
