"""yolo-run."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from exporter import __version__
from exporter.cli.command import Command, configure_image_libraries, reserve_stdout, show_progress_bar
from exporter.cli.options import add_backend_options, make_imgsz_option, make_output_options, overwrite_option
from exporter.cli.upstream_flags import RUN_FLAGS
from exporter.data.urls import DEFAULT_RECONNECT_TIMEOUT

if TYPE_CHECKING:
    from exporter.runtime import Detector, RunReport

_MAX_BENCHMARK_IMAGES = 32
_MAX_LISTED_CLASSES = 5
_OUTPUT_SETTINGS = ("output_dir", "save_txt", "save_conf", "save_csv", "save_crop", "track")
_OTHER_RUN_SETTINGS = ("hide_labels", "hide_conf", "line_thickness", "vid_stride", "reconnect", "overwrite")


@click.command(
    "yolo-run",
    cls=Command,
    replaced_flags=RUN_FLAGS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.argument("model", required=False)
@click.option("--weights", metavar="MODEL", help="The model, given as upstream's detect.py takes it.")
@click.option("--source", multiple=True, metavar="SRC...", help="Files, directories, globs, lists, a URL or a camera.")
@click.option("--json", metavar="FILE", help="Write one JSON record per image or frame; - is standard output.")
@click.option("--save-txt", is_flag=True, help="Write YOLO text labels.")
@click.option("--save-conf", is_flag=True, help="Write text labels with a confidence column.")
@click.option("--save-csv", is_flag=True, help="Write predictions.csv, with a row for each detection.")
@click.option("--save-crop", is_flag=True, help="Write each detection's image to crops/CLASS/.")
@click.option("--hide-labels", is_flag=True, help="Draw no text.")
@click.option("--hide-conf", is_flag=True, help="Draw no confidence.")
@click.option("--line-thickness", type=int, metavar="PX", help="[default: by the image's size]")
@click.option("--tile", is_flag=True, help="Also run a large image in overlapping tiles of the model's size.")
@click.option("--tile-overlap", type=float, metavar="FRACTION", help="Of a tile's side, at least.  [default: 0.1]")
@click.option("--track", is_flag=True, help="Give each object in a video a track_id, and count them.")
@click.option("--nosave", is_flag=True, help="Do not write annotated images or videos.")
@click.option("--vid-stride", type=int, default=1, metavar="N", help="Take every Nth frame of a video.")
@click.option(
    "--reconnect",
    default=DEFAULT_RECONNECT_TIMEOUT,
    metavar="SECONDS",
    help="Timeout for reconnecting to a stream, or inf.",
)
@make_output_options("detect", "For images and labels.  [default: runs/TASK/expN]")
@overwrite_option
@click.option("--conf-thres", "--conf", type=float, help="Keep detections above this confidence.  [default: 0.25]")
@click.option(
    "--iou-thres",
    "--iou",
    type=float,
    help="Suppress boxes that overlap more than this.  [default: 0.45; anchor-free 0.7]",
)
@click.option("--max-det", type=int, help="Maximum detections per image.  [default: 1000; anchor-free 300]")
@click.option("--classes", multiple=True, metavar="CLASS...", help="Keep only these classes, by id or name.")
@click.option("--agnostic-nms", is_flag=True, default=None, help="Let boxes of different classes suppress each other.")
@make_imgsz_option("Input size for a .pt or dynamic model.  [default: the model's own]")
@add_backend_options
@click.option("--benchmark", is_flag=True, help="Time each stage, on --source or a synthetic frame; write nothing.")
@click.version_option(__version__)
def main(
    model: str | None,
    weights: str | None,
    source: tuple[str, ...],
    json: str | None,
    nosave: bool,
    classes: tuple[str, ...],
    tile_overlap: float | None,
    benchmark: bool,
    **settings: Any,
) -> None:
    """Detect objects in images, videos or a stream with MODEL, an .engine or .onnx file or .pt checkpoint.

    MODEL may also be on a Triton server: grpc://HOST:8001/NAME or http://HOST:8000/NAME.
    A model exported with --nms has its own default thresholds.
    """
    path = model or weights
    if path is None or (model and weights):
        raise click.UsageError("Give one model: yolo-run MODEL --source SRC")
    if not source and not benchmark:
        raise click.UsageError("Missing option '--source'.")
    run_settings = {name: settings.pop(name) for name in (*_OUTPUT_SETTINGS, *_OTHER_RUN_SETTINGS)}
    if benchmark and (json or any(run_settings[name] for name in _OUTPUT_SETTINGS)):
        raise click.UsageError("--benchmark writes no detections. Leave out --json, --save-*, --track and --output-dir")
    if tile_overlap is not None:
        if not settings["tile"]:
            raise click.UsageError("--tile-overlap needs --tile")
        settings["tile_overlap"] = tile_overlap
    settings["classes"] = [int(value) if value.isdecimal() else value for value in classes] or None
    configure_image_libraries()
    from exporter.runtime import Detector, run

    if benchmark:
        click.echo("\n".join(_run_benchmark(Detector(path, **settings), source)))
        return
    with reserve_stdout() if json == "-" else nullcontext(json) as records, show_progress_bar() as show_progress:
        detector = Detector(path, **settings)
        report = run(
            detector,
            source,
            json=records,
            save_images=not nosave,
            progress=lambda report: show_progress(*_get_progress(report)),
            **run_settings,
        )
    click.echo("\n".join(_format_summary(detector, report, json)), err=json == "-")
    for failure in report.failures:
        click.echo(f"Error: {failure}", err=True)
    if report.failures:
        raise SystemExit(1 if report.processed else 2)


def _get_progress(report: "RunReport") -> tuple[str, int, int | None]:
    if video := next((video for video in reversed(report.videos) if video.processed), None):
        return video.name, video.decoded, video.declared
    return "Detecting", report.processed + len(report.failures), report.total


def _format_model(detector: "Detector") -> str:
    return f"Model      {detector.model} at {detector.imgsz[0]}x{detector.imgsz[1]}, {detector.backend}"


def _run_benchmark(detector: "Detector", source: tuple[str, ...]) -> list[str]:
    from exporter.data.images import find_images, read_image
    from exporter.runtime import benchmark

    images = [read_image(path) for path in find_images(source).images[:_MAX_BENCHMARK_IMAGES]] if source else []
    report = benchmark(detector, images)
    description = f"{len(images)} of yours, already decoded" if images else "one synthetic 720p frame"
    lines = [
        _format_model(detector),
        f"Images     {description}, in batches of {report.batch_size}; {report.sample_count} or more samples",
    ]
    lines.append(f"{'Stage':<11}{'p50 ms':>9}{'p99 ms':>9}{'images/s':>11}")
    for stage, timing in report.stages.items():
        lines.append(f"{stage:<11}{1000 * timing.p50:9.3f}{1000 * timing.p99:9.3f}{timing.images_per_second:11.1f}")
    return [*lines, f"{'overlapped':<29}{report.images_per_second:11.1f}"]


def _format_summary(detector: "Detector", report: "RunReport", json: str | None) -> list[str]:
    lines = [_format_model(detector)]
    frame_count = sum(video.processed for video in report.videos)
    if report.total:
        lines.append(f"Images     {report.processed - frame_count} of {report.total} in {report.seconds:.2f} s")
    for video in report.videos:
        lines.append(f"Video      {video}")
        lines += [f"Gap        {gap.seconds:.1f} s before frame {gap.next_frame}" for gap in video.gaps]
    if frame_count:
        lines.append(f"Speed      {report.processed / report.seconds:.1f} a second, for {report.seconds:.2f} s")
    if report.unsupported:
        lines.append(f"Left out   {len(report.unsupported)} in unsupported formats, such as {report.unsupported[0]}")
    if report.skipped:
        lines.append(f"Left out   {len(report.skipped)} other files or subdirectories, such as {report.skipped[0]}")
    if pages := report.unread_pages:
        lines.append(f"Left out   {sum(pages.values())} pages after the first, such as in {next(iter(pages))}")
    if not report.processed:
        return lines
    top_classes = [f"{name} ({count})" for name, count in report.counts.most_common(_MAX_LISTED_CLASSES)]
    if len(report.counts) > _MAX_LISTED_CLASSES:
        top_classes.append("...")
    lines.append(f"Found      {report.counts.total()}" + (f": {', '.join(top_classes)}" if top_classes else ""))
    if objects := report.object_counts:
        by_class = ", ".join(f"{name} ({count})" for name, count in objects.most_common())
        lines.append(f"Tracked    {objects.total()} distinct objects: {by_class}")
    if report.max_det_count:
        limit = f"--max-det {detector.thresholds.max_det}"
        counts = f"{report.max_det_count} of {report.processed} images"
        lines.append(f"Limit      {counts} reached {limit}; any further detections were left out")
    stages = (f"{stage} {1000 * seconds / report.processed:.1f}" for stage, seconds in report.stage_seconds.items())
    lines.append(f"Per image  {', '.join(stages)} ms (images overlap)")
    lines += [f"Saved      {path}" for path in (json, report.output_dir) if path not in (None, "-")]
    return lines
