from unittest import mock

import cv2
import msgspec
import numpy as np
import pytest

from exporter.data.dataset import load_dataset
from exporter.errors import InputError
from tests.support.datasets import BOX_LABELS, encode_coco, encode_image, write_files


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP", "BMP"])
def test_declared_size_must_match_the_image(tmp_path, image_format):
    data = write_files(tmp_path, {"a.json": encode_coco(), "a.png": encode_image(image_format, (400, 200))})
    with pytest.raises(
        InputError, match=r"a\.json: images\[0\] declares width=200, height=100, .*a\.png has width=400"
    ):
        load_dataset(data, "val")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_size_from_before_exif_rotation_is_rejected(tmp_path, image_format, orientation):
    image = encode_image(image_format, orientation=orientation)
    with pytest.raises(InputError, match="before EXIF rotation"):
        load_dataset(write_files(tmp_path, {"a.json": encode_coco(), "a.png": image}), "val")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize(("orientation", "size"), [(None, (200, 100)), (3, (200, 100)), (6, (100, 200))])
def test_upright_size_is_accepted_without_decoding(tmp_path, monkeypatch, image_format, orientation, size):
    data = write_files(tmp_path, {"a.json": encode_coco(), "a.png": encode_image(image_format, size, orientation)})
    monkeypatch.delattr(cv2, "imdecode")
    np.testing.assert_allclose(load_dataset(data, "val").samples[0].labels, BOX_LABELS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": [900, 30, 40, 40]}, r"annotations\[0\].*extends outside a\.png"),
        ({"bbox": [80, 30, 160, 90]}, "extends outside"),
        ({"bbox": ["nan", 30, 40, 40]}, "extends outside"),
        ({"bbox": [80, 30, -40, 40]}, "negative size"),
        ({"bbox": [0.4, 0.3, 0.2, 0.4]}, "not fractions"),
        ({"categories": [(9, "cat"), (9, "dog")]}, "id 9 is both 'cat' and 'dog'"),
        ({"categories": [(index, "a") for index in range(100_001)]}, "the limit is 100,000"),
        ({"file_names": ["a.png", "a.png"]}, "are the same file"),
        ({"file_names": ["/upload/1/a.png", "/upload/2/a.png"]}, "are the same file"),
    ],
)
def test_inconsistent_annotations_are_rejected(tmp_path, changes, cause):
    with pytest.raises(InputError, match=rf"a\.json: .*{cause}"):
        load_dataset(write_files(tmp_path, {"a.json": encode_coco(**changes), "a.png": encode_image()}), "val")


@pytest.mark.parametrize("name", ["a.json", "data.yaml"])
def test_coco_file_is_decoded_once(tmp_path, name):
    write_files(tmp_path, {"a.json": encode_coco(), "a.png": encode_image(), "data.yaml": "val: a.json"})
    with mock.patch.object(msgspec.json, "decode", wraps=msgspec.json.decode) as decode:
        np.testing.assert_allclose(load_dataset(tmp_path / name, "val").samples[0].labels, BOX_LABELS)
    assert decode.call_count == 1


def test_box_within_coordinate_tolerance_is_clipped(tmp_path):
    data = write_files(tmp_path, {"a.json": encode_coco(bbox=[-3, 0, 103, 102]), "a.png": encode_image()})
    np.testing.assert_allclose(load_dataset(data, "val").samples[0].labels, [[1, 0.25, 0.5, 0.5, 1]])


@pytest.mark.parametrize("directory", ["", "images/"])
@pytest.mark.parametrize("prefix", ["..\\..\\tool\\upload\\", "/data/upload/", "C:\\tool\\", "s3://bucket/"])
def test_foreign_file_names_resolve_relative_to_the_json(tmp_path, prefix, directory):
    images = {f"set/{directory}{name}.png": encode_image() for name in "ab"}
    data = write_files(tmp_path, {"set/result.json": encode_coco([f"{prefix}1/a.png", f"{prefix}2/b.png"])} | images)
    dataset = load_dataset(data, "val")
    assert [sample.image for sample in dataset.samples] == [tmp_path / name for name in images]
    assert dataset.notes[0].endswith(f"using {dataset.samples[0].image}")


def test_file_name_with_two_matches_is_rejected(tmp_path):
    data = write_files(tmp_path, {"a.json": encode_coco(["/upload/a.png"]), "a.png": "", "images/a.png": ""})
    with pytest.raises(InputError, match="is ambiguous"):
        load_dataset(data, "val")


def test_missing_first_image_does_not_hide_the_others(tmp_path):
    data = write_files(tmp_path, {"a.json": encode_coco(["missing.png", "a.png"]), "images/a.png": encode_image()})
    assert [sample.image.is_file() for sample in load_dataset(data, "val").samples] == [False, True]


def test_real_coco_annotations_pass_the_checks(real, tmp_path):
    (tmp_path / "a.json").symlink_to(real / "coco500/person119.json")
    (tmp_path / "images").symlink_to(real / "coco500/images/val")
    samples = load_dataset(tmp_path / "a.json", "val").samples
    assert [sample.image.is_file() for sample in samples] == [True] * 119
