"""Quantize an ONNX file with another tool, on the CPU."""

import os
from pathlib import Path

import click
import numpy as np
import onnx

from benchmarks.processes import EXISTING_PATH
from exporter.core.letterbox import to_tensor
from exporter.data.images import find_images, read_image
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.decode_isolation import find_last_convolutions
from exporter.graph.onnx_file import open_onnx
from exporter.graph.outputs import INPUT


@click.command()
@click.argument("tool", type=click.Choice(["modelopt", "nncf"]))
@click.argument("model", type=EXISTING_PATH)
@click.argument("images", type=EXISTING_PATH)
@click.argument("output", type=Path)
def main(tool: str, model: Path, images: Path, output: Path) -> None:
    """Quantize MODEL, keeping the head's convolutions and the decode in float."""
    file = open_onnx(model)
    tensors = [to_tensor([read_image(path)], file.resolve_input_size()) for path in find_images(images).images]
    graph = Graph.from_model(file.model)
    last_convolutions = find_last_convolutions(graph)
    graph.inputs = [declare_tensor(conv.input[0], None) for conv in last_convolutions]
    head_node_names = [node.name for node in graph.prune_unused().nodes]
    if tool == "modelopt":
        from modelopt.onnx.quantization import quantize

        quantize(
            str(model),
            calibration_data={INPUT: np.concatenate(tensors)},
            calibration_method="max",
            calibration_eps=["cpu"],
            nodes_to_exclude=head_node_names,
            output_path=str(output),
        )
        return
    os.environ["NNCF_CI"] = "1"  # disables telemetry
    import nncf

    data, ignored_scope = (
        nncf.Dataset([{INPUT: tensor} for tensor in tensors]),
        nncf.IgnoredScope(head_node_names, validate=False),
    )
    onnx.save(
        nncf.quantize(file.model, data, preset=nncf.QuantizationPreset.MIXED, ignored_scope=ignored_scope), output
    )


if __name__ == "__main__":
    main()
