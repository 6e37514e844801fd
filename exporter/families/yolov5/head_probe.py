"""Recognizing YOLOv5's head in a graph from any exporter.

Exporters write the decode in many ways, so it is recognised by what it does. The nodes after the last convolutions
are run alone on made-up logits, and they count as YOLOv5's decode only if our own gives the same rows.
"""

import math
from dataclasses import replace

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats, Shape
from exporter.core.head import GraphHead
from exporter.core.shape_limits import check_output_size
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.graph.core import Graph, get_dims
from exporter.graph.decode_isolation import find_last_convolutions, is_finite_pointwise, make_probe_logits, run_decode
from exporter.graph.geometry import Geometry, find_deepest_stride, trace_geometry

_MIN_SAMPLED_LOGIT = 3.0
"""Rows above this objectness logit, about one in eight, are compared."""


def probe_head(graph: Graph, shape: Shape, recorded_head: Yolov5Head | None = None) -> GraphHead | None:
    """Return the head of an FP32 graph at input `shape`, or None if its decode is not the standard one.

    Where a fork's layers hide the strides, those of `recorded_head` are tried.
    """
    convs = find_last_convolutions(graph)
    geometry = trace_geometry(graph)
    strides = [int(geometry[conv.output[0]].stride or 0) for conv in convs]
    if recorded_head and not all(strides) and len(convs) == len(recorded_head.strides):
        strides = list(recorded_head.strides)
    if not convs or not all(strides) or not all(is_finite_pointwise(conv, graph) for conv in convs):
        return None
    logits = [conv.output[0] for conv in convs]
    _, height, width = shape
    map_shapes = [
        (geometry[name].channels or 0, height // stride, width // stride)
        for name, stride in zip(logits, strides, strict=True)
    ]
    check_output_size(sum(map(math.prod, map_shapes)), shape, "the model")
    maps = [make_probe_logits(*map_shape, seed=level) for level, map_shape in enumerate(map_shapes)]
    masks = next((geometry[item.name] for item in graph.outputs[1:] if len(get_dims(item)) == 4), Geometry())
    output = run_decode(graph, logits, maps, shape)
    head = None if output is None else _infer_head(output, maps, tuple(strides), masks.channels or 0)
    if head is None:
        return None
    recorded_head = recorded_head or head
    head = replace(head, mask_stride=int(masks.stride or recorded_head.mask_stride), is_yolov7=recorded_head.is_yolov7)
    return GraphHead(replace(head, deepest_stride=find_deepest_stride(geometry, strides)), logits)


def _infer_head(output: Floats, maps: list[Floats], strides: tuple[int, ...], num_masks: int) -> Yolov5Head | None:
    """Return the head that decodes `maps` into `output`, or None."""
    if output.ndim != 3 or output.shape[2] <= OBJECTNESS + 1 + num_masks:
        return None
    cells = [level[0].size for level in maps]
    num_anchors = len(maps[0]) // output.shape[2]
    if {len(level) for level in maps} != {num_anchors * output.shape[2]} or output.shape[1] != num_anchors * sum(cells):
        return None
    starts = num_anchors * np.cumsum([0, *cells[:-1]])
    first_cells = starts[:, None] + np.outer(cells, np.arange(num_anchors))
    anchors = tuple(tuple((w, h) for w, h in level) for level in output[0, first_cells, 2:4].tolist())
    if np.max(anchors) <= 1:  # the sizes are not in pixels
        return None
    head = Yolov5Head(strides, anchors, output.shape[2] - OBJECTNESS - 1 - num_masks, num_masks=num_masks)
    expected = head.decode_maps(maps, _MIN_SAMPLED_LOGIT)
    min_objectness = sigmoid(np.array([_MIN_SAMPLED_LOGIT], np.float32))
    for rows in output:
        sample = rows[rows[:, OBJECTNESS] > min_objectness]
        if not len(sample) or sample.shape != expected.shape or not np.allclose(sample, expected, 1e-5, 1e-5):
            return None
    return head
