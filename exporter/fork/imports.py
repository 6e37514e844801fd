"""Import a fork's modules without its plotting and logging packages, and without network access.

YOLOv5's model files import all of its utilities, and with them pandas, seaborn, torchvision and more that no layer
uses. A package that is not installed is replaced by a stub, which raises only if it is called after import.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
stubbed_packages: list[str] = []
"""The packages that are replaced by stubs."""
_BLOCKED_AUDIT_EVENTS = {
    *(f"socket.{name}" for name in ("connect", "getaddrinfo", "gethostbyaddr", "gethostbyname", "sendmsg", "sendto")),
    *(f"os.{name}" for name in ("exec", "posix_spawn", "spawn", "startfile", "system")),
    "subprocess.Popen",
}


class MissingModuleError(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"its layers use {name}. Install that package beside yolo-export")


def enter_repo(repo: Path) -> None:
    sys.dont_write_bytecode = True
    os.chdir(repo)
    sys.path.insert(0, str(repo))
    sys.meta_path.append(_StubFinder())
    sys.addaudithook(_block_external_access)


def call_with_stub_modules(load: Callable[[], T], repo: Path) -> T:
    """Call `load`, and retry with a stub for each missing package that a file in `repo` imports.

    An import that has its own fallback raises nothing, so it gets no stub.
    """
    while True:
        try:
            return load()
        except Exception as error:
            cause = error if isinstance(error, ModuleNotFoundError) else error.__context__  # a handler may run pip
            if (
                not isinstance(cause, ModuleNotFoundError)
                or not cause.name
                or "." in cause.name
                or cause.name in stubbed_packages
            ):
                raise
            file = Path(traceback.extract_tb(cause.__traceback__)[-1].filename)
            if not file.is_relative_to(repo) or "site-packages" in file.parts:
                raise
            stubbed_packages.append(cause.name)


def _block_external_access(event: str, arguments: tuple[Any, ...]) -> None:
    """Block the font downloads and pip runs that forks start on import. This is not a sandbox."""
    if event in _BLOCKED_AUDIT_EVENTS:
        raise PermissionError(f"yolo-export blocks network access and process creation in a fork: {event}")


def _is_importing() -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


class _StubModule(types.ModuleType):
    """A stub for a package or any of its attributes. It passes version checks, and is a no-op as a decorator."""

    def __getattr__(self, name: str) -> "_StubModule":
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return _StubModule(f"{self.__name__}.{name}")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not _is_importing():
            raise MissingModuleError(self.__name__)
        return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], types.FunctionType | type) else self

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __iter__(self) -> Any:
        return iter(())

    def _return_self(self, *arguments: object) -> Any:
        return self

    __getitem__ = __setitem__ = __ge__ = __gt__ = __truediv__ = __or__ = __ror__ = __enter__ = __exit__ = _return_self


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.split(".")[0] in stubbed_packages
            else None
        )

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        """Do nothing: a stub has no code."""
