"""Checking the kernels and the network on this GPU, through the captured graph, before any result is trusted."""

from collections.abc import Sequence

import numpy as np

from exporter.core.boxes import Floats, Image, Size
from exporter.core.detections import Detections
from exporter.core.letterbox import to_tensor
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds, select_candidates, select_detections
from exporter.core.output_spec import ImageOutput
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError
from exporter.evaluation.known_answer import KEPT_DETECTIONS, get_answer_detections
from exporter.evaluation.sanity_checks import (
    find_detection_mismatch,
    find_output_mismatch,
    find_top_k_mismatch,
    get_gross_logit_limit,
)
from exporter.runtime.gpu.nms_stage import StageResult
from exporter.runtime.gpu.pipeline import GpuPipeline, fit_letterboxes

_PROBE_THRESHOLDS = Thresholds(conf_thres=0, max_det=8)
_PIXEL_TOLERANCE = 2.5
"""OpenCV resizes in other ways on some processors."""


def verify_pipeline(pipeline: GpuPipeline, manifest: Manifest | None) -> None:
    """Check the kernels and, if there is a `manifest`, its known answer."""
    size = manifest.imgsz if manifest else pipeline.size
    with pipeline.acquire_stream_context() as context:

        def run_in_every_slot(image: Image) -> Sequence[StageResult]:
            """The last slot's input shows whether the other slots' offsets are right."""
            frames = [image] * pipeline.batch
            results = context.detect_frames(frames, fit_letterboxes(frames, size), _PROBE_THRESHOLDS)
            _check_letterbox(context.read_last_input(pipeline.batch - 1), image, size, pipeline)
            return results

        for result in run_in_every_slot(make_synthetic_image(1, (size[0] // 3 + 1, size[1] // 2 + 3))):
            pipeline.get_boxes(result, _PROBE_THRESHOLDS)
        for slot, result in enumerate(run_in_every_slot(make_synthetic_image(0, size))):
            detections, is_last = pipeline.get_boxes(result, _PROBE_THRESHOLDS), slot == pipeline.batch - 1
            has_rows = not pipeline.nms and pipeline.output_spec.has_dense_rows
            rows = context.read_last_outputs(slot)[0] if has_rows and (manifest or is_last) else None
            if rows is not None and is_last:
                output = pipeline.output_spec.read_image_output([rows], size)
                _check_nms(detections, output.rows, pipeline)
                if isinstance(result, ImageOutput):
                    _check_gather(result, output, pipeline)
            if manifest and (problem := _find_probe_mismatch(detections, rows, manifest)):
                raise CheckError(
                    f"{pipeline.model} does not give the answer in its manifest with {pipeline.description}, in batch "
                    f"slot {slot}: {problem}. Build it again on this machine"
                )


def _find_probe_mismatch(detections: Detections, rows: Floats | None, manifest: Manifest) -> str | None:
    if rows is not None:
        return find_output_mismatch(rows, manifest)
    if manifest.nms is None:
        return find_top_k_mismatch(
            detections, get_answer_detections(manifest.known_answer), get_gross_logit_limit(manifest)
        )
    max_det = min(manifest.nms.max_det, KEPT_DETECTIONS)
    return find_detection_mismatch(
        detections, get_answer_detections(manifest.known_answer), manifest.nms.conf_thres, max_det
    )


def _check_letterbox(tensor: Floats, image: Image, size: Size, pipeline: GpuPipeline) -> None:
    if not np.abs(tensor - to_tensor([image], size)[0]).max() * 255 < _PIXEL_TOLERANCE:
        raise _make_kernel_error("letterbox", pipeline)


def _check_nms(detections: Detections, rows: Floats, pipeline: GpuPipeline) -> None:
    expected = select_detections(rows, pipeline.output_spec, _PROBE_THRESHOLDS)
    if not (
        np.array_equal(detections.class_id, expected.class_id)
        and np.allclose(detections.confidence, expected.confidence)
        and np.allclose(detections.xyxy, expected.xyxy, atol=1e-3)
    ):
        raise _make_kernel_error("NMS", pipeline)


def _check_gather(actual: ImageOutput, expected: ImageOutput, pipeline: GpuPipeline) -> None:
    actual_columns, expected_columns = (
        output.extra_columns[select_candidates(output.rows, pipeline.output_spec, _PROBE_THRESHOLDS).row_index]
        if output.extra_columns is not None
        else ()
        for output in (actual, expected)
    )
    if not np.array_equal(actual_columns, expected_columns, equal_nan=True):
        raise _make_kernel_error("gather", pipeline)


def _make_kernel_error(kernel: str, pipeline: GpuPipeline) -> CheckError:
    return CheckError(
        f"the {kernel} kernel differs from the CPU's {kernel} with {pipeline.description}, so its results cannot be "
        "used. An ONNX file runs without it"
    )
