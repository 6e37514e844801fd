import os

from calib.recipe import Recipe
from exporter.export.int8.cache import cache_recipes
from exporter.system.cache import get_cache_directory


def test_least_recently_used_calibration_is_evicted():
    def is_kept(setting):
        for directory in get_cache_directory().glob("int8/*"):  # mtime may be too coarse to order two runs
            os.utime(directory, (0, directory.stat().st_mtime - 10))
        return next(cache_recipes(iter([Recipe({}, {}, {}, {}, {})]), [], setting))[1]

    assert not any(is_kept(setting) for setting in range(8))
    assert [is_kept(setting) for setting in (0, 8, 0, 1)] == [True, False, True, False]
