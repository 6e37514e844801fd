"""The gate for a pose model. It adds checks of the keypoints: raw, by OKS on matched boxes, and by mAP."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats
from exporter.core.keypoints import COCO_KEYPOINT_COUNT
from exporter.core.output_spec import ImageOutput
from exporter.parity.task_gate import TaskGate


class PoseGate(TaskGate):
    subject, label_name = "keypoints", "keypoints"
    tensor_check = "worst error of a keypoint's score, or of its position relative to the box"
    agreement_check, agreement_summary = "mean OKS error", "their keypoints have an OKS of {:.4f} (limit {:.4g})"

    def iterate_faults(self, actual: ImageOutput, expected: ImageOutput) -> Iterator[tuple[str, ImageOutput]]:
        head = self.reference.checkpoint.head
        shape = head.output_spec.keypoint_shape
        assert shape and actual.extra_columns is not None and expected.extra_columns is not None
        actual_keypoints, keypoints = (
            columns.reshape(-1, *shape) for columns in (actual.extra_columns, expected.extra_columns)
        )
        centers, strides = (values[:, None] for values in head.make_grid(self.model.size))
        points, scores = keypoints[..., :2], keypoints[..., 2:]

        def make_output(faulty_points: Floats, faulty_scores: Floats) -> ImageOutput:
            columns = np.concatenate([faulty_points, faulty_scores], axis=2).reshape(len(points), -1)
            return replace(expected, extra_columns=columns)

        errors = [np.abs(keypoints - actual_keypoints[:, [index]]).mean(axis=(0, 2)) for index in range(shape[0])]
        order = np.argmin(errors, axis=1)
        yield _describe_order(order.tolist()), make_output(points[:, order], scores[:, order])
        for offsets, cause in (
            (np.float32(-0.5), "lack the half-cell offset"),
            (np.float32(0.5), "have a half-cell offset too many"),
            (-centers, "lack the offset of their cell"),
            (np.float32(0.5) - centers, "lack the offset of their cell"),
        ):
            yield f"Its keypoints {cause}", make_output(points + offsets * strides, scores)
        yield "It applies a sigmoid too many to the keypoint scores", make_output(points, sigmoid(scores))
        yield "Its keypoints have y before x", make_output(points[..., ::-1], scores)


def _describe_order(order: list[int]) -> str:
    """In COCO's order, each left keypoint has an odd index, and its right partner follows it."""
    moved = {index: source for index, source in enumerate(order) if index != source}
    is_mirrored = len(order) == COCO_KEYPOINT_COUNT and all(
        source == index + (1 if index % 2 else -1) for index, source in moved.items()
    )
    if is_mirrored:
        return "Its left and right keypoints are swapped"
    if all(moved.get(source) == index for index, source in moved.items()):
        pairs = ", ".join(f"{index} and {source}" for index, source in moved.items() if index < source)
        return f"Its keypoints are swapped, as left and right would be: {pairs}"
    return f"Its keypoints are in another order: {order}"
