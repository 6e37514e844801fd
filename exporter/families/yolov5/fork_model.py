"""A fork's model, in the process that runs its code."""

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from exporter.core.boxes import Floats, Shape, Size
from exporter.core.class_names import parse_stored_names
from exporter.core.input_spec import GRAYSCALE_NOTE, LUMA_WEIGHTS
from exporter.core.letterbox import round_size
from exporter.core.shape_limits import check_input_shape
from exporter.evaluation.known_answer import make_probe_input
from exporter.families.yolov5.fork_head import infer_fork_head
from exporter.families.yolov5.head import Yolov5Head
from exporter.families.yolov5.wrappers import WRAPPED_ATTRIBUTES
from exporter.model.rebuild import UnsupportedModelError
from exporter.model.training_metadata import TrainingMetadata

_DEFAULT_STRIDE, _MAX_STRIDE = 32, 128
ForwardCalls = list[tuple[Any, Tensor, Any]]
"""The layer, input and output of each forward call."""


class ForkModel:
    def load(self, weights: Path, imgsz: int | Size | None) -> tuple[Yolov5Head, TrainingMetadata, list[str]]:
        content = torch.load(weights, "cpu", weights_only=False)
        entries = content if isinstance(content, dict) else {"model": content}
        weights_key: Any = "model" if entries.get("ema") is None else "ema"
        if not isinstance(entries.get(weights_key), nn.Module):
            raise UnsupportedModelError("it holds no whole model. Use the best.pt or last.pt that training saved")
        model = self._model = _unwrap_module(entries[weights_key]).float().eval().requires_grad_(False)
        self._layers = list(getattr(model, "model", model).children())
        _reset_head_state(self._layers[-1])
        transforms = getattr(getattr(model, "transforms", None), "transforms", [])
        metadata = TrainingMetadata(
            weights_key,
            parse_stored_names(getattr(entries[weights_key], "names", None) or getattr(model, "names", None)),
            _extract_plain_values(entries.get("opt")),
            _extract_plain_values(getattr(model, "hyp", None)),
            [_extract_plain_values(transform) for transform in transforms],
        )
        size = imgsz or metadata.get_image_size()
        check_input_shape(size)
        remarks = _adapt_input(model, round_size(size, _MAX_STRIDE))
        try:
            head, dropped_column_count = self._infer_head(round_size(size, _DEFAULT_STRIDE), len(metadata.names))
        except RuntimeError:
            head, dropped_column_count = self._infer_head(round_size(size, _MAX_STRIDE), len(metadata.names))
        if dropped_column_count:
            remarks.append(f"Its head also gives {dropped_column_count // 2} landmarks per box. The export omits them")
        return head, metadata, remarks

    def compute_outputs(self, images: Floats, float64: bool) -> list[Floats]:
        model, tensor = self._model, torch.tensor(images)
        if float64:
            model, tensor = copy.deepcopy(model).double(), tensor.double()
        predictions, levels, prototypes = _split_outputs(model(tensor))
        return [
            output.float().numpy()
            for output in (predictions[..., self._kept_columns] if levels else predictions, *prototypes)
        ]

    def export_onnx(self, shape: Shape, dynamic: bool, opset: int) -> bytes:
        """Export the network up to its logits, in the layout of the stock head."""
        file, axes = io.BytesIO(), {"images": {0: "batch", 2: "height", 3: "width"}} if dynamic else None
        example = torch.from_numpy(make_probe_input(shape[1:]).repeat(2 if dynamic else shape[0], axis=0))
        network = _LogitsNetwork(self._model, self._convs, self._kept_columns).eval()
        options: Any = {"input_names": ["images"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
        torch.onnx.export(network, (example,), file, **options)  # type: ignore[arg-type]
        return file.getvalue()

    def _infer_head(self, size: Size, name_count: int) -> tuple[Yolov5Head, int]:
        """Run a probe input of `size`, and return the head and the number of columns that the export drops."""
        last_layer = self._layers[-1]
        convs = [module for module in last_layer.modules() if type(module) is nn.Conv2d]
        with _record_calls(self._layers) as layers, _record_calls(convs) as calls:
            predictions, levels, prototypes = _split_outputs(self._model(torch.from_numpy(make_probe_input(size))))
        if not predictions.isfinite().all():
            raise UnsupportedModelError("it gives NaN or infinity, so training diverged or the file is damaged")
        heights = [output.shape[2] for _, _, output in layers if isinstance(output, Tensor) and output.ndim == 4]
        deepest_stride = size[0] // min(
            height for height in (*heights, size[0]) if height > 1 or size[0] <= _MAX_STRIDE
        )
        self._convs: list[nn.Conv2d | None] = [_find_output_conv(level, calls) for level in levels]
        self._kept_columns: list[int] = []
        if not levels:
            return Yolov5Head((), (), predictions.shape[1], deepest_stride), 0
        masks = prototypes[0][0].numpy() if prototypes else None
        num_classes = int(getattr(last_layer, "nc", name_count))
        head, self._kept_columns = infer_fork_head(
            predictions[0].numpy(), [level[0].numpy() for level in levels], masks, size, num_classes
        )
        backbone_stride = deepest_stride if deepest_stride > max(head.strides) else None
        return replace(head, deepest_stride=backbone_stride), predictions.shape[2] - head.row_length


class _LogitsNetwork(nn.Module):
    """Ends each level in a convolution, which the checks and the runtime use to locate the decode."""

    def __init__(self, fork: nn.Module, convs: list[nn.Conv2d | None], kept_columns: list[int]) -> None:
        super().__init__()
        self.fork, self._convs, self._kept_columns = fork, convs, kept_columns

    def forward(self, images: Tensor) -> list[Tensor]:
        with _record_calls([conv for conv in self._convs if conv]) as calls:
            predictions, levels, prototypes = _split_outputs(self.fork(images))
        features, outputs = {conv: conv_input for conv, conv_input, _ in calls}, []
        for conv, level in zip(self._convs, levels, strict=True):
            anchor_count, row_length = int(level.shape[1]), int(level.shape[4])
            channels = [anchor * row_length + column for anchor in range(anchor_count) for column in self._kept_columns]
            if conv:
                weights: Any = [
                    torch.tensor(tensor.numpy()[channels]) for tensor in (conv.weight, conv.bias) if tensor is not None
                ]
                outputs.append(nn.functional.conv2d(features[conv], *weights))
            else:
                selection_kernel = torch.tensor(torch.eye(anchor_count * row_length).numpy()[channels, :, None, None])
                outputs.append(nn.functional.conv2d(level.permute(0, 1, 4, 2, 3).flatten(1, 2), selection_kernel))
        return [*outputs, *prototypes] if levels else [predictions]


def _split_outputs(output: Any) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Split into the decoded rows or a classifier's logits, each level's logits, and any prototypes."""
    if isinstance(output, Tensor) and output.ndim == 2:
        return output, [], []
    predictions, *other_outputs = output if isinstance(output, tuple | list) else [output]
    lists = [list(item) for item in other_outputs if isinstance(item, tuple | list)]
    levels = next((item for item in lists if item and all(getattr(level, "ndim", 0) == 5 for level in item)), None)
    if getattr(predictions, "ndim", 0) != 3 or levels is None:
        raise UnsupportedModelError(
            "its forward pass does not return decoded rows and each level's logits by anchor, as YOLOv5's does. "
            "Anchor-free heads are not supported"
        )
    return predictions, levels, [item for item in other_outputs if getattr(item, "ndim", 0) == 4][:1]


def _find_output_conv(level: Tensor, calls: ForwardCalls) -> nn.Conv2d | None:
    """Return the plain 1x1 convolution, called only once, whose output is `level`, or None."""
    logits = level.permute(0, 1, 4, 2, 3).flatten(1, 2)
    for conv, _, output in calls:
        is_plain = {*conv.kernel_size, *conv.stride, conv.groups} == {1} and sum(
            layer is conv for layer, *_ in calls
        ) == 1
        if is_plain and torch.equal(output, logits):
            return conv  # type: ignore[no-any-return]
    return None


@contextmanager
def _record_calls(layers: list[Any]) -> Iterator[ForwardCalls]:
    calls: ForwardCalls = []
    hooks = [
        layer.register_forward_hook(lambda module, inputs, output: calls.append((module, inputs[0], output)))
        for layer in layers
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _unwrap_module(module: Any) -> Any:
    attribute = WRAPPED_ATTRIBUTES.get(type(module).__name__)
    return _unwrap_module(getattr(module, attribute)) if attribute else module


def _adapt_input(model: nn.Module, size: Size) -> list[str]:
    """Prepend a grayscale conversion to a model that accepts 1 channel but not 3, and return a note."""
    first_conv = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first_conv is None or first_conv.weight.shape[1] * first_conv.groups % 3 == 0:
        return []
    if _accepts_input(model, 3, size) or not _accepts_input(model, 1, size):
        return []
    weights = torch.tensor(LUMA_WEIGHTS).reshape(1, 3, 1, 1)
    model.register_forward_pre_hook(lambda _, inputs: nn.functional.conv2d(inputs[0], weights.to(inputs[0].dtype)))
    return [GRAYSCALE_NOTE]


def _accepts_input(model: nn.Module, channel_count: int, size: Size) -> bool:
    try:
        model(torch.zeros(1, channel_count, *size))
    except RuntimeError:
        return False
    return True


def _reset_head_state(head: Any) -> None:
    """Reset stale grids, and set the attributes that a head pickled by older code lacks."""
    if isinstance(getattr(head, "grid", None), list):
        head.grid = [torch.zeros(1) for _ in head.grid]
        head.export, head.inplace = False, getattr(head, "inplace", True)


def _extract_plain_values(settings: object) -> dict[str, Any]:
    """Return only the values that the parent process can unpickle without the fork's code."""
    entries = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    numbers = {name: value for name, value in entries.items() if isinstance(value, int | float)}
    triples = {name: torch.as_tensor(entries[name]).tolist() for name in ("mean", "std") if name in entries}
    return numbers | triples
