"""Corrupt and oversized label files, settings and images either parse correctly or raise InputError."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.data.dataset import load_dataset
from exporter.data.labels import MAX_LABELS, read_objects, to_labels
from exporter.errors import InputError
from tests.support.checks import run_command

TOKENS = st.sampled_from(
    ["0", "1", "2", "3", "0.5", "0.25", "1.0021", "-0", "1e-9", "1e999", "nan", "0,5", "٣", "#", "\0"]
)
ROWS = st.lists(st.lists(TOKENS, max_size=9).map(" ".join), max_size=4).map("\n".join).map(str.encode)
VALID_LABELS = b"0 0.5 0.5 0.2 0.4\n2 0.1 0.1 0.9 0.1 0.5 0.8\n"
CORRUPTED_LABELS = st.builds(
    lambda index, replacement: VALID_LABELS[:index] + replacement + VALID_LABELS[index + 1 :],
    st.integers(0, len(VALID_LABELS)),
    st.binary(max_size=2),
)


@pytest.fixture(scope="module")
def label_file(tmp_path_factory):
    return tmp_path_factory.mktemp("labels") / "a.txt"


@given(ROWS | CORRUPTED_LABELS | st.binary())
def test_label_file_yields_valid_labels_or_error_with_path(label_file, content):
    label_file.write_bytes(content)
    try:
        labels = to_labels(read_objects(label_file, 3))
    except InputError as error:
        assert str(error).startswith(f"{label_file}:")
    else:
        assert set(labels[:, 0]) <= {0, 1, 2}
        assert ((labels[:, 1:] >= 0) & (labels[:, 1:] <= 1)).all()


@given(
    st.lists(st.tuples(st.integers(0, 2), *[st.integers(30, 60)] * 4), unique=True),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    st.sampled_from([" ", "\t", "  ", "\xa0"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["{}", "{:.6f}", "{:e}"]),
)
def test_labels_are_independent_of_text_formatting(label_file, rows, line_ending, separator, encoding, number_format):
    expected = np.array(rows).reshape(-1, 5) / [1, 100, 100, 100, 100]
    label_file.write_bytes(
        line_ending.join(separator.join(map(number_format.format, row)) for row in expected.tolist()).encode(encoding)
    )
    np.testing.assert_allclose(to_labels(read_objects(label_file, 3)), expected, atol=1e-6)


def test_label_count_and_file_size_are_limited(label_file):
    label_file.write_text("0 0.5 0.5 0.1 0.1\n" * (MAX_LABELS + 1))
    with pytest.raises(InputError, match="more than 100,000 labels"):
        read_objects(label_file, 1)
    with label_file.open("wb") as sparse_file:
        sparse_file.truncate(1 << 40)
    with pytest.raises(InputError, match="the limit for such a file is 67,108,864"):
        read_objects(label_file, 1)
    label_file.unlink()


NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "val: a\nnc: 99999999999", "at most 100,000"),
        ("a.yaml", NESTED_ALIASES + "val: a\nnc: *a59", "`nc:` must be"),
        ("a.yaml", NESTED_ALIASES + "val: a\nnc: 1\npath: *a59", "`path:` must"),
        ("a.yaml", "val:\n" + "- " * 2000, "nested"),
        ("a.yaml", "nc: 1\nval: " + "a" * 5000, "was not found"),
        ("a.yaml", "nc: 1\nval: ~nobody-at-all/a", "was not found"),
        ("a.json", '{"x":' + "[" * 100_000, "not COCO"),
    ],
    ids=range(7),
)
def test_oversized_or_unresolvable_settings_are_rejected(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path / name, "val")


def test_no_break_space_is_reported_with_line_number(tmp_path):
    (tmp_path / "a.yaml").write_text("train: a\nval:\xa0b\nnc: 1\n", encoding="utf-8")
    with pytest.raises(InputError, match="Line 2 has a no-break space"):
        load_dataset(tmp_path / "a.yaml", "val")


def test_image_above_pixel_limit_is_rejected_from_header(onnx_file, images):
    data = (images / "0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    (images / "0.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    process = run_command("yolo-run", onnx_file, "--source", images, "--nosave")
    assert (process.returncode, "8 of 9" in process.stdout) == (1, True)
    assert "0.png: too large; the limit is 268,435,456 pixels" in process.stderr
