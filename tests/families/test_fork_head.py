import numpy as np
import pytest

from exporter.core.activations import sigmoid
from exporter.families.yolov5.fork_head import infer_fork_head
from exporter.families.yolov5.head import Yolov5Head
from exporter.model.rebuild import UnsupportedModelError

HEAD, SIZE = Yolov5Head((8, 32), (((10, 13), (33, 23)), ((116, 90), (156.5, 198))), 3), (64, 96)
LEVELS = [np.random.default_rng(0).standard_normal((2, *grid, 8), np.float32) for grid in HEAD.get_grid_sizes(SIZE)]
LOGITS = np.vstack([level.reshape(-1, 8) for level in LEVELS])
ROWS = HEAD.decode_maps([level.transpose(0, 3, 1, 2).reshape(16, *level.shape[1:3]) for level in LEVELS])


def test_strides_and_anchors_are_measured():
    head, kept_columns = infer_fork_head(ROWS, LEVELS, None, SIZE, 3)
    assert (head.strides, head.num_classes, kept_columns) == ((8, 32), 3, list(range(8)))
    np.testing.assert_allclose(head.anchors, HEAD.anchors, rtol=1e-6)


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        (slice(0, 2), ROWS[:, :2] + 4),
        (slice(2, 4), ROWS[:, 2:4] / (2 * sigmoid(LOGITS[:, 2:4])) ** 2 * np.exp(LOGITS[:, 2:4])),
        (slice(5, 8), ROWS[:, 5:] * ROWS[:, 4:5]),
    ],
    ids=["shifted centers", "exponential sizes", "scores times objectness"],
)
def test_different_decode_is_rejected(columns, values):
    rows = ROWS.copy()
    rows[:, columns] = values
    with pytest.raises(UnsupportedModelError, match="would give wrong boxes"):
        infer_fork_head(rows, LEVELS, None, SIZE, 3)


@pytest.mark.parametrize("class_count", [1, 2])
def test_extra_columns_other_than_landmarks_are_rejected(class_count):
    with pytest.raises(UnsupportedModelError, match=f"8 outputs per anchor for {class_count} classes"):
        infer_fork_head(ROWS, LEVELS, None, SIZE, class_count)
