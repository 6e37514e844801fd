"""A benchmark job: the same work through the command, the Python API and upstream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchmarks.inputs import BenchmarkInputs
from benchmarks.processes import Command


@dataclass(frozen=True)
class Job:
    """Each variant is a list of commands, which is empty if that variant cannot do the job."""

    command: Sequence[Command]
    api: Sequence[Command]
    upstream: Sequence[Command]
    make_note: Callable[[], str] = str
    """Called after all variants have run. It exits if their results disagree."""


class Benchmark(Protocol):
    def prepare_job(self, inputs: BenchmarkInputs, directory: Path) -> Job:
        """Write the job's input files into `directory`, where it will run."""
