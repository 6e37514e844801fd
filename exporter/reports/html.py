"""Rendering a self-contained HTML page."""

import jinja2
from markupsafe import Markup

from exporter.reports.stages import Cell
from exporter.reports.text import escape_unprintable


def render_page(template: str, **values: object) -> str:
    """Render a template that extends base.html, which reads `report`, `subtitle`, `highlights` and `plots`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("exporter.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_format_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(values)


def _format_value(value: Cell) -> str:
    """A macro's output is already escaped."""
    return value if isinstance(value, Markup) else escape_unprintable(value)
