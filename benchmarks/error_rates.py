"""How often the gate's stages 5 and 6 reject a correct export or pass a degraded one, by image count."""

import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np

from benchmarks.processes import EXISTING_PATH
from exporter.core.boxes import Floats
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.manifest import Precision
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image
from exporter.evaluation.metrics import Matches, compute_accuracy
from exporter.evaluation.tolerances import DEFAULT_TOLERANCES
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.case import Case
from exporter.parity.image_result import ImageResult, filter_candidates, make_image_result
from exporter.parity.model_under_test import open_onnx_model
from exporter.parity.stages.accuracy import check_accuracy
from exporter.parity.stages.detections import DetectionAccumulator

_IMAGE_COUNTS = (20, 50, 500)
_BOX_NOISE = (0.015, 0.03)
"""Standard deviations of the noise on a degraded model's boxes, as fractions of their size."""


@dataclass(frozen=True)
class CollectedResults:
    names: tuple[str, ...]
    precision: Precision
    cases: list[Case]
    reference: list[ImageResult]
    variants: dict[str, list[ImageResult]]


def add_box_noise(rows: Floats, deviation: float, rng: np.random.Generator) -> Floats:
    noisy = rows.copy()
    noisy[:, :4] += deviation * rng.standard_normal((len(rows), 4)) * rows[:, [2, 3, 2, 3]]
    return noisy


def collect_results(weights: Path, model: Path, data: Path) -> CollectedResults:
    """Run the checkpoint and the export once on each validation image."""
    checkpoint, rng = load_checkpoint(weights), np.random.default_rng(0)
    model_under_test = replace(open_onnx_model(model, None, checkpoint.imgsz), batch=1)
    results = CollectedResults(checkpoint.names, model_under_test.precision, [], [], {})
    for sample in load_dataset(data, "val", names=checkpoint.names).samples:
        image = read_image(sample.image)
        case = Case(sample, Letterbox.from_sizes((image.shape[0], image.shape[1]), model_under_test.size), labeled=True)
        tensor = to_tensor([image], model_under_test.size)
        expected, actual = checkpoint.predict(tensor)[0], model_under_test.compute_first_output(tensor)[0]
        outputs = {"export": actual} | {f"{noise:.1%} noise": add_box_noise(actual, noise, rng) for noise in _BOX_NOISE}
        reference, *variant_results = (
            make_image_result(
                ImageOutput(rows), np.zeros(0, np.int64), case, checkpoint.head, checkpoint.loss, Thresholds()
            )
            for rows in (expected, *outputs.values())
        )
        results.cases.append(case)
        results.reference.append(
            replace(reference, candidates=filter_candidates(expected, checkpoint.head.output_spec, Thresholds()))
        )
        for name, image_result in zip(outputs, variant_results, strict=True):
            results.variants.setdefault(name, []).append(image_result)
    return results


def compute_map_drop(results: CollectedResults, variant: str, indices: Sequence[int]) -> float:
    actual, expected = select_matches(results, variant, indices)
    return compute_accuracy(expected).map50_95 - compute_accuracy(actual).map50_95


def select_matches(results: CollectedResults, variant: str, indices: Sequence[int]) -> list[list[Matches]]:
    result_lists = results.variants[variant], results.reference
    return [
        [matches for index in indices if (matches := image_results[index].matches)] for image_results in result_lists
    ]


def run_stages(results: CollectedResults, variant: str, indices: Sequence[int]) -> str:
    """Return the verdict of stages 5 and 6 on the images at `indices`.

    For a degraded model, "failed" and "inconclusive" are both right, so the bootstrap that separates them is skipped.
    """
    tolerances, statuses = DEFAULT_TOLERANCES[results.precision if variant == "export" else "int8"], set()
    if compute_map_drop(results, variant, indices) > tolerances.map_drop:
        if variant != "export":
            return "not passed"
        actual, expected = select_matches(results, variant, indices)
        statuses.add(check_accuracy(actual, expected, results.names, tolerances).status)
    accumulator = DetectionAccumulator(results.names, Thresholds())
    for index in indices:
        case, image_result = results.cases[index], results.variants[variant][index]
        accumulator.add_image(case, image_result, results.reference[index], np.zeros(len(case.sample.labels), np.int64))
    statuses.add(accumulator.make_stage(tolerances).status)
    status = next((status for status in ("failed", "inconclusive") if status in statuses), "passed")
    return status if variant == "export" or status == "passed" else "not passed"


@click.command()
@click.option("--weights", type=EXISTING_PATH, required=True)
@click.option("--model", type=EXISTING_PATH, required=True, help="A correct ONNX export of it, with batch size 1.")
@click.option("--data", type=EXISTING_PATH, required=True)
@click.option("--draws", default=100, show_default=True, help="Samples of 20 and 50 images. A fifth as many of 500.")
@click.option("--results", "results_file", type=Path, help="Store the model outputs here, or reuse them.")
def main(weights: Path, model: Path, data: Path, draws: int, results_file: Path | None) -> None:
    """Images are drawn with replacement. Degraded models get INT8's tolerances, which are the widest."""
    if results_file and results_file.exists():
        results = CollectedResults(**pickle.loads(results_file.read_bytes()))
    else:
        results = collect_results(weights, model, data)
        if results_file:
            results_file.write_bytes(pickle.dumps(vars(results)))
    print(f"| Model | mAP50-95 drop | {' | '.join(f'{count} images' for count in _IMAGE_COUNTS)} |\n{'|---' * 5}|")
    for variant in results.variants:
        cells = [variant, f"{100 * compute_map_drop(results, variant, range(len(results.cases))):.2f}"]
        for image_count in _IMAGE_COUNTS:
            shape = draws if image_count < max(_IMAGE_COUNTS) else max(1, draws // 5), image_count
            samples = np.random.default_rng(0).integers(len(results.cases), size=shape).tolist()
            counts = Counter(run_stages(results, variant, indices) for indices in samples)
            cells.append(", ".join(f"{count} {status}" for status, count in counts.most_common()))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
