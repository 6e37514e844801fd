"""A TensorRT engine as the model under test, run by `EngineRunner` and by Polygraphy."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exporter.core.boxes import Floats, Image, Size
from exporter.core.detections import Detections
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.errors import InputError
from exporter.graph.onnx_file import OnnxFile, open_onnx
from exporter.parity.model_under_test import ModelUnderTest, get_graph
from exporter.parity.remote import Deployment
from exporter.runtime.gpu.engine_file import EngineFile, open_engine
from exporter.runtime.interfaces import CoreAllocation
from exporter.system.gpu import choose_gpu, explain_missing_gpu

if TYPE_CHECKING:
    from exporter.runtime.gpu.pipeline import GpuPipeline


def open_engine_model(path: Path, imgsz: int | Size | None, device: str | None) -> ModelUnderTest:
    file, gpu = open_engine(path), choose_gpu(device)
    if gpu is None:
        raise InputError(
            f"{path} needs an NVIDIA GPU, and {explain_missing_gpu(device)}. On a CPU, check {file.onnx_path}"
        )
    from exporter.runtime.gpu.cuda import open_device
    from exporter.runtime.gpu.engine_network import EngineNetwork
    from exporter.runtime.gpu.engine_runner import EngineRunner
    from exporter.runtime.gpu.pipeline import GpuPipeline

    file.check_gpu(gpu)
    cuda = open_device(gpu)
    network = EngineNetwork(file, cuda, imgsz, None)
    if file.manifest and file.manifest.has_selection:
        return _open_nms_engine(GpuPipeline(path, cuda, network), file.manifest)
    if network.output_spec.suppression == "built_in":
        raise InputError(f"{path} outputs only detections, and has no manifest that describes them. Gate its ONNX file")
    batch = max(network.batch, min(2, file.record.profile.max[0])) if file.record else network.batch
    engine_runner = EngineRunner(network, cuda)

    def run_in_polygraphy(tensor: Floats) -> Floats:
        os.environ.update(POLYGRAPHY_USE_TENSORRT_RTX=str(int(network.is_rtx)), POLYGRAPHY_AUTOINSTALL_DEPS="0")
        from polygraphy.backend import trt as loaders
        from polygraphy.exception import PolygraphyException

        try:
            strategy = "profile" if network.is_rtx else "static"  # see RtxRuntimeConfig
            with (
                cuda.activate_context(),
                cuda.lock,
                loaders.TrtRunner(network.engine, allocation_strategy=strategy) as runner,
            ):
                return np.array(
                    runner.infer({network.input: tensor.astype(network.get_tensor_dtype(network.input))})[
                        network.outputs[0]
                    ],
                    np.float32,
                )
        except (PolygraphyException, OSError) as error:
            raise InputError(f"Polygraphy cannot execute {path} on this machine: {error}") from error

    source, has_cudart = _open_source_onnx(file), _add_cudart_to_library_path()
    notes = [] if file.manifest else [f"{path}.json is missing, so the engine is held to FP16's tolerances"]
    notes += [] if has_cudart else ["Polygraphy's runner was not used: it needs CUDA's runtime library, cudart"]
    return ModelUnderTest(
        run=engine_runner if len(network.output_spec.names) > 1 else lambda tensor: engine_runner(tensor)[:1],
        runtime=f"{network.description} on {gpu.name}",
        precision=file.manifest.precision if file.manifest else "fp16",
        size=network.size,
        batch=batch,
        names=network.names,
        manifest=file.manifest,
        file=source,
        graph=get_graph(source) if source else None,
        run_in_polygraphy=run_in_polygraphy if has_cudart else None,
        notes=notes,
    )


def _open_nms_engine(pipeline: "GpuPipeline", manifest: Manifest) -> Deployment:
    slots = itertools.cycle(range(pipeline.batch))

    def detect_objects(path: Path, image: Image, requested: Sequence[Thresholds]) -> list[Detections]:
        """Rotate the image through the batch slots across calls. The other slots hold a blank frame."""
        slot, frames = next(slots), [np.zeros_like(image[:1, :1])] * pipeline.batch
        frames[slot] = image
        return [pipeline.detect_frames(frames, thresholds, CoreAllocation(1, 1))[0][slot] for thresholds in requested]

    return Deployment(
        detect=detect_objects,
        built_in_nms=manifest.nms,
        runtime=pipeline.description,
        precision=manifest.precision,
        size=pipeline.size,
        names=pipeline.names,
        manifest=manifest,
    )


def _add_cudart_to_library_path() -> bool:
    """Return whether cudart was found. Polygraphy searches the library path, which lacks pip's CUDA 13 directory."""
    from cuda import pathfinder

    try:
        library = pathfinder.load_nvidia_dynamic_lib("cudart").abs_path
    except pathfinder.DynamicLibNotFoundError:
        return False
    variable_name = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
    os.environ[variable_name] = os.pathsep.join(
        filter(None, [os.environ.get(variable_name), str(Path(library).parent)])
    )
    return True


def _open_source_onnx(file: EngineFile) -> OnnxFile | None:
    """Open the ONNX file next to the engine if its SHA-256 matches the engine's record."""
    if (
        file.record
        and file.onnx_path.is_file()
        and hashlib.sha256(file.onnx_path.read_bytes()).hexdigest() == file.record.onnx_sha256
    ):
        return open_onnx(file.onnx_path)
    return None
