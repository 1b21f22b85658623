"""Entry points of the CPU kernels, and tests for the inputs on which they were measured to be faster.

A kernel is imported on first use: Numba takes time to load, and neither a GPU nor a tiny model needs it.
"""

import os
import platform
import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

MIN_ELEMENT_COUNT = 150_000  # on a smaller feature map, the call overhead exceeds the saving
MIN_CHANNEL_COUNT = 16
IS_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"
IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
IS_HOST_TARGET = os.environ.keys().isdisjoint({"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"})
HAS_BF16_INSTRUCTIONS = IS_HOST_TARGET and torch.cpu._is_avx512_bf16_supported()  # in Numba's target
# With AMX, oneDNN has matrix instructions that are many times as fast as these vector ones.
IS_AVX512_BF16 = HAS_BF16_INSTRUCTIONS and not torch.cpu._is_amx_tile_supported()

# Winograd's F(4×4, 3×3) (Lavin and Gray 2016): Bᵀ transforms an input, and Gᵀ a kernel.
WINOGRAD_INPUT_TRANSFORM = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WINOGRAD_KERNEL_TRANSFORM = (
    torch.tensor([[6.0, -4, -4, 1, 1, 0], [0, -4, 4, 2, -2, 0], [0, -4, -4, 4, 4, 24]]) / 24
)


class PiecewiseLinearGate(NamedTuple):
    """The activation x · clamp(`slope` · x + `intercept`, 0, 1)."""

    slope: float
    intercept: float


ACTIVATION_GATES = {
    nn.SiLU: None,  # its gate is the sigmoid
    nn.Identity: PiecewiseLinearGate(0.0, 1.0),
    nn.ReLU: PiecewiseLinearGate(1e30, 0.0),  # a step function
    nn.Hardswish: PiecewiseLinearGate(1 / 6, 0.5),
}


def is_plain_conv3x3(conv: nn.Conv2d) -> bool:
    """Return whether `conv` is 3×3, ungrouped and undilated, with a stride and a zero padding of 1."""
    is_padded = conv.padding == conv.dilation == conv.stride == (1, 1) and conv.padding_mode == "zeros"
    return is_padded and conv.kernel_size == (3, 3) and conv.groups == 1


