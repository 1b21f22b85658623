"""Convolution layers, the residual wrapper and spatial pyramid pooling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pomona.models.features import upsample
from pomona.ops import dispatch

type ModuleFactory = Callable[..., nn.Module]


def create_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Return a BatchNorm over `channels` with YOLOv8's epsilon and momentum."""
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


class Conv(nn.Conv2d):
    """A `kernel` × `kernel` convolution with "same" padding and no bias."""

    use_cpu_kernels = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        padding = (kernel - 1) // 2 * dilation
        super().__init__(in_channels, out_channels, kernel, stride, padding, dilation, groups, bias=False)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.use_cpu_kernels:
            if bias is None and dispatch.supports_conv3x3(x, self):
                return dispatch.apply_conv3x3(x, weight)
            if weight is self.weight and dispatch.supports_bf16_conv(x, self):
                return dispatch.apply_bf16_conv(x, self)
            if dispatch.supports_depthwise_conv(x, self):
                y = dispatch.apply_depthwise_conv(x, weight, self.stride, self.padding, self.dilation)
                return y if bias is None else y + bias.to(y.dtype)[:, None, None]
        return super()._conv_forward(x, weight, bias)


class ConvNormAct(nn.Module):
    """`conv(in_channels, out_channels, kernel, stride)`, then BatchNorm, then `activation()`."""

    use_cpu_kernels = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        conv: ModuleFactory = Conv,
        activation: ModuleFactory = nn.SiLU,
    ) -> None:
        super().__init__()
        self.conv = conv(in_channels, out_channels, kernel, stride)
        self.norm: nn.Module = create_batch_norm(out_channels)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm if self.use_cpu_kernels else None
        if (
            type(norm) is nn.BatchNorm2d
            and type(conv) is Conv
            and dispatch.supports_conv_norm_act(x, conv, norm, self.activation)
        ):
            return dispatch.apply_bf16_conv(x, conv, norm, self.activation)
        y = conv(x)
        if type(norm) is nn.BatchNorm2d and dispatch.supports_batch_norm_act(y, norm, self.activation):
            return dispatch.apply_batch_norm_act(y, norm, self.activation)
        return _request_dense_gradient(self.activation(self.norm(y)))

    def fuse(self) -> None:
        """Fold the BatchNorm into the convolution, and make the activation in-place."""
        # Only these two types are known to be linear in their weight; a subclass may not be.
        if type(self.conv) in (Conv, nn.Conv2d) and isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()  # type: ignore[type-var]
        if hasattr(self.activation, "inplace"):
            self.activation.inplace = True  # type: ignore[assignment]


class NearestUpsample(nn.Module):
    """Doubles the height and width by repeating each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return _request_dense_gradient(upsample(x))


def _request_dense_gradient(y: Tensor) -> Tensor:
    """On a CPU, a backward pass is far slower on a slice of a `cat`'s gradient than on a copy of it."""
    if y.requires_grad and y.is_cpu:
        y.register_hook(_make_gradient_dense)
    return y


def _make_gradient_dense(gradient: Tensor) -> Tensor:
    return gradient.contiguous(memory_format=torch.channels_last)


LeakyReLU = partial(nn.LeakyReLU, 0.1)
ConvNormLeakyReLU = partial(ConvNormAct, activation=LeakyReLU)


class DepthwiseConvNormAct(ConvNormAct):
    """A ConvNormAct with one group for each of its `channels`."""

    def __init__(
        self, channels: int, kernel: int = 3, stride: int = 1, *, activation: ModuleFactory = nn.SiLU
    ) -> None:
        conv = partial(Conv, groups=channels)
        super().__init__(channels, channels, kernel, stride, conv=conv, activation=activation)


class RepConv(nn.Module):
    """A 3×3 branch (`square`) plus a 1×1 branch (`point`), then SiLU (Ding et al. 2021)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.square = ConvNormAct(in_channels, out_channels, 3, activation=nn.Identity)
        self.point: ConvNormAct | None = ConvNormAct(in_channels, out_channels, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.square(x) if self.point is None else self.square(x) + self.point(x))

    def fuse(self) -> None:
        """Merge both branches into the 3×3 convolution."""
        if self.point is not None:
            self.square.fuse()
            self.point.fuse()
            square, point = (dict(branch.conv.named_parameters()) for branch in (self.square, self.point))
            square["weight"][:, :, 1:2, 1:2] += point["weight"]
            square["bias"].add_(point["bias"])
            self.point = None


class Residual(nn.Sequential):
    """A sequence of layers with an identity shortcut around it."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SPP(nn.Module):
    """Concatenates the input with its max pools of sizes 5, 9 and 13, which quadruples the channels."""

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for _ in range(3):
            features.append(nn.functional.max_pool2d(features[-1], 5, 1, 2))
        return torch.cat(features, 1)


class SPPF(nn.Sequential):
    """SPP between two 1×1 convolutions, as in YOLOv5 and YOLOv8.

    Args:
        hidden_channels: The width that is pooled; by default half of `in_channels`.
        activation: That of the first convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int | None = None,
        activation: ModuleFactory = nn.SiLU,
    ) -> None:
        hidden = hidden_channels or in_channels // 2
        enter = ConvNormAct(in_channels, hidden, activation=activation)
        super().__init__(enter, SPP(), ConvNormAct(4 * hidden, out_channels))
