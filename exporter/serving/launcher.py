"""Start tritonserver with plans that load on this machine: `python3 -m exporter.serving.launcher TRITON_ARGUMENTS`.

A plan loads only with the TensorRT release and GPU that it was built for, and `docker build` has no GPU. So each plan
is tested here, and replaced with one built from its ONNX file if it fails. The model repository is never written to.
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exporter.core.manifest import Manifest
from exporter.errors import ExporterError, InputError
from exporter.serving.plan_builders import ONNX_FILE, PLAN_BUILDERS
from exporter.system.atomic_write import write_atomically
from exporter.system.cache import Cache
from exporter.system.gpu import find_gpu
from exporter.system.ownership import hash_file


def prepare_repository(repository: str) -> str:
    """Return `repository` if its plans pass their checks, otherwise a tree of symlinks to it and to rebuilt plans."""
    root = Path(repository).absolute()
    replacements: dict[Path, Path] = {}
    for plan_path in _find_plans(root):
        manifest = Manifest.from_json(Path(f"{plan_path}.json").read_bytes(), f"{plan_path}.json")
        if not _is_usable(plan_path, manifest):
            directory = _load_or_build_plan(plan_path, manifest)
            replacements |= {plan_path.with_name(path.name): path for path in directory.iterdir()}
    if not replacements:
        return repository
    overlay = Path(tempfile.mkdtemp(prefix="yolo-export-models-"), root.name)
    shutil.copytree(
        root, overlay, copy_function=lambda src, dst: Path(dst).symlink_to(replacements.get(Path(src), src))
    )
    return str(overlay)


def _find_plans(repository: Path) -> list[Path]:
    """List the plans that a config.pbtxt names. A user's config may select another file."""
    return [
        plan_path
        for name in PLAN_BUILDERS
        for plan_path in sorted(repository.glob(f"*/*/{name}"))
        if Path(f"{plan_path}.json").exists()
        and f'"{name}"' in (plan_path.parents[1] / "config.pbtxt").read_text("utf-8")
    ]


def _is_usable(plan_path: Path, manifest: Manifest) -> bool:
    try:
        PLAN_BUILDERS[plan_path.name].check_plan(plan_path, manifest)
    except ExporterError as error:
        _log_message(f"Not using {plan_path}: {error}")
        return False
    _log_message(f"Using {plan_path}")
    return True


def _load_or_build_plan(plan_path: Path, manifest: Manifest) -> Path:
    """Return a directory that holds a usable replacement for `plan_path`, under the same file name."""
    if manifest.engine is None:
        raise InputError(f"{plan_path}.json has no engine record. Export the repository again")
    onnx_path, gpu = plan_path.with_name(ONNX_FILE), find_gpu()
    # Hardware compatibility costs speed and some GPUs cannot build with it. The new plan needs it only on several GPUs.
    engine = replace(manifest.engine, hardware_compatible=manifest.engine.hardware_compatible and bool(find_gpu(1)))
    onnx_sha256 = hash_file(onnx_path)
    options = engine.profile, engine.nms_plugin, engine.hardware_compatible
    cache = Cache("triton", plan_path.name, onnx_sha256, options, gpu)
    cache.evict_old_keys()
    if cache.directory:
        cached_path = cache.directory.absolute() / plan_path.name
        if os.path.exists(cached_path) and _is_usable(cached_path, manifest):  # noqa: PTH110
            return cached_path.parent
    _log_message(f"Building {plan_path.name} from {onnx_path}. This can take several minutes")
    build_directory = Path(tempfile.mkdtemp(prefix="yolo-export-plan-"))
    PLAN_BUILDERS[plan_path.name].build_plan(onnx_path, build_directory / plan_path.name, manifest, engine)
    if cache.directory:
        with contextlib.suppress(ExporterError, OSError):  # the server starts without the cache
            write_atomically(cache.directory, {path.name: path.read_bytes() for path in build_directory.iterdir()})
            shutil.rmtree(build_directory)
            return cache.directory.absolute()
    return build_directory


def _log_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def launch_server(arguments: Sequence[str]) -> None:
    """Replace this process with tritonserver, which gets `arguments` with each model repository prepared."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model-repository", action="append", default=[])
    options, other_arguments = parser.parse_known_args(arguments)
    if shutil.which("tritonserver") is None:
        raise InputError("tritonserver is not on PATH")
    repositories = [f"--model-repository={prepare_repository(path)}" for path in options.model_repository]
    os.execvp("tritonserver", ["tritonserver", *repositories, *other_arguments])


if __name__ == "__main__":
    # A container's process 1 ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        launch_server(sys.argv[1:])
    except (ExporterError, OSError) as error:
        _log_message(f"Error: {error}")
        sys.exit(error.exit_code if isinstance(error, ExporterError) else InputError.exit_code)
