"""An unusable home directory or a corrupt entry costs only the cache."""

from pathlib import Path

import pytest

from exporter.demo import WEIGHTS
from exporter.engine.builders import Builder
from exporter.engine.timing_cache import TimingCache
from exporter.export import Int8, export
from exporter.parity.job import check_parity
from exporter.system.cache import Cache, get_cache_directory


@pytest.fixture(params=["absent", "a file", "forbidden"])
def unusable_home(request, monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_CACHE_HOME")
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    if request.param == "a file":
        home.touch()
    elif request.param == "absent":  # a user ID with no passwd entry
        monkeypatch.delenv("HOME")
        monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    else:  # permission bits do not restrict root

        def forbid(method):
            def call(path, *arguments, **options):
                if path.is_relative_to(home):
                    raise PermissionError(13, "Permission denied")
                return method(path, *arguments, **options)

            return call

        for name in ("stat", "open", "mkdir"):
            monkeypatch.setattr(Path, name, forbid(getattr(Path, name)))


def test_entry_is_read_back_under_its_key_alone():
    Cache("kind", 1).write_entry("entry", b"data")
    assert [Cache("kind", key).read_entry("entry") for key in (1, 2)] == [b"data", None]


def test_every_corrupt_byte_and_truncation_is_a_miss():
    cache = Cache("kind")
    cache.write_entry("entry", b"data")
    (path,) = get_cache_directory().rglob("entry")
    stored = path.read_bytes()
    for index in range(len(stored)):
        for corrupt in (stored[:index], stored[:index] + bytes([stored[index] ^ 1]) + stored[index + 1 :]):
            path.write_bytes(corrupt)
            assert cache.read_entry("entry") is None


def test_gate_and_the_timing_cache_work_without_a_home(unusable_home, demo_onnx, shapes):
    assert check_parity(WEIGHTS, demo_onnx, source=sorted(shapes.parent.glob("images/val/*"))[:2]).passed
    timings = TimingCache(Builder("tensorrt", "10.9", None), None)
    timings.save_timings(b"timings")
    assert timings.load_timings() is None


@pytest.mark.slow
@pytest.mark.parametrize("unusable_home", ["absent"], indirect=True)
def test_int8_calibration_works_without_a_home(unusable_home, shapes, tmp_path):
    report = export(WEIGHTS, int8=Int8(data=shapes), include=["onnx"], output_dir=tmp_path / "out")
    assert report.manifest.precision == "int8"
