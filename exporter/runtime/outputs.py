"""The files that a run writes for each source: text labels, crops, and annotated images and videos."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2

from exporter.core.boxes import Image
from exporter.core.drawing_style import DrawingStyle
from exporter.core.registry import TASKS
from exporter.data.images import is_video
from exporter.errors import ExporterError, InputError
from exporter.runtime.crops import crop_detections, get_label_name, make_crop_path
from exporter.runtime.detector import Detector, Result
from exporter.runtime.output_names import (
    add_frame_number,
    get_path_key,
    make_image_names,
    make_label_names,
    strip_frame_number,
)
from exporter.runtime.records import are_labels_equal, format_labels
from exporter.system.atomic_write import create_directory, remove_files, write_atomically
from exporter.system.interrupts import defer_interrupts
from exporter.system.locks import LockHeldError, hold_lock_file
from exporter.system.ownership import (
    ChecksumIndex,
    OverwriteError,
    check_replaceable,
    find_unowned,
    hash_bytes,
    hash_file,
)

if TYPE_CHECKING:
    from av import VideoFrame

    from exporter.runtime.video_writer import VideoWriter

_X264_SETTINGS = (b" me_range=4 ", b" keyint=60 ", b" rc=cqp ", b" qp=26 ")
"""x264 stores its settings in the first frame. These identify a video of release 0.1.0 or of a killed run."""
_VIDEO_HEADER_BYTES = 1 << 16
_MAX_RESERVED_VIDEOS = 64
"""Each lock holds a file descriptor, so further videos are locked only while they are written."""


class FileWriter:
    """Writes label files and annotated images and videos.

    Call `lock_videos` and `check_outputs` first. Then pass each result to the instance, from any thread, and to
    `write_video_frame`, in input order. Always call `close`.
    """

    def __init__(
        self,
        sources: Sequence[Path],
        output_directory: Path,
        detector: Detector,
        *,
        save_images: bool,
        save_txt: bool,
        save_conf: bool,
        save_crop: bool,
        style: DrawingStyle,
        stride: int = 1,
    ) -> None:
        self._style, self._crop_directory = style, output_directory / "crops"
        self._crop_names = dict(zip(sources, make_label_names(sources), strict=True)) if save_crop else {}
        self._detector, self._save_conf, self._stride = detector, save_conf, stride
        self._live_source = sources[0]
        image_paths = [output_directory / path for path in make_image_names(sources)] if save_images else []
        label_paths = [output_directory / "labels" / path for path in make_label_names(sources)] if save_txt else []
        self._image_paths, self._label_paths = (
            dict(zip(sources, image_paths, strict=False)),
            dict(zip(sources, label_paths, strict=False)),
        )
        self._previous_outputs = self._find_previous_outputs()
        """The source of each existing output that this run has not yet rewritten."""
        check_inputs_not_overwritten(list(self._previous_outputs), sources)
        self._index = ChecksumIndex(output_directory)
        self._started_sources: set[Path] = set()
        self._unowned_paths: set[Path] = set()
        """Outputs that already have the right content, with no evidence that this tool wrote them."""
        self._annotated_frames: dict[int, VideoFrame] = {}
        self._video: tuple[Path, VideoWriter] | None = None
        self._video_locks: dict[Path, contextlib.ExitStack] = {}
        self._resources, self._mutex = contextlib.ExitStack(), threading.Lock()

    def lock_videos(self) -> None:
        """Reserve the annotated videos' paths. Raise `LockHeldError` if another run has locked one."""
        for index, path in enumerate(filter(is_video, self._image_paths.values())):
            self._lock_video(path)
            if index >= _MAX_RESERVED_VIDEOS:
                self._unlock_video(path)

    def check_outputs(self, detect_sources: Callable[[list[Path]], Iterable[Result]], *, overwrite: bool) -> None:
        """Raise `OverwriteError` unless each existing output has its recorded checksum or would be written unchanged.

        Labels and images of release 0.1.0 have no checksum, so `detect_sources` computes them again. Nothing is
        written, and the first difference ends the check.
        """
        check_replaceable(self._previous_outputs, lambda path: True, overwrite=overwrite)
        if overwrite:
            return
        unverified = dict.fromkeys(
            find_unowned(self._previous_outputs, lambda path: self._index.verify_file(path, _has_encoder_settings))
        )
        if unverifiable := [path for path in unverified if is_video(path) or not os.access(path, os.R_OK)]:
            raise OverwriteError.from_paths(unverifiable)
        if not unverified:
            return
        if not any(path.stat().st_size for path in unverified):  # such as the ground truth of background images
            self._unowned_paths = set(unverified)
        for result in detect_sources(list(dict.fromkeys(self._previous_outputs[path] for path in unverified))):
            for path, data in self._render_files(result):
                if path in unverified:
                    existing = path.read_bytes()
                    if not (existing == data or (path.suffix == ".txt" and are_labels_equal(existing, data))):
                        raise OverwriteError.from_paths([path])
                    del unverified[path]
        if unverified:
            raise OverwriteError.from_paths(list(unverified))
        for path in self._unowned_paths:
            del self._previous_outputs[path]

    def __call__(self, result: Result) -> None:
        start, source = time.perf_counter(), result.source or self._live_source
        if result.frame and self._image_paths:
            self._lock_video(self._image_paths[source])
        for path, data in self._render_files(result):
            if path not in self._unowned_paths:
                with defer_interrupts():
                    write_atomically(path.parent, {path.name: data}, sync=False)
                    self._previous_outputs.pop(path, None)
                    self._started_sources.add(source)
                    self._index.record_checksums({path: hash_bytes(data)})
        if result.frame and self._image_paths:
            from exporter.runtime.video_writer import to_video_frame

            self._annotate_image(result)
            self._annotated_frames[result.index] = to_video_frame(result.image)
        result.seconds["save"] = time.perf_counter() - start

    def write_video_frame(self, result: Result) -> None:
        if result.frame is None or not self._image_paths:
            return
        start, source = time.perf_counter(), result.source or self._live_source
        path, video_frame = self._image_paths[source], self._annotated_frames.pop(result.index)
        if self._video is None or self._video[0] != path:
            from exporter.runtime.video_writer import VideoWriter

            self._close_video()
            self._video = path, VideoWriter(path, result.frame, video_frame, self._stride)
            self._previous_outputs.pop(path, None)
            self._started_sources.add(source)
            self._index.record_checksums({path: None})
        self._video[1].write_frame(result.frame, video_frame)
        result.seconds["save"] += time.perf_counter() - start

    def remove_stale_outputs(self) -> None:
        """After the last result, delete this tool's earlier outputs for sources that could not be read this time."""
        if self._started_sources:
            unowned = find_unowned(self._previous_outputs, self._index.verify_file)
            remove_files(self._index.directory, self._previous_outputs.keys() - unowned)

    def close(self) -> None:
        """Finish the video, and delete the earlier outputs, such as later frames' labels, of each started source."""
        with self._resources:
            self._close_video()
            if self._started_sources:
                outputs = self._previous_outputs.copy().items()  # after an interrupt, a worker may still be writing
                stale_paths = [path for path, source in outputs if source in self._started_sources]
                remove_files(self._index.directory, stale_paths)
                self._index.compact_entries()

    def _lock_video(self, path: Path) -> None:
        with self._mutex:
            if path in self._video_locks:
                return
            self._resources.enter_context(create_directory(path.parent))
            # A digest, because the video's name may already have the maximum length.
            digest = hash_bytes(os.fsencode(get_path_key(Path(path.name))))[:16]
            message = f"another run is writing {path}. Wait for it to finish, or choose another --output-dir"
            lock = self._resources.enter_context(contextlib.ExitStack())
            lock.enter_context(hold_lock_file(path.with_name(f".{digest}.lock"), message))
            self._video_locks[path] = lock

    def _unlock_video(self, path: Path) -> None:
        with self._mutex:
            self._video_locks.pop(path).close()

    def _close_video(self) -> None:
        if self._video is None:
            return
        (path, writer), self._video = self._video, None
        writer.close()
        if path.is_file():
            self._index.record_checksums({path: hash_file(path)})
        self._unlock_video(path)

    def _find_previous_outputs(self) -> dict[Path, Path]:
        templates = {path: source for source, path in self._label_paths.items() if is_video(source)}
        outputs = {path: source for source, path in self._label_paths.items() if not is_video(source)}
        for directory in {template.parent for template in templates}:
            for path in sorted(directory.glob("*_*.txt")):
                if (template := strip_frame_number(path)) in templates:
                    outputs[path] = templates[template]
        outputs |= {path: source for source, path in self._image_paths.items()} | self._find_previous_crops()
        return {path: source for path, source in outputs.items() if os.path.lexists(path)}

    def _find_previous_crops(self) -> dict[Path, Path]:
        sources, crops = {(name, is_video(source)): source for source, name in self._crop_names.items()}, {}
        for path in sorted(self._crop_directory.rglob("*.jpg")) if sources else ():
            name = get_label_name(path.relative_to(self._crop_directory))
            if name and (
                source := sources.get((name, False)) or sources.get((strip_frame_number(name) or Path(), True))
            ):
                crops[path] = source
        return crops

    def _render_files(self, result: Result) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and content of the result's label file, crops and, unless it is a frame, annotated image."""
        source = result.source or self._live_source
        if path := self._label_paths.get(source):
            text = format_labels(result, self._detector, self._save_conf)
            yield add_frame_number(path, result.frame.number) if result.frame else path, text.encode()
        if name := self._crop_names.get(source):
            name = add_frame_number(name, result.frame.number) if result.frame else name
            objects = TASKS[self._detector.task].get_objects(result.detections)
            for index, crop in enumerate(crop_detections(result.image, objects)):
                path = self._crop_directory / make_crop_path(name, objects.get_name(objects.class_id[index]), index)
                yield path, _encode_image(crop, path)
        if not result.frame and (path := self._image_paths.get(source)):
            self._annotate_image(result)
            yield path, _encode_image(result.image, path)

    def _annotate_image(self, result: Result) -> None:
        TASKS[self._detector.task].draw_detections(result.image, result.detections, self._detector.name, self._style)


