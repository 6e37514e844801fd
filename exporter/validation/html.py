"""A validation report as a self-contained HTML page."""

from collections.abc import Sequence
from typing import Any

from exporter.evaluation.metrics import RECALLS, compute_precision_curves
from exporter.reports.figures import render_detections, render_labels
from exporter.reports.html import render_page
from exporter.validation import figures, tables
from exporter.validation.measurement import Measurement
from exporter.validation.model_run import ModelRun
from exporter.validation.operating_points import CONFIDENCES
from exporter.validation.results import ModelResult, ValidationReport


def to_html(
    report: ValidationReport, runs: Sequence[ModelRun], measurements: Sequence[Measurement], names: Sequence[str]
) -> str:
    primary = measurements[0].metric.primary
    return render_page(
        "val.html",
        report=report,
        subtitle=report.provenance["Dataset"],
        highlights=[line for stage in report.stages if stage.problems for line in (stage.summary, *stage.findings[:1])],
        plots={},
        overview=tables.make_overview_table(report),
        tradeoff=figures.plot_accuracy_against_latency(report.models, primary) if len(runs) > 1 else None,
        sections=[_make_section(*parts, names) for parts in zip(report.models, runs, measurements, strict=True)],
    )


def _make_section(result: ModelResult, run: ModelRun, measurement: Measurement, names: Sequence[str]) -> dict[str, Any]:
    class_names, plots, matrix_title = [row.name for row in result.classes], {}, "Confusion matrix"
    if run.detector.output_spec.has_boxes:
        precision = compute_precision_curves(measurement.matches)
        plots["Precision against recall, at an overlap of 0.5"] = figures.plot_class_curves(
            RECALLS, precision, class_names, "Recall", "Precision"
        )
        matrix_title += f" of boxes above confidence {measurement.metric.error_confidence}"
    plots["F1 against confidence"] = figures.plot_class_curves(
        CONFIDENCES, measurement.curves.f1, class_names, "Confidence", "F1"
    )
    plots[matrix_title] = figures.plot_confusion_matrix(result)
    worst = [
        (
            "{}: {} labels missed, {} false detections".format(image.sample.image, *image.error_counts),
            {
                "Labels": render_labels(image.image, image.sample, names),
                "Predictions": render_detections(image.image, image.detections, names),
            },
        )
        for image in run.worst
    ]
    result_tables = [
        tables.make_class_table(result),
        *tables.make_box_tables(result),
        tables.make_confusion_table(result),
    ]
    return {"title": tables.format_model_name(result), "tables": result_tables, "plots": plots, "worst": worst}
