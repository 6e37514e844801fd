"""The result of one model: its accuracy, and the facts about its file."""

from collections.abc import Sequence
from pathlib import Path

from exporter.evaluation.metrics import AREA_RANGES
from exporter.graph.onnx_file import open_onnx
from exporter.runtime.gpu.engine_file import open_engine
from exporter.runtime.triton.address import is_url
from exporter.validation.measurement import Measurement
from exporter.validation.model_run import ModelRun
from exporter.validation.operating_points import BACKGROUND, CONFIDENCES
from exporter.validation.results import ModelResult


def summarize_model(run: ModelRun, measurement: Measurement, names: Sequence[str]) -> ModelResult:
    detector, metric, path = run.detector, measurement.metric, None if is_url(run.name) else Path(run.name)
    best_confidence = float(CONFIDENCES[measurement.curves.f1.mean(axis=0).argmax()])
    confidence = best_confidence if detector.output_spec.has_boxes else 0.0
    overall, *classes = measurement.summarize_classes(names, confidence)
    scores_by_size = {
        size_name: metric.compute_scores(matches)[0]
        for size_name, matches in zip(AREA_RANGES, zip(*run.size_matches, strict=True), strict=False)
        if any(len(image.label_classes) for image in matches)
    }
    precision = _read_precision(path) if path else None

    def get_name(class_id: int) -> str | None:
        return None if class_id == BACKGROUND else names[class_id]

    return ModelResult(
        model=run.name,
        backend=detector.backend,
        model_precision=precision,
        is_simulated=precision in ("fp16", "int8") and run.name.lower().endswith(".onnx"),
        file_size=path.stat().st_size if path else None,
        imgsz=detector.imgsz,
        confidence=confidence,
        overall=overall,
        classes=classes,
        box_scores=None if measurement.matches is run.matches else metric.compute_scores(run.matches)[0],
        scores_by_size=scores_by_size,
        confusion=[
            (get_name(label), get_name(predicted), count) for (label, predicted), count in run.confusions.most_common()
        ],
    )


def _read_precision(path: Path) -> str | None:
    match path.suffix.lower():
        case ".onnx":
            return open_onnx(path).precision
        case ".pt" | ".pth":
            return "fp32"
    manifest = open_engine(path).manifest
    return manifest.precision if manifest else None
