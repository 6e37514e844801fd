"""An existing bundle on disk: which of its files an export generates, and which of those are unmodified."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from exporter.serving.bundle_source import get_bundle_directory, make_model_name
from exporter.system.atomic_write import check_writable
from exporter.system.ownership import INDEX_NAME, ChecksumIndex, check_replaceable, find_unowned

_TRITON_MODEL_FILES = (
    "config.pbtxt",
    "warmup/sample",
    *("1/.keep", "1/model.py", "1/model.onnx"),
    *("1/model.engine", "1/model.engine.json", "1/model.plan", "1/model.plan.json"),
)
_TRITON_MODELS = ("python/{}", "ensemble/{}", "ensemble/{}_letterbox", "ensemble/{}_network", "ensemble/{}_nms")
_PATTERNS = {
    "deepstream": ("config_infer_primary.txt", "labels.txt", "{}-" + "[0-9a-f]" * 8 + ".onnx"),
    "openvino": ("{}.xml", "{}.bin", "{}.yaml", "metadata.yaml"),
    "sample": ("labels.txt", "image.png", "sample.json", "input.bin", "output[0-9].bin", "output[0-9][0-9].bin"),
    "triton": (
        *("Dockerfile", "compose.yaml", "kubernetes.yaml", "prometheus-adapter.yaml", "labels.txt"),
        *(f"{model}/{name}" for model in _TRITON_MODELS for name in _TRITON_MODEL_FILES),
    ),
}
"""Glob patterns for every file that any export can write, with {} for the model's name."""


class BundleDirectory:
    def __init__(self, stem: Path, target: str, is_owned_onnx: Callable[[Path], bool]) -> None:
        """`is_owned_onnx` recognizes a copy of the exported ONNX file."""
        self.target, self.path = target, get_bundle_directory(stem, target)
        self.index = ChecksumIndex(self.path)
        self._model_name, self._is_owned_onnx = make_model_name(stem), is_owned_onnx

    def list_files(self) -> list[Path]:
        """List the existing files that an export replaces or deletes. Other files are kept."""
        patterns = (pattern.format(self._model_name) for pattern in _PATTERNS[self.target])
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]

    def check_files(self, *, overwrite: bool) -> None:
        check_writable(self.path)
        check_replaceable(self.list_files(), self._is_owned, overwrite=overwrite)

    def has_user_files(self) -> bool:
        """Return whether a file was edited or added, or the directory is a link."""
        generated_paths = self.list_files()
        known_paths = {*generated_paths, self.path / INDEX_NAME}
        added_paths = (path for path in self.path.rglob("*") if path not in known_paths and not path.is_dir())
        link_flags = map(os.path.islink, [self.path, *self.path.rglob("*")])
        return any(added_paths) or any(link_flags) or bool(find_unowned(generated_paths, self._is_owned))

    def _is_owned(self, path: Path) -> bool:
        return self.index.verify_file(path, lambda path: path in self._legacy_files)

    @cached_property
    def _legacy_files(self) -> set[Path]:
        from exporter.serving import legacy

        if self.target == "deepstream":
            return legacy.find_deepstream_files(self.path, self.list_files())
        if self.target == "triton":
            return legacy.find_triton_files(self.path, self._model_name, self.list_files(), self._is_owned_onnx)
        return set()
