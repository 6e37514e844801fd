"""A deployment as the model under test: a model on Triton, or an nvinfer config. Either outputs only detections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import onnx
from google.protobuf.message import DecodeError

from exporter.core.boxes import Floats, Image, Size
from exporter.core.detections import Detections
from exporter.core.letterbox import round_size
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.core.output_spec import Nms
from exporter.data.images import PathLike, read_file
from exporter.errors import InputError
from exporter.graph.core import Graph
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.onnx_file import DEEPSTREAM_KEY
from exporter.graph.outputs import INPUT
from exporter.graph.session import Session
from exporter.parity.model_under_test import InferenceFunction, ModelUnderTest
from exporter.runtime.interfaces import CoreAllocation
from exporter.runtime.triton.address import is_url, parse_address
from exporter.runtime.triton.pipeline import TritonPipeline, read_file_backed_image
from exporter.serving.bundle_source import format_label_lines
from exporter.serving.deepstream import to_candidates
from exporter.serving.nvinfer import RECOMMENDED_TRANSFORM, get_cluster_mode, read_config

NO_ROWS_MESSAGE = "It outputs only detections. Gate its ONNX file for this"


def _raise_no_rows_error(tensor: Floats) -> NoReturn:
    raise InputError(NO_ROWS_MESSAGE)


@dataclass(frozen=True, kw_only=True)
class Deployment(ModelUnderTest):
    manifest: Manifest
    """Its `nms` holds the deployed thresholds."""
    detect: Callable[[Path, Image, Sequence[Thresholds]], list[Detections]]
    """Takes an image's path and pixels. Returns its detections in source pixels for each set of thresholds."""
    simulate_recommended_host: Callable[[InferenceFunction, Image, Sequence[Thresholds]], list[Detections]] | None = (
        None
    )
    """For a host whose processing differs from yolo-run's: runs a network through it with the recommended settings."""
    built_in_nms: Nms | None = None
    """The settings of an engine that ends in NMS. It cannot return detections beyond these limits."""
    run: Callable[[Floats], list[Floats]] = _raise_no_rows_error
    batch: int = 1


def open_deployment(model: PathLike, imgsz: int | Size | None) -> Deployment | None:
    """Open a Triton URL or an nvinfer config. Return None for any other `model`."""
    if is_url(model):
        return _open_triton_deployment(model, imgsz)
    return _open_deepstream_deployment(Path(model), imgsz) if Path(model).suffix.lower() == ".txt" else None


def _open_triton_deployment(url: PathLike, imgsz: int | Size | None) -> Deployment:
    pipeline = TritonPipeline(parse_address(url), imgsz)

    def detect_remotely(path: Path, image: Image, threshold_sets: Sequence[Thresholds]) -> list[Detections]:
        request_image = (
            read_file_backed_image(path) if path.is_file() else image
        )  # so that the server's decoder is checked too
        return [
            pipeline.detect_frames([request_image], thresholds, CoreAllocation(1, 1))[0][0]
            for thresholds in threshold_sets
        ]

    return Deployment(
        detect=detect_remotely,
        runtime=pipeline.description,
        precision=pipeline.manifest.precision,
        size=pipeline.size,
        names=pipeline.names,
        manifest=pipeline.manifest,
        built_in_nms=pipeline.built_in_nms,
    )


def _open_deepstream_deployment(path: Path, imgsz: int | Size | None) -> Deployment:
    config = read_config(path)
    try:
        model = onnx.load_from_string(read_file(config.onnx_path))
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        manifest = Manifest.from_json(metadata[DEEPSTREAM_KEY], config.onnx_path)
    except (DecodeError, KeyError) as error:
        raise InputError(
            f"{config.onnx_path} is damaged, or was not written by yolo-export --include deepstream"
        ) from error
    size, class_count = manifest.imgsz, len(manifest.names)
    if imgsz is not None and round_size(imgsz, manifest.head.max_stride) != size:
        raise InputError(f"{config.onnx_path} takes only {size[0]}x{size[1]} images. Leave --imgsz out")
    if config.num_classes != class_count or len(config.labels) != class_count:
        raise InputError(
            f"{path}: the model has {class_count} classes, but num-detected-classes is {config.num_classes} "
            f"and there are {len(config.labels)} labels"
        )
    graph = Graph.from_model(model)
    session = Session((simulate_fp16(graph) if manifest.precision == "fp16" else graph).serialize_model(), threads=1)

    def run_network(tensor: Floats) -> Floats:
        candidates: Floats = session({INPUT: tensor[None]})[0][0]
        return candidates

    def simulate_recommended_host(
        compute_rows: InferenceFunction, image: Image, threshold_sets: Sequence[Thresholds]
    ) -> list[Detections]:
        return RECOMMENDED_TRANSFORM.detect_objects(
            lambda tensor: to_candidates(compute_rows(tensor), manifest.outputs),
            size,
            image,
            threshold_sets,
            get_cluster_mode(manifest.outputs),
        )

    label_lines = format_label_lines(manifest.names)
    names = zip(manifest.names, label_lines, config.labels, strict=True)
    return Deployment(
        detect=lambda _, image, threshold_sets: config.frame_transform.detect_objects(
            run_network, size, image, threshold_sets, config.cluster_mode
        ),
        simulate_recommended_host=simulate_recommended_host,
        runtime="nvinfer simulated, around ONNX Runtime on the CPU",
        precision=manifest.precision,
        size=size,
        names=tuple(name if label == line else label for name, line, label in names),
        manifest=replace(manifest, nms=config.nms),
        notes=["DeepStream was not run. PyTorch's side has the same simulation, with the settings that we recommend"],
    )
