import io
import json
import os
import resource
import shutil
import signal
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.core.drawing_style import DrawingStyle
from exporter.data.images import is_video
from exporter.data.video import read_video
from exporter.demo.dataset import write_dataset
from exporter.errors import InputError
from exporter.runtime import Detector, run
from exporter.runtime.outputs import FileWriter
from tests.support.checks import read_directory, run_command
from tests.support.outputs import RELEASED_OUTPUTS, append_text, assert_refused, get_mode, list_names, replace_bytes
from tests.support.videos import write_video


@pytest.fixture(scope="module")
def detector(demo_onnx):
    return Detector(demo_onnx, device="cpu")


@pytest.fixture
def scenes(tmp_path):
    return write_dataset(tmp_path / "set", train=[], val=range(3)).parent / "images/val"


def remove_indexes(directory):
    """Leave the files that release 0.1.0 would have written."""
    for path in directory.rglob(".yolo-export-checksums"):
        path.unlink()


def test_ground_truth_needs_overwrite(demo_onnx, scenes, tmp_path):
    dataset = tmp_path / "flat"
    shutil.copytree(scenes, dataset / "images")
    shutil.copytree(tmp_path / "set/labels/val", dataset / "labels")
    before = read_directory(dataset)
    arguments = [demo_onnx, "--source", dataset / "images", "--output-dir", dataset, "--save-txt"]
    process = run_command("yolo-run", *arguments)
    assert (process.returncode, read_directory(dataset)) == (2, before)
    assert "0.txt" in process.stderr
    assert run_command("yolo-run", *arguments, "--overwrite").returncode == 0
    assert (dataset / "labels/0.txt").read_bytes() != before[Path("labels/0.txt")]


def test_empty_ground_truth_never_becomes_owned(demo_onnx, detector, scenes):
    Path("out/labels").mkdir(parents=True)
    Path("out/labels/0.txt").touch()
    run_on_image = partial(run, source=scenes / "0.png", output_dir="out", save_txt=True)
    run_on_image(Detector(demo_onnx, conf_thres=0.9999))
    assert_refused(partial(run_on_image, detector), Path("out"), "0.txt")


@pytest.mark.parametrize("name", ["0.png", "labels/1.txt", "clip.mp4", "labels/clip_2.txt", "found.jsonl"])
def test_moved_outputs_are_replaced_until_they_are_edited(demo_onnx, detector, scenes, name):
    write_video(scenes / "clip.mp4", 3)
    run(Detector(demo_onnx, max_det=1), scenes, json="first/found.jsonl", output_dir="first", save_txt=True)
    output_directory = Path("first").rename("out")
    (output_directory / name).chmod(0o600)
    rerun = partial(
        run, detector, scenes, json=output_directory / "found.jsonl", output_dir=output_directory, save_conf=True
    )
    assert rerun().processed == 6
    assert get_mode(output_directory / name) == 0o600
    if name == "found.jsonl":
        replace_bytes(output_directory / name, b'"frame": 0', b'"frame": 7')
    else:
        append_text(output_directory / name)
    assert_refused(rerun, output_directory, Path(name).name)
    assert rerun(overwrite=True).processed == rerun().processed == 6


def test_outputs_without_index_are_recognized_by_content(detector, scenes):
    write_video(scenes / "clip.mp4", 3)
    output_directory = Path("out")
    rerun = partial(
        run, detector, scenes, json=output_directory / "found.jsonl", output_dir=output_directory, save_conf=True
    )
    rerun()
    remove_indexes(output_directory)
    shutil.copytree(RELEASED_OUTPUTS / "run", output_directory, dirs_exist_ok=True)
    shutil.copy(RELEASED_OUTPUTS / "found.jsonl", output_directory)
    assert rerun().processed == 6
    remove_indexes(output_directory)
    replace_bytes(output_directory / "labels/2.txt", b" 0.", b" 1.")
    assert_refused(rerun, output_directory, "2.txt")


