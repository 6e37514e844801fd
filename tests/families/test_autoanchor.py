import torch

from exporter.families.yolov5.architectures import ARCHITECTURES
from exporter.families.yolov5.autoanchor import check_anchors, compute_matched_fraction
from exporter.families.yolov5.head import Yolov5Head

STOCK_HEAD = ARCHITECTURES["yolov5n"].create_head(1)


def make_label_sizes(width, height):
    return torch.tensor([width, height]) * (0.5 * torch.randn(300, 2, generator=torch.Generator().manual_seed(0))).exp()


def test_matching_anchors_are_kept():
    assert check_anchors(STOCK_HEAD, make_label_sizes(50, 50), 4, seed=0)[0] is STOCK_HEAD


def test_elongated_labels_refit_anchors_sorted_by_stride():
    coarse_first = Yolov5Head(STOCK_HEAD.strides[::-1], STOCK_HEAD.anchors[::-1], 1)
    head, summary = check_anchors(coarse_first, make_label_sizes(300, 5), 4, seed=0)
    anchors = torch.tensor(head.anchors)
    assert "refitted" in summary
    assert compute_matched_fraction(make_label_sizes(300, 5), anchors.view(-1, 2), 4) > 0.99
    assert anchors[2].prod(dim=1).max() <= anchors[0].prod(dim=1).min()
    assert check_anchors(coarse_first, make_label_sizes(300, 5), 4, seed=0)[0] == head


def test_refit_works_with_one_label():
    assert check_anchors(STOCK_HEAD, torch.tensor([[400.0, 3]]), 4, seed=0)[1].endswith("100.0% do")
