"""The report's plots, as data URLs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from exporter.evaluation.metrics import RECALLS, Matches, compute_precision_curve
from exporter.parity.stages.tensors import HISTOGRAM_BINS
from exporter.reports.figures import encode_figure


def plot_drift(histograms: NDArray[np.int64], strides: Sequence[int]) -> str:
    figure = Figure(figsize=(10, 3.2))
    spacing = {"left": 0.07, "right": 0.98, "top": 0.96, "bottom": 0.16}
    titles = ("A row's worst box error, log10 px", "A row's worst score error, log10")
    for axes, levels, title in zip(figure.subplots(1, 2, gridspec_kw=spacing), histograms, titles, strict=True):
        for counts, stride in zip(levels, strides, strict=True):
            axes.stairs(100 * counts / max(1, counts.sum()), np.log10(HISTOGRAM_BINS), label=f"stride {stride}")
        axes.set(xlabel=title, ylabel="% of rows")
        axes.legend()
    return encode_figure(figure)


def plot_precision(actual: Sequence[Matches], expected: Sequence[Matches]) -> str:
    figure = Figure(figsize=(5.5, 3.6))
    axes = figure.subplots(gridspec_kw={"left": 0.12, "right": 0.97, "top": 0.96, "bottom": 0.14})
    axes.plot(RECALLS, compute_precision_curve(expected), linewidth=4, alpha=0.4, label="PyTorch")
    axes.plot(RECALLS, compute_precision_curve(actual), linewidth=1.2, label="Export")
    axes.set(xlabel="Recall", ylabel="Precision at IoU 0.5, mean of classes", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend()
    return encode_figure(figure)
