"""The last layer of an anchor-free network: per level, a branch of convolutions for each kind of output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from exporter.model.blocks import Proto

ONE_TO_ONE_PREFIX = "one2one_"
BRANCH_NAMES = ("cv2", "cv3", "cv4")
"""For boxes, for classes, and optionally for extra values, in output order."""


class MultiLevelProto(nn.Module):
    """YOLO26's prototypes, computed from the sum of all levels. `semseg` is only for training, and is dropped."""

    def __init__(
        self,
        feat_refine: nn.ModuleList,
        feat_fuse: nn.Module,
        cv1: nn.Module,
        upsample: nn.Module,
        cv2: nn.Module,
        cv3: nn.Module,
        semseg: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.feat_refine, self.feat_fuse, self.proto = feat_refine, feat_fuse, Proto(cv1, upsample, cv2, cv3)
        self.resize = nn.ModuleList(nn.Upsample(scale_factor=2 << index) for index in range(len(feat_refine)))

    def forward(self, features: list[Tensor]) -> Any:
        levels = zip(self.feat_refine, self.resize, features[1:], strict=True)
        return self.proto(self.feat_fuse(sum((resize(refine(level)) for refine, resize, level in levels), features[0])))


class Detect(nn.Module):
    """Returns every level's box logits, then class logits, then any extra values, then any prototypes.

    YOLOv10 and YOLO26 have one-to-one copies of the branches. Those are used if there are no others. In training,
    their logits follow the others', and their gradient stops at the features.
    """

    def __init__(
        self,
        cv2: nn.ModuleList | None = None,
        cv3: nn.ModuleList | None = None,
        one2one_cv2: nn.ModuleList | None = None,
        one2one_cv3: nn.ModuleList | None = None,
        cv4: nn.ModuleList | None = None,
        one2one_cv4: nn.ModuleList | None = None,
        proto: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.cv2, self.cv3, self.one2one_cv2, self.one2one_cv3 = cv2, cv3, one2one_cv2, one2one_cv3
        self.cv4, self.one2one_cv4, self.proto = cv4, one2one_cv4, proto

    def get_branches(self, *, one_to_one: bool) -> dict[str, Any]:
        """Return one set of branches by name. It is empty if the layer lacks that set."""
        names = (ONE_TO_ONE_PREFIX + name if one_to_one else name for name in BRANCH_NAMES)
        return {name: branch for name in names if (branch := getattr(self, name)) is not None}

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        ordinary, one_to_one = self.get_branches(one_to_one=False), self.get_branches(one_to_one=True)
        logits = _run_branches(ordinary or one_to_one, features)
        if self.training and ordinary and one_to_one:
            logits += _run_branches(one_to_one, [feature.detach() for feature in features])
        if self.proto is not None:
            logits.append(self.proto(features if isinstance(self.proto, MultiLevelProto) else features[0]))
        return logits


def _run_branches(branches: dict[str, Any], features: Sequence[Tensor]) -> list[Tensor]:
    return [layers(feature) for branch in branches.values() for layers, feature in zip(branch, features, strict=True)]
