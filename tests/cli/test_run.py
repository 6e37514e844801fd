import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from exporter.runtime import Detector
from exporter.system.ownership import INDEX_NAME
from tests.support.checks import read_directory, run_command, run_python


def read_records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_json_labels_and_images_contain_detections(onnx_file, images, sample_images, tmp_path):
    output_directory = tmp_path / "out"
    process = run_command(
        "yolo-run",
        onnx_file,
        "--source",
        images,
        "--json",
        output_directory / "a.jsonl",
        "--save-conf",
        "--output-dir",
        output_directory,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "9 of 9" in process.stdout
    assert [record["source"] for record in read_records(output_directory / "a.jsonl")] == [
        str(images / f"{n}.png") for n in range(9)
    ]
    first = read_records(output_directory / "a.jsonl")[0]
    box, confidence, class_id = next(iter(Detector(onnx_file)(sample_images[0])))
    assert (first["frame"], first["width"], first["height"]) == (0, 128, 96)
    assert first["detections"][0] == {
        "xyxy": pytest.approx(box, abs=0.01),
        "confidence": pytest.approx(confidence, abs=1e-4),
        "class_id": class_id,
        "name": ["cat", "dog", "bird"][class_id],
    }
    x1, y1, x2, y2 = box
    label = [class_id, (x1 + x2) / 256, (y1 + y2) / 192, (x2 - x1) / 128, (y2 - y1) / 96, confidence]
    np.testing.assert_allclose(np.loadtxt(output_directory / "labels/0.txt")[0], label, atol=1e-4)
    annotated = cv2.imread(str(output_directory / "0.png"))
    assert annotated.shape == sample_images[0].shape
    assert (annotated != sample_images[0]).any()


def test_damaged_image_is_reported_and_skipped(onnx_file, images, tmp_path):
    (images / "3.png").write_bytes(b"not an image")
    process = run_command("yolo-run", onnx_file, "--source", images, "--json", tmp_path / "a.jsonl", "--nosave")
    assert process.returncode == 1
    assert "3.png: cannot be decoded" in process.stderr
    assert len(read_records(tmp_path / "a.jsonl")) == 8


def test_exif_orientation_color_mode_and_bit_depth_do_not_change_detections(onnx_file, sample_images, tmp_path):
    directory, upright = tmp_path / "vacances é 画", Image.fromarray(sample_images[0][..., ::-1])
    directory.mkdir()
    transpositions = [
        None,
        "FLIP_LEFT_RIGHT",
        "ROTATE_180",
        "FLIP_TOP_BOTTOM",
        "TRANSPOSE",
        "ROTATE_90",
        "TRANSVERSE",
        "ROTATE_270",
    ]
    for orientation, transposition in enumerate(transpositions, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        (upright.transpose(Image.Transpose[transposition]) if transposition else upright).save(
            directory / f"{orientation}.PNG", exif=exif
        )
    upright.convert("RGBA").save(directory / "alpha.png")
    upright.convert("CMYK").save(directory / "cmyk.TIF")
    cv2.imwrite(str(tmp_path / "deep.png"), sample_images[0].astype(np.uint16) * 257)
    shutil.move(tmp_path / "deep.png", directory)
    (directory / "._1.PNG").write_bytes(b"AppleDouble")
    before = read_directory(directory)
    process = run_command("yolo-run", onnx_file, "--source", directory, "--json", tmp_path / "a.jsonl")
    detections = [record["detections"] for record in read_records(tmp_path / "a.jsonl")]
    assert (process.returncode, read_directory(directory)) == (0, before)
    assert detections[0] and detections == [detections[0]] * 11


def test_images_with_same_name_get_separate_outputs(onnx_file, images, tmp_path):
    for name in ("a/x.png", "b/x.png", "b/x.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(images / "0.png", tmp_path / "in" / name)
    run_command("yolo-run", onnx_file, "--source", tmp_path / "in/**/*", "--save-txt", "--output-dir", tmp_path / "out")
    labels = {"labels/a/x.txt", "labels/b/x.png.txt", "labels/b/x.jpg.txt"}
    assert set(map(str, read_directory(tmp_path / "out"))) - {INDEX_NAME} == {"a/x.png", "b/x.png", "b/x.jpg", *labels}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--output-dir", "{images}"], "would overwrite the input"),
        (["--json", "{images}/0.png"], "would overwrite the input"),
        (["--source", "{images}/none"], "no such file"),
        (["--classes", "3"], "no class 3"),
        (["--conf-thres", "25"], "between 0 and 1"),
        (["--backend", "torch"], "not on torch"),
        (["--device", "tpu"], "unknown device"),
    ],
)
def test_usage_error_exits_2_and_changes_nothing(onnx_file, images, tmp_path, arguments, cause):
    before = read_directory(tmp_path)
    flags = [word.format(images=images) for word in arguments]
    process = run_command("yolo-run", onnx_file, "--source", images, *flags, cwd=tmp_path)
    assert process.returncode == 2
    assert cause in process.stderr
    assert "Traceback" not in process.stderr
    assert read_directory(tmp_path) == before


def test_truncated_model_error_names_file(onnx_file, images, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(onnx_file.read_bytes()[:5000])
    process = run_command("yolo-run", tmp_path / "cut.onnx", "--source", images)
    assert process.returncode == 2
    assert "cut.onnx: not a whole ONNX file" in process.stderr


def test_library_stdout_is_excluded_from_json_records(onnx_file, images):
    code = f"""
import ctypes, onnxruntime
from exporter.cli.run import main

def create_verbose_session(*arguments, create=onnxruntime.InferenceSession, **options):
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    return create(*arguments, **options)

onnxruntime.InferenceSession = create_verbose_session
main([{str(onnx_file)!r}, "--source", {str(images)!r}, "--nosave", "--json", "-"])"""
    process = run_python(code)
    assert len(list(map(json.loads, process.stdout.splitlines()))) == 9
    assert ("from Python" in process.stderr, "from C" in process.stderr) == (True, True)
