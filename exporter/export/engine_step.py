"""From a verified ONNX model to an engine: built, and where there is a GPU, run and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnx

from exporter.core.boxes import Floats
from exporter.core.manifest import Manifest, Profile
from exporter.core.progress import Progress
from exporter.engine.build import build_engine
from exporter.engine.builders import Builder
from exporter.engine.options import EngineOptions
from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input, record_known_answer
from exporter.export.execute import execute_engine
from exporter.graph.append_nms import append_nms_plugin
from exporter.graph.gemm_as_conv import replace_classifier_gemm
from exporter.graph.onnx_file import remove_selection
from exporter.runtime.gpu.engine_file import EngineFile
from exporter.system.gpu import AMPERE_SM
from trt_plugins.catalog import MIN_SM

_MAX_TOP_K = 3840


@dataclass(frozen=True)
class EngineSource:
    """An ONNX model, and what its engine is compared with."""

    model: bytes
    sha256: str
    input_name: str
    manifest: Manifest
    outputs: Callable[[Floats], list[Floats]]
    """From an input tensor of one image to its decoded rows and any other output, all with a batch axis."""
    predicted_by: Literal["pytorch", "onnxruntime"]
    images: Sequence[Path]


def make_engine(
    source: EngineSource, path: Path, profile: Profile, builder: Builder, options: EngineOptions, progress: Progress
) -> tuple[bytes, Manifest]:
    """Return the plan that is to be written to `path`, and its manifest."""
    model, manifest, size = source.model, source.manifest, profile.opt[1:]
    if manifest.nms and options.nms_plugin:
        model = append_nms_plugin(
            remove_selection(onnx.load_from_string(model), manifest), manifest.outputs, manifest.nms
        ).serialize_model()
    elif manifest.nms and manifest.nms.max_det > _MAX_TOP_K:
        raise InputError(f"TensorRT sorts at most {_MAX_TOP_K} detections. Lower --max-det, or use --nms-plugin")
    if not manifest.outputs.has_boxes and builder.is_rtx and builder.gpu and builder.gpu.sm < AMPERE_SM:
        model = replace_classifier_gemm(model)
    if size != manifest.imgsz:  # the engine may not even take the size that the known answer is for
        rows = source.outputs(make_probe_input(size))[0][0]
        answer = record_known_answer(rows, manifest.head, size, source.predicted_by, manifest.nms)
        manifest = replace(manifest, imgsz=size, known_answer=answer)
    plan, record = build_engine(
        model, source.sha256, source.input_name, profile, builder, options, progress, manifest.nms
    )
    manifest = replace(manifest, engine=record)
    if builder.gpu and builder.gpu.sm >= MIN_SM and (builder.runs_portable_plan or not record.hardware_compatible):
        progress("Running the engine", 0, None)
        record = execute_engine(EngineFile(path, plan, manifest), builder.gpu, source.outputs, source.images)
    return plan, replace(manifest, engine=record)
