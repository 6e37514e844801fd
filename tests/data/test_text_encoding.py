import pytest

from exporter.data.dataset import load_dataset
from exporter.errors import InputError
from tests.support.datasets import BOX_ROW, encode_coco, encode_image, write_files

TEXT_FILES = {
    "data.yaml": "val: [val.txt, val.json]\r\nnames: [cat, dog]\r\n",
    "val.txt": "a.png\r\n",
    "val.json": encode_coco(),
    "a.txt": BOX_ROW,
}


def write_encoded_dataset(directory, name, encoding):
    return write_files(directory, TEXT_FILES | {"a.png": encode_image(), name: TEXT_FILES[name].encode(encoding)})


@pytest.mark.parametrize("name", TEXT_FILES)
def test_utf_8_with_bom_is_accepted(tmp_path, name):
    dataset = load_dataset(write_encoded_dataset(tmp_path, name, "utf-8-sig"), "val")
    assert [len(sample.labels) for sample in dataset.samples] == [1, 1]


@pytest.mark.parametrize("name", TEXT_FILES)
@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "invalid start byte"), ("utf-16-le", "NUL bytes")])
def test_other_encoding_is_rejected_with_file_and_cause(tmp_path, name, encoding, cause):
    with pytest.raises(InputError, match=rf"{name}: not UTF-8 text \(.*{cause}"):
        load_dataset(write_encoded_dataset(tmp_path, name, encoding), "val")


def test_control_character_in_yaml_is_a_syntax_error(tmp_path):
    with pytest.raises(InputError, match=r"a\.yaml: not valid YAML \(special characters"):
        load_dataset(write_files(tmp_path, {"a.yaml": "val: \x01"}), "val")
