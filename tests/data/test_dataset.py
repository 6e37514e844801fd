import json

import numpy as np
import pytest

from exporter.data.dataset import load_dataset
from exporter.errors import InputError
from tests.support.datasets import BOX_ROW, write_files

CONFIG = "val: valid/images\nnames: [cat, dog]\n"


@pytest.fixture
def make_dataset(tmp_path):
    """Return a function that writes a one-image dataset with `files` added or replaced. None omits a file."""

    def write_dataset(files=None):
        default_files = {"data.yaml": CONFIG, "valid/images/a.jpg": "", "valid/labels/a.txt": BOX_ROW}
        files = default_files | (files or {})
        return write_files(tmp_path / "set", {name: content for name, content in files.items() if content is not None})

    return write_dataset


def load_labels(data, **options):
    (sample,) = load_dataset(data, "val", **options).samples
    return sample.labels


@pytest.mark.parametrize(
    "text",
    [
        f"{BOX_ROW}\n{BOX_ROW}\n",
        f"{BOX_ROW}\r\n\r\n",
        f"\ufeff{BOX_ROW}",
        "  1.0\t0.5  .5 2e-1 0.4 ",
        "1 0.4 0.3 0.6 0.3 0.5 0.7",
        f"{BOX_ROW}\n0 0.5 0.5 0 0.1",
    ],
)
def test_equivalent_label_files_yield_the_same_box(make_dataset, text):
    data = make_dataset({"valid/labels/a.txt": text, "valid/labels/classes.txt": "cat\ndog"})
    np.testing.assert_allclose(load_labels(data), [[1, 0.5, 0.5, 0.2, 0.4]])


def test_mixed_boxes_and_polygons_are_clipped_to_the_image(make_dataset):
    data = make_dataset({"valid/labels/a.txt": "0 0.5 0.5 1.0021 0.5\n1 0.5 0.5 1.0021 0.5 0.5 1"})
    np.testing.assert_allclose(load_labels(data), [[0, 0.5, 0.5, 1, 0.5], [1, 0.75, 0.75, 0.5, 0.5]])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 is not one of the 2"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("0 320 240 50 50", "fractions"),
        ("0 nan 0.5 0.1 0.1", "fractions"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("cat 0.5 0.5 0.1 0.1", "numbers"),
        ("0 0.5 0.5 0.1", "4 values"),
        ("0 0.5 0.5 0.1 0.1 0.93", "6 values"),
        ("0 0.5 0.5 -0.01 0.1", "negative"),
    ],
)
def test_invalid_row_is_reported_with_file_and_line(make_dataset, line, cause):
    with pytest.raises(InputError, match=rf"a\.txt:3: .*{cause}"):
        load_labels(make_dataset({"valid/labels/a.txt": f"{BOX_ROW}\n\n{line}"}))


def test_labels_must_match_model_classes(make_dataset):
    with pytest.raises(InputError, match=r"a\.txt:1: class 1"):
        load_labels(make_dataset(), names=["cat"])
    with pytest.raises(InputError, match="'cat' is class 0 there, but class 1 in the model"):
        load_labels(make_dataset(), names=["dog", "cat"])


def test_split_without_label_files_reports_searched_paths(make_dataset):
    with pytest.raises(InputError, match=r"valid/labels/a\.txt and .*valid/images/a\.txt"):
        load_labels(make_dataset({"valid/labels/a.txt": None}))


def test_adjacent_label_file_is_used_and_missing_one_yields_background(make_dataset):
    dataset = load_dataset(
        make_dataset({"valid/labels/a.txt": None, "valid/images/a.txt": BOX_ROW, "valid/images/z/b.JPG": ""}), "val"
    )
    assert [len(sample.labels) for sample in dataset.samples] == [1, 0]
    assert "1 images have no label file" in dataset.notes[0]


@pytest.mark.parametrize(
    "lines",
    [
        "val: ../valid/images",
        "val: /content/datasets/pests-4/valid/images",
        r"val: C:\Users\me\pests\valid\images",
        "path: ../datasets/pests\nval: valid/images",
    ],
)
def test_foreign_paths_are_relocated_and_reported(make_dataset, lines):
    data = make_dataset({"data.yaml": f"{lines}\nnames: [cat, dog]"})
    dataset = load_dataset(data, "val")
    assert [sample.image for sample in dataset.samples] == [data.parent / "valid/images/a.jpg"]
    assert dataset.notes[0].endswith(f"using {data.parent / 'valid/images'}")


