"""The tables of a validation report. Scores are in points from 0 to 100."""

from exporter.reports.stages import Cell, Table
from exporter.validation.results import ClassResult, ModelResult, Scores, ValidationReport

_LISTED_CONFUSION_COUNT = 20
BACKGROUND_NAME = "(background)"


def format_model_name(result: ModelResult) -> str:
    return f"{result.model} (simulated)" if result.is_simulated else result.model


def make_overview_table(report: ValidationReport) -> Table:
    """Return a row for each model. Columns that no model has a value for are left out."""
    rows = [_describe_model(result) for result in report.models]
    columns = tuple(title for title in rows[0] if any(row[title] for row in rows))
    title = f"{report.metric} in points"
    if difference := report.models[-1].difference:
        title += f", and its change from {difference.reference} with a paired 95% interval"
    return Table(title, columns, [tuple(row[title] for title in columns) for row in rows])


def make_class_table(result: ModelResult, *, has_classes: bool = True) -> Table:
    def make_row(row: ClassResult) -> tuple[Cell, ...]:
        fractions = (f"{value:.3f}" for value in (row.precision, row.recall))
        scores = _format_scores(row.scores).values()
        return (
            row.name,
            row.images,
            row.instances,
            *fractions,
            *scores,
            f"{row.best_f1:.3f}",
            f"{row.best_confidence:.3f}",
        )

    threshold = f"above confidence {result.confidence:g}" if result.confidence else "at any confidence"
    return Table(
        f"{format_model_name(result)}: precision and recall {threshold}",
        ("Class", "Images", "Instances", "Precision", "Recall", *result.overall.scores, "Best F1", "At confidence"),
        list(map(make_row, [result.overall, *(result.classes if has_classes else ())])),
    )


def make_box_tables(result: ModelResult) -> list[Table]:
    """Return the scores of boxes by object size, or no table for a classifier."""
    groups = {"all": result.box_scores or result.overall.scores, **result.scores_by_size}
    rows: list[tuple[Cell, ...]] = [(name, *_format_scores(scores).values()) for name, scores in groups.items()]
    return [Table("Boxes by object size", ("Size", *result.overall.scores), rows)] if result.scores_by_size else []


def make_confusion_table(result: ModelResult) -> Table:
    rows: list[tuple[Cell, ...]] = [
        (*(BACKGROUND_NAME if name is None else name for name in (label, predicted)), count)
        for label, predicted, count in result.confusion
        if label != predicted
    ]
    return Table("The most frequent errors", ("Label", "Prediction", "Count"), rows[:_LISTED_CONFUSION_COUNT])


def _describe_model(result: ModelResult) -> dict[str, str]:
    return {
        "Model": format_model_name(result),
        "Precision": (result.model_precision or "").upper(),
        "Input": "{}x{}".format(*result.imgsz),
        **_format_scores(result.overall.scores),
        "Change": str(result.difference or ""),
        "Latency, ms": f"{1000 * result.latency_seconds:.1f}" if result.latency_seconds else "",
        "Images/s": f"{result.images_per_second:.1f}" if result.images_per_second else "",
        "File, MB": f"{result.file_size / 1e6:.1f}" if result.file_size else "",
        "Backend": result.backend,
    }


def _format_scores(scores: Scores) -> dict[str, str]:
    return {name: f"{100 * value:.2f}" for name, value in scores.items()}
