"""The verdict as a self-contained HTML page."""

from exporter.model.checkpoint import Checkpoint
from exporter.parity.evaluation_run import EvaluationRun
from exporter.parity.images import ImageSet
from exporter.parity.reports.figures import plot_drift, plot_precision
from exporter.parity.reports.text import format_subtitle
from exporter.parity.verdict import MAP, TENSORS, Verdict
from exporter.reports.figures import render_detections, render_labels
from exporter.reports.html import render_page


def to_html(verdict: Verdict, evaluation: EvaluationRun | None, images: ImageSet, checkpoint: Checkpoint) -> str:
    plots, worst = {}, []
    if evaluation:
        if verdict[TENSORS].status != "not run":
            plots[TENSORS] = plot_drift(evaluation.tensors.histograms, checkpoint.head.strides)
        if verdict[MAP].status != "not run":
            plots[MAP] = plot_precision(*evaluation.matches)
        for disagreement in evaluation.detections.worst:
            sample, names = disagreement.case.sample, checkpoint.names
            image = images.read(sample)
            sources = {"Labels": render_labels(image, sample, names)} if images.labeled else {}
            sources["PyTorch"] = render_detections(image, disagreement.expected, names)
            sources["Export"] = render_detections(image, disagreement.actual, names)
            counts = f"{disagreement.lost} of PyTorch's detections lost, {disagreement.extra} extra"
            worst.append((f"{sample.image}: {counts}, worst IoU or score error {disagreement.drift:.4g}", sources))
    culprit = verdict[verdict.culprit] if verdict.culprit else None
    highlights = (culprit.findings[:2] or culprit.problems) if culprit else []
    return render_page(
        "parity.html",
        report=verdict,
        subtitle=format_subtitle(verdict),
        highlights=highlights,
        plots=plots,
        worst=worst,
    )
