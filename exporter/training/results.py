"""A run's history, as a CSV file and as a plot."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

RESULTS_CSV, RESULTS_PNG = "results.csv", "results.png"


_LOSS_TITLES = {
    "box_loss": "Box loss",
    "obj_loss": "Objectness loss",
    "cls_loss": "Class loss",
    "dfl_loss": "Distance loss",
}


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """A loss term that the model's family lacks is None."""

    epoch: int
    """Counted from 1."""
    box_loss: float
    obj_loss: float | None = None
    cls_loss: float
    dfl_loss: float | None = None
    lr: float
    map50: float | None
    map50_95: float | None
    seconds: float

    def get_losses(self) -> dict[str, float]:
        return {name: value for name in _LOSS_TITLES if (value := getattr(self, name)) is not None}


def to_csv(history: Sequence[Epoch]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = ["epoch", *history[0].get_losses(), "lr", "map50", "map50_95", "seconds"]
    rows = ([getattr(epoch, name) for name in columns] for epoch in history)
    writer.writerow(columns)
    writer.writerows([f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in rows)
    return text.getvalue().encode()


def to_png(history: Sequence[Epoch]) -> bytes:
    from matplotlib.figure import Figure

    titles = {
        **{name: _LOSS_TITLES[name] for name in history[0].get_losses()},
        "map50": "mAP50",
        "map50_95": "mAP50-95",
        "lr": "Learning rate",
    }
    figure, file = Figure(figsize=(11, 6)), io.BytesIO()
    spacing = {"left": 0.07, "right": 0.98, "top": 0.94, "bottom": 0.09, "hspace": 0.4, "wspace": 0.3}
    for axes, (name, title) in zip(figure.subplots(2, 3, gridspec_kw=spacing).flat, titles.items(), strict=True):
        rows = [row for row in history if getattr(row, name) is not None]
        axes.plot([row.epoch for row in rows], [getattr(row, name) for row in rows], marker=".")
        axes.set(title=title, xlabel="Epoch", xlim=(0, len(history) + 1))
        axes.locator_params(axis="x", integer=True)
    figure.savefig(file, format="png")
    return file.getvalue()