def test_third_party_video_needs_overwrite(detector, tmp_path):
    (tmp_path / "out").mkdir()
    write_video(tmp_path / "out/clip.mp4", 2)
    source = write_video(tmp_path / "clip.mkv", 2)
    assert_refused(partial(run, detector, source, output_dir=tmp_path / "out"), tmp_path, "clip.mp4")


@pytest.mark.parametrize("text", ['{"images": [], "annotations": []}', '{"source": "a.jpg", "boxes": []}\n'])
def test_json_does_not_replace_third_party_file(detector, scenes, text):
    Path("instances.json").write_text(text)
    assert_refused(partial(run, detector, scenes, json="instances.json"), Path(), "instances.json")


def test_json_may_be_an_empty_file_or_a_pipe(detector, scenes):
    Path("empty").touch()
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    for path in ("pipe", "empty"):
        run(detector, scenes, json=path, save_images=False)
    reader.join(10)
    assert received == [Path("empty").read_bytes()]
    assert received[0].count(b"\n") == 3


def test_two_runs_cannot_write_one_json_file(detector, scenes):
    run_to_json = partial(run, detector, scenes, json="found.jsonl", save_images=False)

    def start_second_run(report):
        with pytest.raises(InputError, match="another run is writing"):
            run_to_json()

    run_to_json(progress=start_second_run)
    assert len(list(map(json.loads, Path("found.jsonl").read_text().splitlines()))) == 3


def test_sigterm_during_a_write_completes_the_record(detector, scenes):
    class SignalingPipe(io.RawIOBase):
        data = b""

        def write(self, data):
            if not self.data:
                signal.raise_signal(signal.SIGTERM)
            self.data += bytes(data[:16])
            return min(16, len(data))

    pipe, previous_handler = SignalingPipe(), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(detector, scenes, json=pipe, save_images=False)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert json.loads(pipe.data)["source"] == str(scenes / "0.png")


def test_full_disk_leaves_complete_records(demo_onnx, detector, scenes):
    run(detector, scenes, json=(stream := io.BytesIO()), save_images=False)
    size_limit = len(stream.getvalue()) - 50
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size_limit, size_limit))
    process = run_command(
        "yolo-run", demo_onnx, "--source", scenes, "--nosave", "--json", "a.jsonl", preexec_fn=set_limit
    )
    assert process.returncode == 1
    assert len(list(map(json.loads, Path("a.jsonl").read_text().splitlines()))) == 2


@pytest.mark.parametrize("has_index", [True, False])
def test_stale_frame_labels_are_removed(detector, has_index):
    rerun = partial(run, detector, "clip.mp4", output_dir="out", save_txt=True)
    write_video(Path("clip.mp4"), 6)
    rerun()
    write_video(Path("clip.mp4"), 3)
    if not has_index:
        remove_indexes(Path("out"))
        assert_refused(rerun, Path("out"), "labels/clip_")
        rerun = partial(rerun, overwrite=True)
    rerun(vid_stride=2)
    assert list_names(Path("out")) == ["clip.mp4", "labels/clip_1.txt", "labels/clip_3.txt"]


def test_outputs_of_unreadable_image_are_removed(detector, scenes):
    run(detector, scenes, output_dir="out", save_txt=True)
    (scenes / "1.png").write_bytes(b"damaged")
    run(detector, scenes, output_dir="out", save_txt=True)
    assert list_names(Path("out")) == ["0.png", "2.png", "labels/0.txt", "labels/2.txt"]


def test_similar_names_get_separate_label_files(detector, sample_images, tmp_path):
    for name in ("x.png", "x.bmp", "x.bmp.png"):
        cv2.imwrite(str(tmp_path / name), sample_images[0])
    run(detector, tmp_path, output_dir="out", save_images=False, save_txt=True)
    assert list_names(Path("out/labels")) == ["x.bmp.png.txt", "x.bmp.txt", "x.png.txt"]


