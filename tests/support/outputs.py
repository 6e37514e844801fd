"""Helpers for the tests of which existing files a command replaces."""

from pathlib import Path

import pytest

from exporter.errors import InputError
from tests.support.checks import read_directory

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED_OUTPUTS = FIXTURES / "outputs-0.1.0"
"""Written by release 0.1.0. The bundles are those of manifest-1/tiny.onnx. Binary files and images are left out."""


def assert_refused(function, directory, file_name):
    """Assert that calling `function` raises an error that names `file_name`, and changes nothing in `directory`."""
    before = read_directory(directory)
    with pytest.raises(InputError, match="--overwrite") as error:
        function()
    assert file_name in str(error.value)
    assert read_directory(directory) == before


def list_names(directory):
    """List the relative paths of the files that are not hidden."""
    return sorted(path.as_posix() for path in read_directory(directory) if not path.name.startswith("."))


def replace_bytes(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def append_text(path, text="# edited\n"):
    path.write_bytes(path.read_bytes() + text.encode())


def get_mode(path):
    return path.stat().st_mode & 0o777
