"""Each model's config.pbtxt, built and printed with Triton's own schema."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from exporter.core import built_in_nms
from exporter.core.manifest import Manifest
from exporter.core.registry import TASKS
from exporter.graph.outputs import INPUT
from exporter.runtime.triton import contract

Fields = dict[str, Any]

WARMUP_FILE = "sample"
INSTANCE_COUNT = 2
"""Per device, so that one instance computes while the other receives requests and sends responses."""
_MAX_QUEUE_SIZE = 256
"""The maximum number of queued requests, which bounds memory. Further requests get a retryable error."""
_HEADER_COMMENT = "# Written by yolo-export.\n"


def _make_tensor_config(name: str, data_type: str, *dims: int) -> Fields:
    return {"name": name, "data_type": f"TYPE_{data_type}", "dims": dims}


IMAGE = _make_tensor_config(contract.IMAGE, "STRING", 1)
THRESHOLDS = _make_tensor_config(contract.THRESHOLDS, "STRING", 1) | {"optional": True}
IMAGE_SIZE = _make_tensor_config(contract.IMAGE_SIZE, "INT32", 2)
_COUNT, _BOXES, _SCORES, _CLASSES = built_in_nms.OUTPUTS
_DETECTIONS = [
    _make_tensor_config(_COUNT, "INT32", 1),
    _make_tensor_config(_BOXES, "FP32", -1, 4),
    _make_tensor_config(_SCORES, "FP32", -1),
    _make_tensor_config(_CLASSES, "INT32", -1),
    _make_tensor_config(contract.LABELS, "STRING", -1),
    IMAGE_SIZE,
]


def make_result_tensors(manifest: Manifest) -> list[Fields]:
    task_tensors = TASKS[manifest.task].describe_served_tensors(manifest.outputs).items()
    return [
        *_DETECTIONS,
        *(_make_tensor_config(name, data_type, -1, *dims) for name, (data_type, dims) in task_tensors),
    ]


def make_network_tensors(manifest: Manifest, *batch: int) -> list[Fields]:
    """Return the network's input, then its outputs. A model that Triton does not batch has `batch` in its dims."""
    shapes = zip(manifest.outputs.names, manifest.head.get_output_shapes(manifest.imgsz), strict=True)
    return [
        _make_tensor_config(name, "FP32", *batch, *shape) for name, shape in ((INPUT, (3, *manifest.imgsz)), *shapes)
    ]


def make_model_config(
    name: str,
    backend: str,
    inputs: Sequence[Fields],
    outputs: Sequence[Fields],
    *,
    batch: int,
    kind: str,
    parameters: Mapping[str, str] | None = None,
    **extra_fields: object,
) -> Any:
    """Return a `ModelConfig` with warm-up at batch sizes 1 and `batch`.

    `batch=0` disables batching but keeps the dynamic batcher, whose queue is the only one that Triton bounds.
    """
    config = ModelConfig(name=name, backend=backend, max_batch_size=batch, input=inputs, output=outputs, **extra_fields)
    config.instance_group.add(count=INSTANCE_COUNT, kind=f"KIND_{kind}")
    config.dynamic_batching.default_queue_policy.max_queue_size = _MAX_QUEUE_SIZE
    warmup_inputs = {tensor["name"]: _make_warmup_input(tensor) for tensor in inputs if tensor is not THRESHOLDS}
    for size in sorted({1, max(1, batch)}):
        config.model_warmup.add(name=f"batch of {size}", batch_size=size, inputs=warmup_inputs)
    for key, value in (parameters or {}).items():
        config.parameters[key].string_value = value
    return config


def make_ensemble_config(name: str, steps: Sequence[Any]) -> Any:
    """Chain `steps` by tensor name. The image size is renamed, as it is both input and output of the last step."""
    batch = min(max(1, step.max_batch_size) for step in steps)
    config = ModelConfig(
        name=name, platform="ensemble", max_batch_size=batch, input=[IMAGE, THRESHOLDS], output=steps[-1].output
    )
    internal_names = {contract.IMAGE_SIZE: "decoded_size"}
    for step in steps:
        output_names = {} if step is steps[-1] else internal_names
        config.ensemble_scheduling.step.add(
            model_name=step.name,
            model_version=-1,
            input_map={tensor.name: internal_names.get(tensor.name, tensor.name) for tensor in step.input},
            output_map={tensor.name: output_names.get(tensor.name, tensor.name) for tensor in step.output},
        )
    return config


def to_pbtxt(config: Any) -> bytes:
    return (_HEADER_COMMENT + text_format.MessageToString(config, use_short_repeated_primitives=True)).encode()


def read_parameter(path: Path, key: str) -> str | None:
    """Return a parameter of the config.pbtxt at `path`, or None if it cannot be read."""
    try:
        parameters = text_format.Parse(path.read_bytes(), ModelConfig()).parameters
    except (OSError, UnicodeDecodeError, text_format.ParseError):
        return None
    return str(parameters[key].string_value) if key in parameters else None


def _make_warmup_input(tensor: Fields) -> Fields:
    data = {"input_data_file": WARMUP_FILE} if tensor in (IMAGE, IMAGE_SIZE) else {"zero_data": True}
    return {"data_type": tensor["data_type"], "dims": tensor["dims"], **data}
