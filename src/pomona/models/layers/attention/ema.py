"""Efficient multi-scale attention (Ouyang et al. 2023)."""

import torch
from torch import Tensor, nn

from pomona.errors import InputError


class EMA(nn.Module):
    """Reweights the spatial positions within each of `groups` equal groups of `channels`."""

    def __init__(self, channels: int, groups: int = 8) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise InputError(f"EMA: groups={groups} must be a positive divisor of channels={channels}.")
        self.group_width = width = channels // groups
        self.gate = nn.Conv2d(width, width, 1)
        self.norm = nn.GroupNorm(width, width)
        self.local = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.group_width, *x.shape[2:])
        row_gates, column_gates = (self.gate(groups.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        gated, local = self.norm(groups * row_gates * column_gates), self.local(groups)
        # The spatial mean of a normalized feature map is the norm's bias.
        gated_weights = self.norm.bias.softmax(0)[:, None, None]
        local_weights = local.mean((2, 3), keepdim=True).softmax(1)
        attention = (gated_weights * local + local_weights * gated).sum(1, keepdim=True)
        y = (groups * attention.sigmoid()).reshape(x.shape)
        return y.to(x.dtype).contiguous(memory_format=torch.channels_last)
