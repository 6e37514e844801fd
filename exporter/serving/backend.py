"""The model class that each generated model.py imports. This module is importable only inside Triton."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from exporter.errors import ExporterError, InputError


class TritonPythonModel:
    """One model instance. Triton runs each in a separate process."""

    def initialize(self, args: dict[str, str]) -> None:
        if not np.__version__.startswith("1."):
            _check_numpy()
        config = json.loads(args["model_config"])
        # OpenCV reads these on import. It then rejects an oversized image by its header, without decoding it.
        os.environ.update(OPENCV_LOG_LEVEL="SILENT", OPENCV_FOR_THREADS_NUM="1")
        if max_pixels := config["parameters"].get("max_pixels"):
            os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"] = str(int(max_pixels["string_value"]))
        from exporter.serving.steps import open_step

        version_directory = Path(args["model_repository"], args["model_version"])
        device = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else "cpu"
        self._step = open_step(config, version_directory, device)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return list(map(_make_response, self._step(inputs)))


def _make_response(outcome: dict[str, Any] | ExporterError) -> Any:
    if isinstance(outcome, ExporterError):
        code = triton.TritonError.INVALID_ARG if isinstance(outcome, InputError) else triton.TritonError.INTERNAL
        return triton.InferenceResponse(error=triton.TritonError(str(outcome), code))
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outcome.items()])


def _check_numpy() -> None:
    """Raise `InputError` if the backend was built for NumPy 1, which silently corrupts NumPy 2 arrays."""
    values = np.arange(4, dtype=np.float32)
    probe = triton.Tensor("probe", values)
    if not np.array_equal(triton.Tensor.from_dlpack("copy", probe).as_numpy(), values):
        raise InputError(f"this Triton corrupts the arrays of NumPy {np.__version__}. Run: pip install 'numpy<2'")