SUFFIXES = st.sampled_from([".png", ".jpg", ".jfif", ".mp4", ".mov"])
FILE_NAMES = st.builds("x{}{}{}".format, st.just("") | SUFFIXES, st.sampled_from(["", "_1"]), SUFFIXES)


@given(st.lists(FILE_NAMES, min_size=12, max_size=30, unique=True))
def test_output_names_are_unique(names):
    from exporter.runtime.output_names import add_frame_number, make_image_names, make_label_names

    sources = list(map(Path, names))
    labels = zip(sources, make_label_names(sources), strict=True)
    label_paths = {add_frame_number(path, 0) if is_video(source) else path for source, path in labels}
    assert len(label_paths) == len(set(make_image_names(sources))) == len(sources)


def test_concurrent_streams_get_distinct_names():
    from exporter.runtime.outputs import reserve_stream_name

    with reserve_stream_name(Path("out")) as first, reserve_stream_name(Path("out")) as second:
        assert (first.name, second.name) == ("stream.mp4", "stream2.mp4")
    assert not Path("out").exists()


def test_summary_counts_images_that_reached_max_det(demo_onnx, detector, scenes):
    counts = [len(detector(path)) for path in scenes.iterdir()]
    assert min(counts) < max(counts)
    process = run_command("yolo-run", demo_onnx, "--source", scenes, "--nosave", "--max-det", max(counts))
    assert f"{counts.count(max(counts))} of 3 images reached --max-det {max(counts)}" in process.stdout


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_second_process_writing_same_video_exits_2_before_writing(demo_onnx, detector, scenes, flags):
    video_path, processes = write_video(scenes / "clip.mp4", 6), []

    def start_second_process(report):
        if report.processed == 3:
            arguments = ["--source", scenes, "--output-dir", "out", "--save-txt", "--json", "out/a.jsonl", *flags]
            processes.append(run_command("yolo-run", demo_onnx, *arguments))

    run(detector, video_path, output_dir="out", progress=start_second_process)
    assert processes[0].returncode == 2 and "another run is writing out/clip.mp4" in processes[0].stderr
    assert list(read_directory(Path("out"))) == [Path("clip.mp4")]
    assert len(list(read_video(Path("out/clip.mp4")))) == 6
    assert run(detector, video_path, output_dir="out").processed == 6


def test_concurrent_runs_may_write_different_videos_to_one_directory(detector):
    first_path, second_path = write_video(Path("a.mp4"), 2), write_video(Path("b.mp4"), 2)
    run(detector, first_path, output_dir="out", progress=lambda _: run(detector, second_path, output_dir="out"))
    assert [len(list(read_video(Path("out", name)))) for name in ("a.mp4", "b.mp4")] == [2, 2]


def test_video_beyond_reservation_limit_is_locked_before_its_first_output(detector, monkeypatch):
    monkeypatch.setattr("exporter.runtime.outputs._MAX_RESERVED_VIDEOS", 1)
    paths = [write_video(Path("a.mp4"), 40), write_video(Path("b.mp4"), 2)]
    run(detector, paths[1], output_dir="out")
    other_writer = FileWriter(
        paths[1:],
        Path("out"),
        detector,
        save_images=True,
        save_txt=False,
        save_conf=False,
        save_crop=False,
        style=DrawingStyle(),
    )
    before = Path("out/b.mp4").read_bytes()

    def lock_second_video(report):
        if report.processed == 1:
            other_writer.lock_videos()

    with closing(other_writer), pytest.raises(InputError, match=r"another run is writing out/b\.mp4"):
        run(Detector(detector.model, threads=1), paths, output_dir="out", save_txt=True, progress=lock_second_video)
    assert Path("out/b.mp4").read_bytes() == before and not list(Path("out/labels").glob("b_*"))
    assert len(list(read_video(Path("out/a.mp4")))) == 40
    assert not list(Path("out").glob(".*.lock"))
