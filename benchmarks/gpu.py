"""Every test and benchmark that needs a GPU, in one table: `python -m benchmarks.gpu`."""

import importlib.util
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import click

from exporter.system.gpu import find_gpu

ResultRow = tuple[str, str, str]
"""What, the outcome, and its details."""
_TEST_PATHS = ("tests/kernels", "tests/runtime/gpu", "tests/parity/test_job.py")
_TEST_TIMEOUT_SECONDS = 360
_EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)


@click.command()
@click.option("--weights", type=_EXISTING_PATH, help="yolov5n.pt, for the benchmarks.")
@click.option("--images", type=_EXISTING_PATH, help="A directory of photographs, to time and to calibrate INT8 on.")
@click.option(
    "--upstream", type=_EXISTING_PATH, help="A checkout of ultralytics/yolov5, with its requirements installed."
)
def main(weights: Path | None, images: Path | None, upstream: Path | None) -> None:
    """Run what this machine can, and list the rest as skipped. Exit with 1 if anything failed."""
    gpu = find_gpu()
    rows = [("GPU", gpu.name if gpu else "none", f"SM {gpu.sm}" if gpu else ""), *_run_tests()]
    needs = {"an NVIDIA GPU": gpu, "--weights": weights, "--images": images}
    needs["torchvision"] = importlib.util.find_spec("torchvision")  # type: ignore[assignment]
    if gpu and weights and images and all(needs.values()):
        from benchmarks.gpu_targets import measure_targets

        try:
            rows.extend(measure_targets(gpu, weights, images, upstream))
        except Exception as error:  # the tests' rows are still worth having
            rows.append(("Benchmarks", "FAILED", repr(error)))
    else:
        rows.append(("Benchmarks", "skipped", f"needs {', '.join(name for name, value in needs.items() if not value)}"))
    print("\n| Check | Outcome | Details |\n|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    raise SystemExit(any(outcome == "FAILED" for _, outcome, _ in rows))


def _run_tests() -> Iterator[ResultRow]:
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-m",
            "gpu",
            "-q",
            "-rN",
            "--tb=short",
            f"--junitxml={report}",
            *_TEST_PATHS,
        ]
        try:
            status = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=_TEST_TIMEOUT_SECONDS).returncode
        except subprocess.TimeoutExpired:
            yield "Tests", "FAILED", f"not done in {_TEST_TIMEOUT_SECONDS} s"
            return
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = Counter(map(_parse_test_outcome, cases))
    for (group, outcome, reason), count in outcomes.items():
        yield group, outcome, f"{count} tests" + (f": {reason}" if reason else "")
    if status and all(outcome != "FAILED" for _, outcome, _ in outcomes):
        yield "Tests", "FAILED", f"pytest exited with {status}"


def _parse_test_outcome(case: ElementTree.Element) -> ResultRow:
    name, module = case.get("name", ""), case.get("classname", "").rpartition(".test_")[2]
    stage = next((stage for stage in ("torch", "engine") if f"[{stage}" in name), None)
    group = f"Tests: {module}" + (f", {stage} stage" if stage else "")
    if (skipped := case.find("skipped")) is not None:
        return group, "skipped", skipped.get("message", "")
    failed = case.find("failure") is not None or case.find("error") is not None
    return (group, "FAILED", name) if failed else (group, "passed", "")


if __name__ == "__main__":
    main()
