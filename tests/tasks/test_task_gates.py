"""The gate passes each task's faithful export, and names each planted fault."""

import numpy as np
import pytest

from exporter.errors import InputError
from exporter.graph.core import to_float32, to_int64
from exporter.parity.job import check_parity
from tests.families.anchor_free.test_gate import change_constant, get_findings, insert_after
from tests.families.anchor_free.test_runtime import save_as_foreign
from tests.support.anchor_free_tasks import BOX_HEADS

MAP_NAMES = {"Segment": "Mask", "Pose": "Keypoint", "OBB": "ProbIoU"}
MIRRORED_KEYPOINTS = [0, *(index + (1 if index % 2 else -1) for index in range(1, 17))]


@pytest.mark.parametrize(
    ("head", "options"), [(head, {"end2end": True} if "26" in head else {}) for head in BOX_HEADS], ids=str
)
def test_faithful_export_passes_all_six_stages(task_weights, export_task, make_task_dataset, head, options, tmp_path):
    path = export_task(head, **options).onnx
    verdict = check_parity(task_weights(head), path, data=make_task_dataset(head), output_dir=tmp_path / "report")
    assert [stage.status for stage in verdict.stages] == ["passed"] * 6
    assert verdict["mAP"].findings[-1].startswith(f"{MAP_NAMES[head.removesuffix('26')]} mAP50-95")


def apply_after(tensor, op, *operands, **attributes):
    return insert_after(tensor, lambda graph, name: graph.add_node(op, name, *operands, **attributes))


def normalize_input(graph):
    later_nodes, graph.nodes = graph.nodes, []
    centered = graph.add_node("Sub", "images", to_float32(0.485, 0.456, 0.406).reshape(1, 3, 1, 1))
    later_nodes[0].input[0] = graph.add_node("Div", centered, to_float32(0.229, 0.224, 0.225).reshape(1, 3, 1, 1))
    graph.nodes += later_nodes


FAULTS = [
    (
        "Pose",
        "left and right keypoints are swapped",
        apply_after("decode.keypoints", "Gather", to_int64(*MIRRORED_KEYPOINTS), axis=1),
    ),
    (
        "Pose26",
        "as left and right would be: 0 and 1",
        apply_after("decode.keypoints", "Gather", to_int64(1, 0, 2, 3, 4), axis=1),
    ),
    ("Pose26", "lack the half-cell offset", change_constant("decode.keypoints.cells.1", lambda origins: origins - 0.5)),
    (
        "Pose",
        "lack the offset of their cell",
        change_constant("decode.keypoints.cells.1", np.zeros_like),
    ),
    ("Pose", "a sigmoid too many to the keypoint scores", apply_after("decode.keypoints.scores", "Sigmoid")),
    ("OBB", "angle is in degrees", apply_after("output0", "Mul", to_float32(*[1] * 7, 180 / np.pi)[:, None])),
    ("OBB26", "off by a quarter turn", apply_after("output0", "Add", to_float32(*[0] * 7, np.pi / 2)[:, None])),
    ("Segment", "prototypes are transposed", apply_after("output1", "Transpose", perm=(0, 1, 3, 2))),
    ("Segment26", "a sigmoid too many to the mask coefficients", apply_after("decode.extra.logits", "Sigmoid")),
    ("Classify", "ImageNet's mean and deviation", normalize_input),
    ("Classify", "a softmax too many", apply_after("output0", "Softmax", axis=1)),
]


@pytest.mark.parametrize(("head", "finding", "change"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_fault_is_named(task_weights, export_task, images, head, finding, change, tmp_path):
    path = save_as_foreign(tmp_path / "x.onnx", export_task(head).onnx, change)
    verdict = check_parity(task_weights(head), path, source=sorted(images.iterdir())[:3])
    assert not verdict.passed
    assert finding in get_findings(verdict)
    if head[:3] in ("Pos", "OBB"):
        assert verdict["Target round trip"].status == "failed"


@pytest.mark.parametrize(
    ("head", "labelled_by", "message"),
    [("OBB", "Segment", "the model has oriented boxes"), ("Pose", "OBB", "implies 56 values, but there are 9")],
)
def test_labels_of_another_task_are_refused(task_weights, export_task, make_task_dataset, head, labelled_by, message):
    with pytest.raises(InputError, match=message):
        check_parity(task_weights(head), export_task(head).onnx, data=make_task_dataset(labelled_by))


def test_other_keypoint_shape_is_refused(task_weights, export_task, make_task_dataset):
    data = make_task_dataset("Pose")
    data.write_text(data.read_text() + "\nkpt_shape: [5, 2]")
    with pytest.raises(InputError, match=r"is \[5, 2\], and the model's is \[17, 3\]"):
        check_parity(task_weights("Pose"), export_task("Pose").onnx, data=data)
