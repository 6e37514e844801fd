"""The offline part of scripts/check_installs.py. `make check-installs` does the resolving."""

from subprocess import CompletedProcess

import pytest

from scripts.check_installs import (
    INSTALL_PAGE,
    ROOT,
    UV_PLATFORMS,
    InstallCase,
    find_documented_installs,
    find_mismatches,
    parse_platform_table,
)

HEADER = f"| `pip install` | {' | '.join(UV_PLATFORMS)} |\n|---|\n"
NO_SOLUTION = "error: No solution found when resolving dependencies"


def test_table_has_exactly_the_documented_installs():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    documented = {install for page in pages for install in find_documented_installs(page.read_text(encoding="utf-8"))}
    assert documented == {case.install for case in parse_platform_table(INSTALL_PAGE.read_text(encoding="utf-8"))}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('pip install --upgrade ".[serving]"    # or pip install .', [".[serving]"]),
        ('python -m pip install ./runtime \\\n  "numpy<2"', ["./runtime numpy<2"]),
        ('pip install "yolo-export-runtime[tensorrt] @ git+URL#subdirectory=runtime"', ["./runtime[tensorrt]"]),
        ("pip install dist/yolo_export_runtime-*.whl", ["./runtime"]),
        ('scripts/install-without-torch.sh "cuda-bindings<13"', ["./runtime cuda-bindings<13"]),
        ("pip install yolo-export", ["yolo-export"]),
        ("pip install torch", []),
    ],
)
def test_find_documented_installs(command, expected):
    assert list(find_documented_installs(f"```sh\n{command}\n```\n")) == expected


def test_each_cell_gives_a_case_for_each_python_version():
    cases = parse_platform_table(HEADER + "| `.` | both | 3.10 | 3.14 | neither | neither |\n")
    assert len(cases) == 10
    assert [(case.platform, case.python_version) for case in cases if case.expect_resolution] == [
        ("Linux x86-64", "3.10"),
        ("Linux x86-64", "3.14"),
        ("Linux Arm", "3.10"),
        ("Windows x86-64", "3.14"),
    ]


@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("No table.\n", "no table"),
        ("| `pip install` | Linux Arm |\n|---|\n| `.` | both |\n", "platform columns"),
        (HEADER + "| `.` | both | yes | both | both | both |\n", "got yes"),
    ],
)
def test_malformed_table_is_rejected(markdown, message):
    with pytest.raises(ValueError, match=message):
        parse_platform_table(markdown)


@pytest.mark.parametrize(
    ("install", "expect_resolution", "stdout", "stderr", "expected"),
    [
        (".", True, "torch==2.14.1\ncuda-bindings==13.5.1", "", []),
        (".[cuda12]", True, "cuda-bindings==12.9.4\npillow==13.1.0", "", []),
        (".", False, "", NO_SOLUTION, []),
        (".", True, "", NO_SOLUTION, ["documented as resolvable"]),
        (".", False, "torch==2.14.1", "", ["documented as unresolvable"]),
        (".", False, "", "error: Failed to fetch", ["uv failed"]),
        ("./runtime", True, "torch==2.14.1", "", ["torch is a dependency"]),
        (".", True, "onnxruntime==1.32.0\nonnxruntime-gpu==1.32.0", "", ["onnxruntime and"]),
        (".", True, "nvidia-cudnn-cu12==9.1\nnvidia-cudnn-cu13==9.1", "", ["nvidia-cudnn-cu12 and"]),
        (".[cuda12]", True, "cuda-bindings==13.5.1\nnvidia-nccl-cu13==2.3", "", ["cuda-bindings==", "nvidia-nccl"]),
    ],
)
def test_find_mismatches(install, expect_resolution, stdout, stderr, expected):
    result = CompletedProcess([], 1 if stderr else 0, stdout, stderr)
    messages = find_mismatches(InstallCase(install, "Linux x86-64", "3.10", expect_resolution), result)
    for message, prefix in zip(messages, expected, strict=True):
        assert message.startswith(prefix)
