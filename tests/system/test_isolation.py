import os
import time

import pytest

from exporter.errors import SetupError
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess
from tests.support import child_functions


@pytest.fixture(autouse=True)
def _importable_tests(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


def test_messages_logs_and_the_result_arrive_and_output_does_not(caplog, capfd):
    messages = []
    assert call_in_subprocess(child_functions.send_and_print, 3, on_message=messages.append) == "done"
    assert (messages, caplog.messages, capfd.readouterr().out) == ([0, 1, 2], ["100%"], "")


def test_our_own_error_keeps_its_type_and_fields():
    with pytest.raises(SetupError) as raised:
        call_in_subprocess(child_functions.raise_setup_error)
    assert (raised.value.cause, raised.value.fix) == ("the cause", "the fix")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((child_functions.abort_process,), "crashed with SIGABRT: CUDA error 700"),
        ((os._exit, 0), "exited with status 0"),
        ((int, "x"), "ValueError: invalid literal"),
    ],
)
def test_abnormal_exit_names_its_cause(call, cause):
    with pytest.raises(ChildProcessFailure, match=cause):
        call_in_subprocess(*call)


def test_call_that_hangs_times_out():
    with pytest.raises(ChildProcessFailure, match=r"timed out after 0\.5 s"):
        call_in_subprocess(time.sleep, 600, timeout=0.5)


def test_child_is_killed_when_the_callback_raises():
    def interrupt(process_id):
        raise KeyboardInterrupt(process_id)

    with pytest.raises(KeyboardInterrupt) as raised:
        call_in_subprocess(child_functions.send_forever, on_message=interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(raised.value.args[0], 0)
