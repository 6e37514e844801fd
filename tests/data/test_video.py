from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from exporter.data.live import LiveSource
from exporter.data.urls import is_live, redact_credentials
from exporter.data.video import read_video
from exporter.errors import InputError
from tests.support.camera import Camera
from tests.support.videos import (
    make_numbered_frame,
    read_frame_number,
    read_frame_numbers,
    serve_directory,
    write_color_video,
    write_video,
)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("é 画: 100%.MOV", {"sound": 3}),
        ("a.mkv", {"sound": 3}),
        ("a.ts", {"sound": 1, "has_data_track": True}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.h264", {}),
        ("a.flv", {"sound": 3}),
        ("a.mxf", {"codec": "mpeg2video"}),
    ],
)
def test_every_frame_is_read_once_regardless_of_other_tracks(tmp_path, name, options):
    path = write_video(tmp_path / name, 30, **options)
    numbers, footage = read_frame_numbers(path)
    assert (numbers, footage.decoded, footage.problem) == (list(range(30)), 30, None)
    assert [frame.seconds for frame in read_video(path)] == pytest.approx(np.arange(30) / 25)


def test_stride_preserves_frame_numbers(tmp_path):
    path = write_video(tmp_path / "a.mp4", 10)
    numbers, footage = read_frame_numbers(path, 4)
    assert (numbers, footage.skipped) == ([0, 4, 8], 7)
    assert [frame.number for frame in read_video(path, 4)] == numbers


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied_once_per_frame(tmp_path, degrees, mirrored):
    stored_frames = [
        np.rot90(make_numbered_frame(n)[:, ::-1] if mirrored else make_numbered_frame(n), -degrees // 90).copy()
        for n in range(1, 13)
    ]
    path = write_video(tmp_path / "a.mp4", stored_frames, turn=(degrees, mirrored))
    assert read_frame_numbers(path)[0] == list(range(1, 13))
    if not mirrored:
        assert read_frame_number(cv2.VideoCapture(str(path)).read()[1]) == 1


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {"codec": "mpeg4"})]
)
def test_truncated_file_yields_leading_frames_and_reports_truncation(tmp_path, name, options):
    path = write_video(tmp_path / name, 100, **options)
    with av.open(path) as container:
        packet = list(container.demux())[60]
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size // 2])
    numbers, footage = read_frame_numbers(path)
    assert (len(numbers), numbers[:55]) == (60, list(range(55)))
    assert footage.problem.startswith("it is truncated after 60 ")


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "libx264"), ("a.mxf", "mpeg2video"), ("a.mkv", "libx264")])
def test_truncation_at_packet_boundary_is_detected_from_declared_duration(tmp_path, name, codec):
    path = write_video(tmp_path / name, 50, codec=codec)
    with av.open(path) as container:
        packet = list(container.demux())[30]
    path.write_bytes(path.read_bytes()[: packet.pos])
    assert read_frame_numbers(path)[1].problem == "it is truncated after 30 frames"


@pytest.mark.parametrize("times", [range(0, 10_000, 2000), range(50_000, 50_200, 40)])
@pytest.mark.parametrize("name", ["a.flv", "a.mkv"])
def test_low_frame_rate_or_start_offset_is_not_truncation(tmp_path, name, times):
    numbers, footage = read_frame_numbers(write_video(tmp_path / name, 5, times=times))
    assert (numbers, footage.problem) == (list(range(5)), None)


