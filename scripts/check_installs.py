"""Resolve every install in the platform table of docs/install.md, and fail where the table differs from the result.

Needs a package index. Nothing is installed.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALL_PAGE = ROOT / "docs" / "install.md"

OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
CELL_VERSIONS = {
    "both": {OLDEST_PYTHON, NEWEST_PYTHON},
    "neither": set(),
    OLDEST_PYTHON: {OLDEST_PYTHON},
    NEWEST_PYTHON: {NEWEST_PYTHON},
}
UV_PLATFORMS = {
    "Linux x86-64": "x86_64-manylinux_2_35",
    "Linux Arm": "aarch64-manylinux_2_35",
    "Windows x86-64": "x86_64-pc-windows-msvc",
    "macOS Arm": "aarch64-apple-darwin",
    "macOS Intel": "x86_64-apple-darwin",
}
UV_ENVIRONMENT = {"MACOSX_DEPLOYMENT_TARGET": "14.0", "UV_PYTHON_DOWNLOADS": "never"}

SDIST_METAPACKAGES = [f"{name}{suffix}" for name in ("tensorrt", "tensorrt-rtx") for suffix in ("", "-cu12", "-cu13")]
"""These hold no compiled code and have no wheels. Every other package must have a wheel."""
EXCLUDED_PACKAGES = ["tensorrt-cu12-libs", "tensorrt-cu13-libs"]
"""Their sdists download the wheel from NVIDIA's own index. The matching -bindings wheels are resolved."""
CONSTRAINTS = ["tensorrt>=11", "tensorrt-cu12>=11"]
"""Some 10.x releases declare no dependencies and run pip from setup.py, so they would resolve on any platform."""


@dataclass(frozen=True)
class InstallCase:
    install: str
    """The arguments of `pip install`: the project's path with any extras, then any other requirements."""
    platform: str
    python_version: str
    expect_resolution: bool


def parse_platform_table(markdown: str) -> list[InstallCase]:
    """Return a case for each install, platform and Python version in the table whose first header is `pip install`."""
    table = re.search(r"^\| `pip install` \|.*\n(?:\|.*\n)+", markdown, re.MULTILINE)
    if table is None:
        raise ValueError("no table has the header `pip install`")
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table[0].splitlines())
    if header[1:] != list(UV_PLATFORMS):
        raise ValueError(f"the platform columns must be {list(UV_PLATFORMS)}, got {header[1:]}")
    cases = []
    for install, *cells in rows:
        for platform, cell in zip(UV_PLATFORMS, cells, strict=True):
            if cell not in CELL_VERSIONS:
                raise ValueError(f"{install} on {platform}: the cell must be one of {list(CELL_VERSIONS)}, got {cell}")
            for version in (OLDEST_PYTHON, NEWEST_PYTHON):
                cases.append(InstallCase(install, platform, version, version in CELL_VERSIONS[cell]))
    return cases


