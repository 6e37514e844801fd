import os
from pathlib import Path

import pytest

from exporter.data.class_directories import load_class_directories
from exporter.data.dataset import load_dataset
from exporter.errors import InputError
from exporter.parity.images import load_images
from tests.support.datasets import BOX_ROW, encode_coco, encode_image, write_files

DATASET = {"data.yaml": "val: images\nnc: 2", "images/a.png": encode_image(), "labels/a.txt": BOX_ROW}
HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
UNPRIVILEGED_USER_ID = 65534


def list_image_paths(data, split="val"):
    return [sample.image.resolve() for sample in load_dataset(data, split).samples]


@pytest.mark.parametrize(
    "train", ["train.txt", "foreign.txt", "images", "train.json", "unlabeled.json", "[missing, incomplete.txt]"]
)
@pytest.mark.parametrize("val", ["val.txt", "val.json"])
def test_foreign_val_paths_do_not_resolve_to_train_images(tmp_path, train, val):
    files = {
        "data.yaml": f"train: {train}\nval: {val}\nnames: [cat, dog]",
        "train.txt": "./images/a.png",
        "foreign.txt": "/mnt/set/train/images/a.png",
        "incomplete.txt": "missing.png\nimages/a.png",
        "train.json": encode_coco(),
        "unlabeled.json": encode_coco(bbox=None),
        "val.txt": "/mnt/set/val/images/a.png",
        "val.json": encode_coco(["/mnt/set/val/images/a.png"]),
    }
    with pytest.raises(InputError, match=rf"{val}: /mnt/set/val/images/a\.png does not exist, .* the train split's"):
        load_dataset(write_files(tmp_path, DATASET | files), "val")


def test_foreign_train_directory_does_not_resolve_to_val_images(tmp_path):
    files = {"data.yaml": "train: /mnt/train/jpg\nval: jpg\nnc: 2", "jpg/a.png": "", "jpg/a.txt": BOX_ROW}
    with pytest.raises(InputError, match="the val split's"):
        load_dataset(write_files(tmp_path, files), "train")


def test_two_foreign_paths_do_not_resolve_to_one_image(tmp_path):
    files = {"data.yaml": "val: val.txt\nnc: 2", "val.txt": "/day/images/a.png\n/night/images/a.png"}
    with pytest.raises(InputError, match=r"/day/images/a\.png does not exist, .*/night/images/a\.png"):
        load_dataset(write_files(tmp_path, DATASET | files), "val")


@pytest.mark.parametrize("val", ["images", "val.txt"])
def test_splits_may_overlap_if_their_declared_paths_match(tmp_path, val):
    config = f"path: /mnt/{tmp_path.name}\ntrain: images\nval: {val}\nnc: 2"
    data = write_files(tmp_path, DATASET | {"data.yaml": config, "val.txt": "./images/a.png"})
    assert list_image_paths(data) == list_image_paths(data, "train") == [tmp_path / "images/a.png"]


def test_longest_suffix_takes_precedence_over_list_directory(tmp_path):
    files = {"data.yaml": "val: images/val.txt\nnc: 2", "images/val.txt": "/mnt/val/a.png"}
    data = write_files(tmp_path, DATASET | files | {"val/a.png": "", "val/a.txt": BOX_ROW})
    assert list_image_paths(data) == [tmp_path / "val/a.png"]
    assert load_dataset(data, "val").notes == [f"val: /mnt/val/a.png does not exist; using {tmp_path}/val/a.png"]


@pytest.mark.parametrize("working_directory", ["repo", "."])
@pytest.mark.parametrize(
    "config", ["path: ../datasets/s\nval: images", "path: ../datasets/s\nval: val.txt", "val: ../datasets/s/images"]
)
def test_paths_resolve_against_upstream_repository_root(tmp_path, monkeypatch, config, working_directory):
    write_files(tmp_path / "datasets/s", DATASET | {"val.txt": "../datasets/s/images/a.png"})
    data = write_files(tmp_path / "repo/data", {"s.yaml": f"{config}\nnc: 2", "images/bus.jpg": ""})
    monkeypatch.chdir(tmp_path / working_directory)
    assert list_image_paths(data.relative_to(Path.cwd())) == [tmp_path / "datasets/s/images/a.png"]


def test_roboflow_path_does_not_resolve_to_a_sibling_dataset(tmp_path):
    for directory in ("valid", "set/valid"):
        write_files(tmp_path / directory, DATASET)
    with pytest.raises(InputError, match="is ambiguous"):
        load_dataset(write_files(tmp_path, {"set/data.yaml": "val: ../valid/images\nnc: 2"}), "val")


def test_labeled_gif_is_loaded_and_sidecar_files_are_not(tmp_path):
    files = {"images/b.gif": encode_image("GIF"), "labels/b.TXT": BOX_ROW, "images/a.heic": "", "images/b.xml": ""}
    samples = load_dataset(write_files(tmp_path, DATASET | files), "val").samples
    assert [(sample.image.name, len(sample.labels)) for sample in samples] == [("a.png", 1), ("b.gif", 1)]


def test_unlabeled_heic_is_counted(tmp_path):
    dataset = load_dataset(write_files(tmp_path, DATASET | {"images/b.heic": HEIC_HEADER}), "val")
    assert dataset.notes == [f"val: skipped 1 unlabeled images of other formats, such as {tmp_path}/images/b.heic"]


def test_gate_counts_unsupported_files_in_a_source_directory(tmp_path):
    write_files(tmp_path, {"a.png": "", "b.heic": HEIC_HEADER})
    _, notes = load_images(None, "val", tmp_path, None, (64, 64))
    assert notes == [f"Skipped 1 files of unsupported formats, such as {tmp_path}/b.heic"]


def test_labeled_heic_is_rejected(tmp_path):
    data = write_files(tmp_path, DATASET | {"images/b.HEIC": HEIC_HEADER, "labels/b.txt": BOX_ROW})
    with pytest.raises(InputError, match=r"b\.HEIC: it is labeled, but its format cannot be decoded"):
        load_dataset(data, "val")
    write_files(tmp_path, {"val/cat/a.png": "", "val/cat/b.heic": HEIC_HEADER})
    with pytest.raises(InputError, match=r"b\.heic: it is labeled"):
        load_class_directories(tmp_path, "val", ["cat"])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_unreadable_subdirectory_is_rejected(tmp_path, monkeypatch, mode):
    write_files(tmp_path, DATASET | {"images/private/day/b.png": ""})
    tmp_path.chmod(0o755)
    (tmp_path / "images/private").chmod(mode)
    monkeypatch.chdir(tmp_path)
    user_id = os.geteuid()
    os.seteuid(user_id or UNPRIVILEGED_USER_ID)  # permissions do not apply to root
    try:
        with pytest.raises(InputError, match=r"images/private.*: Permission denied"):
            load_dataset("data.yaml", "val")
    finally:
        os.seteuid(user_id)
        (tmp_path / "images/private").chmod(0o755)


@pytest.mark.parametrize("link", ["images/day", "labels/b.txt", "labels/night"])
def test_broken_symlink_is_rejected(tmp_path, link):
    data = write_files(tmp_path, DATASET | {"images/b.png": "", "images/night/c.png": ""})
    (tmp_path / link).symlink_to("/unmounted/volume")
    with pytest.raises(InputError, match=link):
        load_dataset(data, "val")


def test_symlink_cycle_does_not_repeat_images(tmp_path):
    data = write_files(tmp_path, DATASET)
    (tmp_path / "images/self").symlink_to(".")
    assert len(load_dataset(data, "val").samples) == 1
