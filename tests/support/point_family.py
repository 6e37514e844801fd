"""A made-up family outside the package, unlike YOLOv5 wherever `OutputSpec` allows.

It has no anchors and no objectness, puts columns before rows, and has its own default thresholds.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from exporter.core.activations import sigmoid
from exporter.core.family import Family
from exporter.core.head import Head
from exporter.core.output_spec import Nms, OutputSpec
from exporter.graph.core import to_float32, to_int64
from exporter.model.network import Detect, Network
from exporter.model.trained import Checkpoint

NAMES = ("red", "green", "blue")
SIZE = (64, 64)
STRIDE = 16


class SavedPoints:
    """The object that this family's checkpoints pickle."""

    def __init__(self, weights):
        self.weights = weights


@dataclass(frozen=True)
class PointHead(Head):
    family_name = "points"
    task = "detect"
    output_spec = OutputSpec(axis_order="columns_first", score_rule="class", default_thresholds=Nms(0.6, 0.7, 300))

    strides: tuple[int, ...]
    num_classes: int
    box_range: float

    def get_output_shapes(self, size):
        return [(4 + self.num_classes, sum(self.count_level_rows(size)))]

    def get_scales(self):
        return np.array([self.box_range] * 4 + [1] * self.num_classes, np.float32)[:, None]

    def decode_batch(self, values, conf_thres=0):
        (logits,) = values
        return [list(sigmoid(logits.reshape(*logits.shape[:2], -1)) * self.get_scales())]


class PointFamily(Family):
    head_type = PointHead

    def get_checkpoint_classes(self):
        return {f"{__name__}.SavedPoints"}

    def load_checkpoint(self, content, sha256, ema):
        if getattr(content, "kind", None) not in self.get_checkpoint_classes():
            return None
        network = make_network()
        network.load_state_dict({name: torch.tensor(array) for name, array in content.state["weights"].items()})
        return Checkpoint(network.eval(), PointHead((STRIDE,), len(NAMES), SIZE[0]), NAMES, SIZE, "model", sha256)

    def append_decode(self, graph, logits, head, size, output):
        columns = graph.add_node("Sigmoid", graph.add_node("Reshape", logits[0], to_int64(0, 0, -1)))
        graph.add_node("Mul", columns, to_float32(*head.get_scales().ravel())[:, None], name=output)


def make_network():
    stem = nn.Sequential(nn.Conv2d(3, 8, STRIDE, STRIDE), nn.SiLU())
    return Network([stem, Detect(nn.ModuleList([nn.Conv2d(8, 4 + len(NAMES), 1)]))], [-1, [0]])


def save_checkpoint(path):
    random = np.random.default_rng(0)
    weights = {
        name: torch.from_numpy(random.normal(0, 0.1 if name.startswith("model.0") else 0.5, tensor.shape)).float()
        for name, tensor in make_network().state_dict().items()
    }
    torch.save(SavedPoints(weights), path)
    return path
