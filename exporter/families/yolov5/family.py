"""YOLOv5's entry in the registry. Each method imports its module, so that inference imports no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exporter.core.boxes import Floats, Ints, Shape, Size
from exporter.core.family import Family
from exporter.core.head import GraphHead, Head
from exporter.core.input_spec import LETTERBOX
from exporter.core.model_contract import ModelContract
from exporter.core.output_spec import ImageOutput
from exporter.families.yolov5.head import DETECTION_SPEC, OBJECTNESS, Yolov5Head
from exporter.families.yolov5.row_layout import check_row_layout

if TYPE_CHECKING:
    import onnx
    import torch

    from exporter.core.hyperparameters import LossSettings
    from exporter.core.manifest import Manifest
    from exporter.evaluation.tolerances import Tolerances
    from exporter.graph.core import Graph
    from exporter.graph.onnx_file import OnnxFile
    from exporter.model.trained import Checkpoint
    from exporter.parity.case import Case, GateTargets, OutputLoss
    from exporter.parity.model_under_test import ModelUnderTest
    from exporter.reports.stages import Stage
    from exporter.runtime.cpu.passes.pipeline import SparseHead, Target
    from exporter.training.recipe import TrainingRecipe


class Yolov5(Family):
    head_type = Yolov5Head

    def get_checkpoint_classes(self) -> set[str]:
        from exporter.families.yolov5.checkpoint import CLASSES

        return CLASSES

    def get_blocks(self) -> Mapping[str, type[torch.nn.Module]]:
        from exporter.families.yolov5.block_table import BLOCKS

        return BLOCKS

    def load_checkpoint(self, content: object, sha256: str, ema: bool) -> Checkpoint | None:
        from exporter.families.yolov5.checkpoint import load_upstream_checkpoint

        return load_upstream_checkpoint(content, sha256, ema)

    def create_fork_model(self) -> Any:
        from exporter.families.yolov5.fork_model import ForkModel

        return ForkModel()

    def append_decode(self, graph: Graph, logits: list[str], head: Yolov5Head, size: Size | None, output: str) -> None:
        from exporter.families.yolov5.onnx_decode import append_decode

        append_decode(graph, logits, head, size, output)

    def make_onnx_metadata(self, manifest: Manifest) -> dict[str, str]:
        """The `ultralytics` package would misread the outputs. It refuses a task that it does not know."""
        return {"task": f"yolov5-{manifest.task}"}

    def infer_onnx_contract(self, model: onnx.ModelProto, names: tuple[str, ...]) -> ModelContract:
        from exporter.families.yolov5.onnx_contract import infer_onnx_contract

        return infer_onnx_contract(model, names)

    def infer_engine_contract(
        self, output_shapes: Sequence[Sequence[int | None]], header: Mapping[str, Any]
    ) -> ModelContract | None:
        """Accept one output of rank 3, followed by the rank 5 logits that old exports have for each level."""
        ranks = [len(shape) for shape in output_shapes]
        if ranks != [3] + [5] * (len(ranks) - 1) or (output_shapes[0][2] or np.inf) <= OBJECTNESS + 1:
            return None
        return ModelContract(Yolov5Head.family_name, "detect", LETTERBOX, DETECTION_SPEC, None)

    def probe_head(self, graph: Graph, shape: Shape, declared_head: Head | None = None) -> GraphHead | None:
        from exporter.families.yolov5.head_probe import probe_head

        return probe_head(graph, shape, declared_head if isinstance(declared_head, Yolov5Head) else None)

    def check_graph(self, file: OnnxFile, graph: Graph, *, has_standard_decode: bool) -> None:
        from exporter.families.yolov5.graph_contract import check_graph_contract

        check_graph_contract(file, graph, has_standard_decode=has_standard_decode)

    def check_rows(self, rows: Floats, size: Size, model: object) -> None:
        check_row_layout(rows, size, model)

    def create_sparse_head(self, graph: Graph, graph_head: GraphHead, target: Target) -> SparseHead | None:
        from exporter.families.yolov5.sparse_head import create_sparse_head

        return create_sparse_head(graph, graph_head, target)

    def create_torch_decoder(
        self, head: Yolov5Head, size: Size, device: torch.device
    ) -> Callable[[Sequence[torch.Tensor], torch.Tensor], None]:
        from exporter.families.yolov5.torch_decode import TorchDecoder

        return TorchDecoder(head, size, device)

    def compute_output_importance(self, head: Yolov5Head, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        from exporter.families.yolov5.importance import compute_output_importance

        return compute_output_importance(head, outputs)

    def find_head_differences(self, actual: Yolov5Head, expected: Yolov5Head, source_name: str) -> list[str]:
        if actual.strides != expected.strides:
            return [
                f"{source_name} has its levels at strides {list(actual.strides)}, "
                f"and the checkpoint at {list(expected.strides)}"
            ]
        if actual.strides and (actual.num_classes, actual.num_anchors) != (expected.num_classes, expected.num_anchors):
            counts = [
                f"{head.num_classes} classes and {head.num_anchors} anchors a level" for head in (actual, expected)
            ]
            return [f"{source_name} has {counts[0]}, and the checkpoint {counts[1]}"]
        return [
            f"{source_name} has anchors {_format_anchors(anchors)} at stride {stride}, "
            f"and the checkpoint {_format_anchors(expected_anchors)}"
            for stride, anchors, expected_anchors in zip(actual.strides, actual.anchors, expected.anchors, strict=True)
            if not np.allclose(anchors, expected_anchors, rtol=1e-3)
        ]

    def measure_round_trip(self, graph: Graph, head: Yolov5Head, size: Size) -> float | None:
        from exporter.families.yolov5.round_trip import measure_round_trip

        return measure_round_trip(graph, head, size) if head.strides else None

    def check_round_trip(
        self, model_under_test: ModelUnderTest, checkpoint: Checkpoint, targets: GateTargets, tolerances: Tolerances
    ) -> Stage:
        from exporter.families.yolov5.round_trip_stage import check_round_trip

        return check_round_trip(model_under_test, checkpoint, targets.cases, tolerances)

    def get_loss_terms(self, head: Yolov5Head) -> tuple[str, ...]:
        return "box", "objectness", "class"

    def compute_output_loss(
        self, output: ImageOutput, case: Case, head: Yolov5Head, settings: LossSettings
    ) -> OutputLoss:
        from exporter.families.yolov5.assignment import compute_output_loss

        return compute_output_loss(output.rows, case, head, settings)

    def count_assigned_rows(self, case: Case, head: Yolov5Head, settings: LossSettings) -> tuple[Ints, Ints]:
        from exporter.families.yolov5.assignment import build_case_targets, count_slots

        return count_slots(build_case_targets(case, head, settings.anchor_t), len(case.sample.labels), head, case.size)

    def get_training_recipe(self) -> TrainingRecipe:
        from exporter.families.yolov5.training import Yolov5Recipe

        return Yolov5Recipe()


def _format_anchors(anchors: tuple[tuple[float, float], ...]) -> str:
    return ", ".join(f"{width:.4g}x{height:.4g}" for width, height in anchors)
