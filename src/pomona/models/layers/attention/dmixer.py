"""TransXNet's dual dynamic token mixer (Lou et al. 2023), its two branches, and the pear paper's variant."""

from functools import partial

import torch
from torch import Tensor, nn

from pomona.errors import InputError
from pomona.models.layers.conv import Conv, ConvNormAct, Residual, create_batch_norm
from pomona.models.layers.convs.dynamic import convolve_per_sample


class IDConv(nn.Module):
    """Input-dependent depthwise convolution: the local branch.

    The input, pooled to `kernel` × `kernel`, weights a bank of `kernels` kernels at each kernel position.
    """

    use_cpu_kernels = False

    def __init__(self, channels: int, kernel: int = 7, kernels: int = 2) -> None:
        super().__init__()
        self.kernel_size, hidden = kernel, channels // 4
        self.bank = nn.Parameter(nn.init.trunc_normal_(torch.empty(kernels, channels, kernel**2), std=0.02))
        self.bias = nn.Parameter(nn.init.trunc_normal_(torch.empty(kernels, channels), std=0.02))
        self.choose = nn.Sequential(
            ConvNormAct(channels, hidden, activation=nn.GELU), nn.Conv2d(hidden, kernels * channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        size = self.kernel_size
        pooled = _build_pooling_matrix(size, x, dim=2) @ x @ _build_pooling_matrix(size, x, dim=3).T
        # The global mean is appended to the pooled cells: alone, it would fail BatchNorm in a batch of one.
        vectors = torch.cat([pooled.flatten(2), x.mean((2, 3))[..., None]], 2)
        weights = self.choose(vectors[..., None])[..., 0].unflatten(1, self.bias.shape).softmax(1)
        kernels, bias = (weights[..., :-1] * self.bank).sum(1), (weights[..., -1] * self.bias).sum(1)
        y = convolve_per_sample(x, kernels.unflatten(2, (size, size, 1)), 1, self.use_cpu_kernels)
        return y + bias[..., None, None].to(y.dtype)


def _build_pooling_matrix(bin_count: int, x: Tensor, dim: int) -> Tensor:
    """Return adaptive average pooling of `x` along `dim` as a (`bin_count`, length) matrix.

    The pooling operator exports to ONNX only if `bin_count` divides the length.
    """
    length = x.shape[dim]
    bins, positions = torch.arange(bin_count, device=x.device)[:, None], torch.arange(length, device=x.device)
    in_bin = ((positions + 1) * bin_count > bins * length) & (positions * bin_count < (bins + 1) * length)
    return in_bin.to(x.dtype) / in_bin.sum(1, keepdim=True)


class OSRA(nn.Module):
    """Overlapping spatial reduction attention: the global branch, with keys downsampled by `reduction`.

    It has no position bias, which would tie it to one input size.
    """

    def __init__(self, channels: int, heads: int, reduction: int) -> None:
        super().__init__()
        if channels % heads:
            raise InputError(f"OSRA: channels={channels} must be divisible by heads={heads}.")
        self.head_count = heads
        self.query = nn.Conv2d(channels, channels, 1)
        self.shrink = nn.Sequential()
        if reduction > 1:
            depthwise = partial(ConvNormAct, channels, channels, conv=partial(Conv, groups=channels))
            self.shrink.append(depthwise(reduction + 3, reduction, activation=nn.GELU))
            self.shrink.append(depthwise(activation=nn.Identity))
        self.local = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.key_and_value = nn.Conv2d(channels, 2 * channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.shrink(x)
        key, value = self.key_and_value(reduced + self.local(reduced)).chunk(2, 1)
        query, key, value = map(self._split_heads, (self.query(x), key, value))
        y = nn.functional.scaled_dot_product_attention(query, key, value)
        return y.transpose(1, 2).flatten(2).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape (batch, channels, height, width) to (batch, heads, positions, channels per head)."""
        return x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (self.head_count, -1)).transpose(1, 2)


class DMixer(nn.Module):
    """Sends half of `channels` through each branch. `stride` is the feature map's, in input pixels."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = _compute_branch_width(channels, 2)
        self.local, self.attention = IDConv(width), _build_osra(width, stride)
        self.enhance = _build_token_enhancer(channels)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return self.enhance(torch.cat([self.local(first), self.attention(second)], 1))


class DMixerP(nn.Module):
    """Both branches read one map of `channels` / `reduction` channels; their halves are added crosswise."""

    def __init__(self, channels: int, stride: int, reduction: int = 2) -> None:
        super().__init__()
        width = _compute_branch_width(channels, reduction)
        self.enter = ConvNormAct(channels, width)
        self.local, self.attention = IDConv(width), _build_osra(width, stride)
        self.enhance = _build_token_enhancer(width)
        self.leave = ConvNormAct(width, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        first, second = self.local(x).chunk(2, 1)
        return self.leave(self.enhance(self.attention(x) + torch.cat([second, first], 1)))


def _compute_branch_width(channels: int, reduction: int) -> int:
    if reduction < 1 or channels % (2 * reduction) or channels < 4 * reduction:
        raise InputError(f"D-Mixer: channels={channels} / reduction={reduction} must be even and at least 4.")
    return channels // reduction


def _build_osra(channels: int, stride: int) -> OSRA:
    """Use TransXNet-T's settings: the keys are at stride 32, and a finer level has fewer heads."""
    return OSRA(channels, heads=min(max(stride // 4, 1), 8), reduction=max(32 // stride, 1))


def _build_token_enhancer(channels: int) -> Residual:
    """Build the squeezed token enhancer. Its norms follow the activations, so only the last can be fused."""
    hidden = max(16, channels // 8)
    return Residual(
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
        nn.GELU(),
        create_batch_norm(channels),
        nn.Conv2d(channels, hidden, 1),
        nn.GELU(),
        create_batch_norm(hidden),
        ConvNormAct(hidden, channels, conv=nn.Conv2d, activation=nn.Identity),
    )
