"""Stage 4: the training loss of both outputs."""

from collections.abc import Sequence

import numpy as np

from exporter.core.error_text import format_with_limit
from exporter.evaluation.tolerances import Tolerances
from exporter.parity.case import OutputLoss
from exporter.parity.verdict import LOSS
from exporter.reports.stages import Cell, Check, Stage, Table


def check_loss(
    actual: Sequence[OutputLoss], expected: Sequence[OutputLoss], terms: Sequence[str], limits: Tolerances
) -> Stage:
    """Compare each loss term by its mean absolute difference per image, so that errors cannot cancel."""
    actual_losses, expected_losses = (np.array([loss.terms for loss in side], float) for side in (actual, expected))
    ratios = np.abs(actual_losses - expected_losses).mean(axis=0) / np.maximum(expected_losses.mean(axis=0), 1e-9)
    rows: list[tuple[Cell, ...]] = list(
        zip(
            terms,
            expected_losses.mean(axis=0).tolist(),
            actual_losses.mean(axis=0).tolist(),
            ratios.tolist(),
            strict=True,
        )
    )
    return Stage(
        LOSS,
        f"{actual_losses.sum(axis=1).mean():.5f} an image, against PyTorch's {expected_losses.sum(axis=1).mean():.5f}; "
        f"worst term's difference {format_with_limit(float(ratios.max()), limits.loss_ratio, '%', 100)}",
        [
            Check(f"relative {term} loss difference", ratio, limits.loss_ratio)
            for term, ratio in zip(terms, ratios.tolist(), strict=True)
        ],
        tables=[Table("Mean loss per image", ("Term", "PyTorch", "Export", "Relative difference"), rows)],
    )
