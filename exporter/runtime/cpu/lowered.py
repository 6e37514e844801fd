"""A checkpoint as an ONNX file that is never written. On a CPU, that runs faster than PyTorch does."""

from pathlib import Path

from exporter.core.boxes import Size
from exporter.core.model_contract import ModelContract
from exporter.graph.lower import lower_network
from exporter.graph.onnx_file import DEFAULT_OPSET, OnnxFile
from exporter.graph.outputs import INPUT, append_outputs, create_empty_graph, describe_outputs
from exporter.model.checkpoint import load_checkpoint


def lower_checkpoint(path: Path, imgsz: int | Size | None) -> OnnxFile:
    checkpoint = load_checkpoint(path)
    head = checkpoint.head
    size = checkpoint.resolve_input_size(imgsz)
    graph = create_empty_graph((1, *size), False, DEFAULT_OPSET)
    network_outputs = lower_network(checkpoint.network, graph, INPUT)
    model = append_outputs(graph, network_outputs, head, (1, *size), False).to_model()
    output_spec = describe_outputs(graph, head, network_outputs)
    return OnnxFile(
        path,
        model,
        model,
        manifest=None,
        names=checkpoint.names,
        stride=head.max_stride,
        input=graph.inputs[0],
        batch=1,
        size=size,
        num_classes=head.num_classes,
        contract=ModelContract(head.family_name, head.task, checkpoint.preprocessing, output_spec, head),
    )
