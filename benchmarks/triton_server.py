"""A real tritonserver on loopback, for the tests and the benchmark. It has only the Python backend."""

import contextlib
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
import venv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

HOST = "127.0.0.1"
IS_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64" and sys.version_info < (3, 13)
"""Whether both of `_PACKAGES` have wheels for this platform."""
_PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
"""The first holds Triton 2.51, whose Python backend needs NumPy 1. Everything else comes from this environment."""
_PYTHON_VERSION = sysconfig.get_python_version()
_INSTALL_DIRECTORY = Path(__file__).parents[1] / "build" / "-".join((*_PACKAGES, _PYTHON_VERSION)).replace("==", "-")
_START_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    ports: dict[str, int]
    """By protocol: http, grpc and metrics."""

    def get_url(self, protocol: str, model: str) -> str:
        return f"{protocol}://{HOST}:{self.ports[protocol]}/{model}"

    def get_response(self, path: str, protocol: str = "http") -> tuple[int, str]:
        with contextlib.closing(HTTPConnection(HOST, self.ports[protocol], timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def send_signal(self, signal_number: int) -> None:
        """Send a signal to the server and its model processes."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def start_server(*repositories: Path, flags: Sequence[str] = (), use_numpy_1: bool = True) -> Iterator[Server]:
    """Start tritonserver and yield once every model is ready. Raise `RuntimeError` with its log if it fails."""
    root, shared_memory_prefix = install_server() / "pytriton" / "tritonserver", f"yolo-export-{uuid.uuid4().hex}"
    ports = dict(zip(("http", "grpc", "metrics"), find_free_ports(3), strict=True))
    command = [
        str(root / "bin" / "tritonserver"),
        *(f"--model-repository={path}" for path in repositories),
        *(flag for name, port in ports.items() for flag in (f"--{name}-address={HOST}", f"--{name}-port={port}")),
        f"--backend-directory={root / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={shared_memory_prefix}",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=1",
        *flags,
    ]
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as directory:
        environment = _create_environment(Path(directory), use_numpy_1)
        server = Server(
            subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True), ports
        )
        try:
            if not _wait_until_ready(server):
                log.seek(0)
                raise RuntimeError(f"tritonserver did not start:\n{log.read(100_000).decode(errors='replace')}")
            yield server
        finally:
            server.send_signal(signal.SIGKILL)
            server.process.wait()
            for region in Path("/dev/shm").glob(f"{shared_memory_prefix}*"):
                region.unlink()


def _create_environment(directory: Path, use_numpy_1: bool) -> dict[str, str]:
    """Create a virtual environment for the Python backend, and return the server's environment variables.

    The backend ignores PYTHONPATH and uses the first python3 on PATH.
    """
    venv.create(directory, symlinks=True)
    paths = [str(_INSTALL_DIRECTORY)] if use_numpy_1 else []
    paths.append(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (directory / "lib" / f"python{_PYTHON_VERSION}" / "site-packages" / "paths.pth").write_text("\n".join(paths))
    return os.environ | {
        "PATH": os.pathsep.join([str(directory / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(
            [sysconfig.get_config_var("LIBDIR"), str(_INSTALL_DIRECTORY / "nvidia_pytriton.libs")]
        ),
        "CUDA_VISIBLE_DEVICES": "",
    }


def _wait_until_ready(server: Server) -> bool:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if server.get_response("/v2/health/ready")[0] == 200:
                return True
        time.sleep(0.05)
    return False


def install_server() -> Path:
    """Install the server into the git-ignored build directory, unless it is already there."""
    if not _INSTALL_DIRECTORY.exists():
        partial_directory = _INSTALL_DIRECTORY.with_name(f"{_INSTALL_DIRECTORY.name}.partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(partial_directory)]
        subprocess.run([*pip, *_PACKAGES], check=True)
        root = partial_directory / "pytriton" / "tritonserver"
        shutil.copy(
            root / "python_backend_stubs" / _PYTHON_VERSION / "triton_python_backend_stub", root / "backends" / "python"
        )
        partial_directory.rename(_INSTALL_DIRECTORY)
    return _INSTALL_DIRECTORY
