"""The metadata of the `ultralytics` package's ONNX files and engines, and the layout of the outputs that it implies."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from exporter.core.input_spec import ANTIALIASED_CROP, LETTERBOX
from exporter.core.manifest import Manifest
from exporter.core.model_contract import ModelContract
from exporter.core.output_spec import FINAL_COLUMN_COUNT, OutputSpec
from exporter.errors import InputError
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.families.anchor_free.output_specs import DETECTION_SPEC, TaskName, make_output_spec

OutputShapes = Sequence[Sequence[int | None]]
"""In ascending rank, with None for a dynamic axis."""
_DEFAULT_MASK_COUNT = 32


def make_onnx_metadata(manifest: Manifest) -> dict[str, str]:
    """Return the entries that the package's loader reads. Except for `task`, they are Python literals."""
    values = {
        "batch": manifest.batch_size,
        "channels": 3,
        "imgsz": list(manifest.imgsz),
        "end2end": manifest.ends_in_top_k,
        "args": {"batch": manifest.batch_size, "dynamic": manifest.dynamic, "nms": manifest.nms is not None},
    }
    if manifest.outputs.keypoint_shape:
        values["kpt_shape"] = list(manifest.outputs.keypoint_shape)
    return {"task": manifest.task} | {key: repr(value) for key, value in values.items()}


def make_detection_contract(spec: OutputSpec = DETECTION_SPEC) -> ModelContract:
    return ModelContract(AnchorFreeHead.family_name, "detect", LETTERBOX, spec, None)


def read_package_contract(metadata: Mapping[str, Any], shapes: OutputShapes, class_count: int) -> ModelContract:
    """Describe a model with the package's `metadata`, or raise `InputError`. `class_count` is 0 if it has no names."""
    task = _read_task(metadata)
    expected_ranks = {"classify": [2], "segment": [3, 4]}.get(task, [3])
    if (ranks := [len(shape) for shape in shapes]) != expected_ranks:
        raise InputError(f"its task is {task}, whose outputs have ranks {expected_ranks}, but it has {ranks}")
    if task == "classify":
        count = shapes[0][1] or class_count
        head = AnchorFreeHead((), count, 0, deepest_stride=1, task_name=task) if count else None
        return ModelContract(AnchorFreeHead.family_name, task, ANTIALIASED_CROP, make_output_spec(task), head)
    if task == "pose":
        keypoint_shape = read_integer_pair(metadata, "kpt_shape")
        if keypoint_shape[1] not in (2, 3):
            raise InputError(f"its kpt_shape is {list(keypoint_shape)}, expected [keypoints, 2 or 3]")
        spec = make_output_spec(task, math.prod(keypoint_shape), keypoint_shape[1])
    else:
        spec = make_output_spec(task, shapes[-1][1] or _DEFAULT_MASK_COUNT)
    # Early releases record no `end2end`, and their final rows are always 300.
    has_selection = str(metadata.get("end2end")) == "True" or "'nms': True" in str(metadata.get("args"))
    has_selection |= shapes[0][1] == spec.default_thresholds.max_det
    return replace(make_detection_contract(_infer_form(spec, shapes[0], class_count, has_selection)), task=task)


def read_integer_pair(metadata: Mapping[str, Any], key: str) -> tuple[int, int]:
    """Read a list of two positive integers, which an ONNX file stores as a Python literal."""
    try:
        first, second = map(int, ast.literal_eval(str(metadata[key])))
    except (KeyError, ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"its {key} metadata cannot be read ({error!r})") from error
    if min(first, second) < 1:
        raise InputError(f"its {key} metadata must be >= 1, got {[first, second]}")
    return first, second


def check_column_count(spec: OutputSpec, shape: Sequence[int | None], class_count: int) -> None:
    """Raise `InputError` if the first output, of `shape`, has no class, or not `class_count` unless that is 0."""
    if (column_count := shape[spec.column_axis]) is None:
        return
    if spec.count_classes(column_count) < 1:
        extras = f" + {spec.extra_column_count}" if spec.extra_columns else ""
        raise InputError(f"its output has shape {list(shape)}, not [batch, 4 + classes{extras}, cells]")
    if class_count not in (0, spec.count_classes(column_count)):
        raise InputError(f"it names {class_count} classes, but its output has {spec.count_classes(column_count)}")


def _infer_form(spec: OutputSpec, shape: Sequence[int | None], class_count: int, has_selection: bool) -> OutputSpec:
    """Tell the usual output from final rows, and from one that a user has transposed."""
    _, first_count, last_count = shape
    if last_count and first_count != spec.first_class_column + class_count + spec.extra_column_count:
        transposed_spec = replace(spec, axis_order="rows_first")
        is_transposed = class_count and transposed_spec.count_classes(last_count) == class_count
        # With two classes both forms have as many columns, and only the metadata tells them apart.
        if last_count == FINAL_COLUMN_COUNT + spec.extra_column_count and (has_selection or not is_transposed):
            return spec.to_final_rows()
        if is_transposed:
            return transposed_spec
    check_column_count(spec, shape, class_count)
    return spec


def _read_task(metadata: Mapping[str, Any]) -> TaskName:
    if metadata["task"] not in get_args(TaskName):
        raise InputError(f"its task is {metadata['task']!r:.40}, expected one of {', '.join(get_args(TaskName))}")
    architecture = str(metadata.get("description", "")).partition(" model")[0].replace("-", "").lower()
    if str(metadata.get("head")).startswith("RTDETR") or "rtdetr" in architecture:
        raise InputError("this is an RT-DETR model: its head, RTDETRDecoder, is not supported")
    task: TaskName = metadata["task"]
    return task
