import cv2

from exporter.core.synthetic_images import make_synthetic_image
from tests.support.checks import run_command


def test_summary_counts_skipped_files_and_later_pages(onnx_file, tmp_path):
    source = tmp_path / "source"
    (source / "more").mkdir(parents=True)
    (source / "b.jxl").touch()
    cv2.imwritemulti(str(source / "a.tif"), [make_synthetic_image(seed, (48, 64)) for seed in range(4)])
    process = run_command("yolo-run", onnx_file, "--source", source, "--nosave")
    assert process.returncode == 0
    assert f"2 other files or subdirectories, such as {source / 'b.jxl'}" in process.stdout
    assert f"3 pages after the first, such as in {source / 'a.tif'}" in process.stdout
