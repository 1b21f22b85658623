"""Building blocks of dynamic convolutions, whose kernel depends on the sample."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pomona.ops import dispatch


class PooledNorm(nn.BatchNorm1d):
    """BatchNorm on (batch, channels) vectors. A batch of one uses the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) == 1:
            mean, variance = self.running_mean, self.running_var
            return functional.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class GlobalDescriptor(nn.Module):
    """Pools a feature map of `channels` to (batch, `width`) vectors, the input of the kernel attentions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = max(channels // 16, 16)
        self.reduce = create_kaiming_linear(channels, self.width, bias=False)
        self.norm = PooledNorm(self.width, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.reduce(x.mean((2, 3)))).relu()


def create_kaiming_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """Return a linear layer with Kaiming-normal (fan-out) weights and, if `bias`, a zero bias."""
    linear = nn.Linear(in_features, out_features, bias)
    nn.init.kaiming_normal_(linear.weight, mode="fan_out")
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def compute_linear_decay(epoch: float, epochs: int, max_epochs: float) -> float:
    """Return a factor that falls from 1 to 0 over a tenth of `epochs`, or over `max_epochs` if shorter."""
    return max(0.0, 1 - epoch / min(max_epochs, epochs / 10))


def convolve_per_sample(x: Tensor, kernels: Tensor, stride: int = 1, use_cpu_kernels: bool = False) -> Tensor:
    """Convolve sample i of `x` with kernel i, with "same" padding.

    Args:
        x: (batch, in_channels, height, width).
        kernels: (batch, out_channels, size, size, in_channels / groups).
        use_cpu_kernels: Whether a depthwise convolution may run on `pomona.ops`.
    """
    batch, channels, height, width = x.shape
    _, out_channels, size, _, group_width = kernels.shape
    if torch.compiler.is_exporting():
        return _convolve_patches(x, kernels, stride)
    # The batch is folded into the channels, which stay last in memory.
    folded = x.permute(2, 3, 0, 1).reshape(1, height, width, batch * channels).permute(0, 3, 1, 2)
    weight, padding = kernels.flatten(0, 1).permute(0, 3, 1, 2), size // 2
    use_cpu_kernels = use_cpu_kernels and (group_width, out_channels) == (1, channels)
    if use_cpu_kernels and dispatch.supports_channelwise_op(folded, weight, weight.requires_grad):
        y = dispatch.apply_depthwise_conv(folded, weight, (stride, stride), (padding, padding), (1, 1))
    else:
        y = functional.conv2d(folded, weight, None, stride, padding, groups=batch * channels // group_width)
    return y[0].unflatten(0, (batch, out_channels)).contiguous(memory_format=torch.channels_last)


def _convolve_patches(x: Tensor, kernels: Tensor, stride: int) -> Tensor:
    """Compute the same by unfolding. An exported group count cannot depend on a dynamic batch size."""
    _, out_channels, size, _, group_width = kernels.shape
    groups = x.shape[1] // group_width
    patches = functional.unfold(x, size, padding=size // 2, stride=stride).unflatten(1, (groups, -1))
    y = kernels.permute(0, 1, 4, 2, 3).flatten(2).unflatten(1, (groups, -1)) @ patches
    return y.reshape(-1, out_channels, *((length - 1) // stride + 1 for length in x.shape[2:]))
