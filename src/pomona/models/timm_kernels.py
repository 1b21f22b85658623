"""Subclasses of the layers in timm's models that train faster on a CPU."""

import torch
from timm.layers import BatchNormAct2d
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn

from pomona.models.layers.conv import Conv
from pomona.ops import dispatch


class KernelBatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d` with the CPU kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if _supports_kernel(x, self, activation := nn.Identity()):
            return dispatch.apply_batch_norm_act(x, self, activation)
        return super().forward(x)


class KernelBatchNormAct(BatchNormAct2d):
    """timm's `BatchNormAct2d` with the CPU kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if type(self.drop) is nn.Identity and _supports_kernel(x, self, self.act):
            return dispatch.apply_batch_norm_act(x, self, self.act)
        return super().forward(x)


class ChannelsLastSqueezeExcite(SqueezeExcite):
    """timm's `SqueezeExcite` with a channels-last gradient."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu) or x.dtype == torch.float16:  # a float16 sum could overflow
            return super().forward(x)
        # The gradient of `mean` is channels-first, and many times slower to add to that of the product.
        means = x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3])
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(means))))


def _supports_kernel(x: Tensor, norm: nn.BatchNorm2d, activation: nn.Module) -> bool:
    """The kernel's output is channels-last, and timm may call `view` on the result of a contiguous input."""
    is_supported = dispatch.supports_batch_norm_act(x, norm, activation)
    return is_supported and x.is_contiguous(memory_format=torch.channels_last)


REPLACEMENT_TYPES: dict[type, type] = {
    nn.Conv2d: Conv,
    nn.BatchNorm2d: KernelBatchNorm,
    BatchNormAct2d: KernelBatchNormAct,
    SqueezeExcite: ChannelsLastSqueezeExcite,
}


def replace_timm_layers(model: nn.Module) -> None:
    """Replace each layer of `model` whose exact type is in `REPLACEMENT_TYPES`, keeping its state."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if replacement_type := REPLACEMENT_TYPES.get(type(layer)):
            # No constructor runs, so no random numbers are drawn; settings, tensors and hooks are shared.
            replacement: nn.Module = object.__new__(replacement_type)
            replacement.__dict__ = layer.__dict__
            model.set_submodule(name, replacement)
