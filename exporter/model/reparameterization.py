"""Blocks that train as a sum of parallel convolutions, and deploy as one.

Convolution is linear in its kernel, so branches with one stride add up to a single kernel, the smaller ones centered.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from exporter.model.blocks import Conv


class ParallelConvolutions(nn.Module):
    """Applies `act` to the sum of its other children, which are under the names that the checkpoint stores.

    A branch is a Conv2d, a `Conv` without activation, a Sequential of Conv2d and BatchNorm2d, or a BatchNorm2d.
    """

    def __init__(self, act: nn.Module, **branches: nn.Module | None) -> None:
        super().__init__()
        for name, branch in branches.items():
            if branch is not None:
                self.add_module(name, branch)
        self.act = act

    def get_branches(self) -> dict[str, Any]:
        return {name: child for name, child in self.named_children() if name != "act"}

    def forward(self, x: Tensor) -> Any:
        first, *others = (branch(x) for branch in self.get_branches().values())
        return self.act(sum(others, first))

    @torch.no_grad()
    def merge_branches(self) -> None:
        """Replace the branches by one Conv2d. The first has the largest kernel, and any `Conv` is already fused."""
        branches = self.get_branches()
        first_name, *other_names = branches
        merged = _to_convolution(branches[first_name], None)
        for name in other_names:
            conv = _to_convolution(branches[name], merged)
            margin = (merged.kernel_size[0] - conv.kernel_size[0]) // 2
            merged.weight += nn.functional.pad(conv.weight, [margin] * 4)
            merged.bias += conv.bias
            delattr(self, name)
        setattr(self, first_name, merged)


def _to_convolution(branch: Any, first: Any) -> Any:
    """Return `branch` as a Conv2d. The identity branch takes its channels and groups from `first`."""
    if isinstance(branch, nn.BatchNorm2d):
        identity = nn.Conv2d(first.in_channels, first.out_channels, 1, groups=first.groups, bias=False).eval()
        nn.init.dirac_(identity.weight, first.groups)
        return fuse_conv_bn_eval(identity.to(first.weight), branch)
    if isinstance(branch, nn.Sequential):
        return fuse_conv_bn_eval(*branch)  # type: ignore[arg-type, type-var, unused-ignore]
    return branch.conv if isinstance(branch, Conv) else branch
