"""The anchor-free families' entry in the registry. Each method imports its module, so inference imports no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from exporter.core.boxes import Floats, Shape, Size
from exporter.core.family import Family
from exporter.core.head import GraphHead, Head
from exporter.core.output_spec import ImageOutput
from exporter.families.anchor_free.head import AnchorFreeHead, get_anchor_free_head
from exporter.families.anchor_free.row_layout import check_row_layout

if TYPE_CHECKING:
    import onnx
    import torch

    from exporter.core.hyperparameters import LossSettings
    from exporter.core.manifest import Manifest
    from exporter.core.model_contract import ModelContract
    from exporter.evaluation.tolerances import Tolerances
    from exporter.graph.core import Graph
    from exporter.graph.onnx_file import OnnxFile
    from exporter.model.trained import Checkpoint
    from exporter.parity.case import Case, GateTargets, OutputLoss
    from exporter.parity.model_under_test import ModelUnderTest
    from exporter.reports.stages import Stage
    from exporter.runtime.cpu.passes.pipeline import SparseHead, Target
    from exporter.training.recipe import TrainingRecipe

_EXTRA_LOSS_TERMS = {"pose": ("keypoint", "keypoint score"), "obb": ("angle",)}


class AnchorFree(Family):
    head_type = AnchorFreeHead
    nms_has_final_rows = True

    def get_checkpoint_classes(self) -> set[str]:
        from exporter.families.anchor_free.classes import CLASSES

        return CLASSES

    def get_blocks(self) -> Mapping[str, type[torch.nn.Module]]:
        from exporter.families.anchor_free.classes import BLOCKS

        return BLOCKS

    def load_checkpoint(self, content: object, sha256: str, ema: bool) -> Checkpoint | None:
        from exporter.families.anchor_free.checkpoint import load_package_checkpoint

        return load_package_checkpoint(content, sha256, ema)

    def describe_unsupported_classes(self, names: Sequence[str]) -> str | None:
        from exporter.families.anchor_free.classes import describe_unsupported_classes

        return describe_unsupported_classes(names)

    def select_one_to_one_branch(self, checkpoint: Checkpoint) -> Checkpoint | None:
        from exporter.families.anchor_free.checkpoint import select_one_to_one_branch

        return select_one_to_one_branch(checkpoint)

    def append_decode(
        self, graph: Graph, logits: list[str], head: AnchorFreeHead, size: Size | None, output: str
    ) -> None:
        from exporter.families.anchor_free.onnx_decode import append_decode

        append_decode(graph, logits, head, size, output)

    def make_onnx_metadata(self, manifest: Manifest) -> dict[str, str]:
        from exporter.families.anchor_free.package_metadata import make_onnx_metadata

        return make_onnx_metadata(manifest)

    def infer_onnx_contract(self, model: onnx.ModelProto, names: tuple[str, ...]) -> ModelContract | None:
        from exporter.families.anchor_free.onnx_contract import infer_onnx_contract

        return infer_onnx_contract(model, names)

    def infer_engine_contract(
        self, output_shapes: Sequence[Sequence[int | None]], header: Mapping[str, Any]
    ) -> ModelContract | None:
        from exporter.families.anchor_free.onnx_contract import infer_engine_contract

        return infer_engine_contract(output_shapes, header)

    def probe_head(self, graph: Graph, shape: Shape, declared_head: Head | None = None) -> GraphHead | None:
        from exporter.families.anchor_free.head_probe import probe_head

        return probe_head(graph, shape, declared_head if isinstance(declared_head, AnchorFreeHead) else None)

    def check_graph(self, file: OnnxFile, graph: Graph, *, has_standard_decode: bool) -> None:
        from exporter.graph.input_scale import check_input_scale

        check_input_scale(graph, file.path)

    def check_rows(self, rows: Floats, size: Size, model: object) -> None:
        check_row_layout(rows, size, model)

    def create_sparse_head(self, graph: Graph, graph_head: GraphHead, target: Target) -> SparseHead | None:
        """A GPU runs the dense head faster than it downloads the features."""
        from exporter.families.anchor_free.sparse_head import create_sparse_head

        return None if target == "cuda" else create_sparse_head(graph, graph_head)

    def create_torch_decoder(
        self, head: AnchorFreeHead, size: Size, device: torch.device
    ) -> Callable[[Sequence[torch.Tensor], torch.Tensor], None]:
        from exporter.families.anchor_free.torch_decode import TorchDecoder

        return TorchDecoder(head, size, device)

    def compute_output_importance(self, head: AnchorFreeHead, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        from exporter.families.anchor_free.importance import compute_output_importance

        return compute_output_importance(head, outputs)

    def find_head_differences(self, actual: AnchorFreeHead, expected: AnchorFreeHead, source_name: str) -> list[str]:
        descriptions = _describe_head(actual), _describe_head(expected)
        if descriptions[0] == descriptions[1]:
            return []
        return [f"{source_name} has {descriptions[0]}, and the checkpoint {descriptions[1]}"]

    def measure_round_trip(self, graph: Graph, head: AnchorFreeHead, size: Size) -> float | None:
        from exporter.families.anchor_free.round_trip import measure_round_trip

        return measure_round_trip(graph, head, size) if head.strides else None

    def check_round_trip(
        self, model_under_test: ModelUnderTest, checkpoint: Checkpoint, targets: GateTargets, tolerances: Tolerances
    ) -> Stage:
        from exporter.families.anchor_free.round_trip_stage import check_round_trip

        return check_round_trip(model_under_test, get_anchor_free_head(checkpoint.head), targets, tolerances)

    def get_loss_terms(self, head: AnchorFreeHead) -> tuple[str, ...]:
        return "box", "class", "distance", *_EXTRA_LOSS_TERMS.get(head.task, ())

    def compute_output_loss(
        self, output: ImageOutput, case: Case, head: AnchorFreeHead, settings: LossSettings
    ) -> OutputLoss:
        from exporter.families.anchor_free.output_loss import compute_output_loss

        return compute_output_loss(output, case, head, settings)

    def get_training_recipe(self) -> TrainingRecipe:
        from exporter.families.anchor_free.training import AnchorFreeRecipe

        return AnchorFreeRecipe()


def _describe_head(head: AnchorFreeHead) -> str:
    parts = [f"the task {head.task} with {head.num_classes} classes"]
    if head.strides:
        parts.append(f"{head.bin_count} bins a side at strides {list(head.strides)}")
    parts += [f"{count} columns of {name}" for name, count in head.output_spec.extra_columns.items()]
    if head.has_direct_extras:
        parts.append("decoded as in YOLO26")
    if head.is_one_to_one:
        parts.append("in its one-to-one branch")
    return ", ".join(parts)
