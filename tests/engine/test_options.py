import pytest

from exporter.core.manifest import Profile
from exporter.engine.options import EngineOptions
from exporter.errors import InputError


def profile(free=True, **shapes):
    return EngineOptions(**shapes).resolve_profile((1, 640, 640), 32, free_batch=free, free_size=free)


def test_default_shapes_extend_to_contain_explicit_shapes():
    assert profile(max_shape=(2, 320, 1280)) == Profile((1, 32, 32), (1, 320, 640), (2, 320, 1280))
    assert profile(opt_shape=(16, 960, 960)) == Profile((1, 32, 32), (16, 960, 960), (16, 960, 960))
    assert profile(min_shape=(2, 64, 960)) == Profile((2, 64, 960), (2, 640, 960), (8, 640, 960))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"free": False, "max_shape": (4, 640, 640)}, "--dynamic"),
        ({"max_shape": (1, 720, 1280)}, "multiples of 32"),
        ({"min_shape": (4, 64, 64), "max_shape": (2, 640, 640)}, "must not shrink"),
    ],
)
def test_impossible_shapes_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        profile(**settings)