def test_missing_split_reports_searched_paths_without_fallback(make_dataset):
    with pytest.raises(InputError, match=r"Tried /data/test/images, .*set/test/images$"):
        load_dataset(make_dataset({"data.yaml": "val: /data/test/images\nnc: 2", "images/b.jpg": ""}), "val")


def test_split_concatenates_list_files_and_reports_missing_entry(make_dataset):
    files = {
        "lists/a.txt": "valid/images/a.jpg\r\n",
        "b.txt": "\ufeff./valid/images/a.jpg\n/elsewhere/valid/images/a.jpg",
    }
    data = make_dataset(files | {"data.yaml": "val: [lists/a.txt, b.txt]\nnc: 2"})
    assert len(load_dataset(data, "val").samples) == 3
    with pytest.raises(InputError, match=r"b\.txt:2: missing\.jpg was not found"):
        load_dataset(
            make_dataset({"b.txt": "valid/images/a.jpg\nmissing.jpg", "data.yaml": "val: b.txt\nnc: 2"}), "val"
        )


def test_class_names_stay_strings_and_download_key_is_ignored(make_dataset):
    config = "val: valid/images\ndownload: touch ran\nnames:\n  1: no\n  0: 007\n  2: 1.10\n  3: café\n"
    assert load_dataset(make_dataset({"data.yaml": config}), "val").names == ("007", "no", "1.10", "café")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (CONFIG + "nc: 3", "`nc:` is 3, but 2"),
        ("val: valid/images\nnames: {0: a, 2: b}", "no gaps"),
        ("val: valid/images", "`names:` must"),
        ("val:\nnames: [a, b]", "`val:` must"),
        ("val: [a\nnames: b", r"yaml:2: not valid YAML"),
        ("", "key: value"),
        ("names: [caf\xe9]".encode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_data_yaml_reports_cause(make_dataset, config, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(make_dataset({"data.yaml": config}), "val")


def make_coco_json(**changes):
    annotations = [
        {"image_id": 7, "category_id": 90, "bbox": [80, 30, 40, 40]},
        {"image_id": 7, "category_id": 3, "bbox": [0, 0, 200, 50], "iscrowd": 1},
    ]
    images = [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}]
    categories = [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations} | changes)


def test_coco_categories_with_gaps_are_mapped_from_the_file(make_dataset):
    data = make_dataset(
        {
            "annotations/instances_val.json": make_coco_json(),
            "val/a.jpg": "",
            "data.yaml": "val: annotations/instances_val.json",
        }
    )
    for source in (data, data.parent / "annotations/instances_val.json"):
        dataset = load_dataset(source, "val")
        assert (dataset.names, dataset.samples[0].image) == (("cat", "dog"), data.parent / "val/a.jpg")
        np.testing.assert_allclose(dataset.samples[0].labels, [[1, 0.5, 0.5, 0.2, 0.4]])
        np.testing.assert_allclose(dataset.samples[0].crowds, [[0, 0.5, 0.25, 1, 0.5]])
    assert load_labels(data, names=["dog", "bird", "cat"])[0, 0] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (make_coco_json()[:-9], "not COCO"),
        (make_coco_json(annotations=[{"image_id": 7, "category_id": 3, "bbox": [1, 2]}]), r"annotations\[0\].bbox"),
        (make_coco_json(annotations=[{"image_id": 8, "category_id": 3, "bbox": [1, 2, 3, 4]}]), "does not list"),
        (
            make_coco_json(categories=[{"id": 90, "name": "wolf"}, {"id": 3, "name": "cat"}]),
            "'wolf', which is not among",
        ),
    ],
)
def test_invalid_coco_annotations_report_cause(make_dataset, text, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(make_dataset({"valid/images/_annotations.coco.json": text}), "val")


@pytest.mark.parametrize(
    ("name", "split", "image_count"),
    [
        ("crops", "train", 300),
        ("crops", "val", 355),
        ("cornpest", "val", 233),
        ("coco128", "train", 128),
        ("coco500", "val", 500),
    ],
)
def test_real_datasets_load_unmodified(real, name, split, image_count):
    samples = load_dataset(real / name / "data.yaml", split).samples
    assert len(samples) == image_count < sum(len(sample.labels) for sample in samples)
