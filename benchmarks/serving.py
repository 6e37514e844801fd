"""yolo-run through Triton, compared with a local run. The server and its client share the local run's cores."""

import json
import statistics
import tempfile
from pathlib import Path

import click

from benchmarks.processes import EXISTING_PATH, make_cli_command, measure_command
from benchmarks.triton_server import start_server


@click.command()
@click.option("--weights", type=EXISTING_PATH, required=True)
@click.option("--images", type=EXISTING_PATH, required=True)
@click.option("--repeats", default=3, show_default=True)
def main(weights: Path, images: Path, repeats: int) -> None:
    """Print the median time of the whole yolo-run process over interleaved runs."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "model.pt").symlink_to(weights)
        measure_command(make_cli_command("yolo-export", "--weights", "model.pt", "--include", "triton"), directory)
        with start_server(directory / "model-triton" / "python") as server:
            models = {
                "Local": ["model.onnx", "--device", "cpu"],
                "Triton, gRPC": [server.get_url("grpc", "model")],
                "Triton, HTTP": [server.get_url("http", "model")],
            }
            seconds: dict[str, list[float]] = {mode: [] for mode in models}
            for _ in range(repeats):
                for mode, model in models.items():
                    command = make_cli_command(
                        "yolo-run", *model, "--source", images, "--nosave", "--json", f"{mode}.jsonl"
                    )
                    seconds[mode].append(measure_command(command, directory).seconds)
        class_ids = {mode: _read_class_ids(directory / f"{mode}.jsonl") for mode in models}
    if not any(class_ids["Local"]) or any(mode_ids != class_ids["Local"] for mode_ids in class_ids.values()):
        raise SystemExit("The runs did not find the same classes in the same images")
    print("| Mode | Seconds | Images per second | Of local |\n|---|---|---|---|")
    for mode, run_seconds in seconds.items():
        median_seconds, relative_throughput = (
            statistics.median(run_seconds),
            statistics.median(seconds["Local"]) / statistics.median(run_seconds),
        )
        spread = f"{min(run_seconds):.2f} to {max(run_seconds):.2f}"
        images_per_second = len(class_ids[mode]) / median_seconds
        print(f"| {mode} | {median_seconds:.2f} ({spread}) | {images_per_second:.1f} | {relative_throughput:.0%} |")


def _read_class_ids(path: Path) -> list[list[int]]:
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [sorted(detection["class_id"] for detection in record["detections"]) for record in records]


if __name__ == "__main__":
    main()
