"""The plots of a validation report, as data URLs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from exporter.evaluation.metrics import Reals
from exporter.reports.figures import encode_figure
from exporter.reports.text import escape_unprintable
from exporter.validation.results import ModelResult
from exporter.validation.tables import BACKGROUND_NAME, format_model_name

_MAX_NAMED_CURVES, _MAX_CURVES, _MAX_MATRIX_CLASSES, _MAX_NAME_LENGTH = 10, 100, 20, 24


def plot_class_curves(x: Reals, curves: Reals, names: Sequence[str], x_title: str, y_title: str) -> str:
    """Plot the mean of `curves`, and each class's own unless there are too many."""
    figure = Figure(figsize=(8, 3.8))
    axes = figure.subplots(gridspec_kw={"left": 0.08, "right": 0.7, "top": 0.96, "bottom": 0.13})
    is_named = 1 < len(curves) <= _MAX_NAMED_CURVES
    lines = axes.plot(x, curves.T, linewidth=1) if is_named else []
    if _MAX_NAMED_CURVES < len(curves) <= _MAX_CURVES:
        axes.add_collection(
            LineCollection([np.column_stack([x, curve]) for curve in curves], colors="0.8", linewidths=0.5)
        )
    lines += axes.plot(x, curves.mean(axis=0), color="black", linewidth=2.5)
    axes.legend(
        lines,
        [*map(_format_label, names if is_named else ()), "Mean of classes"],
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    axes.set(xlabel=x_title, ylabel=y_title, xlim=(0, 1), ylim=(0, 1.02))
    return encode_figure(figure)


def plot_confusion_matrix(result: ModelResult) -> str:
    """Plot the classes with the most errors. A cell's shade is its share of its row."""
    error_counts = Counter({row.name: 0 for row in result.classes})
    for label, predicted, count in result.confusion:
        error_counts.update({name: count for name in (label, predicted) if name is not None and label != predicted})
    names: list[str | None] = [name for name, _ in error_counts.most_common(_MAX_MATRIX_CLASSES)]
    labels = list(map(_format_label, map(str, names)))
    other_index = len(names)
    if len(error_counts) > len(names):
        labels.append("(other classes)")
    indices = {name: index for index, name in enumerate(names)} | {None: len(labels)}
    if result.scores_by_size:  # a classifier has no background
        labels.append(BACKGROUND_NAME)
    matrix = np.zeros((len(labels), len(labels)), int)
    for label, predicted, count in result.confusion:
        matrix[indices.get(label, other_index), indices.get(predicted, other_index)] += count
    shares, side = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1), 4 + 0.25 * len(labels)
    figure = Figure(figsize=(side, side))
    axes = figure.subplots(gridspec_kw={"left": 2.2 / side, "right": 0.98, "top": 0.98, "bottom": 2.2 / side})
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in np.argwhere(matrix).tolist():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", fontsize=7, color=color)
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xlabel="Prediction", ylabel="Label")
    return encode_figure(figure)


def plot_accuracy_against_latency(results: Sequence[ModelResult], score_name: str) -> str:
    figure = Figure(figsize=(9, 3.8))
    axes = figure.subplots(gridspec_kw={"left": 0.09, "right": 0.6, "top": 0.96, "bottom": 0.13})
    points = [
        axes.scatter(
            1000 * (result.latency_seconds or 0),
            100 * result.overall.scores[score_name],
            marker="x" if result.is_simulated else "o",
        )
        for result in results
    ]
    labels = [_format_label(format_model_name(result), 40) for result in results]
    axes.legend(points, labels, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel="Latency, ms", ylabel=score_name, xlim=(0, 1.1 * axes.get_xlim()[1]))
    return encode_figure(figure)


def _format_label(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Keep the end of a long name. Matplotlib reads dollar signs as math, and omits a label that starts with "_"."""
    text = escape_unprintable(name)
    text = text if len(text) <= max_length else f"...{text[3 - max_length :]}"
    return " " + text.replace("$", r"\$")
