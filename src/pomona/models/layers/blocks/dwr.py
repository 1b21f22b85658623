"""The dilation-wise residual block of DWRSeg (Wei et al. 2022), with branches at dilations 1, 3 and 5.

Both variants are inner blocks of a C2f. They ignore `shortcut`: the residual connection is always on.
"""

from functools import partial

import torch
from torch import Tensor, nn

from pomona.models.layers.conv import Conv, ConvNormAct, ModuleFactory


class DWR(nn.Module):
    """Depthwise branches on three channel groups, as the apple paper describes it."""

    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        hidden = channels // 2
        self.region = ConvNormAct(channels, 3 * hidden, 3, activation=nn.ReLU)
        # A BatchNorm after the concatenation equals one per branch, where it can be fused.
        self.branches = _build_branches(hidden, groups=hidden, activation=nn.Identity)
        self.merge = nn.Conv2d(4 * hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        groups = self.region(x).chunk(3, 1)
        context = [branch(group) for branch, group in zip(self.branches, groups, strict=True)]
        return x + self.merge(torch.cat(context, 1))


class DenseDWR(nn.Module):
    """Dense branches that all read one region map, as is common in YOLO ports."""

    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        hidden = channels // 2
        self.region = ConvNormAct(channels, hidden, 3)
        self.branches = _build_branches(hidden, groups=1, activation=nn.SiLU)
        self.merge = ConvNormAct(4 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        region = self.region(x)
        return x + self.merge(torch.cat([branch(region) for branch in self.branches], 1))


def _build_branches(channels: int, groups: int, activation: ModuleFactory) -> nn.ModuleList:
    build_branch = partial(ConvNormAct, channels, kernel=3, activation=activation)
    return nn.ModuleList(
        build_branch(width, conv=partial(Conv, dilation=dilation, groups=groups))
        for width, dilation in ((2 * channels, 1), (channels, 3), (channels, 5))
    )
