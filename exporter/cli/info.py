"""yolo-info."""

import dataclasses
import json
from pathlib import Path

import click

from exporter import __version__
from exporter.cli.command import Command, show_progress_bar
from exporter.cli.info_summary import format_machine, format_model, format_self_test
from exporter.cli.options import threads_option
from exporter.info import MachineReport, ModelReport, SelfTestReport, describe_machine, describe_model, run_self_test


@click.command("yolo-info", cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("model", type=Path, required=False)
@click.option("--self-test", is_flag=True, help="Export, build, run, time and gate the built-in model.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@threads_option
@click.version_option(__version__)
def main(model: Path | None, self_test: bool, as_json: bool) -> None:
    """Report the GPUs, the driver and each runtime, with the fix for any that does not start.

    With MODEL, a .pt, .onnx or .engine file, report what it holds and whether it can run here.
    """
    if model and self_test:
        raise click.UsageError("--self-test uses the built-in model. Leave MODEL out")
    report: MachineReport | ModelReport | SelfTestReport
    if self_test:
        with show_progress_bar() as show:
            report = run_self_test(show)
        text = format_self_test(report)
    elif model:
        report = describe_model(model)
        text = format_model(report)
    else:
        report = describe_machine()
        text = format_machine(report)
    click.echo(json.dumps(dataclasses.asdict(report), indent=2) if as_json else text)
    if isinstance(report, SelfTestReport) and not report.passed:
        raise SystemExit(1)
