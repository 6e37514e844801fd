import errno
import os
from pathlib import Path

import pytest

from exporter.errors import ExporterError, InputError
from exporter.system.atomic_write import check_writable, create_run_directory, write_atomically
from tests.support.checks import read_directory


def fail_on_call(number, error, function):
    calls = iter(range(1, 100))

    def raise_error(*arguments):
        if next(calls) == number:
            raise error
        return function(*arguments)

    return raise_error


@pytest.mark.parametrize(
    ("error", "seen"),
    [(OSError(errno.ENOSPC, "No space left on device"), ExporterError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
@pytest.mark.parametrize("directory", [".", "new/deeper"])
def test_failure_on_the_second_file_changes_nothing(tmp_path, monkeypatch, error, seen, directory):
    write_atomically(tmp_path, {"a": b"old", "b": b"old"})
    monkeypatch.setattr(os, "fsync", fail_on_call(2, error, os.fsync))
    with pytest.raises(seen):
        write_atomically(tmp_path / directory, {"a": b"new", "c/d/e": b"new", "c/f/g": b"new", "b": b"new"})
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]  # noqa: PTH208
    assert set(read_directory(tmp_path).values()) == {b"old"}


def test_ctrl_c_between_renames_completes_the_set(tmp_path, monkeypatch):
    write_atomically(tmp_path, {"a": b"old", "b": b"old"})
    monkeypatch.setattr(Path, "replace", fail_on_call(2, KeyboardInterrupt(), Path.replace))
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path, {"a": b"new", "b": b"new"})
    assert read_directory(tmp_path) == {Path("a"): b"new", Path("b"): b"new"}


def test_conflicting_file_is_named(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="out is a file"):
        check_writable(tmp_path / "out" / "deeper")


def test_files_are_written_to_subdirectories_unless_a_file_conflicts(tmp_path):
    write_atomically(tmp_path, {"a/b/c": b"old", "d": b"old"})
    with pytest.raises(InputError, match="d is a file"):
        write_atomically(tmp_path, {"a/b/c": b"new", "d/e": b"new"})
    assert read_directory(tmp_path) == {Path("a/b/c"): b"old", Path("d"): b"old"}


def test_concurrent_runs_get_separate_directories_and_empty_ones_are_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with create_run_directory("detect", None) as first, create_run_directory("detect", None) as second:
        (second / "a.txt").touch()
    assert (first.name, second.name) == ("exp", "exp2")
    assert list(first.parent.iterdir()) == [second]
