"""Recognizing another tool's anchor-free ONNX file or engine, with or without the `ultralytics` package's metadata."""

from collections.abc import Mapping
from typing import Any

import onnx

from exporter.core.class_names import parse_stored_names
from exporter.core.model_contract import ModelContract
from exporter.core.output_spec import BOX_COLUMN_COUNT
from exporter.core.shape_limits import check_input_shape
from exporter.families.anchor_free.output_specs import DETECTION_SPEC
from exporter.families.anchor_free.package_metadata import (
    OutputShapes,
    check_column_count,
    make_detection_contract,
    read_integer_pair,
    read_package_contract,
)
from exporter.families.anchor_free.row_layout import infer_strides
from exporter.graph.core import get_dims
from exporter.graph.onnx_file import get_graph_inputs


def infer_onnx_contract(model: onnx.ModelProto, names: tuple[str, ...]) -> ModelContract | None:
    """Return None unless `model` has the package's metadata, or one output with a column per grid cell."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    shapes, (height, width) = list(map(get_dims, model.graph.output)), get_dims(get_graph_inputs(model)[0])[2:]
    if "task" not in metadata or "imgsz" not in metadata:
        if [len(shape) for shape in shapes] != [3] or not _is_cell_count(shapes[0][2], height, width):
            return None
        check_column_count(DETECTION_SPEC, shapes[0], len(names))
        return make_detection_contract()
    contract = read_package_contract(metadata, shapes, len(names))
    if contract.output_spec.suppression != "built_in":
        return contract
    from exporter.families.anchor_free.selection_removal import remove_package_selection  # imports ONNX Runtime

    size = (height, width) if height and width else read_integer_pair(metadata, "imgsz")
    check_input_shape(size)
    return remove_package_selection(model, contract, size)


def infer_engine_contract(shapes: OutputShapes, header: Mapping[str, Any]) -> ModelContract | None:
    """Without the package's `header`, accept one output of rank 3 that has more cells than values."""
    if "task" in header:
        return read_package_contract(header, shapes, len(parse_stored_names(header.get("names"))))
    if [len(shape) for shape in shapes] != [3]:
        return None
    _, column_count, row_count = shapes[0]
    is_columns_first = (
        column_count and column_count > BOX_COLUMN_COUNT and (row_count is None or row_count > column_count)
    )
    return make_detection_contract() if is_columns_first else None


def _is_cell_count(count: int | None, height: int | None, width: int | None) -> bool:
    return infer_strides(count, (height, width)) is not None if count and height and width else count is None
