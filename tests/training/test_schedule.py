from dataclasses import astuple

import pytest

from exporter.training.schedule import get_schedule_state
from exporter.training.settings import Settings


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (0, (0, 0.1, 0.8, 1)),
        (150, (0.0049505, 0.0549505, 0.8685, 2)),
        (5000, (0.00505, 0.00505, 0.937, 4)),
        (9999, (0.000199, 0.000199, 0.937, 4)),
    ],
)
def test_default_schedule_values(step, expected):
    assert astuple(get_schedule_state(step, 100, Settings())) == pytest.approx((*expected, step // 100 / 99))


def test_warmup_lasts_at_least_100_steps():
    assert get_schedule_state(50, 2, Settings()).momentum == pytest.approx(0.8685)
