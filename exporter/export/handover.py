"""The directories of `--include openvino` and `--include sample`. Each target's module is imported on demand."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from exporter.errors import InputError
from exporter.graph.onnx_file import describe_onnx
from exporter.serving.bundles import Bundle


def make_handover_bundles(
    include: Collection[str], onnx_path: Path, stem: Path, model: bytes, images: Sequence[Path]
) -> list[Bundle]:
    """Build the directories in memory, for the `model` that is stored at `onnx_path`."""
    if not {"openvino", "sample"}.intersection(include):
        return []
    file, bundles = describe_onnx(onnx.load_from_string(model), onnx_path), []
    if file.manifest is None:
        raise InputError(f"{onnx_path} is another tool's file. For OpenVINO or a sample, export the checkpoint")
    if "openvino" in include:
        from exporter.export.openvino_model import make_openvino_bundle

        bundles.append(make_openvino_bundle(file, file.manifest, stem))
    if "sample" in include:
        from exporter.export.sample import make_sample_bundle

        bundles.append(make_sample_bundle(file, file.manifest, stem, images))
    return bundles
