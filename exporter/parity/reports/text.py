"""The verdict for a terminal, and as Markdown."""

from exporter.parity.verdict import Verdict
from exporter.reports.text import (
    escape_markdown,
    escape_unprintable,
    format_markdown_notes,
    format_markdown_stages,
    format_terminal_stages,
)


def format_subtitle(verdict: Verdict) -> str:
    model = f"{verdict.model} ({verdict.precision.upper()}; {verdict.runtime})"
    return f"{model} against {verdict.weights}, on {verdict.images} images"


def to_terminal(verdict: Verdict) -> str:
    lines = [format_subtitle(verdict), "", *format_terminal_stages(verdict.stages), ""]
    lines += [*(f"Note: {note}" for note in verdict.notes), *(f"Unread: {failure}" for failure in verdict.failures)]
    return "\n".join(map(escape_unprintable, [*lines, verdict.headline]))


def to_markdown(verdict: Verdict) -> str:
    notes = format_markdown_notes([*verdict.notes, *verdict.failures], verdict.provenance)
    heading = f"## {verdict.headline}\n\n{escape_markdown(format_subtitle(verdict))}\n"
    return "\n".join([heading, *format_markdown_stages(verdict.stages), "", *notes, ""])
