"""Timing whole processes, ours and upstream's, from the same environment."""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

Command = Sequence[str | Path]

_TIMER_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
"""A process's peak memory starts at its parent's, so the parent has to be small."""


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)


def make_cli_command(command: str, *arguments: str | Path) -> Command:
    return [Path(sys.executable).with_name(command), *arguments]


def make_python_command(program: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-c", program, *arguments]


def make_offline_environment(directory: Path) -> dict[str, str]:
    """Return variables that disable upstream's package installs and network access, with settings in `directory`."""
    return {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLOv5_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(directory),
        "YOLOV5_CONFIG_DIR": str(directory),
        "NNCF_CI": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }


def measure_command(command: Command, directory: Path) -> ResourceUsage:
    """Run `command` in `directory`, and return its wall time and peak memory."""
    arguments = [sys.executable, "-S", "-c", _TIMER_PROGRAM, *command]
    result = subprocess.run(
        arguments, cwd=directory, env=os.environ | make_offline_environment(directory), capture_output=True, check=False
    )
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stderr.decode(errors='replace')[-3000:]}")
    seconds, kilobytes = map(float, result.stdout.split())
    return ResourceUsage(seconds, kilobytes * 1024 / 1e6)


def measure_jobs(jobs: Sequence[Sequence[Command]], directory: Path, repeats: int) -> list[ResourceUsage | None]:
    """Return each job's median time and peak memory over interleaved runs. A job's commands run in sequence."""
    rounds = [[[measure_command(command, directory) for command in job] for job in jobs] for _ in range(repeats)]
    return [
        ResourceUsage(
            statistics.median(sum(step.seconds for step in run) for run in runs),
            max(step.megabytes for run in runs for step in run),
        )
        if runs[0]
        else None
        for runs in zip(*rounds, strict=True)
    ]
