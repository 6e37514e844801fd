"""The verdict as JSON and as JUnit XML."""

import json
from dataclasses import asdict

from exporter.parity.reports.text import format_subtitle
from exporter.parity.verdict import Verdict
from exporter.reports.machine_readable import describe_stage, format_junit
from exporter.reports.stages import Check, Stage

FORMAT_VERSION = 1


def to_json(verdict: Verdict) -> str:
    content = {
        "format_version": FORMAT_VERSION,
        "passed": verdict.passed,
        "culprit": verdict.culprit,
        "status": verdict.status,
        "required_images": verdict.required_images,
        **asdict(verdict),
    }
    content["stages"] = list(map(describe_stage, verdict.stages))
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)) + "\n"  # JSON has no NaN


def to_junit(verdict: Verdict) -> str:
    stages = list(verdict.stages)
    if verdict.status == "inconclusive" and all(stage.status != "inconclusive" for stage in stages):
        stages.append(Stage("Verdict", verdict.headline, [Check("failed stages", 0, 0)], responsive=False))
    summary = f"{verdict.headline}. {format_subtitle(verdict)}"
    return format_junit("yolo-parity", verdict.model, stages, verdict.failures, summary, verdict.provenance)
