"""Comparing the NMS at the end of a graph with `exporter.core.nms`."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from exporter.core.boxes import Floats
from exporter.core.built_in_nms import unpack_nms_outputs
from exporter.core.detections import Detections
from exporter.core.letterbox import to_tensor
from exporter.core.nms import Thresholds, select_detections
from exporter.core.output_spec import SCORE_COLUMNS, Nms, OutputSpec
from exporter.errors import CheckError
from exporter.export.verify import VerificationBatch
from exporter.graph.core import Array, Graph, declare_tensor
from exporter.graph.outputs import INPUT, OUTPUT
from exporter.graph.session import Session

_RANDOM_SCORE_ROW_COUNT = 400


def verify_nms(graph: Graph, spec: OutputSpec, nms: Nms, batches: Iterable[VerificationBatch]) -> None:
    """Compare on each batch's rows, and on the same boxes with random scores, since an image may have no objects."""
    onnx.checker.check_model(graph.serialize_model(), full_check=True)
    full_graph, tail = graph.copy_graph(), graph.copy_graph()
    full_graph.outputs.append(declare_tensor(OUTPUT, None))
    tail.inputs = [declare_tensor(OUTPUT, [None] * 3)]
    run_full_graph, run_tail = Session(full_graph.serialize_model()), Session(tail.serialize_model())
    random = np.random.default_rng(0)
    for batch in batches:
        tensor = to_tensor(batch.images, batch.shape[1:])
        *outputs, rows = run_full_graph({INPUT: tensor[np.arange(batch.shape[0]) % len(tensor)]})
        _compare_with_reference_nms(outputs, rows, spec, nms, batch.label)
        scores = spec.get_rows(rows)[:, :_RANDOM_SCORE_ROW_COUNT, SCORE_COLUMNS]
        scores[:] = random.random(scores.shape)
        _compare_with_reference_nms(run_tail({OUTPUT: rows}), rows, spec, nms, "a made-up crowd")


def _compare_with_reference_nms(outputs: Sequence[Array], rows: Floats, spec: OutputSpec, nms: Nms, label: str) -> None:
    for actual, image_rows in zip(unpack_nms_outputs(*outputs), spec.get_rows(rows), strict=True):
        if not isinstance(actual, Detections) or list(actual) != list(
            select_detections(image_rows, spec, Thresholds.from_defaults(nms))
        ):
            raise CheckError(f"the graph's NMS differs from the reference on {label}. Nothing was written")
