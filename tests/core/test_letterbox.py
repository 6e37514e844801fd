import numpy as np
import pytest

from exporter.core.letterbox import Letterbox, round_size, to_tensor


def test_box_round_trips_through_a_large_wide_letterbox():
    letterbox = Letterbox.from_sizes((1571, 3775), (1280, 1280))
    assert (letterbox.resized, letterbox.offset) == ((533, 1280), (373, 0))
    box = np.array([[100.25, 200.5, 3700.75, 1500.125]])
    on_canvas = box * 1280 / 3775 + [0, 373, 0, 373]
    np.testing.assert_allclose(letterbox.to_source(on_canvas.astype(np.float32)), box, atol=0.01)


def test_box_that_overhangs_is_clipped_and_kept():
    restored = Letterbox.from_sizes((480, 640), (640, 640)).to_source(np.array([[-3, 100, 50, 700]], np.float32))
    assert restored.tolist() == [[0, 20, 50, 480]]


def test_tensor_is_rgb_on_grey_with_the_odd_pixel_at_the_bottom():
    (tensor,) = to_tensor([np.full((5, 8, 3), (255, 51, 0), np.uint8)], (8, 8))
    grey = [114] * 3
    assert np.rint(tensor[:, :, 0].T * 255).tolist() == [grey, *[[0, 51, 255]] * 5, grey, grey]


def test_extreme_aspect_ratio_keeps_one_pixel():
    assert Letterbox.from_sizes((1, 5000), (64, 64)).resized == (1, 64)


@pytest.mark.parametrize(("size", "rounded"), [((720, 1280), (736, 1280)), (640, (640, 640)), (1, (32, 32))])
def test_sizes_round_up(size, rounded):
    assert round_size(size, 32) == rounded
