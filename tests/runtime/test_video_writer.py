import resource
from pathlib import Path

import pytest

from exporter.data.video import read_video
from exporter.errors import ExporterError
from exporter.runtime.video_writer import VideoWriter, to_video_frame
from exporter.system.ownership import INDEX_NAME
from tests.support.checks import run_command
from tests.support.videos import write_video


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("frame_count", [1, 100])
def test_full_disk_raises_once(tmp_path, frame_count):
    frames = list(read_video(write_video(tmp_path / "a.mp4", frame_count)))
    writer = VideoWriter(Path("/dev/full"), frames[0], to_video_frame(frames[0].to_image()), 1)
    with pytest.raises(ExporterError, match="cannot write /dev/full: No space left"):
        for frame in frames:
            writer.write_frame(frame, to_video_frame(frame.to_image()))
        writer.close()
    writer.close()


@pytest.mark.parametrize("max_bytes", [20, 30_000])
def test_failed_write_is_one_error_line(onnx_file, tmp_path, max_bytes):
    arguments = [onnx_file, "--source", write_video(tmp_path / "a.mp4", 100), "--output-dir", tmp_path / "out"]
    process = run_command(
        "yolo-run", *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    )
    name = INDEX_NAME if max_bytes == 20 else "a.mp4"  # 20 bytes do not hold a checksum either
    assert (process.returncode, process.stderr) == (1, f"Error: cannot write {tmp_path}/out/{name}: File too large\n")
