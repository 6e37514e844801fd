"""A validation report for a terminal, and as Markdown, JUnit XML and JSON."""

import json

import msgspec

from exporter.reports import text
from exporter.reports.machine_readable import describe_stage, format_junit
from exporter.reports.stages import Stage
from exporter.validation.results import Scores, ValidationReport
from exporter.validation.stored_baseline import FORMAT_VERSION, StoredBaseline
from exporter.validation.tables import make_box_tables, make_class_table, make_overview_table

_JSON_KEYS = {"mAP50": "map50", "mAP50-95": "map50_95", "Top-1": "top1", "Top-5": "top5"}
_MAX_PRINTED_CLASSES = 50
_MAX_MARKDOWN_CLASSES = 100
"""A pull request's comment has at most 65,536 characters."""


def to_terminal(report: ValidationReport, *, verbose: bool = False) -> str:
    """Without `verbose`, classes are listed only for a single model that has few."""
    tables, is_single = [], len(report.models) == 1
    for result in report.models if verbose or is_single else ():
        tables.append(make_class_table(result, has_classes=verbose or len(result.classes) <= _MAX_PRINTED_CLASSES))
        tables += make_box_tables(result)
    lines = [
        line for table in (*tables, make_overview_table(report)) for line in (*text.format_terminal_table(table), "")
    ]
    lines += text.format_terminal_stages(report.stages)
    lines += [*(f"Note: {note}" for note in report.notes), *(f"Unread: {failure}" for failure in report.failures)]
    return "\n".join(map(text.escape_unprintable, [*lines, report.headline]))


def to_markdown(report: ValidationReport) -> str:
    blocks = [[f"## {text.escape_markdown(report.headline)}"], text.format_markdown_table(make_overview_table(report))]
    if report.stages:
        blocks.append(text.format_markdown_stages(report.stages))
    for result in report.models:
        table = make_class_table(result, has_classes=len(result.classes) <= _MAX_MARKDOWN_CLASSES)
        blocks += [["<details><summary>By class</summary>"], text.format_markdown_table(table), ["</details>"]]
    blocks.append(text.format_markdown_notes([*report.notes, *report.failures], report.provenance))
    return "\n\n".join(map("\n".join, blocks)) + "\n"


def to_junit(report: ValidationReport) -> str:
    stages = report.stages or [Stage("Requirements", "None was given")]
    summary = "; ".join([report.headline, *(f"{result.model} {result.overall.scores}" for result in report.models)])
    return format_junit("yolo-val", report.models[-1].model, stages, report.failures, summary, report.provenance)


def to_json(report: ValidationReport, scores: Scores, baseline: StoredBaseline) -> str:
    """`scores` and `baseline` are those of the first model that is not the baseline."""
    content: dict[str, object] = {"format_version": FORMAT_VERSION, "passed": report.passed, "status": report.status}
    content |= {_JSON_KEYS[name]: value for name, value in scores.items()} | vars(report)
    content |= {"stages": list(map(describe_stage, report.stages)), "baseline": baseline}
    return json.dumps(msgspec.to_builtins(content)) + "\n"
