"""Stages as JSON values and as JUnit XML."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from exporter.reports.stages import Check, Stage
from exporter.reports.text import escape_unprintable, format_details

_JUNIT_TAGS = {"failed": "failure", "inconclusive": "failure", "not run": "skipped", "passed": "system-out"}


def describe_stage(stage: Stage) -> dict[str, Any]:
    checks = [{**asdict(check), "passed": check.passed} for check in stage.checks]
    return {**asdict(stage), "status": stage.status, "checks": checks}


def format_junit(
    command: str,
    model: str,
    stages: Sequence[Stage],
    failures: Sequence[str],
    summary: str,
    provenance: Mapping[str, str],
) -> str:
    """Return a suite with a test case for each stage, and one for `failures`: the images that could not be read."""
    if failures:
        stages = [
            *stages,
            Stage("Images", "Some could not be read", [Check("unread images", len(failures), 0)], [*failures]),
        ]
    tags = [_JUNIT_TAGS[stage.status] for stage in stages]
    counts = {"tests": len(stages), "failures": tags.count("failure"), "skipped": tags.count("skipped")}
    suite = ElementTree.Element("testsuite", {key: str(count) for key, count in counts.items()}, name=command)
    for stage, tag in zip(stages, tags, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", name=escape_unprintable(stage.name), classname=escape_unprintable(model)
        )
        attributes = {} if stage.status == "passed" else {"message": escape_unprintable(stage.summary)}
        lines = stage.summary, *format_details(stage)
        ElementTree.SubElement(case, tag, attributes).text = "\n".join(map(escape_unprintable, lines))
    lines = summary, *map(": ".join, provenance.items())
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(escape_unprintable, lines))
    return ElementTree.tostring(suite, encoding="unicode") + "\n"
