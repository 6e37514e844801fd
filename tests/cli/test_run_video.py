import contextlib
import functools
import http.server
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from exporter.data.live import LiveSource
from exporter.data.video import read_video
from exporter.export import export
from exporter.runtime import Detector, run
from tests.support.camera import PASSWORD, Camera
from tests.support.checks import read_directory, run_command, run_python
from tests.support.videos import make_numbered_frame, read_frame_number, write_video


def parse_records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_video_yields_records_labels_and_annotated_video(onnx_file, tmp_path):
    times = [0, 40, 80, 200, 240, 280, 500]
    clip, output_directory = write_video(tmp_path / "clip.mkv", 7, times=times, sound=1), tmp_path / "out"
    flags = ["--vid-stride", 3, "--json", "-", "--save-txt", "--output-dir", output_directory]
    process = run_command("yolo-run", onnx_file, "--source", clip, *flags)
    assert process.returncode == 0
    assert "clip.mkv: 3 of 7 frames, 4 skipped by the stride" in process.stderr
    records = parse_records(process.stdout)
    assert [(record["frame"], record["time"]) for record in records] == [(0, 0), (3, 0.2), (6, 0.5)]
    assert set(map(str, read_directory(output_directory))) == {
        "clip.mp4",
        *(f"labels/clip_{number}.txt" for number in (1, 4, 7)),
    }
    detector = Detector(onnx_file)
    for record, source, annotated in zip(
        records, read_video(clip, 3), read_video(output_directory / "clip.mp4"), strict=True
    ):
        boxes = [detection["xyxy"] for detection in record["detections"]]
        np.testing.assert_allclose(boxes, detector(source.to_image()).xyxy, atol=0.01)
        assert annotated.seconds == pytest.approx(source.seconds)
        assert np.abs(annotated.to_image().astype(int) - source.to_image()).mean() > 10


def test_annotated_video_is_upright_and_preserves_colors(onnx_file, tmp_path):
    upright = [make_numbered_frame(number, (97, 131)) for number in range(5)]
    clip = write_video(tmp_path / "a.mov", [np.rot90(image, -1).copy() for image in upright], turn=(90, False))
    run(Detector(onnx_file, conf_thres=1), clip, output_dir=tmp_path / "out")
    written = [frame.to_image() for frame in read_video(tmp_path / "out/a.mp4")]
    assert [read_frame_number(image) for image in written] == list(range(5))
    assert np.abs(written[0][:97, :131].mean(axis=(0, 1)) - upright[0].mean(axis=(0, 1))).max() < 3


def test_anamorphic_video_is_recorded_and_annotated_with_square_pixels(onnx_file, tmp_path):
    clip = write_video(tmp_path / "a.mp4", 1, aspect_ratio=Fraction(2))
    run(Detector(onnx_file), clip, json=tmp_path / "a.jsonl", output_dir=tmp_path / "out")
    (record,) = parse_records((tmp_path / "a.jsonl").read_text())
    assert (record["width"], record["height"]) == (256, 96)
    assert [frame.to_image().shape for frame in read_video(tmp_path / "out/a.mp4")] == [(96, 256, 3)]


def test_timestamp_gap_exits_1(onnx_file, tmp_path):
    clip = write_video(tmp_path / "a.ts", 20, times=[*range(0, 400, 40), *range(2400, 2800, 40)])
    process = run_command("yolo-run", onnx_file, "--source", clip, "--nosave")
    assert (process.returncode, "2.0 s before frame 10" in process.stdout) == (1, True)


