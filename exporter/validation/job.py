"""The Python API of yolo-val."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporter.core.boxes import Image, Size
from exporter.core.nms import VALIDATION, MultiLabelThresholds
from exporter.core.progress import Progress, ignore_progress
from exporter.core.registry import TASKS
from exporter.data.class_names import should_merge_classes
from exporter.data.images import PathLike, read_image
from exporter.data.labels import Sample
from exporter.errors import ImageRejectedError, InputError
from exporter.evaluation.loop import Batch, evaluate_samples
from exporter.reports.provenance import describe_run, format_thresholds
from exporter.reports.stages import Stage
from exporter.runtime.detector import Detector
from exporter.runtime.tiling import MAX_DET
from exporter.runtime.timing import END_TO_END_STAGE, benchmark
from exporter.validation import formats
from exporter.validation.coco_results import join_results
from exporter.validation.dataset import hash_dataset, load_shared_dataset
from exporter.validation.measurement import Measurement
from exporter.validation.metrics import MeanAveragePrecision, Metric, TopKAccuracy
from exporter.validation.model_run import ImageEvaluation, ModelRun
from exporter.validation.model_summary import summarize_model
from exporter.validation.output_files import OutputFiles
from exporter.validation.requirement_checks import check_baseline, check_minimums
from exporter.validation.results import ModelResult, Requirements, ValidationReport
from exporter.validation.stored_baseline import Conditions, StoredBaseline, pack_matches, read_baseline

_TIMED_IMAGE_COUNT, _TIMING_SECONDS = 4, 1.5
_SIMULATION_NOTE = (
    "A simulated model is an FP16 or INT8 ONNX file. Its accuracy approximates its engine's; its speed does not"
)


@dataclass
class _EvaluatedImages:
    paths: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    first_images: list[Image] = field(default_factory=list)


def validate_models(
    models: PathLike | Iterable[PathLike],
    data: PathLike,
    *,
    split: str = "val",
    requirements: Requirements | None = None,
    conf_thres: float | None = None,
    iou_thres: float | None = None,
    max_det: int | None = None,
    single_cls: bool = False,
    tile: bool = False,
    imgsz: int | Size | None = None,
    batch_size: int | None = None,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    output_dir: PathLike | None = None,
    save_json: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> ValidationReport:
    """Measure `models`, anything that a `Detector` loads, on a labeled split. Reports go to `output_dir`.

    A model that misses `requirements` gives a report whose `passed` is False; only unusable input raises.
    """
    requirements = requirements or Requirements()
    paths = [models] if isinstance(models, str | os.PathLike) else list(models)
    if not paths or (save_json and output_dir is None):
        raise InputError("save_json needs an output_dir" if paths else "models is empty")
    overrides = {"conf_thres": conf_thres, "iou_thres": iou_thres, "max_det": max_det}
    thresholds = MultiLabelThresholds.from_defaults(
        replace(VALIDATION, max_det=MAX_DET) if tile else VALIDATION, **overrides
    )
    is_stored = os.fspath(requirements.baseline or "").lower().endswith(".json")
    stored_path = Path(requirements.baseline or "") if is_stored else None
    baseline_models = [requirements.baseline] if requirements.baseline and not is_stored else []
    files = (
        OutputFiles(Path(output_dir), len(paths) if save_json else 0, stored_path, overwrite=overwrite)
        if output_dir
        else None
    )
    stored = read_baseline(stored_path) if stored_path else None

    detectors = [
        Detector(path, backend=backend, device=device, imgsz=imgsz, batch_size=batch_size, threads=threads, tile=tile)
        for path in (*baseline_models, *paths)
    ]
    task, has_boxes = TASKS[detectors[0].task], detectors[0].output_spec.has_boxes
    if not has_boxes and (single_cls or save_json or thresholds != MultiLabelThresholds.from_defaults(VALIDATION)):
        raise InputError(f"{detectors[0].model} is a classifier, and takes no thresholds, --single-cls or --save-json")
    dataset = load_shared_dataset(Path(data), split, detectors)
    if single_cls := single_cls or (
        has_boxes and any(should_merge_classes(detector.names, dataset.names) for detector in detectors)
    ):
        dataset, thresholds = dataset.merge_classes(), replace(thresholds, agnostic_nms=True)
    conditions = Conditions(hash_dataset(dataset), task.name, format_thresholds(thresholds) if has_boxes else "none")
    if stored and stored_path:
        stored.check_conditions(conditions, stored_path)

    metric: Metric = MeanAveragePrecision() if has_boxes else TopKAccuracy()
    runs = [
        ModelRun(detector, dataset, metric, thresholds, merges_classes=single_cls, encodes_coco=save_json)
        for detector in detectors
    ]
    images = _evaluate_images(runs, dataset.samples, progress)
    progress("Summing up", 0, None)
    measurements, metric_name, metric_notes = _measure_runs(runs, metric)
    reference = measurements[0]
    if stored and stored_path:
        reference = Measurement(str(stored_path), metric, stored.unpack_matches(dataset.names, stored_path))
        if (stored.metric, len(reference.matches)) != (metric_name, len(images.paths)):
            raise InputError(
                f"{stored_path} has the {stored.metric} of {len(reference.matches)} images, and this run the "
                f"{metric_name} of {len(images.paths)}"
            )
    results = []
    for run, measurement in zip(runs, measurements, strict=True):
        difference = None if measurement is reference else measurement.compute_difference(reference)
        result = replace(summarize_model(run, measurement, dataset.names), difference=difference)
        results.append(_add_timing(result, run.detector, images.first_images) if len(runs) > 1 else result)
    gated = measurements[len(baseline_models) :]
    provenance = describe_run(
        [side.name for side in (reference, *measurements)], f"{data}, split {split}", dataset.samples
    )
    report = ValidationReport(
        metric=metric_name,
        models=results,
        stages=[
            stage
            for model in gated
            for stage in _check_requirements(model, reference, requirements, dataset.names, images.paths)
        ],
        provenance=provenance
        | {"SHA-256 of the dataset": conditions.dataset_sha256, "Thresholds": conditions.thresholds},
        notes=[
            *dataset.notes,
            *(note for run in runs for note in run.notes),
            *metric_notes,
            *{_SIMULATION_NOTE for result in results if result.is_simulated},
        ],
        failures=images.failures,
    )
    if files:
        from exporter.validation.html import to_html  # imports Matplotlib

        baseline = StoredBaseline(conditions, metric_name, dataset.names, pack_matches(gated[0].matches))
        texts = {
            "val.json": formats.to_json(report, gated[0].scores, baseline),
            "val.xml": formats.to_junit(report),
            "val.md": formats.to_markdown(report),
            "val.html": to_html(report, runs, measurements, dataset.names),
        }
        files.write_files(texts, [join_results(run.coco_entries) for run in runs[len(baseline_models) :]])
    return report


def _evaluate_images(runs: Sequence[ModelRun], samples: Sequence[Sample], progress: Progress) -> _EvaluatedImages:
    """Decode each image once, and give it to every model."""

    def evaluate_batch(batch: Batch) -> list[tuple[ImageEvaluation, ...]] | InputError:
        try:
            return list(zip(*(run.evaluate_batch(batch) for run in runs), strict=True))
        except ImageRejectedError as error:
            return error

    images = _EvaluatedImages()
    for batch in evaluate_samples(
        samples,
        lambda index: read_image(samples[index].image),
        evaluate_batch,
        progress,
        "Validating",
        batch_size=max(run.detector.batch_size for run in runs),
        worker_count=min(run.detector.get_worker_count() for run in runs),
        failures=images.failures,
    ):
        for evaluations in batch:
            images.paths.append(evaluations[0].sample.image)
            if len(images.first_images) < _TIMED_IMAGE_COUNT:
                images.first_images.append(evaluations[0].image)
            for run, evaluation in zip(runs, evaluations, strict=True):
                run.add_evaluation(evaluation)
    return images


def _measure_runs(runs: Sequence[ModelRun], metric: Metric) -> tuple[list[Measurement], str, list[str]]:
    """Return each run's measurement, by the task's own similarity if possible, the score's name, and notes."""
    first, task = runs[0], TASKS[runs[0].detector.task]
    spec, missing_count = first.detector.output_spec, len(first.matches) - len(first.task_matches)
    uses_task = not missing_count and any(len(image.label_classes) for image in first.task_matches)
    if not any(len(image.label_classes) for image in first.matches):
        raise InputError("none of the images that could be read has a label")
    measurements = [Measurement(run.name, metric, run.task_matches if uses_task else run.matches) for run in runs]
    if uses_task:
        return measurements, f"{task.map_name} {metric.primary}", []
    notes = [f"{task.map_name} mAP was not measured, since some labels are only boxes"] if spec.extra_columns else []
    return measurements, f"Box {metric.primary}" if spec.has_boxes else metric.primary, notes


def _add_timing(result: ModelResult, detector: Detector, images: Sequence[Image]) -> ModelResult:
    """Time the model at its deployed thresholds."""
    timing = benchmark(detector, images, _TIMING_SECONDS)
    return replace(
        result, latency_seconds=timing.stages[END_TO_END_STAGE].p50, images_per_second=timing.images_per_second
    )


def _check_requirements(
    model: Measurement, baseline: Measurement, requirements: Requirements, names: Sequence[str], images: Sequence[Path]
) -> list[Stage]:
    stages = []
    if requirements.min_map is not None or requirements.min_class_map is not None:
        stages.append(check_minimums(model, requirements, names))
    if requirements.baseline:
        stages.append(check_baseline(model, baseline, requirements, names, images))
    return stages
