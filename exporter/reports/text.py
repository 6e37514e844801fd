"""Stages as text for a terminal, and as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence

from exporter.reports.stages import Cell, Stage, Table

_NOT_PASSED = ("failed", "inconclusive")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(value: Cell) -> str:
    """Format `value` and escape control characters. Names from user files could control a terminal or break XML."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(value: Cell) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]", r"\\\g<0>", escape_unprintable(value))


def format_details(stage: Stage) -> list[str]:
    return [*stage.findings, *stage.problems]


def format_terminal_stages(stages: Sequence[Stage]) -> list[str]:
    lines = []
    for number, stage in enumerate(stages, 1):
        status = stage.status.upper() if stage.status in _NOT_PASSED else stage.status
        lines.append(f"{number}  {stage.name:<18} {status:<8} {stage.summary}")
        lines += [" " * 31 + line for line in format_details(stage)]
    return lines


def format_terminal_table(table: Table) -> list[str]:
    """Align the first column left, and the others right."""
    rows = [list(map(escape_unprintable, row)) for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [table.title, *("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)]


def format_markdown_stages(stages: Sequence[Stage]) -> list[str]:
    lines = ["| Stage | Status | Result |", "|---|---|---|"]
    for number, stage in enumerate(stages, 1):
        status = f"**{stage.status}**" if stage.status in _NOT_PASSED else stage.status
        result = "<br>".join(map(escape_markdown, [stage.summary, *format_details(stage)]))
        lines.append(f"| {number}. {escape_markdown(stage.name)} | {status} | {result} |")
    return lines


def format_markdown_table(table: Table) -> list[str]:
    header, *rows = (f"| {' | '.join(map(escape_markdown, row))} |" for row in (table.columns, *table.rows))
    return [f"**{escape_markdown(table.title)}**", "", header, "|---" * len(table.columns) + "|", *rows]


def format_markdown_notes(notes: Iterable[str], provenance: Mapping[str, str]) -> list[str]:
    return [f"- {escape_markdown(line)}" for line in (*notes, *map(": ".join, provenance.items()))]