def check_recorded_images(sources: Sequence[Path], directory: Path, *, overwrite: bool) -> None:
    """Raise for an annotated image that differs from its recorded checksum. This needs no model."""
    index, paths = ChecksumIndex(directory), [directory / name for name in make_image_names(sources)]
    check_replaceable(paths, lambda path: index.verify_file(path, lambda path: True), overwrite=overwrite)


def _encode_image(image: Image, path: Path) -> bytes:
    is_encoded, data = cv2.imencode(path.suffix, image)
    if not is_encoded:
        raise ExporterError(f"cannot encode {path}")
    return data.tobytes()


def _has_encoder_settings(path: Path) -> bool:
    if not is_video(path):
        return False
    with path.open("rb") as file:
        header = file.read(_VIDEO_HEADER_BYTES)
    return all(setting in header for setting in _X264_SETTINGS)


@contextlib.contextmanager
def reserve_stream_name(directory: Path) -> Iterator[Path]:
    """Yield the name of a live source's outputs. No earlier recording or concurrent run uses it."""
    with create_directory(directory), contextlib.ExitStack() as stack:
        for stem in (f"stream{number if number > 1 else ''}" for number in itertools.count(1)):
            with contextlib.ExitStack() as lock, contextlib.suppress(LockHeldError):
                lock.enter_context(hold_lock_file(directory / f".{stem}.lock", f"{stem} is in use"))
                if not any(
                    [
                        *directory.glob(f"{stem}.mp4"),
                        *directory.glob(f"labels/{stem}_*.txt"),
                        *directory.glob(f"crops/*/{stem}_*.jpg"),
                    ]
                ):
                    stack.enter_context(lock.pop_all())
                    break
        yield Path(f"{stem}.mp4")


def check_inputs_not_overwritten(targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Raise `InputError` if a target is an input. Inodes are compared, which detects links and equivalent paths."""
    existing = {_get_file_id(path): path for path in targets if path.exists()}
    for path in inputs if existing else ():
        if path.exists() and _get_file_id(path) in existing:
            raise InputError(
                f"writing {existing[_get_file_id(path)]} would overwrite the input {path}. Choose another path"
            )


def _get_file_id(path: Path) -> tuple[int, int]:
    file_status = path.stat()
    return file_status.st_dev, file_status.st_ino
