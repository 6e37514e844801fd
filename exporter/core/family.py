"""The interface of a model family: checkpoint loading, decoding and target assignment.

The abstract members are enough to export, run and gate a checkpoint. The others add speed, diagnostics, training
and support for other tools' files. An implementation imports PyTorch and ONNX only inside the methods that use them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from exporter.core.boxes import Floats, Ints, Shape, Size
from exporter.core.head import GraphHead, Head
from exporter.core.output_spec import ImageOutput
from exporter.errors import InputError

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


class Family(ABC):
    head_type: type[Head]
    nms_has_final_rows = False
    """Whether a model with NMS also returns its detections as one tensor of rows, as the original tools expect."""

    # Checkpoints

    @abstractmethod
    def get_checkpoint_classes(self) -> set[str]:
        """Return the qualified class names that its pickles may contain, besides its blocks and torch's layers.

        None of them is imported.
        """

    def get_blocks(self) -> Mapping[str, type[torch.nn.Module]]:
        """Map the pickled class name of each of its blocks to the module type that implements it.

        A type is either a supported torch layer, or has a constructor that takes the block's children, parameters and
        settings by their stored names. Native checkpoints record its `__name__`, which must be stable and unique within
        the family.
        """
        return {}

    @abstractmethod
    def load_checkpoint(self, content: object, sha256: str, ema: bool) -> Checkpoint | None:
        """Build the model from the unpickled records in `content`, or return None if they are another family's."""

    def describe_unsupported_classes(self, names: Sequence[str]) -> str | None:
        """Return the reason for refusing a pickle that has the disallowed `names`, or None if none is this family's."""
        return None

    def select_one_to_one_branch(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Return the variant of `checkpoint` that needs no NMS, or None if it has none."""
        return None

    def create_fork_model(self) -> Any:
        """Return the object that loads and runs a checkpoint with a fork's own code, in the child process."""
        raise InputError(f"--trust-repo does not support the {self.head_type.family_name} family")

    # ONNX graphs

    @abstractmethod
    def append_decode(self, graph: Graph, logits: list[str], head: Any, size: Size | None, output: str) -> None:
        """Append nodes that decode `logits` into the tensor `output`. `size` is None for dynamic shapes."""

    def make_onnx_metadata(self, manifest: Manifest) -> dict[str, str]:
        """Return the entries, besides `names` and `stride`, that the family's original tools read from an ONNX file."""
        return {}

    def infer_onnx_contract(self, model: onnx.ModelProto, names: tuple[str, ...]) -> ModelContract | None:
        """Describe an ONNX file that has no manifest, or return None if it is not this family's.

        Raises `InputError` with the cause if it is this family's but unusable.
        """
        return None

    def infer_engine_contract(
        self, output_shapes: Sequence[Sequence[int | None]], header: Mapping[str, Any]
    ) -> ModelContract | None:
        """Describe an engine that has no manifest, or return None.

        `output_shapes` are in ascending rank, with None for a dynamic axis. `header` is the JSON object in front of
        the plan, and may be empty.
        """
        return None

    def probe_head(self, graph: Graph, shape: Shape, declared_head: Head | None = None) -> GraphHead | None:
        """Measure the head of an FP32 graph at input `shape`. Return None if its decode is not recognized."""
        return None

    def check_graph(self, file: OnnxFile, graph: Graph, *, has_standard_decode: bool) -> None:
        """Raise `InputError` if the nodes of `graph`, that of `file`, imply a different input or output convention."""
        return

    def check_rows(self, rows: Floats, size: Size, model: object) -> None:
        """Raise `InputError` if the values of `rows`, for one image of `size`, show another layout."""
        return

    # Inference

    def create_sparse_head(self, graph: Graph, graph_head: GraphHead, target: Target) -> SparseHead | None:
        """Return a replacement for the head of `graph` that skips rows below the confidence threshold, or None."""
        return None

    def create_torch_decoder(
        self, head: Any, size: Size, device: torch.device
    ) -> Callable[[Sequence[torch.Tensor], torch.Tensor], None]:
        """Return a function that decodes a batch's logits into its second argument, and that a CUDA graph can capture.

        It is needed only for a head that returns only boxes.
        """
        raise NotImplementedError

    # INT8

    def compute_output_importance(self, head: Any, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the weight of an error in each element of the network's `outputs`."""
        return [output.new_ones(output.shape) for output in outputs]

    # The parity gate

    def find_head_differences(self, actual: Any, expected: Any, source_name: str) -> list[str]:
        """Describe how `actual`, the head in `source_name`, differs from the checkpoint's."""
        return [] if actual == expected else [f"{source_name} has the head {actual}, and the checkpoint {expected}"]

    def measure_round_trip(self, graph: Graph, head: Any, size: Size) -> float | None:
        """Return the worst error in pixels of training targets that `graph` decodes, or None if there are no targets.

        Raises `CheckError` if it exceeds the tolerance.
        """
        return None

    def check_round_trip(
        self, model_under_test: ModelUnderTest, checkpoint: Checkpoint, targets: GateTargets, tolerances: Tolerances
    ) -> Stage | None:
        """Run the gate's target round trip stage, or return None if the family has no target logic."""
        return None

    def get_loss_terms(self, head: Any) -> tuple[str, ...]:
        """Return the names of the terms that `compute_output_loss` returns."""
        return ()

    def compute_output_loss(
        self, output: ImageOutput, case: Case, head: Any, settings: LossSettings
    ) -> OutputLoss | None:
        """Return the training loss of one image's decoded `output`, or None if the family has no target logic."""
        return None

    def count_assigned_rows(self, case: Case, head: Any, settings: LossSettings) -> tuple[Ints, Ints] | None:
        """Return, per label, how many rows training assigns to it and how many of those another label shares."""
        return None

    # Training

    def get_training_recipe(self) -> TrainingRecipe | None:
        """Return None if the family cannot be trained."""
        return None
