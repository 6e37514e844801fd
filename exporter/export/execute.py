"""Comparing an engine that was just built with the model that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from exporter.core.boxes import Floats
from exporter.core.detections import Detections
from exporter.core.manifest import Drift, Engine
from exporter.core.nms import select_detections
from exporter.errors import CheckError
from exporter.evaluation.drift import (
    find_tolerance_violations,
    get_engine_limits,
    measure_outputs,
    merge_drifts,
)
from exporter.evaluation.known_answer import get_selection_thresholds
from exporter.evaluation.sanity_checks import find_confident_indices, find_detection_mismatch, find_top_k_mismatch
from exporter.export.engine_trials import SlotResult, run_trials
from exporter.runtime.gpu.engine_file import EngineFile
from exporter.system.gpu import Gpu
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess


def execute_engine(
    file: EngineFile, gpu: Gpu, reference: Callable[[Floats], list[Floats]], images: Sequence[Path]
) -> Engine:
    """Return the engine's record with the measurements. Raise `CheckError` if it exceeds its ONNX file's limits."""
    manifest, record = file.manifest, file.record
    assert manifest and record
    limits = get_engine_limits(manifest)
    thresholds = get_selection_thresholds(manifest.nms, manifest.outputs)
    drifts: list[Drift] = []
    detection_counts: list[int] = []

    def compare_slot(result: SlotResult) -> None:
        expected = [output[0] for output in reference(result.tensor[None])]
        if isinstance(result.outputs, Detections):
            assert thresholds
            detections = select_detections(manifest.outputs.get_rows(expected[0]), manifest.outputs, thresholds)
            detection_counts.append(len(find_confident_indices(detections, thresholds.conf_thres)))
            problem = find_detection_mismatch(result.outputs, detections, thresholds.conf_thres, thresholds.max_det)
            if manifest.ends_in_top_k:
                problem = problem or find_top_k_mismatch(result.outputs, detections, limits.objectness_logit)
        else:
            size = result.tensor.shape[1], result.tensor.shape[2]
            drifts.append(measure_outputs(result.outputs, expected, manifest.head, size))
            problem = find_tolerance_violations(drifts[-1], limits)
        if problem:
            raise CheckError(f"the engine differs from its model on {result.label}: {problem}")

    try:
        layers = call_in_subprocess(
            run_trials, file, gpu, [path.absolute() for path in images], on_message=compare_slot
        )
    except ChildProcessFailure as error:
        raise CheckError(f"the engine's first run on the {gpu.name} failed: {error}") from error
    if manifest.nms and not any(detection_counts):
        raise CheckError(
            f"the engine ends in NMS, and its model has no confident detection in the {len(detection_counts)} images "
            "that it ran on, so its boxes could not be checked. Give images with objects in them with --source"
        )
    drift = merge_drifts(drifts) if drifts else None
    return replace(record, executed=True, drift=drift, detections_compared=sum(detection_counts), layers=layers)
