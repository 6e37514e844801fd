"""Stage 1: compares the model's metadata, and the head probed from its graph, with the checkpoint."""

from exporter.core.boxes import Size
from exporter.core.head import Head
from exporter.core.manifest import Manifest
from exporter.evaluation.known_answer import make_probe_input
from exporter.export.origin import is_same_origin
from exporter.graph.core import Graph
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.top_k import ROWS_TENSOR
from exporter.graph.top_k_check import is_exact_top_k
from exporter.model.checkpoint import Checkpoint
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.verdict import CONTRACT, SOURCE_MISMATCH_CHECK
from exporter.reports.stages import Check, Stage


def get_expected_shapes(model: ModelUnderTest, head: Head) -> list[tuple[int, ...]] | None:
    """Return the output shapes, or None if the model's input size is not a multiple of the stride of `head`."""
    if model.size[0] % head.max_stride or model.size[1] % head.max_stride:
        return None
    return [(model.batch, *shape) for shape in head.get_output_shapes(model.size)]


def get_expected_shape(model: ModelUnderTest, head: Head) -> tuple[int, ...] | None:
    """Return the shape of the first output, or None as `get_expected_shapes` does."""
    return next(iter(get_expected_shapes(model, head) or ()), None)


def probe_contract(model: ModelUnderTest, checkpoint: Checkpoint) -> tuple[Stage, bool]:
    """Run the model once. Return the stage, and whether the output shapes match the checkpoint's."""
    shapes = [
        output.shape for output in model.compute_outputs(make_probe_input(model.size).repeat(model.batch, axis=0))
    ]
    return check_contract(model, checkpoint, *shapes), shapes == get_expected_shapes(model, checkpoint.head)


def check_contract(model: ModelUnderTest, checkpoint: Checkpoint, *shapes: tuple[int, ...]) -> Stage:
    """Compare `model` with `checkpoint`. `shapes` are those of the outputs that the model returned."""
    head, expected_shapes = checkpoint.head, get_expected_shapes(model, checkpoint.head)
    violations, compared, notes = [], ["shapes"], []
    if expected_shapes is None:
        violations.append(f"The input is {model.size}, and the checkpoint needs multiples of {head.max_stride}")
    elif list(shapes) != expected_shapes:
        actual, expected = (" with ".join(str(list(shape)) for shape in side) for side in (shapes, expected_shapes))
        violations.append(f"The output is {actual}, and the checkpoint gives {expected}")
        if len(shapes[0]) == 3 and (shapes[0][0], *shapes[0][:0:-1]) == expected_shapes[0]:
            violations[-1] += ": it is transposed"
    if model.names:
        compared.append("class names")
        pairs = enumerate(zip(model.names, checkpoint.names, strict=False))
        violations += [
            f"Class {class_id} is {name!r}, and {expected_name!r} in the checkpoint"
            for class_id, (name, expected_name) in pairs
            if name != expected_name
        ][:3]
    else:
        notes.append("The model has no class names")
    if head.strides and model.file and any(entry.key == "stride" for entry in model.file.full_model.metadata_props):
        compared.append("stride")
        if model.file.stride not in (head.max_stride, max(head.strides)):
            violations.append(f"Its metadata gives a stride of {model.file.stride}, not {head.max_stride}")
    if model.manifest:
        compared.append("the manifest's head")
        violations += _find_head_differences(model.manifest.head, head, "The manifest")
    if not head.output_spec.has_boxes:
        if (
            input_spec := model.manifest.preprocessing.to_float_input()
            if model.manifest
            else model.file and model.file.contract.input_spec
        ):
            compared.append("preprocessing")
            if input_spec != checkpoint.preprocessing:
                violations.append(f"It is run with {input_spec}, and was trained with {checkpoint.preprocessing}")
    elif probe := model.graph and head.family.probe_head(
        convert_to_fp32(model.graph), (model.batch, *model.size), head
    ):
        compared.append("the head in the graph")
        violations += _find_head_differences(probe.head, head, "The graph")
    else:
        notes.append("No standard decode was found to read the head from")
    if (
        model.file
        and model.file.manifest
        and model.file.manifest.ends_in_top_k
        and not model.file.manifest.raw_outputs
        and model.file.full_model is not model.file.model
    ):
        compared.append("the top-k selection")
        violations += _check_top_k(model.file, model.file.manifest, model.size)
    checks = [Check("disagreements", len(violations), 0)]
    if origin := model.manifest and model.manifest.checkpoint:
        compared.append("the source checkpoint")
        checks.append(Check(SOURCE_MISMATCH_CHECK, int(not is_same_origin(checkpoint, origin)), 0))
        if checks[-1].failed:
            violations.append(
                f"It was exported from another checkpoint: {origin.file} with SHA-256 {origin.sha256[:12]}, "
                f"where --weights has {checkpoint.sha256[:12]}"
            )
    return Stage(CONTRACT, f"Compared {', '.join(compared)}", checks, violations + notes)


def _check_top_k(file: OnnxFile, manifest: Manifest, size: Size) -> list[str]:
    """The other stages see only the rows in front of the selection."""
    graph, shape = convert_to_fp32(Graph.from_model(file.full_model)), manifest.head.get_output_shapes(size)[0]
    if is_exact_top_k(graph, ROWS_TENSOR, manifest.outputs, shape):
        return []
    return ["Its output is not the best pairs of row and class, as x1, y1, x2, y2, confidence and class"]


def _find_head_differences(head: Head, expected_head: Head, source_name: str) -> list[str]:
    if head.family_name != expected_head.family_name:
        return [f"{source_name} has a {head.family_name} head, and the checkpoint a {expected_head.family_name} head"]
    return expected_head.family.find_head_differences(head, expected_head, source_name)
