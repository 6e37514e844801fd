import numpy as np


def make_crowd(seed, count, classes, field):
    """Coarse values, so that scores and boxes tie."""
    random = np.random.default_rng(seed)
    columns = [random.integers(0, field, (count, 2)), random.integers(0, 30, (count, 2))]
    return np.hstack([*columns, random.integers(0, 9, (count, 1 + classes)) / 8]).astype(np.float32)


def make_overflow_rows(count):
    """So many candidates for one object, and below them all, in the first row, one for another."""
    rows = np.tile(np.array([50, 50, 20, 20, 1, 0, 0], np.float32), (count + 1, 1))
    rows[:, 6] = np.linspace(0.5, 0.9, count + 1)
    rows[0, :2] = 200
    return rows
