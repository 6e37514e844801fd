"""Gaps and truncation in MPEG streams, which have no index."""

import av
import numpy as np
import pytest

from exporter.data.frames import Gap
from tests.support.videos import read_frame_numbers, write_video

MPEG_FORMATS = [("a.ts", "libx264"), ("a.m2ts", "libx264"), ("a.ts", "mpeg2video"), ("a.mpg", "mpeg2video")]


def remove_packets(path, start, stop):
    """Remove the bytes from video packet `start` up to packet `stop`."""
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux()]
    data = path.read_bytes()
    path.write_bytes(data[: positions[start]] + data[positions[stop] :])


def test_timestamp_jump_is_reported_and_all_frames_are_kept(tmp_path):
    path = write_video(tmp_path / "a.ts", 40, times=[*range(0, 800, 40), *range(2800, 3600, 40)])
    numbers, footage = read_frame_numbers(path)
    assert (numbers, footage.gaps) == (list(range(40)), [Gap(20, pytest.approx(2))])
    assert footage.problem == "2.00 s are missing in 1 gaps, the first before frame 20; 40 frames were decoded"


@pytest.mark.parametrize(("start", "stop"), [(20, 30), (20, 40), (19, 20)])
def test_lost_transport_packets_are_reported(tmp_path, start, stop):
    path = write_video(tmp_path / "a.ts", 60, codec="mpeg2video")
    remove_packets(path, start, stop)
    assert read_frame_numbers(path)[1].gaps == [Gap(start, pytest.approx((stop - start) / 25))]


def test_lost_program_stream_packs_are_reported(tmp_path):
    path = write_video(tmp_path / "a.mpg", 100, codec="mpeg2video")
    data = path.read_bytes()
    third = len(data) // 3 // 2048 * 2048
    path.write_bytes(data[:third] + data[2 * third :])
    assert "s are missing" in read_frame_numbers(path)[1].problem


@pytest.mark.parametrize(("name", "codec"), [*MPEG_FORMATS, ("a.mpg", "libx264")])
def test_complete_stream_has_no_gap(tmp_path, name, codec):
    numbers, footage = read_frame_numbers(write_video(tmp_path / name, 100, codec=codec))
    assert (numbers, footage.gaps, footage.problem) == (list(range(100)), [], None)


@pytest.mark.parametrize(
    "intervals",
    [np.random.default_rng(0).integers(20, 100, 60), [33] * 30 + [66] * 30, [33, 50] * 30, [2000] * 8],
    ids=["jitter", "rate change", "pulldown", "time lapse"],
)
def test_variable_frame_rate_is_not_a_gap(tmp_path, intervals):
    path = write_video(tmp_path / "a.ts", len(intervals), times=np.cumsum(intervals).tolist())
    assert read_frame_numbers(path)[1].problem is None


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_truncation_inside_a_transport_packet_is_reported(tmp_path, name):
    path = write_video(tmp_path / name, 60)
    with av.open(path) as container:
        position = list(container.demux())[30].pos
    path.write_bytes(path.read_bytes()[: position + 100])
    assert read_frame_numbers(path)[1].problem.startswith("it is truncated after 30 frames")


@pytest.mark.parametrize(
    ("name", "codec"), [("a.asf", "wmv2"), ("a.ogv", "libvpx"), ("a.mpg", "mpeg2video"), ("a.vob", "mpeg2video")]
)
def test_truncation_is_reported_from_the_container_structure(tmp_path, name, codec):
    path = write_video(tmp_path / name, 40, codec=codec)
    data = path.read_bytes()
    assert read_frame_numbers(path)[1].problem is None
    for fraction in (0.51, 0.62, 0.73, 0.84, 0.95):
        path.write_bytes(data[: int(len(data) * fraction)])
        assert read_frame_numbers(path)[1].problem.startswith("it is truncated")
