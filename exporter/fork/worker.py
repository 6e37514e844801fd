"""The worker process: `python -m exporter.fork.worker REPO` answers pickled requests on its standard streams."""

import os
import pickle
import sys
import traceback
from functools import partial
from pathlib import Path

from exporter.core.registry import DEFAULT_FAMILY, FAMILIES
from exporter.errors import InputError
from exporter.fork.imports import MissingModuleError, call_with_stub_modules, enter_repo, stubbed_packages
from exporter.model.rebuild import UnsupportedModelError


def main(repo: Path) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # forks print, and may prompt
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    model = FAMILIES[DEFAULT_FAMILY].create_fork_model()
    enter_repo(repo)
    while requests.peek():
        method, arguments = pickle.load(requests)
        reply: tuple[object, str | None]
        try:
            reply = call_with_stub_modules(partial(getattr(model, method), *arguments), repo), None
        except (UnsupportedModelError, MissingModuleError, InputError) as error:
            reply = None, str(error)
        except Exception as error:
            reply = None, _format_error(error, repo)
        pickle.dump(reply, replies)
        replies.flush()


def _format_error(error: Exception, repo: Path) -> str:
    message = f"{type(error).__name__}: {str(error).strip()[:600]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).is_relative_to(repo)]
    if frames:
        message += f" (at {frames[-1].filename}:{frames[-1].lineno})"
    elif isinstance(error, ModuleNotFoundError) or "Can't get attribute" in message:
        return f"{message}. Check that --trust-repo is the training code, and that its layers' packages are installed"
    if stubbed_packages:
        message += f". It also imports these packages, which are not installed: {', '.join(stubbed_packages)}"
    return message


if __name__ == "__main__":
    main(Path(sys.argv[1]))
