"""KernelWarehouse (Li and Yao 2023): each sample's kernels are linear mixtures of shared kernel cells."""

import math
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from pomona.models.layers.c2f import Bottleneck, C2f
from pomona.models.layers.convs import dynamic

CELLS_PER_KERNEL = 9  # one for each position of a 3×3 kernel
MAX_ANNEALING_EPOCHS = 20


class Warehouse(nn.Module):
    """The cells of `conv_count` 3×3 kernels. A cell is the (channels, channels) matrix of one position."""

    temperature: Tensor

    def __init__(self, channels: int, conv_count: int) -> None:
        super().__init__()
        self.channels = channels
        self.cells = nn.Parameter(torch.empty(CELLS_PER_KERNEL * conv_count, channels * channels))
        self.register_buffer("temperature", torch.zeros(()))

    def reset_parameters(self) -> None:
        """Draw the cells from the Kaiming-normal distribution of a 3×3 convolution."""
        nn.init.normal_(self.cells, std=math.sqrt(2 / (CELLS_PER_KERNEL * self.channels)))

    def anneal(self, epoch: float, epochs: int) -> None:
        """Lower the temperature linearly from 1 to 0, at `epoch` of `epochs`."""
        self.temperature.fill_(dynamic.compute_linear_decay(epoch, epochs, MAX_ANNEALING_EPOCHS))


class KWConv(nn.Module):
    """A shape-preserving 3×3 convolution. At temperature 1 it uses only the cells of kernel `index`."""

    def __init__(self, warehouse: Warehouse, index: int) -> None:
        super().__init__()
        self._warehouse = (warehouse,)  # the tuple keeps it out of this module's parameters and state dict
        self.first_cell = CELLS_PER_KERNEL * index
        self.summary = dynamic.GlobalDescriptor(warehouse.channels)
        logit_count = CELLS_PER_KERNEL * (len(warehouse.cells) + 1)  # the extra column is a cell of zeros
        self.by_cell = dynamic.create_kaiming_linear(self.summary.width, logit_count)

    def compute_attention(self, x: Tensor) -> Tensor:
        """Return the (batch, 9, cells) signed weights of the cells at each kernel position."""
        (warehouse,) = self._warehouse
        logits = self.by_cell(self.summary(x)).unflatten(1, (CELLS_PER_KERNEL, -1)).to(warehouse.cells.dtype)
        learned = logits[..., :-1] / (logits.abs().sum(2, keepdim=True) + 1e-3)
        padding = self.first_cell, len(warehouse.cells) - self.first_cell - CELLS_PER_KERNEL
        one_hot = nn.functional.pad(torch.eye(CELLS_PER_KERNEL, device=x.device), padding)
        return (1 - warehouse.temperature) * learned + warehouse.temperature * one_hot

    def forward(self, x: Tensor) -> Tensor:
        (warehouse,) = self._warehouse
        kernels = (self.compute_attention(x) @ warehouse.cells).view(-1, 3, 3, *[warehouse.channels] * 2)
        return dynamic.convolve_per_sample(x, kernels.permute(0, 3, 1, 2, 4))


class KWC2f(C2f):
    """A C2f whose 3×3 convolutions share one warehouse."""

    def __init__(self, in_channels: int, out_channels: int, repeats: int, shortcut: bool) -> None:
        warehouse, indices = Warehouse(out_channels // 2, 2 * repeats), count()
        inner = partial(Bottleneck, conv=lambda *_: KWConv(warehouse, next(indices)))
        super().__init__(in_channels, out_channels, repeats, shortcut, inner)
        warehouse.reset_parameters()  # last, so that `enter` and `leave` get a plain C2f's initial weights
        self.warehouse = warehouse
