"""The effect of GPU arithmetic on a checkpoint, in the gate's metrics. The default tolerances derive from it."""

import copy
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.processes import EXISTING_PATH
from exporter.core.boxes import Floats
from exporter.core.manifest import Precision
from exporter.core.nms import Thresholds
from exporter.core.progress import ignore_progress
from exporter.core.registry import TASKS
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image
from exporter.evaluation.tolerances import DEFAULT_TOLERANCES
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.parity.images import ImageSet
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.reference import ReferenceModel
from exporter.reports.stages import Stage

_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")


def _to_tf32(values: Tensor) -> Tensor:
    """Keep 10 bits of the mantissa, rounding to nearest."""
    return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def make_rounded_model(checkpoint: Checkpoint, precision: Precision) -> ModelUnderTest:
    """Run the network in FP16, or for fp32 with TF32 convolution operands. The decode is always FP32."""
    network = copy.deepcopy(checkpoint.network).fuse_batch_norm()
    dtype = torch.float16 if precision == "fp16" else torch.float32
    for layer in network.to(dtype, memory_format=torch.channels_last).modules():  # type: ignore[call-overload]
        if precision == "fp32" and isinstance(layer, nn.Conv2d):
            layer.weight.data = _to_tf32(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: _to_tf32(inputs[0]))

    def run_model(tensor: Floats) -> list[Floats]:
        with torch.inference_mode():
            levels = [level.float().numpy() for level in network(torch.from_numpy(tensor).to(dtype))]
        return [np.stack(output) for output in checkpoint.head.decode_batch(levels)]

    return ModelUnderTest(
        run=run_model,
        runtime="PyTorch",
        precision=precision,
        size=checkpoint.imgsz,
        batch=1,
    )


def run_rounding_gate(weights: Path, data: Path, precision: Precision, image_count: int) -> list[Stage]:
    checkpoint = load_checkpoint(weights)
    samples = load_dataset(data, "val", names=checkpoint.names, outlines=True).samples
    images = ImageSet(
        samples[:: max(1, len(samples) // image_count)][:image_count], lambda sample: read_image(sample.image), True
    )
    model_under_test = make_rounded_model(checkpoint, precision)
    reference = ReferenceModel(checkpoint, Thresholds(), torch.device("cpu"), cache=False)
    return (
        TASKS[checkpoint.head.task]
        .get_gate_type()(model_under_test, reference, weights, images, Thresholds(), DEFAULT_TOLERANCES[precision])
        .run_stages(ignore_progress)
        .stages
    )


@click.command()
@click.option("--weights", type=EXISTING_PATH, required=True)
@click.option("--data", type=EXISTING_PATH, required=True)
@click.option("--images", default=100, show_default=True, help="Half precision is slow on most CPUs.")
def main(weights: Path, data: Path, images: int) -> None:
    tf32_checks, fp16_checks = (
        [check for stage in run_rounding_gate(weights, data, precision, images) for check in stage.checks]
        for precision in _PRECISIONS
    )
    print("| Check | TF32 | Limit | FP16 | Limit |\n|---|---|---|---|---|")
    for tf32_check, fp16_check in zip(tf32_checks, fp16_checks, strict=True):
        cells = " | ".join(f"{check.value:.2g} | {check.limit:g}" for check in (tf32_check, fp16_check))
        print(f"| {tf32_check.name} | {cells} |")


if __name__ == "__main__":
    main()
