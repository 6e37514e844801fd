import pytest

from exporter.engine.builders import Builder
from exporter.engine.timing_cache import TimingCache
from exporter.errors import InputError
from exporter.system.gpu import Gpu


def cache(path=None, version="10.9", gpu="A10"):
    return TimingCache(Builder("tensorrt", version, Gpu(0, gpu, 86)), path)


@pytest.mark.parametrize("named", [False, True])
def test_timing_cache_is_keyed_by_tensorrt_version_and_gpu(tmp_path, named):
    path = tmp_path / "timings" if named else None
    assert cache(path).load_timings() is None
    cache(path).save_timings(b"some\ntimings")
    assert cache(path).load_timings() == b"some\ntimings"
    assert cache(path, version="11.0").load_timings() is None
    assert cache(path, gpu="L4").load_timings() is None


def test_damaged_cache_is_not_used():
    cache().save_timings(b"timings")
    cache().path.write_bytes(cache().path.read_bytes()[:-1])
    assert cache().load_timings() is None


def test_foreign_file_is_not_used_as_a_timing_cache(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        cache(tmp_path / "notes").load_timings()