def test_mixed_sources_keep_order_and_get_separate_outputs(onnx_file, images, tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    for name in ("a.mov", "a.mp4", "b.mp4"):
        write_video(directory / name, 2)
    shutil.copy(images / "0.png", directory / "b_1.png")
    run(Detector(onnx_file), directory, json=tmp_path / "a.jsonl", save_txt=True, output_dir=tmp_path / "out")
    names = [Path(record["source"]).name for record in parse_records((tmp_path / "a.jsonl").read_text())]
    assert names == ["a.mov", "a.mov", "a.mp4", "a.mp4", "b.mp4", "b.mp4", "b_1.png"]
    assert len(read_directory(tmp_path / "out")) == 4 + 7
    process = run_command("yolo-run", onnx_file, "--source", directory / "a.mp4", "--output-dir", directory)
    assert (process.returncode, "would overwrite the input" in process.stderr) == (2, True)


def test_truncated_video_keeps_decoded_frames_and_exits_1(onnx_file, tmp_path):
    clip = write_video(tmp_path / "a.mp4", 60, movflags="faststart")
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    (tmp_path / "b.mp4").write_text("no video")
    process = run_command("yolo-run", onnx_file, "--source", tmp_path, "--json", "-", "--output-dir", tmp_path / "out")
    frame_count = len(parse_records(process.stdout))
    assert (process.returncode, 10 < frame_count < 40) == (1, True)
    assert f"a.mp4: it is truncated after {frame_count} of 60 frames" in process.stderr
    assert "b.mp4: cannot be opened" in process.stderr
    assert sum(1 for _ in read_video(tmp_path / "out/a.mp4")) == frame_count


@pytest.mark.slow
def test_memory_is_bounded_over_10_000_frames(weights, tmp_path):
    model = export(weights, imgsz=32, include=["onnx"], output_dir=tmp_path).onnx
    image = make_numbered_frame(0, (48, 64))
    clip = write_video(tmp_path / "a.avi", (image for _ in range(10_000)), codec="mpeg4")
    process = run_python(f"""
import resource
from exporter.runtime import Detector, run
peaks = {{}}
def record_memory(report):
    if report.processed % 1000 == 0:
        peaks[report.processed] = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
run(Detector({str(model)!r}, max_det=1), {str(clip)!r}, json="a.jsonl", progress=record_memory)
print(peaks[10_000] - peaks[1000])""")
    assert int(process.stdout) < 4e6  # leaking one frame in twenty would exceed this


def test_decoding_overlaps_inference(onnx_file, tmp_path):
    decoded_ahead, wait_results = threading.Event(), []

    def generate_frames():
        for frame in read_video(write_video(tmp_path / "a.mp4", 8)):
            if frame.number == 4:
                decoded_ahead.set()
            yield frame

    list(
        Detector(onnx_file, threads=2).stream(
            generate_frames(), in_worker=lambda _: wait_results.append(decoded_ahead.wait(10))
        )
    )
    assert wait_results == [True] * 8


def test_image_sources_import_neither_pyav_nor_torch(onnx_file, images):
    code = f"""
import sys
from exporter.cli.run import main
main([{str(onnx_file)!r}, "--source", {str(images)!r}, "--save-txt"], standalone_mode=False)
print({{"av", "torch"}} & set(sys.modules))"""
    assert run_python(code).stdout.endswith("set()\n")


@pytest.mark.slow
def test_dropped_stream_reconnects_without_leaking_password(onnx_file, tmp_path):
    camera, output_directory = Camera([(0, 40), (0.6, 40)]), tmp_path / "out"
    flags = [
        "--reconnect",
        2.5,
        "--conf-thres",
        1,
        "--json",
        output_directory / "a.jsonl",
        "--save-txt",
        "--output-dir",
        output_directory,
    ]
    process = run_command("yolo-run", onnx_file, "--source", camera.url, *flags)
    assert process.returncode == 1
    assert (
        f"{camera.name}: the connection was lost after 80 frames, and was not restored within 2.5 s" in process.stderr
    )
    assert "s before frame 40" in process.stdout
    records, written = (
        parse_records((output_directory / "a.jsonl").read_text()),
        list(read_video(output_directory / "stream.mp4")),
    )
    numbers = [record["frame"] for record in records]
    assert [read_frame_number(frame.to_image()) for frame in written] == numbers == sorted(set(numbers))
    assert (numbers[0] < 40, numbers[-1]) == (True, 79)
    assert f"{len(numbers)} of 80 frames" in process.stdout
    assert np.diff([record["time"] for record in records]).max() > 0.6
    assert PASSWORD not in process.stdout + process.stderr + repr(read_directory(output_directory))


def test_slow_consumer_gets_recent_frames_and_drops_are_counted(onnx_file):
    camera, latencies = Camera([(0, 120)]), []
    source = LiveSource(camera.url, reconnect=0)
    for result in Detector(onnx_file, threads=1).stream(source, in_worker=lambda _: time.sleep(0.1), live=True):
        latencies.append(time.monotonic() - camera.sent[read_frame_number(result.image)])
    assert (source.footage.decoded, len(latencies) < 50) == (120, True)
    assert max(latencies[3:]) < 1.5  # in a queue, the last frame would wait ten seconds


def test_stalled_stream_reconnects_and_gap_covers_stall(monkeypatch):
    monkeypatch.setattr("exporter.data.live._READ_TIMEOUT", 0.3)
    camera = Camera([(0, 30), (0, 30)], hang=1)
    with contextlib.closing(LiveSource(camera.url)) as source:
        frame_after_gap = next(frame for frame in source if frame.number >= 30)
    (gap,) = source.footage.gaps
    assert (read_frame_number(frame_after_gap.to_image()), gap.next_frame, gap.seconds >= 1) == (
        frame_after_gap.number,
        30,
        True,
    )


def test_sigterm_stops_stream_and_finalizes_video(onnx_file, tmp_path):
    command = [
        Path(sys.executable).with_name("yolo-run"),
        onnx_file,
        "--source",
        Camera([(0, 2000)]).url,
        "--json",
        "-",
    ]
    (tmp_path / "stream.mp4").write_text("earlier recording")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--output-dir", tmp_path], **pipes) as process:
        for _ in range(5):
            process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        _, summary = process.communicate(timeout=30)
    assert (process.returncode, "Video " in summary) == (0, True)
    assert sum(1 for _ in read_video(tmp_path / "stream2.mp4")) >= 5
    assert (tmp_path / "stream.mp4").read_text() == "earlier recording"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda url: ["--source", url.replace("admin", "guest")], "401"),
        (lambda url: ["--source", url, "a.jpg"], "the only source"),
        (lambda url: ["--source", url.replace("rtsp", "ftp")], "scheme must be one of"),
        (lambda url: [url], "unexpected extra argument"),
        (lambda url: ["--source", "99"], "camera 99: cannot be opened"),
    ],
)
def test_unusable_live_source_exits_2_without_leaking_password(onnx_file, arguments, cause):
    process = run_command("yolo-run", onnx_file, *arguments(Camera([(0, 1)]).url))
    assert (process.returncode, cause in process.stderr) == (2, True)
    assert PASSWORD not in process.stdout + process.stderr


def test_http_video_file_is_read_once_and_completely(onnx_file, tmp_path):
    write_video(tmp_path / "a.mp4", 50, movflags="faststart")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            report = run(Detector(onnx_file), f"http://127.0.0.1:{server.server_port}/a.mp4", save_images=False)
        finally:
            server.shutdown()
    assert (report.processed, report.failures) == (50, [])
