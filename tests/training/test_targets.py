import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exporter.families.yolov5.architectures import ARCHITECTURES
from exporter.families.yolov5.head import Yolov5Head
from exporter.training.targets import build_targets, compute_anchor_ratios, encode, output_rows

STOCK_HEAD = ARCHITECTURES["yolov5n"].create_head(80)


@pytest.mark.parametrize("case_index", range(9))
def test_assigned_slots_match_upstream_in_order(real, case_index):
    case = json.loads((real / "golden/targets.json").read_text())[case_index]
    head = Yolov5Head(case["strides"], case["anchors_px"], 80)
    levels = build_targets(torch.tensor(case["labels"]).view(-1, 6), head, case["input_hw"], case["anchor_t"])
    for level, expected in zip(levels, case["levels"], strict=True):
        actual = [level.image, level.anchor, level.gj, level.gi, level.class_id]
        assert [values.tolist() for values in actual] == [
            expected[key] for key in ("image", "anchor", "gj", "gi", "cls")
        ]
        np.testing.assert_allclose(level.box, np.reshape(expected["tbox"], (-1, 4)), atol=1e-4)


def test_worked_example_has_six_slots_at_stride_16():
    labels = torch.tensor([[0, 0, 0.55510, 0.47639, 0.33808, 0.09116], [1, 0, 0.56098, 0.48167, 0.74626, 0.32569]])
    ratios = compute_anchor_ratios(labels[:, 4:] * 640, torch.tensor(STOCK_HEAD.anchors[1]))
    np.testing.assert_allclose(ratios.T, [[7.21, 3.49, 3.67], [15.92, 7.70, 8.10]], atol=0.005)
    fine, middle, coarse = build_targets(labels, STOCK_HEAD, (640, 640))
    assert (len(fine), len(coarse), middle.anchor.tolist()) == (0, 12, [1, 2, 1, 2, 1, 2])
    assert (middle.gi.tolist(), middle.gj.tolist()) == ([22, 22, 21, 21, 22, 22], [19, 19, 19, 19, 18, 18])
    offsets = [(0.204, 0.056), (1.204, 0.056), (0.204, 1.056)]
    np.testing.assert_allclose(middle.box[::2], [(*offset, 13.523, 3.646) for offset in offsets], atol=1e-3)


def test_worked_example_has_57960_rows_at_736_by_1280():
    assert STOCK_HEAD.get_grid_sizes((736, 1280)) == [(92, 160), (46, 80), (23, 40)]
    last_cell_label = torch.tensor([[0, 0, 0.999, 0.999, 0.9, 0.9]])
    rows = output_rows(build_targets(last_cell_label, STOCK_HEAD, (736, 1280)), STOCK_HEAD, (736, 1280))
    assert torch.cat(rows).tolist() == [57_960 - 1]


ANCHOR_SIDES = st.floats(2, 500)
COORDINATES = st.one_of(st.floats(0, 1), st.integers(0, 16).map(lambda n: n / 16))


@given(
    anchors=st.lists(st.tuples(ANCHOR_SIDES, ANCHOR_SIDES), min_size=1, max_size=4),
    strides=st.lists(st.sampled_from([4, 8, 16, 32, 64]), min_size=1, max_size=4, unique=True),
    cells=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    center=st.tuples(COORDINATES, COORDINATES),
    factors=st.tuples(st.floats(0.26, 3.99), st.floats(0.26, 3.99)),
)
def test_assign_encode_decode_round_trip_recovers_label(anchors, strides, cells, center, factors):
    head, size = Yolov5Head(tuple(strides), (tuple(anchors),) * len(strides), 1), (cells[0] * 64, cells[1] * 64)
    pixels = np.array([*(np.array(center) * size[::-1]), *(np.array(anchors[0]) * factors)])
    levels = build_targets(torch.tensor([[0, 0, *(pixels / (size[::-1] * 2))]]).float(), head, size)
    for index, level in enumerate(levels):
        assert len(level)
        slots = np.array([[index] * len(level), level.anchor.tolist(), level.gj.tolist(), level.gi.tolist()])
        assert np.abs(head.decode(encode(level).numpy(), slots) - pixels).max() < 0.01


def test_size_outside_decode_range_encodes_as_nan():
    (level,) = build_targets(
        torch.tensor([[0, 0, 0.5, 0.5, 0.5, 0.1]]), Yolov5Head((8,), (((10, 10),),), 1), (96, 96), 6
    )
    assert encode(level).isnan().any(dim=0).tolist() == [False, False, True, False]
