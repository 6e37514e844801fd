"""INT8 accuracy compared with NVIDIA ModelOpt and NNCF. Every graph is simulated on the CPU; none is an engine."""

import os
import sys
import tempfile
from pathlib import Path

import click
import onnx

from benchmarks.processes import EXISTING_PATH, Command, make_cli_command, measure_command
from exporter.core.nms import Thresholds
from exporter.core.progress import ignore_progress
from exporter.data.dataset import load_dataset
from exporter.export import Int8
from exporter.export.int8.budget import AccuracyBudget
from exporter.export.int8.calibrate import make_graph_predictor
from exporter.graph.core import Graph
from exporter.model.checkpoint import load_checkpoint


@click.command()
@click.option("--weights", type=EXISTING_PATH, required=True)
@click.option("--calib", type=EXISTING_PATH, required=True, help="A directory of images.")
@click.option("--data", type=EXISTING_PATH, required=True, help="A data.yaml with other images in its val split.")
def main(weights: Path, calib: Path, data: Path) -> None:
    """Print the INT8 table. nvidia-modelopt[onnx] and nncf must be installed."""
    checkpoint, file_name = load_checkpoint(weights), f"{weights.stem}.onnx"
    samples = load_dataset(data, "val", names=checkpoint.names).samples
    thresholds = Thresholds.from_defaults(checkpoint.head.output_spec.default_thresholds)
    budget = AccuracyBudget(checkpoint, checkpoint.imgsz, samples, Int8(data=data), thresholds, ignore_progress)
    export = make_cli_command(
        "yolo-export", "--weights", weights, "--include", "onnx", "--device", "cpu", "--output-dir"
    )
    peer_command: Command = [sys.executable, "-m", "benchmarks.int8_peers"]
    tools: dict[str, Command] = {
        "yolo-export": [*export, ".", "--int8", "--calib", calib],
        "ModelOpt": [*peer_command, "modelopt", Path("float", file_name), calib, file_name],
        "NNCF": [*peer_command, "nncf", Path("float", file_name), calib, file_name],
    }
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"XDG_CACHE_HOME": directory, "PYTHONPATH": str(Path(__file__).parents[1])}
        measure_command([*export, "float"], Path(directory))
        print("| Tool | mAP50-95 | Against FP32 | Lost | Extra | Cost |\n|---|---|---|---|---|---|")
        for tool, command in tools.items():
            usage = measure_command(command, Path(directory))
            agreement, _ = budget.evaluate_model(
                make_graph_predictor(Graph.from_model(onnx.load(Path(directory, file_name))), checkpoint.imgsz)
            )
            fp32_map, int8_map = (100 * (value or 0) for value in (agreement.map_fp32, agreement.map_int8))
            fractions = f"{agreement.lost / agreement.detections:.1%} | {agreement.extra / agreement.detections:.1%}"
            print(f"| {tool} | {int8_map:.2f} | {int8_map - fp32_map:+.2f} | {fractions} | {usage} |", flush=True)


if __name__ == "__main__":
    main()
