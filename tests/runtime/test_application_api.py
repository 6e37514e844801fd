"""The input types, `Detections` and the names that an application uses."""

import io
import json
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from exporter.data.video import read_video
from exporter.demo.shapes import draw_scene
from exporter.errors import InputError
from exporter.runtime import Detector, run
from tests.support.checks import assert_same_detections
from tests.support.videos import write_video

SCENE = draw_scene(3)[0]
GRAY = cv2.cvtColor(SCENE, cv2.COLOR_BGR2GRAY)


@pytest.fixture(scope="module")
def detector(demo_onnx):
    return Detector(demo_onnx)


def make_rotated_pil_image():
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x112] = 6
    PIL.Image.fromarray(np.rot90(SCENE[..., ::-1])).save(file, "PNG", exif=exif)
    return PIL.Image.open(file)


INPUTS = {
    "PIL": (lambda: PIL.Image.fromarray(SCENE[..., ::-1]), SCENE),
    "PIL with an orientation": (make_rotated_pil_image, SCENE),
    "PIL in 16 bits": (lambda: PIL.Image.fromarray(GRAY.astype(np.uint16) * 257), GRAY),
    "bytes": (lambda: cv2.imencode(".png", SCENE)[1].tobytes(), SCENE),
    "BGRA": (lambda: cv2.cvtColor(SCENE, cv2.COLOR_BGR2BGRA), SCENE),
    "gray": (lambda: GRAY, GRAY),
    "one channel": (lambda: GRAY[..., None], GRAY),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_input_is_converted_to_bgr(detector, kind):
    make_input, pixels = INPUTS[kind]
    expected = np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels
    (result,) = detector.stream([make_input()])
    np.testing.assert_array_equal(result.image, expected)
    assert_same_detections(detector(make_input()), detector(expected))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (SCENE / 255, "convert them to uint8"),
        (SCENE.transpose(2, 0, 1), "Move the channels last"),
        (b"text", "encoded image"),
    ],
    ids=["float", "channels first", "bytes"],
)
def test_unusable_input_gets_advice(detector, image, message):
    with pytest.raises(InputError, match=message):
        detector(image)


def test_classes_by_name(demo_onnx, detector):
    detections = detector(SCENE)
    name = detections.class_names[0]
    expected = detections[np.array(detections.class_names) == name]
    assert len(expected) < len(detections)
    assert_same_detections(Detector(demo_onnx, classes=[name])(SCENE), expected)
    with pytest.raises(InputError, match=f"no class '{name}s'. Its names include \\['{name}'"):
        Detector(demo_onnx, classes=[f"{name}s"])


def test_video_is_streamed_by_its_path(detector, tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, 5, movflags="faststart")
    for source in (str(path), [path], read_video(str(path)), tmp_path):
        assert [result.frame.number for result in detector.stream(source)] == list(range(5))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"a\.mp4"):
        list(detector.stream(path))


@pytest.mark.parametrize("head", ["Segment", "Pose", "OBB"])
def test_detections_are_indexed_serialized_drawn_and_converted(export_task, sample_images, head, tmp_path):
    detector, image = Detector(export_task(head).onnx, max_det=10), sample_images[5]
    cv2.imwrite("a.png", image)
    run(detector, "a.png", json="a.json", output_dir=tmp_path)
    detections, original = detector("a.png")[:4], image.copy()
    entries = json.loads(detections.to_json())
    assert entries == json.loads(Path("a.json").read_text())["detections"][:4]
    for key, indices in ((-1, [3]), (slice(1, 3), [1, 2]), ([2, 0], [2, 0]), (np.arange(4) > 2, [3]), ([], [])):
        assert json.loads(detections[key].to_json()) == [entries[index] for index in indices]
    np.testing.assert_array_equal(detector("a.png").plot(image), cv2.imread(str(tmp_path / "a.png")))
    np.testing.assert_array_equal(image, original)
    converted = detections.to_supervision()
    assert list(converted["class_name"]) == detections.class_names and (converted.xyxy == detections.xyxy).all()
    assert converted.mask.shape == (4, 333, 500) if head == "Segment" else len(converted.data) == 2
    assert len(detections[:0].to_supervision()) == 0


def test_results_have_a_readable_repr(detector):
    (result,) = detector.stream([SCENE])
    name = result.detections.class_names[0]
    assert repr(result.detections[0]) == f"Detections(detect: 1 {name!r})"
    assert repr(result).startswith(f"Result(input 0, {SCENE.shape[0]}x{SCENE.shape[1]}, Detections(detect: ")
