import numpy as np
import pytest
import torch
from faster_coco_eval.core import mask as coco
from hypothesis import given
from hypothesis import strategies as st

from exporter.core.letterbox import Letterbox
from exporter.core.masks import Mask, crop_masks

CANVAS = (64, 96)
BOXES = np.array([[10.5, 7, 50, 41], [-9, -9, 200, 200], [80, 0, 96, 64], [33, 33, 34, 34], [5, 5, 5, 5]], np.float32)


def made_up(source):
    random = np.random.default_rng(0)
    prototypes, coefficients = (random.standard_normal(shape, np.float32) for shape in ((4, 16, 24), (len(BOXES), 4)))
    masks = crop_masks(
        coefficients, BOXES, lambda window: prototypes[:, window[0], window[1]], 4, Letterbox.from_sizes(source, CANVAS)
    )
    rows, columns = 4 * np.indices((16, 24))
    x1, y1, x2, y2 = BOXES.T[..., None, None]
    inside = (columns >= x1) & (columns < x2) & (rows >= y1) & (rows < y2)
    return masks, torch.from_numpy(np.tensordot(coefficients, prototypes, 1)).sigmoid() * torch.from_numpy(inside)


@pytest.mark.parametrize(("source", "scale", "top"), [((64, 96), 4, 0), ((40, 96), 4, 12), ((120, 288), 12, 36)])
def test_mask_is_cut_to_its_box_then_upsampled_to_the_source(source, scale, top):
    masks, soft = made_up(source)
    expected = torch.nn.functional.interpolate(soft[None], scale_factor=scale, mode="bilinear")[0].numpy()
    expected = expected[:, top : top + source[0]]
    clear = np.abs(expected - 0.5) > 1e-4
    assert (np.array([mask.array() for mask in masks]) == (expected > 0.5))[clear].all()
    assert [mask.array().any() for mask in masks] == [True, True, True, False, False]


def test_prototypes_are_read_only_inside_the_boxes():
    overrides, placement = [], Letterbox.from_sizes(CANVAS, CANVAS)

    def prototypes(window):
        overrides.append(window)
        return np.ones((1, 16, 24), np.float32)[:, window[0], window[1]]

    assert crop_masks(np.ones((0, 1), np.float32), BOXES[:0], prototypes, 4, placement) == ()
    crop_masks(np.ones((1, 1), np.float32), BOXES[:1], prototypes, 4, placement)
    assert overrides == [(slice(2, 11), slice(3, 13))]


def exactly(bits):
    return Mask(bits.astype(np.float32), (0, 0), 1, Letterbox.from_sizes(bits.shape, bits.shape))


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([0, 0.002, 0.5, 0.998, 1]))
def test_rle_matches_coco_encoding(height, width, share):
    bits = np.random.default_rng(0).random((height, width)) < share
    expected = coco.encode(np.asfortranarray(bits, np.uint8))
    assert exactly(bits).rle() == {"size": [height, width], "counts": expected["counts"].decode()}


def test_rle_offsets_the_mask_in_the_full_image():
    for mask in made_up((120, 288))[0]:
        assert np.array_equal(coco.decode(mask.rle()), mask.array())


def test_polygons_outline_each_part_the_largest_first():
    bits = np.zeros((20, 30), bool)
    bits[1:4, 2:5] = bits[8:18, 10:25] = bits[0, 29] = True
    corners = [sorted(map(tuple, item.tolist())) for item in exactly(bits).polygons()]
    assert corners == [[(10, 8), (10, 17), (24, 8), (24, 17)], [(2, 1), (2, 3), (4, 1), (4, 3)]]
