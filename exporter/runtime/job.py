"""The implementation of yolo-run: run a Detector on files or a live source, and save the results."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from exporter.core.drawing_style import DrawingStyle
from exporter.core.registry import TASKS
from exporter.data.frames import Footage
from exporter.data.images import PathLike, SourceListing, find_images, is_video
from exporter.data.urls import DEFAULT_RECONNECT_TIMEOUT, is_live
from exporter.errors import ExporterError, InputError
from exporter.runtime.detector import Detector, Result
from exporter.runtime.inputs import ImageInput, read_frames
from exporter.runtime.outputs import FileWriter, check_inputs_not_overwritten, reserve_stream_name
from exporter.runtime.record_writer import RecordWriter
from exporter.runtime.records import CSV_HEADER, format_csv_rows, format_json_line
from exporter.runtime.tracking import check_tracking, track_objects
from exporter.system.atomic_write import check_writable, create_run_directory
from exporter.system.threads import count_available_cores, map_with_prefetch

_MAX_SAVING_THREADS = 8


@dataclass
class RunReport:
    total: int
    """The number of source images. Each video has its own counts in `videos`."""
    output_dir: Path | None
    """The directory of the annotated images, videos and labels. None if none were requested."""
    unsupported: list[Path]
    """Media files among the sources that were skipped for their format."""
    processed: int = 0
    """The number of processed images and frames."""
    failures: list[str] = field(default_factory=list)
    """One message for each source that could not be read, or could be read only in part."""
    counts: Counter[str] = field(default_factory=Counter)
    """Detections, or a classifier's top-1 predictions, by class name."""
    seconds: float = 0
    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Summed over images. These run concurrently, so the sum can exceed `seconds`."""
    videos: list[Footage] = field(default_factory=list)
    max_det_count: int = 0
    """Images and frames that reached `max_det`, and may therefore have had more detections."""
    skipped: list[Path] = field(default_factory=list)
    """Other files and subdirectories among the sources."""
    unread_pages: dict[Path, int] = field(default_factory=dict)
    """The number of pages or animation frames after the first, by image."""
    track_classes: dict[tuple[Footage | None, int], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """With tracking: how often each track, by video and id, was detected as each class."""

    @property
    def object_counts(self) -> Counter[str]:
        """The number of tracks by class name. A track counts for the class that it had most often."""
        return Counter(classes.most_common(1)[0][0] for classes in self.track_classes.values())

    def add_failure(self, error: InputError) -> None:
        self.failures.append(str(error))

    def add_result(self, result: Result, detector: Detector) -> None:
        self.processed += 1
        if result.frame:
            result.frame.footage.processed += 1
        objects = TASKS[detector.task].get_objects(result.detections)
        self.max_det_count += len(objects) >= detector.thresholds.max_det
        self.counts.update(map(detector.name, objects.class_id.tolist()))
        if objects.track_id is not None:
            for track_id, name in zip(objects.track_id.tolist(), objects.class_names, strict=True):
                self.track_classes[result.frame.footage if result.frame else None, track_id][name] += 1
        for stage, seconds in result.seconds.items():
            self.stage_seconds[stage] += seconds


def run(
    detector: Detector,
    source: PathLike | Iterable[PathLike],
    *,
    json: PathLike | BinaryIO | None = None,
    output_dir: PathLike | None = None,
    save_images: bool = True,
    save_txt: bool = False,
    save_conf: bool = False,
    save_csv: bool = False,
    save_crop: bool = False,
    hide_labels: bool = False,
    hide_conf: bool = False,
    line_thickness: int | None = None,
    track: bool = False,
    vid_stride: int = 1,
    reconnect: float = DEFAULT_RECONNECT_TIMEOUT,
    overwrite: bool = False,
    progress: Callable[[RunReport], None] | None = None,
) -> RunReport:
    """Run `detector` on files, directories and glob patterns, or on one camera or stream.

    `json` is a path, a binary stream, or "-" for standard output.
    An unreadable file is listed in the report's `failures`, and the rest are processed. A live source runs until
    Ctrl-C, or until it has been disconnected for `reconnect` seconds. Without `overwrite`, an existing file that is
    not the unmodified output of an earlier run raises `OverwriteError` before anything is written.
    """
    if vid_stride < 1:
        raise InputError(f"vid_stride must be >= 1, got {vid_stride}")
    if not reconnect >= 0:  # also rejects NaN
        raise InputError(f"reconnect must be >= 0, got {reconnect}")
    style = DrawingStyle(hide_labels, hide_conf, line_thickness)
    if track:
        check_tracking(detector)
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    live_address = next((os.fspath(item) for item in sources if is_live(item)), None)
    if live_address and len(sources) > 1:
        raise InputError(
            f"a camera or stream must be the only source, got {len(sources)} sources. Start one run for each"
        )
    listing = SourceListing([], []) if live_address else find_images(sources, videos=True)
    if isinstance(json, str | os.PathLike) and json != "-":
        check_inputs_not_overwritten([Path(json)], [Path(detector.model), *listing.images])
    json_writer = None if json is None else RecordWriter(json, overwrite=overwrite)

    def detect_sources(files: list[Path]) -> Iterator[Result]:
        items = _iterate_inputs(files, vid_stride, RunReport(0, None, []))
        return (partial(track_objects, detector) if track else detector.stream)(items, on_error=lambda error: None)

    report = RunReport(sum(not is_video(path) for path in listing.images), None, listing.unsupported)
    report.skipped, report.unread_pages = listing.skipped, listing.count_unread_pages()
    start, is_live_source, writer, csv_writer = time.perf_counter(), False, None, None
    try:
        with ExitStack() as stack:
            if json_writer:
                stack.callback(json_writer.close)
            if save_images or save_txt or save_conf or save_csv or save_crop:
                output_directory = report.output_dir = stack.enter_context(
                    create_run_directory(detector.task, output_dir)
                )
                check_writable(output_directory)
                if save_csv:
                    csv_writer = RecordWriter(output_directory / "predictions.csv", overwrite=overwrite)
                    stack.callback(csv_writer.close)
                writer = FileWriter(
                    [stack.enter_context(reserve_stream_name(output_directory))] if live_address else listing.images,
                    output_directory,
                    detector,
                    save_images=save_images,
                    save_txt=save_txt or save_conf,
                    save_conf=save_conf,
                    save_crop=save_crop,
                    style=style,
                    stride=vid_stride,
                )
                stack.callback(writer.close)
                writer.lock_videos()
                writer.check_outputs(detect_sources, overwrite=overwrite)
            items: Iterable[ImageInput] = _iterate_inputs(listing.images, vid_stride, report)
            if live_address:
                from exporter.data.live import LiveSource

                items = camera = LiveSource(live_address, vid_stride, reconnect)
                stack.callback(camera.close)
                report.videos.append(camera.footage)
                is_live_source = not camera.is_recording
            if track:
                results = track_objects(detector, items, on_error=report.add_failure, live=is_live_source)
                results = _save_tracked_results(results, writer, live=is_live_source) if writer else results
            else:
                results = detector.stream(items, on_error=report.add_failure, in_worker=writer, live=is_live_source)
            if csv_writer:
                csv_writer.write_record(CSV_HEADER)
            for result in results:
                if csv_writer:
                    csv_writer.write_record(format_csv_rows(result))
                if writer:
                    writer.write_video_frame(result)
                if json_writer:
                    json_writer.write_record(format_json_line(result, detector))
                report.add_result(result, detector)
                if progress:
                    progress(report)
            if writer:
                writer.remove_stale_outputs()
    except KeyboardInterrupt:
        if not is_live_source:  # Ctrl-C is the normal way to stop a live source
            raise
    except BrokenPipeError:
        raise
    except OSError as error:
        target = json if isinstance(json, str | os.PathLike) and not save_csv else "the records"
        raise ExporterError(f"cannot write {target}: {error.strerror}") from error
    report.failures += [f"{video.name}: {video.problem}" for video in report.videos if video.problem]
    report.seconds = time.perf_counter() - start
    return report


def _iterate_inputs(files: Iterable[Path], stride: int, report: RunReport) -> Iterator[ImageInput]:
    for path in files:
        if not is_video(path):
            yield path
            continue
        report.videos.append(Footage(str(path), path))
        yield from read_frames(report.videos[-1], stride, report.add_failure)


def _save_tracked_results(results: Iterator[Result], writer: FileWriter, *, live: bool) -> Iterator[Result]:
    """Ids are assigned in order, so saving follows as a stage of its own. A live source gets no prefetching."""

    def save_result(result: Result) -> Result:
        writer(result)
        return result

    return (
        map(save_result, results)
        if live
        else map_with_prefetch(save_result, results, min(_MAX_SAVING_THREADS, count_available_cores()))
    )
