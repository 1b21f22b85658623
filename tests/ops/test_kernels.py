"""Each CPU kernel against PyTorch's implementation in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import deform_conv2d

from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.models.heads.dyhead import DeformableConv
from pomona.models.layers.conv import Conv, create_batch_norm
from pomona.ops import dispatch
from pomona.ops.conv_layout import compute_conv_layout

pytestmark = pytest.mark.skipif(not dispatch.IS_SUPPORTED, reason="the CPU kernels require x86 Linux")
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "slice": lambda x: LAYOUTS["channels_last"](torch.cat([x, x, x], 1)).chunk(3, 1)[1],
    "expanded": lambda x: x[:1, :, :1, :1].expand_as(x),
}
SIZES, STRIDES, LAYOUT_NAMES = st.integers(1, 19), st.sampled_from([1, 2]), st.sampled_from(list(LAYOUTS))


def run_forward_backward(forward, layer, x, grad_layout):
    """Return the output, the gradients of `x` and of the parameters of `layer`, and its buffers."""
    x = x.detach().requires_grad_()
    y = forward(x)
    grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y.dtype)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], LAYOUTS[grad_layout](grad_y))
    return [y, *gradients, *layer.buffers()]


def assert_all_close(actual_tensors, expected_tensors, tolerance):
    """`tolerance` is relative to the largest magnitude in each expected tensor."""
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1)


def run_batch_norm_pair(x, grad_layout="channels_last", activation=nn.SiLU):
    """Return the results of the kernel and of the float64 reference."""
    norm = create_batch_norm(x.shape[1])
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    reference = nn.Sequential(copy.deepcopy(norm), activation()).double()
    return (
        run_forward_backward(
            lambda x: dispatch.apply_batch_norm_act(x, norm, activation()), norm, x, grad_layout
        ),
        run_forward_backward(reference, reference, x.double(), grad_layout),
    )


@given(st.integers(1, 3), SIZES, SIZES, LAYOUT_NAMES, LAYOUT_NAMES, st.booleans())
def test_conv3x3_matches_float64(batch_size, height, width, layout, grad_layout, is_chunked):
    torch.manual_seed(0)
    conv, x = Conv(5, 19, 3), LAYOUTS[layout](torch.randn(batch_size, 5, height, width))
    reference = copy.deepcopy(conv).double()
    with pytest.MonkeyPatch.context() as patch:
        if is_chunked:
            patch.setattr("pomona.ops.jit.CHUNK_ELEMENT_COUNT", 1)
            patch.setattr("pomona.ops.winograd.MIN_TILE_COUNT", 1)
        actual = run_forward_backward(lambda x: dispatch.apply_conv3x3(x, conv.weight), conv, x, grad_layout)
    assert_all_close(actual, run_forward_backward(reference, reference, x.double(), grad_layout), 5e-5)


@pytest.mark.skipif(not dispatch.IS_AVX512_BF16, reason="the kernel requires AVX-512 bfloat16")
@given(st.data(), st.integers(1, 5), st.integers(3, 19), SIZES, STRIDES, LAYOUT_NAMES, LAYOUT_NAMES)
def test_bf16_conv_matches_float64_and_unfused_kernels(
    data, batch_size, height, width, stride, layout, grad_layout
):
    kernel, dilation = data.draw(st.sampled_from([(1, 1), (3, 1), (3, 2), (5, 1)]))
    counts = st.sampled_from([2, 16, 24, 40, 80, 128, *[3, 17] * (kernel > 1)])
    channels, out_channels, band_size = data.draw(st.tuples(counts, counts, st.sampled_from([1, 10**6])))
    torch.manual_seed(0)
    conv = Conv(channels, out_channels, kernel, stride, dilation).bfloat16().float()
    x = LAYOUTS[layout](torch.randn(batch_size, channels, height, width).bfloat16())

    def run_with_norm(is_fused):
        torch.manual_seed(0)
        layers = norm, _ = create_batch_norm(out_channels), nn.SiLU()
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

        def forward(x):
            if is_fused:
                return dispatch.apply_bf16_conv(x, conv, *layers)
            return dispatch.apply_batch_norm_act(dispatch.apply_bf16_conv(x, conv), *layers)

        return run_forward_backward(forward, nn.ModuleList([conv, norm]), x, grad_layout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pomona.ops.conv_layout.BAND_ELEMENT_COUNT", band_size)
        patch.setattr("pomona.ops.bf16_conv.compute_conv_layout", compute_conv_layout.__wrapped__)
        actual = run_forward_backward(lambda x: dispatch.apply_bf16_conv(x, conv), conv, x, grad_layout)
        assert_all_close(run_with_norm(is_fused=True), run_with_norm(is_fused=False), 1e-2)
    reference = copy.deepcopy(conv).double()
    expected = run_forward_backward(reference, reference, x.double(), grad_layout)
    assert_all_close(actual[:2], expected[:2], 5e-3)  # the rounding of the results to bfloat16
    assert_all_close(actual[2:], expected[2:], 1e-5)


@given(st.data(), st.sampled_from([1, 5, 72]), LAYOUT_NAMES, LAYOUT_NAMES, st.booleans())
def test_depthwise_conv_matches_float64(data, channels, layout, grad_layout, use_bf16):
    kernel, stride, padding, dilation, margin = (
        data.draw(st.tuples(*2 * [st.integers(*bounds)]))
        for bounds in ((1, 5), (1, 3), (0, 5), (1, 5), (0, 9))
    )
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False)
    size = [max(1, (kernel[i] - 1) * dilation[i] + 1 - 2 * padding[i]) + margin[i] for i in (0, 1)]
    x = LAYOUTS[layout](torch.randn(2, channels, *size).bfloat16().float())
    reference = copy.deepcopy(conv).double()
    with torch.autocast("cpu", enabled=use_bf16):
        actual = run_forward_backward(
            lambda x: dispatch.apply_depthwise_conv(x, conv.weight, stride, padding, dilation),
            conv,
            x,
            grad_layout,
        )
    expected = run_forward_backward(reference, reference, x.double(), grad_layout)
    assert_all_close(actual[:2], expected[:2], 2e-2 if use_bf16 else 2e-5)
    assert_all_close(actual[2:], expected[2:], 2e-5)


@given(SIZES, SIZES, STRIDES, st.sampled_from([0.3, 3, 1e12]), st.booleans())
def test_deformable_conv_matches_torchvision(height, width, stride, offset_scale, use_bf16):
    torch.manual_seed(0)
    conv, size = DeformableConv(24, 5, stride), [(length - 1) // stride + 1 for length in (height, width)]
    enable_cpu_kernels(conv)
    offsets = offset_scale * torch.randn(2, 18, *size)
    offsets = offsets.floor() + offsets.frac().abs().clamp(0.01, 0.99)  # the gradient jumps at integers
    inputs = [torch.randn(2, 24, height, width), offsets, torch.rand(2, 9, *size), conv.weight]
    x, offsets, mask, weight = float64_inputs = [tensor.requires_grad_().double() for tensor in inputs]
    expected = deform_conv2d(x, offsets.clamp(-99, 99), weight, stride=stride, padding=1, mask=mask)
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", enabled=use_bf16):
        patch.setattr(dispatch, "MIN_ELEMENT_COUNT", 0)
        actual = conv(*inputs[:3])
    grad_y = torch.randn_like(actual)
    assert_all_close(
        [actual, *torch.autograd.grad(actual, inputs, grad_y)],
        [expected, *torch.autograd.grad(expected, float64_inputs, grad_y.double())],
        2e-2 if use_bf16 else 2e-5,
    )


@pytest.mark.parametrize("offset", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_point_affects_only_its_sample(offset):
    x, points = torch.randn(1, 8, 1, 3, requires_grad=True), torch.tensor([[[offset, offset, 1], [0, 1, 1]]])
    samples = dispatch.sample_bilinear(x, points)
    samples.sum().backward()
    assert samples[0, 0].isnan().all() and samples[0, 1].equal(x[0, :, 0, 1])


@pytest.mark.parametrize("activation", dispatch.ACTIVATION_GATES)
@given(st.integers(2, 3), st.integers(2, 19), SIZES, st.sampled_from([1, 8, 40]), LAYOUT_NAMES, st.booleans())
def test_batch_norm_act_matches_float64(activation, batch_size, height, width, channels, layout, use_bf16):
    torch.manual_seed(0)
    x = 3 * torch.randn(batch_size, channels, height, width) + 1
    actual, expected = run_batch_norm_pair(x.bfloat16() if use_bf16 else x, layout, activation)
    assert_all_close(actual, expected, 2e-2 if use_bf16 else 1e-4)


def test_batch_norm_is_accurate_when_mean_exceeds_std():
    torch.manual_seed(0)
    assert_all_close(*run_batch_norm_pair(torch.randn(4, 8, 60, 60) + 1000), 2e-4)


def test_silu_is_accurate_for_large_inputs_and_propagates_nan():
    norm, x = create_batch_norm(8), torch.linspace(-1, 1, 8000).view(10, 10, 10, 8).permute(0, 3, 1, 2)
    nn.init.constant_(norm.weight, 300)
    actual = dispatch.apply_batch_norm_act(x, norm, nn.SiLU())
    torch.testing.assert_close(actual, nn.functional.silu(norm(x)), atol=2e-4, rtol=1e-5)
    x[3, 2, 1, 0] = torch.nan
    is_nan = dispatch.apply_batch_norm_act(x, norm, nn.SiLU()).isnan().all((0, 2, 3))
    assert is_nan.tolist() == [channel == 2 for channel in range(8)]


def test_kernel_compiles_without_cache_directory():
    from pomona.ops.jit import compile_serial

    assert compile_serial(eval("lambda x: x + 1"))(1) == 2  # a function without a file cannot be cached