@pytest.mark.parametrize(
    ("name", "matrix", "full_range", "red_weight", "blue_weight"),
    [
        ("a.mp4", 1, False, 0.2126, 0.0722),
        ("a.mp4", 6, True, 0.299, 0.114),
        ("a.mp4", 9, False, 0.2627, 0.0593),
        ("a.mp4", 10, False, 0.2627, 0.0593),
        ("a.webm", 3, False, 0.299, 0.114),
    ],
)
def test_color_conversion_uses_declared_matrix_and_range(tmp_path, name, matrix, full_range, red_weight, blue_weight):
    luma, chroma = (120, np.array([-28, 62])) if full_range else (104 * 255 / 219, np.array([-28, 62]) * 255 / 224)
    blue, red = luma + 2 * (1 - np.array([blue_weight, red_weight])) * chroma
    green = (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    frame, _ = read_video(write_color_video(tmp_path / name, (120, 100, 190), matrix, full_range))
    assert frame.to_image()[32, 32] == pytest.approx([blue, green, red], abs=3)


def test_unsupported_color_matrix_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a\.mp4: H\.273 color matrix 8"):
        read_frame_numbers(write_color_video(tmp_path / "a.mp4", (120, 100, 190), 8))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("stored_width", [64, 192])
def test_sample_aspect_ratio_gives_square_pixels(tmp_path, name, stored_width):
    stored_frames = [cv2.resize(make_numbered_frame(number), (stored_width, 96)) for number in range(5)]
    path = write_video(tmp_path / name, stored_frames, aspect_ratio=Fraction(128, stored_width))
    images = [frame.to_image() for frame in read_video(path)]
    assert [(image.shape, read_frame_number(image)) for image in images] == [
        ((96, 128, 3), number) for number in range(5)
    ]


def test_sample_aspect_ratio_of_the_container_overrides_the_bitstream(tmp_path):
    path = write_video(tmp_path / "a.mp4", 1, aspect_ratio=Fraction(2))
    path.write_bytes(path.read_bytes().replace(b"pasp\0\0\0\2", b"pasp\0\0\0\3"))
    assert [frame.to_image().shape for frame in read_video(path)] == [(96, 384, 3)]


def test_sample_aspect_ratio_applies_before_rotation(tmp_path):
    path = write_video(tmp_path / "a.mp4", 1, aspect_ratio=Fraction(2), turn=(90, False))
    assert [frame.to_image().shape for frame in read_video(path)] == [(256, 96, 3)]


def test_non_utf_8_metadata_is_accepted(tmp_path):
    path = write_video(tmp_path / "a.avi", 3, codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert b"Caf\xe9" in path.read_bytes() and read_frame_numbers(path)[0] == [0, 1, 2]


def test_concatenated_segments_yield_monotonic_timestamps(tmp_path):
    path = write_video(tmp_path / "a.ts", 21)
    path.write_bytes(path.read_bytes() * 2)
    numbers, footage = read_frame_numbers(path)
    assert (numbers, footage.problem) == ([*range(21)] * 2, None)
    assert [frame.seconds for frame in read_video(path)] == pytest.approx(np.arange(42) / 25)


def test_edit_list_is_not_truncation(tmp_path):
    """Check an edit list that hides the first frames, which the declared frame count still includes."""
    path = write_video(tmp_path / "a.mp4", 40, times=range(-1000, 600, 40))
    numbers, footage = read_frame_numbers(path)
    assert (numbers, footage.declared, footage.problem) == (list(range(25, 40)), 40, None)


def test_corrupt_packet_is_reported_and_decoding_continues(tmp_path):
    path = write_video(tmp_path / "a.mp4", 50)
    with av.open(path) as container:
        packet = list(container.demux())[22]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    numbers, footage = read_frame_numbers(path)
    assert (numbers[:20], numbers[-20:]) == (list(range(20)), list(range(30, 50)))
    assert "damaged" in footage.problem


@pytest.mark.parametrize("content", [b"", b"<html>", b"\0\0\0\x18ftypisom" + bytes(500)])
def test_invalid_video_is_rejected_with_path(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp4: "):
        read_frame_numbers(tmp_path / "a.mp4")


def test_second_iterator_resumes_live_source():
    with closing(LiveSource(Camera([(0, 60)]).url, reconnect=0)) as source:
        frames = [next(iter(source)), *source]
    numbers = [frame.number for frame in frames]
    assert [read_frame_number(frame.to_image()) for frame in frames] == numbers == sorted(set(numbers))
    assert (source.footage.decoded, source.footage.damaged) == (60, 0)


def test_closing_unread_source_releases_connection():
    camera = Camera([(0, 2000), (0, 30)])
    first = LiveSource(camera.url)
    first.close()
    with closing(LiveSource(camera.url)) as second:  # the camera serves one connection at a time
        assert next(iter(second)).to_image().any() and not list(first)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # a ResourceWarning may come from another test
@pytest.mark.parametrize("encrypted", [False, True])
def test_http_and_trusted_https_are_read(tls, tmp_path, encrypted):
    with serve_directory(write_video(tmp_path / "a.mkv", 30), tls if encrypted else None) as url:
        assert [read_frame_number(frame.to_image()) for frame in LiveSource(url)] == list(range(30))


def test_untrusted_https_certificate_is_rejected(tls, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with (
        serve_directory(write_video(tmp_path / "a.mkv", 3), tls) as url,
        pytest.raises(InputError, match="cannot be opened"),
    ):
        LiveSource(url)


def test_trusted_rtsps_stream_is_read(tls):
    with closing(LiveSource(Camera([(0, 30)], tls=tls).url)) as source:
        frame = next(iter(source))
    assert read_frame_number(frame.to_image()) == frame.number


def test_close_ends_iteration_over_recording(tmp_path):
    with serve_directory(write_video(tmp_path / "a.mkv", 30)) as url:
        source = LiveSource(url)
        frames = iter(source)
        assert next(frames).number == 0
        source.close()
        assert not list(frames)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:secret@cam:554/live", "rtsp://cam:554"),
        ("rtsp://admin:s@e/c#ret@cam/live", "rtsp://cam"),
        ("rtsp://cam/user=admin_password=secret_channel=1", "rtsp://cam"),
        ("http://[::1]:80?pwd=secret", "http://[::1]:80"),
        ("http://cam/video?pwd=my@secret", "http://..."),
        ("rtsp:/admin:secret@cam/live", "rtsp://cam"),
        ("rtsp://admin:secret", "rtsp://..."),
    ],
)
def test_url_credentials_are_redacted(url, name):
    assert redact_credentials(url) == name


def test_number_is_camera_index_unless_path_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").mkdir()
    assert [is_live(source) for source in ("0", "/dev/video1", "2024", "0.mp4")] == [True, True, False, False]