def supports_conv3x3(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether `apply_conv3x3` should compute `conv` on `x`."""
    return (
        IS_AVX2
        and _supports_kernels(x, conv.training, MIN_ELEMENT_COUNT)
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and is_plain_conv3x3(conv)
        and x.shape[1] == conv.in_channels
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNEL_COUNT
        and min(x.shape[2:]) >= 8
    )


def supports_bf16_conv(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether `apply_bf16_conv` should compute `conv` on `x`."""
    kernel, stride, dilation = conv.kernel_size[0], conv.stride[0], conv.dilation[0]
    same_padding = kernel // 2 * dilation
    return (
        IS_AVX512_BF16
        and _supports_kernels(x, conv.training, MIN_ELEMENT_COUNT)
        and len(x) >= 2 * torch.get_num_threads()  # a thread takes two images at a time
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and conv.weight.dtype == torch.float32
        and (conv.groups, conv.padding_mode, conv.bias) == (1, "zeros", None)
        and (conv.kernel_size, conv.stride, conv.dilation, conv.padding)
        == tuple((value, value) for value in (kernel, stride, dilation, same_padding))
        and kernel % 2 == 1
        and stride <= 2
        and x.shape[1] == conv.in_channels
        and (kernel > 1 or conv.in_channels % 2 == conv.out_channels % 2 == 0)  # pairs need padding
    )


def supports_channelwise_op(x: Tensor, weight: Tensor, is_training: bool) -> bool:
    """Return whether `apply_depthwise_conv` or `sample_bilinear` should run on `x` with `weight`."""
    # PyTorch's versions are so slow that the kernels win on smaller feature maps too.
    if not _supports_kernels(x, is_training, MIN_ELEMENT_COUNT // 8):
        return False
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu") == torch.bfloat16
    return weight.dtype == x.dtype


def supports_depthwise_conv(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether `apply_depthwise_conv` should compute `conv` on `x`."""
    return (
        supports_channelwise_op(x, conv.weight, conv.training)
        and x.shape[1] == conv.in_channels == conv.out_channels == conv.groups
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def supports_batch_norm_act(x: Tensor, norm: nn.BatchNorm2d, activation: nn.Module) -> bool:
    """Return whether `apply_batch_norm_act` should compute `activation(norm(x))`."""
    is_supported = _supports_kernels(x, norm.training, MIN_ELEMENT_COUNT)
    return is_supported and _supports_norm_layers(x.shape[1], norm, activation)


def supports_conv_norm_act(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, activation: nn.Module) -> bool:
    """Return whether `apply_bf16_conv` should compute `activation(norm(conv(x)))`."""
    is_supported = supports_bf16_conv(x, conv) and not _has_hooks(conv) and norm.training
    return is_supported and x.shape[2] > 2 and _supports_norm_layers(conv.out_channels, norm, activation)


def _supports_norm_layers(channels: int, norm: nn.BatchNorm2d, activation: nn.Module) -> bool:
    return (
        type(activation) in ACTIVATION_GATES
        and channels == norm.num_features
        and channels % 8 == 0
        and all(value is not None for value in (norm.weight, norm.bias, norm.running_mean, norm.momentum))
        and norm.weight.dtype == torch.float32
        and norm.track_running_stats
        and not (_has_hooks(norm) or _has_hooks(activation) or _has_any_global_hook())  # it would skip them
    )


def apply_conv3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` (N, C, H, W) with `weight` (out, C, 3, 3), with a padding and a stride of 1."""
    from pomona.ops.winograd import WinogradConv

    return WinogradConv.apply(x, weight)


def apply_bf16_conv(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None, activation: nn.Module | None = None
) -> Tensor:
    """Return `conv(x)`, or with `norm` `activation(norm(conv(x)))`, in bfloat16 and channels-last."""
    from pomona.ops.bf16_conv import BF16Conv

    norm_parameters = (None, None) if norm is None else (norm.weight, norm.bias)
    return BF16Conv.apply(x.bfloat16(), conv.weight, *norm_parameters, conv, norm, activation)


def apply_depthwise_conv(x: Tensor, weight: Tensor, *geometry: object) -> Tensor:
    """Convolve `x` (N, C, H, W) with `weight` (C, 1, h, w). `geometry` is stride, padding, dilation."""
    from pomona.ops.depthwise import DepthwiseConv

    return DepthwiseConv.apply(_apply_autocast(x), weight, *geometry)


def sample_bilinear(x: Tensor, points: Tensor) -> Tensor:
    """Return samples (N, P, C) of `x` (N, C, H, W) at `points` (N, P, 3): pixel row, column, weight."""
    from pomona.ops.bilinear import BilinearSampling

    return BilinearSampling.apply(_apply_autocast(x), points.float().contiguous())


def apply_batch_norm_act(x: Tensor, norm: nn.BatchNorm2d, activation: nn.Module) -> Tensor:
    """Return `activation(norm(x))` in training mode, channels-last, and update the statistics of `norm`."""
    from pomona.ops.batch_norm import BatchNormAct

    x = x.contiguous(memory_format=torch.channels_last)
    return BatchNormAct.apply(x, norm.weight, norm.bias, norm, activation)


def _apply_autocast(x: Tensor) -> Tensor:
    return x.bfloat16() if torch.is_autocast_enabled("cpu") else x


def _supports_kernels(x: Tensor, is_training: bool, min_element_count: int) -> bool:
    is_eager = type(x) is Tensor and not torch.compiler.is_compiling()
    if not (IS_SUPPORTED and is_training and is_eager and x.is_cpu) or _is_tracing():
        return False
    return x.ndim == 4 and x.numel() >= min_element_count and x.dtype in (torch.float32, torch.bfloat16)


def _is_tracing() -> bool:
    """A JIT trace, `torch.func` and a dispatch mode (the FLOP counter) cannot observe a Numba kernel."""
    has_dispatch_mode = torch._C._len_torch_dispatch_stack() > 0
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or has_dispatch_mode


def _has_hooks(module: nn.Module) -> bool:
    forward_hooks = module._forward_pre_hooks or module._forward_hooks
    return bool(forward_hooks or module._backward_pre_hooks or module._backward_hooks)
