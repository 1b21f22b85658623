"""However a layer is modified or called, its results with the CPU kernels match those without."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.models.heads.dyhead import DeformableConv
from pomona.models.layers.conv import Conv, ConvNormAct
from pomona.models.layers.convs.dynamic import convolve_per_sample
from pomona.ops import dispatch

pytestmark = pytest.mark.skipif(not dispatch.IS_SUPPORTED, reason="the CPU kernels require x86 Linux")


@pytest.fixture(autouse=True)
def no_size_threshold(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_ELEMENT_COUNT", 0)


def configure_kernels(layer, use_kernels=True):
    if use_kernels:
        enable_cpu_kernels(layer)
    return layer


class CenteredConv(Conv):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


def add_gradient_penalty(layer, x):
    y = layer(layer(x))
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()


def count_flops(layer, x):
    with FlopCounterMode(display=False) as counter:
        return layer(x) + counter.get_total_flops() / 1e7


def call_with_global_hook(layer, x):
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: 2 * y):
        return layer(x)


def call_backward_in_autocast(layer, x):
    y = layer(x)
    with torch.autocast("cpu"):
        y.sin().sum().backward(retain_graph=True)
    return y


MODIFICATIONS = {
    "no padding": lambda layer: setattr(layer.conv, "padding", (0, 0)),
    "reflection padding": lambda layer: setattr(layer.conv, "padding_mode", "reflect"),
    "subclass": lambda layer: setattr(layer, "conv", CenteredConv(16, 16, 3)),
    "frozen": lambda layer: layer.requires_grad_(False),
    "frozen statistics": lambda layer: setattr(layer.norm, "track_running_stats", False),
    "pruned": lambda layer: prune.l1_unstructured(layer.norm, "weight", 0.5),
    "backward hook": lambda layer: layer.norm.register_full_backward_hook(lambda _, grad, __: (2 * grad[0],)),
    "pruned convolution": lambda layer: prune.l1_unstructured(layer.conv, "weight", 0.5),
    "convolution hook": lambda layer: layer.conv.register_forward_hook(lambda _, x, y: y.abs()),
    "bias": lambda layer: setattr(layer.conv, "bias", nn.Parameter(torch.ones(16), requires_grad=False)),
    "float64": nn.Module.double,
    "bfloat16": nn.Module.bfloat16,
}
CALLS = {
    "in place": lambda layer, x: layer.conv(layer(x).mul_(2)).relu_(),
    "unbatched": lambda layer, x: layer.conv(x[0]),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "torch.func": lambda layer, x: torch.func.vjp(layer.conv, x)[0],
    "gradient penalty": add_gradient_penalty,
    "FLOP counter": count_flops,
    "global hook": call_with_global_hook,
    "backward in autocast": call_backward_in_autocast,
}


def run_use_case(use_case, stride, use_kernels, use_bf16=False):
    torch.manual_seed(0)
    layer = ConvNormAct(16, 16, 3, stride)
    MODIFICATIONS.get(use_case, id)(layer)
    configure_kernels(layer, use_kernels)
    x = torch.randn(2, 16, 17, 22, dtype=layer.conv.weight.dtype, requires_grad=True)
    for _ in range(2):
        with torch.autocast("cpu", enabled=use_bf16):
            y = CALLS.get(use_case, ConvNormAct.__call__)(layer, x)
        y.sin().sum().backward()
    gradients = [tensor.grad for tensor in (x, *layer.parameters()) if tensor.grad is not None]
    return [y, *gradients, *layer.buffers()]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("use_case", [*MODIFICATIONS, *CALLS])
def test_use_case_matches_native_layers(monkeypatch, use_case, stride):
    monkeypatch.setattr(dispatch, "IS_AVX2", True)  # so that every CPU tests the convolution kernels
    results = (run_use_case(use_case, stride, use_kernels) for use_kernels in (True, False))
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@pytest.mark.skipif(not dispatch.IS_AVX512_BF16, reason="the kernel requires AVX-512 bfloat16")
@pytest.mark.parametrize("use_case", [*MODIFICATIONS, *CALLS])
def test_use_case_matches_native_layers_in_bf16(monkeypatch, use_case):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # else the batch is too small for the kernel
    results = (run_use_case(use_case, 1, use_kernels, use_bf16=True) for use_kernels in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).float().norm() <= 0.1 * expected.float().norm()  # rounding flips a ReLU


def test_hooks_and_eval_mode_bypass_batch_norm_kernel():
    layer, x, hook_calls = configure_kernels(ConvNormAct(16, 16)), torch.randn(2, 16, 8, 8), []
    assert type(layer(x).grad_fn).__name__ == "BatchNormActBackward"
    with layer.activation.register_forward_hook(lambda *_: hook_calls.append("activation")):
        layer(x)
    running_mean = layer.norm.eval().running_mean.clone()
    layer(x)
    assert hook_calls == ["activation"] and layer.norm.running_mean.equal(running_mean)


def apply_deformable_conv(x, use_kernels=True, batch_size=2):
    conv = configure_kernels(DeformableConv(8, 8), use_kernels)
    return conv(x, torch.randn(batch_size, 18, 6, 6), torch.rand(batch_size, 9, 6, 6))


CHANNELWISE_OPS = {
    "depthwise": lambda x, use_kernels: configure_kernels(Conv(8, 8, 3, groups=8), use_kernels)(x),
    "dynamic": lambda x, use_kernels: convolve_per_sample(
        x, torch.randn(2, 8, 3, 3, 1, requires_grad=True), use_cpu_kernels=use_kernels
    ),
    "deformable": apply_deformable_conv,
}


@pytest.mark.parametrize("name", CHANNELWISE_OPS)
def test_float16_autocast_is_not_rounded_to_bfloat16(name):
    def run_op(use_kernels):
        torch.manual_seed(0)
        x = torch.randn(2, 8, 6, 6, requires_grad=True)
        with torch.autocast("cpu", torch.float16):
            y = CHANNELWISE_OPS[name](x, use_kernels)
        return y, *torch.autograd.grad(y.sum(), x)

    torch.testing.assert_close(run_op(True), run_op(False), rtol=0, atol=0)


def test_deformable_conv_accepts_bfloat16_outside_autocast():
    assert apply_deformable_conv(torch.randn(2, 8, 6, 6).bfloat16()).dtype == torch.float32


def test_deformable_conv_rejects_offsets_of_other_batch_size():
    with pytest.raises(RuntimeError, match="same batch size"):
        apply_deformable_conv(torch.randn(2, 8, 6, 6), batch_size=4)
