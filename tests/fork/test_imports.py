from tests.support.checks import run_python

BLOCKED_OPERATIONS_SCRIPT = """
import os, pathlib, socket, sys
from exporter.fork.imports import enter_repo
enter_repo(pathlib.Path.cwd())
program = sys.executable, [sys.executable, "-V"]
for operation in (
    lambda: socket.gethostbyname("127.0.0.1"),
    lambda: os.posix_spawn(*program, {}),
    lambda: os.execv(*program),
):
    try:
        operation()
    except PermissionError:
        print("blocked", flush=True)
"""


def test_host_lookup_and_process_creation_are_blocked():
    assert run_python(BLOCKED_OPERATIONS_SCRIPT).stdout.split() == ["blocked"] * 3
