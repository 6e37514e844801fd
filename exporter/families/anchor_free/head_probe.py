"""Recognizing an anchor-free head in a graph from any exporter, by running its decode on made-up logits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from exporter.core.boxes import Shape
from exporter.core.head import GraphHead
from exporter.core.output_spec import BOX_COLUMN_COUNT
from exporter.core.shape_limits import check_output_size
from exporter.evaluation.tolerances import ROUND_TRIP_PIXELS
from exporter.families.anchor_free.head import SIDE_COUNT, AnchorFreeHead, get_anchor_free_head
from exporter.families.anchor_free.output_specs import TaskName
from exporter.graph.core import Graph
from exporter.graph.decode_isolation import find_last_convolutions, make_probe_logits, run_decode
from exporter.graph.geometry import find_deepest_stride, trace_geometry

_SCORE_TOLERANCE = 1e-5


def find_logits(graph: Graph) -> GraphHead | None:
    """Return the head that the last convolutions of `graph` imply, or None. Its decode is not examined.

    The levels are in the order of their first use. A level's convolutions are used in the order boxes, classes, extra
    values, except that an angle is used by the boxes. A pose head's keypoint dimension is a guess.
    """
    geometry, levels = trace_geometry(graph), dict[int, list[str]]()
    for conv in find_last_convolutions(graph):
        levels.setdefault(int(geometry[conv.output[0]].stride or 0), []).append(conv.output[0])
    if 0 in levels or {len(names) for names in levels.values()} not in ({2}, {3}):
        return None
    strides, branches = tuple(levels), list(zip(*levels.values(), strict=True))

    def count_channels(names: Sequence[str]) -> int:
        return geometry[names[0]].channels or 0

    task: TaskName = "detect" if len(branches) == 2 else "segment" if len(graph.outputs) > 1 else "pose"
    if task == "pose" and any(node.op_type == "Cos" for node in graph.nodes):
        angles, boxes = sorted(branches[:2], key=count_channels)
        task, branches = "obb", [boxes, branches[2], angles]
    box_count, class_count, *extra_counts = map(count_channels, branches)
    head = AnchorFreeHead(
        strides,
        class_count,
        bin_count=box_count // SIDE_COUNT,
        deepest_stride=find_deepest_stride(geometry, strides),
        task_name=task,
        extra_count=sum(extra_counts),
    )
    if task == "segment":
        head = replace(head, mask_stride=int(geometry[graph.outputs[1].name].stride or head.mask_stride))
    elif task == "pose":
        head = replace(head, keypoint_dimension=2 if head.extra_count % 3 else 3)
    logits = [name for branch in branches for name in branch]
    return (
        GraphHead(head, logits) if [geometry[name].channels for name in logits] == head.get_logit_channels() else None
    )


def probe_head(graph: Graph, shape: Shape, recorded_head: AnchorFreeHead | None = None) -> GraphHead | None:
    """Return the head of an FP32 graph at input `shape`, or None if its decode is not the standard one.

    Both branches of a head decode alike, so `recorded_head` tells which one it is.
    """
    graph_head = find_logits(graph)
    if graph_head is None:
        return None
    head = replace(
        get_anchor_free_head(graph_head.head), is_one_to_one=bool(recorded_head and recorded_head.is_one_to_one)
    )
    map_shapes = head.get_logit_shapes(shape[1:])
    check_output_size(sum(map(math.prod, map_shapes)), shape, "the model")
    maps = [make_probe_logits(*map_shape, seed=index) for index, map_shape in enumerate(map_shapes)]
    output = run_decode(graph, graph_head.logits, maps, shape)
    if output is None or output.shape[1:] != head.get_output_shapes(shape[1:])[0]:
        return None
    tolerances = np.full((output.shape[1], 1), ROUND_TRIP_PIXELS, np.float32)
    tolerances[BOX_COLUMN_COUNT : BOX_COLUMN_COUNT + head.num_classes] = _SCORE_TOLERANCE
    for variant in _iterate_variants(head):
        if (np.abs(output - variant.decode_maps(maps)) <= tolerances).all():
            return GraphHead(variant, graph_head.logits)
    return None


def _iterate_variants(head: AnchorFreeHead) -> Iterator[AnchorFreeHead]:
    """Yield each head whose logits have the shapes of those of `head`."""
    dimensions = [size for size in (3, 2) if not head.extra_count % size] if head.task_name == "pose" else [0]
    for dimension in dimensions:
        yield replace(head, keypoint_dimension=dimension)
        if head.task_name in ("pose", "obb"):
            yield replace(head, keypoint_dimension=dimension, has_direct_extras=True)
