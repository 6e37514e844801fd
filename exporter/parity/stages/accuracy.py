"""Stage 6: mAP on both sides."""

from collections.abc import Sequence

from exporter.evaluation.metrics import Matches, bootstrap_map_difference, compute_accuracy
from exporter.evaluation.sampling_error import estimate_required_images_for_map
from exporter.evaluation.tolerances import Tolerances
from exporter.parity.verdict import MAP
from exporter.reports.stages import Cell, Check, Stage, Table


def check_accuracy(
    actual: Sequence[Matches], expected: Sequence[Matches], names: Sequence[str], limits: Tolerances
) -> Stage:
    """Compare mAP. A drop above the limit fails if its whole interval is above it, and is otherwise inconclusive."""
    actual_accuracy, expected_accuracy = compute_accuracy(actual), compute_accuracy(expected)
    low, high = bootstrap_map_difference(expected, actual)
    change = actual_accuracy.map50_95 - expected_accuracy.map50_95
    required_images = estimate_required_images_for_map(-change, (low, high), limits.map_drop, len(actual))
    summary_rows: list[tuple[Cell, ...]] = [
        ("PyTorch", expected_accuracy.map50, expected_accuracy.map50_95),
        ("Export", actual_accuracy.map50, actual_accuracy.map50_95),
    ]
    class_rows: list[tuple[Cell, ...]] = [
        (
            names[class_id],
            scores[1],
            actual_accuracy.by_class[class_id][1],
            actual_accuracy.by_class[class_id][1] - scores[1],
        )
        for class_id, scores in expected_accuracy.by_class.items()
    ]
    return Stage(
        MAP,
        f"mAP50-95 {actual_accuracy.map50_95:.4f} against PyTorch's {expected_accuracy.map50_95:.4f}: "
        f"{change:+.4f} ({low:+.4f} to {high:+.4f}; limit {-limits.map_drop:.4g})",
        [Check("drop in mAP50-95", max(0, -change), limits.map_drop, required_images)],
        tables=[
            Table("Accuracy", ("Side", "mAP50", "mAP50-95"), summary_rows),
            Table("Export minus PyTorch, with its 95% interval", ("mAP50-95", "Low", "High"), [(change, low, high)]),
            Table("mAP50-95 by class", ("Class", "PyTorch", "Export", "Difference"), class_rows),
        ],
    )
