import pytest

from exporter.demo import WEIGHTS
from tests.support.checks import run_python


@pytest.mark.parametrize(("name", "flags"), [("parity", ["--model", "best.onnx"]), ("train", ["--data", "data.yaml"])])
def test_without_torch_one_line_says_what_to_install(name, flags):
    arguments = ["--weights", str(WEIGHTS), *flags]
    result = run_python(
        f"import sys; sys.modules['torch'] = None; from exporter.cli.{name} import main; main({arguments!r})"
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "pip install torch" in result.stderr
