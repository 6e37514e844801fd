"""The classes that a checkpoint of the `ultralytics` package may name, and the module type of each block."""

from collections.abc import Sequence

from torch import nn

from exporter.families.anchor_free import attention_blocks, blocks
from exporter.families.anchor_free.head_layer import Detect, MultiLevelProto
from exporter.families.anchor_free.output_specs import TaskName
from exporter.model import blocks as shared_blocks
from exporter.model.rebuild import BlockTable
from exporter.model.training_metadata import TORCHVISION_TRANSFORMS

_PACKAGE = "ultralytics."
_BLOCKS_BY_MODULE: dict[str, dict[type[nn.Module], tuple[str, ...]]] = {
    "conv": {
        shared_blocks.Concat: ("Concat",),
        shared_blocks.Conv: ("Conv", "DWConv"),
        shared_blocks.Focus: ("Focus",),
        shared_blocks.GhostConv: ("GhostConv",),
        blocks.RepConv: ("RepConv",),
        nn.ConvTranspose2d: ("DWConvTranspose2d",),
    },
    "block": {
        shared_blocks.Bottleneck: ("Bottleneck", "RepBottleneck"),
        shared_blocks.BottleneckCSP: ("BottleneckCSP",),
        shared_blocks.C3: ("C3", "C3Ghost", "C3k", "C3x", "RepCSP"),
        shared_blocks.GhostBottleneck: ("GhostBottleneck",),
        shared_blocks.SPP: ("SPP",),
        shared_blocks.SPPF: ("SPPF",),
        blocks.AConv: ("AConv",),
        blocks.ADown: ("ADown",),
        blocks.C2: ("C2",),
        blocks.C2f: ("C2f", "C2fCIB", "C2fPSA", "C3k2"),
        blocks.CBFuse: ("CBFuse",),
        blocks.CBLinear: ("CBLinear",),
        blocks.CIB: ("CIB",),
        blocks.ELAN: ("ELAN1", "RepNCSPELAN4"),
        blocks.RepVGGDW: ("RepVGGDW",),
        blocks.SCDown: ("SCDown",),
        blocks.SPPELAN: ("SPPELAN",),
        attention_blocks.A2C2f: ("A2C2f",),
        attention_blocks.ABlock: ("ABlock",),
        attention_blocks.Attention: ("AAttn", "Attention"),
        attention_blocks.C2PSA: ("C2PSA",),
        attention_blocks.PSA: ("PSA",),
        attention_blocks.PSABlock: ("PSABlock",),
        shared_blocks.Proto: ("Proto",),
        MultiLevelProto: ("Proto26",),
        nn.Identity: ("Silence",),
    },
    "head": {shared_blocks.Classify: ("Classify",)},
}
_LOSS_CLASSES = {
    "loss": (
        "BboxLoss",
        "DFLoss",
        "E2EDetectLoss",
        "E2ELoss",
        "v8DetectionLoss",
        "v10DetectLoss",
        "v8ClassificationLoss",
        "v8SegmentationLoss",
        "SegmentLoss26",
        "BCEDiceLoss",
        "MultiChannelDiceLoss",
        "v8PoseLoss",
        "PoseLoss26",
        "KeypointLoss",
        "RLELoss",
        "v8OBBLoss",
        "RotatedBboxLoss",
    ),
    "tal": tuple(f"{kind}TaskAlignedAssigner" for kind in ("", "Seg", "Pose", "Rotated")),
}
_UNSUPPORTED_HEADS = {
    "RTDETRDecoder": "an RT-DETR model",
    "WorldDetect": "a YOLO-World model",
    **dict.fromkeys(("YOLOEDetect", "YOLOESegment", "YOLOESegment26"), "a YOLOE model"),
    "SemanticSegment": "a semantic segmentation model",
    "Depth": "a depth model",
}


def _qualify_names(module: str, *names: str) -> list[str]:
    """Return both paths of each name: in early 2023, `nn.modules` had no submodules."""
    return [f"{_PACKAGE}nn.modules.{prefix}{name}" for name in names for prefix in ("", f"{module}.")]


BODY_BLOCKS: BlockTable = {
    class_name: block_type
    for module, names_by_type in _BLOCKS_BY_MODULE.items()
    for block_type, names in names_by_type.items()
    for class_name in _qualify_names(module, *names)
}
_TASKS_BY_HEAD: dict[str, TaskName] = {
    "Detect": "detect",
    "v10Detect": "detect",
    "Segment": "segment",
    "Segment26": "segment",
    "Pose": "pose",
    "Pose26": "pose",
    "OBB": "obb",
    "OBB26": "obb",
}
HEAD_CLASSES = {name: task for head, task in _TASKS_BY_HEAD.items() for name in _qualify_names("head", head)}
"""The task of each head that predicts boxes."""
BLOCKS: BlockTable = {**BODY_BLOCKS, **dict.fromkeys(HEAD_CLASSES, Detect)}
MODEL_CLASSES = {
    f"{_PACKAGE}nn.tasks.{name}Model"
    for name in ("Detection", "YOLOv10Detection", "Segmentation", "Pose", "OBB", "Classification")
}
CLASSES = {
    *MODEL_CLASSES,
    *_qualify_names("block", "DFL", "RealNVP"),
    *TORCHVISION_TRANSFORMS,
    *(f"{_PACKAGE}{data}.augment.{name}" for data in ("data", "yolo.data") for name in ("CenterCrop", "ToTensor")),
    "torch.nn.modules.loss.BCEWithLogitsLoss",
    *(f"{_PACKAGE}{utils}.IterableSimpleNamespace" for utils in ("utils", "yolo.utils")),
    *(
        f"{_PACKAGE}{utils}.{module}.{name}"
        for utils in ("utils", "yolo.utils")
        for module, names in _LOSS_CLASSES.items()
        for name in names
    ),
}
"""The classes that a pickle may name, besides the blocks and torch's layers."""


def describe_unsupported_classes(names: Sequence[str]) -> str | None:
    """Return the reason that a checkpoint with the disallowed `names` is refused, or None if none is the package's."""
    short_names = [name.rpartition(".")[2] for name in names if name.startswith(_PACKAGE)]
    for name in short_names:
        if name in _UNSUPPORTED_HEADS:
            return f"this is {_UNSUPPORTED_HEADS[name]}: its head, {name}, is not supported"
    return f"it has classes that are not supported: {', '.join(names)}. Nothing was run" if short_names else None
