"""From a model file to a checked pipeline."""

import logging
from pathlib import Path

from exporter.core.boxes import Size
from exporter.core.family import Family
from exporter.core.nms import Thresholds
from exporter.core.shape_limits import check_input_shape
from exporter.core.synthetic_images import make_synthetic_image
from exporter.runtime.gpu.cuda import open_device
from exporter.runtime.gpu.engine_file import EngineFile
from exporter.runtime.gpu.engine_network import EngineNetwork
from exporter.runtime.gpu.engine_runner import EngineBackend
from exporter.runtime.gpu.pipeline import GpuPipeline, fit_letterboxes
from exporter.runtime.gpu.startup_check import verify_pipeline
from exporter.runtime.host_pipeline import HostPipeline
from exporter.runtime.interfaces import Pipeline
from exporter.system.gpu import Gpu

_log = logging.getLogger(__name__)


def load_engine(file: EngineFile, gpu: Gpu, imgsz: int | Size | None, batch: int | None) -> Pipeline:
    file.check_gpu(gpu)
    if file.manifest:
        check_input_shape(file.manifest.imgsz, None, f"{file.path}.json")
    device = open_device(gpu)
    network = EngineNetwork(file, device, imgsz, batch)
    check_input_shape(network.size, network.batch, file.path)
    if not network.output_spec.has_boxes:
        return HostPipeline(file.path, EngineBackend(network, device))
    pipeline = GpuPipeline(file.path, device, network)
    if file.manifest is None:
        if network.output_spec.has_dense_rows:
            _check_engine_layout(pipeline, network.family)
        if not network.names:
            _log.warning(
                "%s.json is missing, so the engine's weights are unchecked and its classes are numbers", file.path
            )
    verify_pipeline(pipeline, file.manifest)
    return pipeline


def load_checkpoint(path: Path, gpu: Gpu, imgsz: int | Size | None, batch: int | None) -> Pipeline:
    from exporter.runtime.gpu.torch_network import TorchNetwork, load_gpu_network

    network = load_gpu_network(path, gpu, imgsz, batch)
    check_input_shape(network.size, network.batch, path)
    if not isinstance(network, TorchNetwork):
        return HostPipeline(path, network)
    pipeline = GpuPipeline(path, open_device(gpu), network)
    verify_pipeline(pipeline, None)
    return pipeline


def _check_engine_layout(pipeline: GpuPipeline, family: Family) -> None:
    frames = [make_synthetic_image(0, pipeline.size)] * pipeline.batch
    with pipeline.acquire_stream_context() as context:
        context.detect_frames(frames, fit_letterboxes(frames, pipeline.size), Thresholds(conf_thres=1))
        family.check_rows(pipeline.output_spec.get_rows(context.read_last_outputs(0)[0]), pipeline.size, pipeline.model)
