"""The blocks that YOLOv7 adds. A constructor takes built children under their stored names."""

import torch
from torch import Tensor, nn

from exporter.model.blocks import Focus
from exporter.model.reparameterization import ParallelConvolutions


class Pool(nn.Module):
    def __init__(self, m: nn.Module) -> None:
        super().__init__()
        self.m = m

    def forward(self, x: Tensor) -> Tensor:
        return self.m(x)


class ReOrg(Focus):
    def __init__(self, conv: nn.Module | None = None) -> None:
        super().__init__(conv or nn.Identity())


class Shortcut(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0] + inputs[1]


class DownC(nn.Module):
    """Concatenates a strided convolution with a pooled branch."""

    def __init__(self, cv1: nn.Module, cv2: nn.Module, cv3: nn.Module, mp: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.cv3, self.mp = cv1, cv2, cv3, mp

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.cv2(self.cv1(x)), self.cv3(self.mp(x))], 1)


class SPPCSPC(nn.Module):
    """Spatial pyramid pooling in one branch of a cross-stage block."""

    def __init__(
        self,
        cv1: nn.Module,
        cv2: nn.Module,
        cv3: nn.Module,
        cv4: nn.Module,
        cv5: nn.Module,
        cv6: nn.Module,
        cv7: nn.Module,
        m: nn.ModuleList,
    ) -> None:
        super().__init__()
        self.cv1, self.cv2, self.cv3, self.cv4, self.cv5, self.cv6, self.cv7 = cv1, cv2, cv3, cv4, cv5, cv6, cv7
        self.m = m

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.cv4(self.cv3(self.cv1(x)))
        pyramid = self.cv6(self.cv5(torch.cat([reduced, *(pool(reduced) for pool in self.m)], 1)))
        return self.cv7(torch.cat([pyramid, self.cv2(x)], 1))


class RepConv(ParallelConvolutions):
    """A fused checkpoint has `rbr_reparam`, which replaces the other branches."""

    def __init__(
        self,
        act: nn.Module,
        rbr_dense: nn.Module | None = None,
        rbr_1x1: nn.Module | None = None,
        rbr_identity: nn.Module | None = None,
        rbr_reparam: nn.Module | None = None,
    ) -> None:
        if rbr_reparam is None:
            super().__init__(act, rbr_dense=rbr_dense, rbr_1x1=rbr_1x1, rbr_identity=rbr_identity)
        else:
            super().__init__(act, rbr_reparam=rbr_reparam)
