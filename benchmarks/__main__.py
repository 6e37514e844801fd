"""Time every feature on the CPU: the command, the Python API and upstream. Run `python -m benchmarks`."""

import fnmatch
import os
import tempfile
from pathlib import Path

import click

from benchmarks.inputs import BenchmarkInputs, MissingOptionError
from benchmarks.job import Job
from benchmarks.processes import EXISTING_PATH, measure_jobs
from benchmarks.registry import BENCHMARKS


@click.command()
@click.option("--upstream", type=EXISTING_PATH, required=True, help="A checkout of ultralytics/yolov5.")
@click.option("--weights", type=EXISTING_PATH, help="A detector's checkpoint.")
@click.option("--data", type=EXISTING_PATH, help="A data.yaml for it, whose val split is run and gated.")
@click.option("--calib", type=EXISTING_PATH, help="A data.yaml with other images, whose train split calibrates.")
@click.option("--train", type=EXISTING_PATH, help="A data.yaml to train on. All need ASCII class names.")
@click.option("--segmenter", type=EXISTING_PATH, help="A segmentation checkpoint.")
@click.option("--classifier", type=EXISTING_PATH, help="A classifier's checkpoint.")
@click.option("--only", metavar="PATTERN", multiple=True, default=["*"], help="Rows by name, such as 'Export*'.")
@click.option("--times", default=1, show_default=True, help="Multiply every row's number of images.")
@click.option("--repeats", default=1, show_default=True)
@click.option("--alone", is_flag=True, help="Time only our commands, to see how they scale with --times.")
def main(upstream: Path, only: tuple[str, ...], times: int, repeats: int, alone: bool, **files: Path | None) -> None:
    """Print the benchmark table. Upstream's requirements, openvino and nncf must be installed."""
    labels = [label for label in BENCHMARKS if any(fnmatch.fnmatch(label, pattern) for pattern in only)]
    if not labels:
        raise click.BadParameter(f"no row matches {only}. The rows are: {'; '.join(BENCHMARKS)}", param_hint="--only")
    print("| Job | Command | Python API | Upstream | Speed-up | |\n|---|---|---|---|---|---|")
    for label in labels:
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["XDG_CACHE_HOME"] = temporary_directory
            try:
                job = BENCHMARKS[label].prepare_job(BenchmarkInputs(upstream, files, times), Path(temporary_directory))
            except MissingOptionError as missing_option:
                cells = ["", "", "", "", f"Skipped: needs --{missing_option}"]
            else:
                cells = _measure_table_cells(
                    Job(job.command, [], []) if alone else job, Path(temporary_directory), repeats
                )
            print("|", " | ".join([label, *cells]), "|", flush=True)


def _measure_table_cells(job: Job, directory: Path, repeats: int) -> list[str]:
    """Time `job`. The speed-up is that of the command, or of the Python API if the job has no command."""
    command, api, upstream = usages = measure_jobs([job.command, job.api, job.upstream], directory, repeats)
    exporter_usage = command or api
    speedup = f"{upstream.seconds / exporter_usage.seconds:.2f}x" if exporter_usage and upstream else ""
    return [*(str(usage or "") for usage in usages), speedup, job.make_note()]


if __name__ == "__main__":
    main()
