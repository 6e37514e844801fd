import math

import numpy as np
import pytest
import torch

from exporter.core.hyperparameters import Hyperparameters, LossSettings
from exporter.families.yolov5.architectures import ARCHITECTURES
from exporter.families.yolov5.head import Yolov5Head
from exporter.model.checkpoint import load_checkpoint
from exporter.training.loss import by_slot, compute_ciou, compute_loss

ONE_CELL_HEAD = Yolov5Head((32,), (((32.0, 32.0),),), 2)
FULL_CELL_LABEL = torch.tensor([[0, 1, 0.5, 0.5, 1, 1]])


def get_loss_terms(loss):
    return [loss.box.item(), loss.objectness.item(), loss.classes.item()]


def test_loss_matches_upstream(real):
    golden = {name: torch.from_numpy(array) for name, array in np.load(real / "golden/loss.npz").items()}
    loss = compute_loss(
        [golden[name] for name in ("p3", "p4", "p5")], golden["labels"], ARCHITECTURES["yolov5n"].create_head(3)
    )
    assert [*get_loss_terms(loss), loss.total.item()] == pytest.approx(
        golden["box_obj_cls"].tolist() + golden["total"].tolist(), abs=1e-4
    )


def test_checkpoint_provides_its_loss_settings(real):
    assert load_checkpoint(real / "weights/user/crops_6cls.pt").loss == Hyperparameters().scale_gains(3, 6, 320)


@pytest.mark.parametrize(
    ("settings", "objectness", "classes"),
    [
        ({}, 4 * -math.log(0.75), 0.5 * (-math.log(0.25) - math.log(0.75)) / 2),
        ({"obj_pw": 2, "cls_pw": 3}, 8 * -math.log(0.75), 0.5 * (-math.log(0.25) - 3 * math.log(0.75)) / 2),
        ({"fl_gamma": 2}, 4 / 64 * -math.log(0.75), 0.5 * (-27 / 64 * math.log(0.25) - math.log(0.75) / 64) / 2),
    ],
)
def test_loss_of_exact_box_matches_closed_form(settings, objectness, classes):
    logits = torch.tensor([0, 0, 0, 0, *[math.log(3)] * 3]).view(1, 1, 1, 1, 7)
    loss = compute_loss([logits], FULL_CELL_LABEL, ONE_CELL_HEAD, LossSettings(**settings))
    assert get_loss_terms(loss) == pytest.approx([0, objectness, classes], abs=1e-5)


def test_class_gradient_is_zero_at_smoothed_targets():
    logits = torch.tensor([0.5, 0.5, 0.5, 0.5, 0.5, 0.1, 0.9]).logit().view(1, 1, 1, 1, 7).requires_grad_()
    compute_loss([logits], FULL_CELL_LABEL, ONE_CELL_HEAD, LossSettings(label_smoothing=0.2)).classes.backward()
    assert logits.grad.abs().max() < 1e-6


def test_last_label_of_shared_slot_sets_objectness_target():
    logits, small_label = (
        [torch.tensor([0, 0, 0, 0, 2.0, 0, 0]).view(1, 1, 1, 1, 7)],
        torch.tensor([[0, 1, 0.5, 0.5, 0.5, 0.5]]),
    )
    for first, last in ((FULL_CELL_LABEL, small_label), (small_label, FULL_CELL_LABEL)):
        combined_loss = compute_loss(logits, torch.cat([first, last]), ONE_CELL_HEAD)
        assert (
            combined_loss.objectness
            == compute_loss(logits, last, ONE_CELL_HEAD).objectness
            != compute_loss(logits, first, ONE_CELL_HEAD).objectness
        )


def test_only_objectness_loss_is_nonzero_without_labels():
    head = ARCHITECTURES["yolov5n6"].create_head(1)
    levels = [torch.zeros(2, 18, *grid) for grid in head.get_grid_sizes((64, 128))]
    loss = compute_loss(by_slot(levels, head), torch.zeros(0, 6), head)
    assert [*get_loss_terms(loss), loss.total.item()] == pytest.approx([0, 5.31 * math.log(2), 0, 10.62 * math.log(2)])


def test_ciou_of_adjacent_boxes():
    assert compute_ciou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[2.0, 0, 2, 2]])).item() == pytest.approx(-4 / 20)
