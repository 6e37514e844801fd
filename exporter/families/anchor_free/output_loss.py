"""The training loss of one image's decoded output, for the gate."""

import numpy as np
import torch
from torch import Tensor

from exporter.core.boxes import Floats
from exporter.core.hyperparameters import LossSettings
from exporter.core.keypoints import compute_oks
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS, ImageOutput
from exporter.families.anchor_free.assignment import assign_cells, compute_overlap, get_assignment_rule
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.families.anchor_free.label_targets import LabelTargets, make_label_targets, measure_distances
from exporter.families.anchor_free.loss import combine_terms, compute_side_errors
from exporter.parity.case import Assignment, Case, OutputLoss

_SCORE_EPSILON = 1e-6
_KEYPOINT_GAIN = 12
_ASPECT_RATIO_SCALE = 3
"""The angle term is weighted by a Gaussian of log(w / h) with this scale."""


@torch.inference_mode()
def compute_output_loss(output: ImageOutput, case: Case, head: AnchorFreeHead, settings: LossSettings) -> OutputLoss:
    """Decoded rows show no bins, so the distance term is that of a head with one bin. There is no mask term."""
    targets, points = make_label_targets(case, head), np.multiply(*head.make_grid(case.size))
    boxes, extras = output.rows[:, BOX_COLUMNS], output.extra_columns
    if head.task_name == "obb" and extras is not None:
        boxes = np.hstack([boxes, extras])
    scores = torch.from_numpy(output.rows[:, SCORE_COLUMNS]).clamp(0, 1 - _SCORE_EPSILON)
    labels = _to_tensor(np.column_stack([np.zeros_like(targets.class_ids), targets.class_ids, targets.boxes]))
    cells = assign_cells(
        _to_tensor(boxes)[None], scores[None], labels, _to_tensor(points), head, get_assignment_rule(head)
    )
    assignment = Assignment(cells.row_index.numpy(), cells.label_index.numpy(), cells.class_target.numpy())
    rows, target_boxes = assignment.row_index, targets.boxes[assignment.label_index]
    target_logits = scores[cells.row_index, labels[cells.label_index, 1].long()].logit(_SCORE_EPSILON)
    class_loss = -(-scores).log1p_().sum() - cells.class_target @ target_logits
    distances, target_distances = (
        _to_tensor(measure_distances(side, points[rows])) for side in (boxes[rows], target_boxes)
    )
    overlap = compute_overlap(_to_tensor(boxes[rows]), _to_tensor(target_boxes))
    side_errors = compute_side_errors(distances, target_distances, case.size)
    terms = combine_terms(overlap, class_loss, side_errors, cells, settings).tolist()
    if head.task_name == "obb":
        terms.append(_compute_angle_term(boxes[rows], target_boxes, assignment.class_target))
    elif head.task_name == "pose" and extras is not None:
        terms += _compute_keypoint_terms(extras[rows], targets, assignment)
    return OutputLoss(np.array(terms, np.float32), assignment)


def _to_tensor(values: Floats) -> Tensor:
    return torch.from_numpy(values.astype(np.float32, copy=False))


def _compute_angle_term(boxes: Floats, target_boxes: Floats, class_target: Floats) -> float:
    log_ratios = np.log(np.divide(*target_boxes[:, SIZE_COLUMNS].T.clip(min=_SCORE_EPSILON)))
    losses = np.exp(-np.square(log_ratios / _ASPECT_RATIO_SCALE)) * np.square(np.sin(2 * (boxes - target_boxes)[:, 4]))
    return float(class_target @ losses / max(1, class_target.sum()))


def _compute_keypoint_terms(columns: Floats, targets: LabelTargets, assignment: Assignment) -> list[float]:
    """Return the terms of the positions and of the scores. The latter is 0 for keypoints without a score."""
    assert targets.keypoints is not None and targets.sigmas is not None
    if not len(columns):
        return [0, 0]
    target_keypoints = targets.keypoints[assignment.label_index]
    keypoints, is_labeled = columns.reshape(len(columns), len(targets.sigmas), -1), target_keypoints[..., 2]
    areas = targets.boxes[assignment.label_index, SIZE_COLUMNS].prod(axis=1)
    oks = compute_oks(keypoints[..., :2] - target_keypoints[..., :2], is_labeled, areas, targets.sigmas)
    likelihoods = np.where(is_labeled[..., None], keypoints[..., 2:], 1 - keypoints[..., 2:]).clip(_SCORE_EPSILON, 1)
    score_term = -np.log(likelihoods).sum() / is_labeled.size
    return [_KEYPOINT_GAIN * float(np.mean((1 - oks) * is_labeled.any(axis=1))), float(score_term)]