def find_documented_installs(markdown: str) -> Iterator[str]:
    """Yield each command that installs this project, in a shell block or a code span, in the table's notation."""
    blocks = re.findall(r"^```sh\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    for line in [*lines, *re.findall(r"`([^`\n]+)`", markdown)]:
        command = re.sub(r"\s#.*", "", line).replace("scripts/install-without-torch.sh", "pip install ./runtime")
        if match := re.search(r"\bpip install (.+)", command):
            project, *requirements = (word for word in shlex.split(match[1]) if not word.startswith("-"))
            if re.search(r"#subdirectory=runtime|yolo_export_runtime-.*\.whl", project):
                project = "./runtime" + "".join(re.findall(r"\[.*\]", project))
            if re.match(r"\.|git\+|yolo[-_]export", project):
                yield " ".join([project, *requirements])


def find_package_conflicts(install: str, versions: Mapping[str, str]) -> list[str]:
    """Return a message for each package in the resolved `versions` that `install` must not bring."""
    conflicts = []
    if install.startswith("./runtime") and "torch" in versions:
        conflicts.append("torch is a dependency of the runtime distribution")
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        conflicts.append("onnxruntime and onnxruntime-gpu overwrite each other's files")
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= versions.keys():
        conflicts.append("nvidia-cudnn-cu12 and nvidia-cudnn-cu13 overwrite each other's files")
    if re.search("cu12|cuda12", install):
        for name, version in versions.items():
            if "-cu13" in name or (re.match("cuda-bindings|cuda-toolkit|nvidia-cuda-", name) and version[:3] == "13."):
                conflicts.append(f"{name}=={version} is for CUDA 13")
    return conflicts


def run_uv(*arguments: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "uv", "--quiet", *arguments, "--python", sys.executable]
    environment = os.environ | UV_ENVIRONMENT
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=600)


def build_wheel(project_path: str, output_directory: Path) -> Path:
    result = run_uv("build", "--wheel", "--out-dir", output_directory, ROOT / project_path)
    if result.returncode:
        raise RuntimeError(f"building the wheel of {project_path} failed:\n{result.stderr}")
    (wheel,) = output_directory.glob("*.whl")
    return wheel


class Resolver:
    """Resolves installs from the metadata of freshly built wheels of both distributions."""

    def __init__(self, work_directory: Path) -> None:
        self._wheels = {
            ".": build_wheel(".", work_directory / "full"),
            "./runtime": build_wheel("./runtime", work_directory / "runtime"),
        }
        self._options = ["--no-header", "--no-annotate", "--only-binary=:all:"]
        self._options += [f"--no-binary={name}" for name in SDIST_METAPACKAGES]
        for option, lines in (("excludes", EXCLUDED_PACKAGES), ("constraints", CONSTRAINTS)):
            path = work_directory / f"{option}.txt"
            path.write_text("\n".join(lines))
            self._options.append(f"--{option}={path.as_uri()}")

    def check_case(self, case: InstallCase) -> list[str]:
        """Return a message for each way in which the resolution differs from `case`."""
        project, *requirements = case.install.split()
        project_path, bracket, extras = project.partition("[")
        wheel = self._wheels[project_path]
        requirements.append(f"{wheel.name.partition('-')[0]}{bracket}{extras} @ {wheel.as_uri()}")
        target = [f"--python-version={case.python_version}", f"--python-platform={UV_PLATFORMS[case.platform]}"]
        result = run_uv("pip", "compile", "-", *target, *self._options, stdin="\n".join(requirements))
        return find_mismatches(case, result)


def find_mismatches(case: InstallCase, result: subprocess.CompletedProcess[str]) -> list[str]:
    """Compare the `result` of `uv pip compile` with `case`. A network or build error never counts as unresolvable."""
    if result.returncode and "No solution found" not in result.stderr:
        return [f"uv failed with exit status {result.returncode}:\n{result.stderr}"]
    if result.returncode:
        return [f"documented as resolvable, but is not:\n{result.stderr}"] if case.expect_resolution else []
    if not case.expect_resolution:
        return ["documented as unresolvable, but resolves"]
    return find_package_conflicts(case.install, dict(re.findall(r"^(\S+)==(\S+)", result.stdout, re.MULTILINE)))


def main() -> int:
    cases = parse_platform_table(INSTALL_PAGE.read_text(encoding="utf-8"))
    failure_count = 0
    with tempfile.TemporaryDirectory() as work_directory, ThreadPoolExecutor(4) as executor:
        resolver = Resolver(Path(work_directory))
        for case, messages in zip(cases, executor.map(resolver.check_case, cases), strict=True):
            failure_count += bool(messages)
            for message in messages:
                print(f"{case.install} on {case.platform}, Python {case.python_version}: {message}", file=sys.stderr)
    print(f"{len(cases) - failure_count} of {len(cases)} resolutions agree with {INSTALL_PAGE.relative_to(ROOT)}")
    print(f"Not covered: {', '.join(EXCLUDED_PACKAGES)}")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
