"""The parent process: a checkpoint whose forward pass and graph come from the worker process."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from exporter.core.boxes import Floats, Shape, Size
from exporter.core.shape_limits import check_input_shape
from exporter.data.images import PathLike
from exporter.errors import InputError
from exporter.graph.core import Graph, is_flat_standard_graph
from exporter.graph.splice import splice_graph
from exporter.model.checkpoint import Checkpoint, load_checkpoint, read_archive
from exporter.model.network import Network
from exporter.model.training_metadata import make_checkpoint

_OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLOv5_AUTOINSTALL": "false"}


class Worker:
    """Calls methods of `ForkModel` in a child process, which is killed when this object is finalized. Thread-safe."""

    def __init__(self, weights: Path, repo: Path) -> None:
        self._weights, self._repo, self._lock = weights, repo, threading.Lock()
        config_directory = tempfile.TemporaryDirectory(prefix="yolo-export-")
        self._log_path = Path(config_directory.name, "log")
        config_environment = {"YOLO_CONFIG_DIR": config_directory.name, "YOLOV5_CONFIG_DIR": config_directory.name}
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "exporter.fork.worker", repo.absolute()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=config_directory.name,
                env=os.environ | _OFFLINE_ENVIRONMENT | config_environment,
            )
        weakref.finalize(self, _stop_worker, self._process, config_directory)

    def __call__(self, method: str, *arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with self._lock:
            try:
                pickle.dump((method, arguments), requests)
                requests.flush()
                result, error_message = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError):
                last_log_line = self._log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                result, error_message = None, f"its process ended with status {self._process.wait()}. {last_log_line}"
        if error_message:
            raise InputError(f"{self._weights}, with the code in {self._repo}: {error_message}")
        return result


@dataclass(frozen=True)
class ForkCheckpoint(Checkpoint):
    """Its `network` is empty. Its outputs are those of the fork's own forward pass, decode included."""

    worker: Worker = field(kw_only=True)

    def compute_outputs(self, images: Floats, *, float64: bool = False) -> list[Floats]:
        return list(self.worker("compute_outputs", images, float64))

    def lower_network(self, graph: Graph, shape: Shape, dynamic: bool) -> list[str]:
        """Append the traced network to `graph`, as `exporter.graph.lower` does for a stock network."""
        model = onnx.load_from_string(self.worker("export_onnx", shape, dynamic, graph.opset))
        if not is_flat_standard_graph(model):
            hint = " Try without --dynamic" if dynamic else ""
            raise InputError(f"the fork's layers need custom operators or branches.{hint}")
        return splice_graph(Graph.from_model(model), graph)


def open_checkpoint(weights: PathLike, trust_repo: PathLike | None, imgsz: int | Size | None = None) -> Checkpoint:
    """Load `weights`. With `trust_repo`, any code that the file references is executed.

    A fork is probed at `imgsz`, because some forks' layers support only one input size.
    """
    check_input_shape(imgsz)
    if trust_repo is None:
        checkpoint = load_checkpoint(weights)
        check_input_shape(imgsz or checkpoint.imgsz, None, weights)
        return checkpoint
    weights, trust_repo = Path(weights), Path(trust_repo)
    if not trust_repo.is_dir():
        raise InputError(
            f"--trust-repo must be the directory of the training code, but {trust_repo} is not a directory"
        )
    _, sha256 = read_archive(weights)
    worker = Worker(weights, trust_repo)
    head, metadata, remarks = worker("load", weights.absolute(), imgsz)
    origin = f"Loaded by the code in {trust_repo}, and compared with that code's own forward pass"
    return ForkCheckpoint(
        **vars(make_checkpoint(Network([], []), head, metadata, sha256, [origin, *remarks])), worker=worker
    )


def _stop_worker(process: "subprocess.Popen[bytes]", config_directory: "tempfile.TemporaryDirectory[str]") -> None:
    with contextlib.suppress(OSError), config_directory, process:
        process.kill()
