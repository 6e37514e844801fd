from pathlib import Path

import pytest

from exporter.data.dataset import load_dataset
from exporter.data.text import read_text
from exporter.data.yaml_file import read_yaml
from exporter.errors import InputError
from exporter.training.settings import read_hyperparameters
from tests.support.datasets import BOX_ROW, write_files


def make_nested_aliases(depth):
    """Return a flow sequence that expands to more than 2**depth values."""
    return "[&a0 [x, x], " + ", ".join(f"&a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, depth)) + "]"


@pytest.mark.parametrize("read_settings", [read_hyperparameters, lambda path: load_dataset(path, "val")])
def test_nested_aliases_are_rejected(tmp_path, read_settings):
    with pytest.raises(InputError, match=r"a\.yaml: `lr0:` must be smaller: with its aliases expanded"):
        read_settings(write_files(tmp_path, {"a.yaml": f"lr0: {make_nested_aliases(22)}"}))


def test_ordinary_aliases_are_expanded_and_recursive_ones_are_rejected(tmp_path):
    assert read_yaml(write_files(tmp_path, {"a.yaml": "train: &a [x]\nval: *a"})) == {"train": ["x"], "val": ["x"]}
    with pytest.raises(InputError, match="an alias contains itself"):
        read_yaml(write_files(tmp_path, {"a.yaml": "val: &a [*a]"}))


def test_yaml_node_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("exporter.data.yaml_file._MAX_NODES", 100)
    with pytest.raises(InputError, match="more than 100 values"):
        read_yaml(write_files(tmp_path, {"a.yaml": f"val: [{'a, ' * 100}]"}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"data.yaml": f"nc: 2\nval: [{'a.png, ' * 1001}]"}, "1,001 entries, and the limit is 1,000"),
        ({"val.txt": "\n" * 3_000_001}, "3,000,001 lines"),
        ({"val.txt": "a/" * 3000}, "at most 4096 characters"),
        ({"a.txt": "0" + " 0" * 2_200_000}, r"a\.txt:1: the row has 4,400,001 characters"),
    ],
)
def test_dataset_inputs_are_limited(tmp_path, files, cause):
    dataset = {"data.yaml": "nc: 2\nval: val.txt", "val.txt": "a.png", "a.png": "", "a.txt": BOX_ROW}
    with pytest.raises(InputError, match=cause):
        load_dataset(write_files(tmp_path, dataset | files), "val")


@pytest.mark.skipif(not Path("/dev/zero").exists(), reason="needs /dev/zero")
def test_unbounded_stream_is_limited():
    with pytest.raises(InputError, match="more than 1,000 bytes"):
        read_text(Path("/dev/zero"), 1000)
