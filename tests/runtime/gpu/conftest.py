from functools import cache

import pytest

from exporter.export import EngineOptions, export


@pytest.fixture(scope="session")
def exported(weights, tmp_path_factory):
    """The report of an export with these settings, made once. Engines share their kernel timings."""
    timings = tmp_path_factory.mktemp("timings") / "cache"

    @cache
    def make(include="onnx", nms_plugin=False, **settings):
        options = EngineOptions(nms_plugin=nms_plugin, timing_cache=timings)
        return export(weights, include=[include], output_dir=tmp_path_factory.mktemp("gpu"), engine=options, **settings)

    return make
