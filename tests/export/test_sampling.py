import pytest

from exporter.export.sampling import sample_evenly


@pytest.mark.parametrize(
    ("count", "most", "picks"),
    [(0, 4, []), (3, 4, [0, 1, 2]), (5, 4, [0, 1, 2, 4]), (128, 6, [0, 25, 50, 76, 101, 127])],
)
def test_sample_evenly_includes_first_and_last(count, most, picks):
    assert sample_evenly(range(count), most) == picks
