"""Omni-dimensional dynamic convolution (Li, Zhou and Yao 2022)."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from pomona.errors import InputError
from pomona.models.layers.convs import dynamic

INITIAL_TEMPERATURE = 30.0
MAX_ANNEALING_EPOCHS = 10


class ODConv(nn.Module):
    """Mixes a bank of `kernels` per sample, and gates it by input channel, output channel and position."""

    temperature: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, kernels: int = 4
    ) -> None:
        super().__init__()
        if not isinstance(kernels, int) or kernels < 1:
            raise InputError(f"ODConv: kernels={kernels!r} must be an integer of at least 1.")
        self.kernel_shape, self.stride = (out_channels, kernel, kernel, in_channels), stride
        kaiming_std = math.sqrt(2 / (out_channels * kernel**2))
        self.bank = nn.Parameter(torch.randn(kernels, math.prod(self.kernel_shape)) * kaiming_std)
        self.summary = dynamic.GlobalDescriptor(in_channels)
        create_attention = partial(dynamic.create_kaiming_linear, self.summary.width)
        self.by_input, self.by_output = create_attention(in_channels), create_attention(out_channels)
        self.by_position = create_attention(kernel**2) if kernel > 1 else None
        self.by_kernel = create_attention(kernels) if kernels > 1 else None
        self.register_buffer("temperature", torch.ones(()))

    def anneal(self, epoch: float, epochs: int) -> None:
        """Lower the temperature linearly from INITIAL_TEMPERATURE to 1, at `epoch` of `epochs`."""
        decay = dynamic.compute_linear_decay(epoch, epochs, MAX_ANNEALING_EPOCHS)
        self.temperature.fill_(1 + (INITIAL_TEMPERATURE - 1) * decay)

    def forward(self, x: Tensor) -> Tensor:
        descriptor = self.summary(x)

        def compute_logits(layer: nn.Linear) -> Tensor:
            return layer(descriptor) / self.temperature

        mixed = self.bank if self.by_kernel is None else compute_logits(self.by_kernel).softmax(1) @ self.bank
        gates = compute_logits(self.by_input).sigmoid()[:, None]
        if self.by_position is not None:
            gates = gates * compute_logits(self.by_position).sigmoid()[..., None]
        kernels = mixed.unflatten(1, (self.kernel_shape[0], -1)) * gates.flatten(1)[:, None]
        kernels = kernels * compute_logits(self.by_output).sigmoid()[..., None]
        return dynamic.convolve_per_sample(x, kernels.unflatten(2, self.kernel_shape[1:]), self.stride)
