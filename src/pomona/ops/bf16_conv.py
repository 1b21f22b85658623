"""A bfloat16 convolution and its gradients, band by band, optionally fused with BatchNorm and an activation.

A small network's step is limited by memory bandwidth. So the backward pass takes each band from the
activation's gradient to both gradients of the convolution while it is in the CPU cache. The weight gradient
sums over pixels, so its pairs hold the same pixel of two images. The kernels take maps as (N, H, W, C).
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray, uint16, uint32
from torch import Tensor, nn

from pomona.ops import batch_norm
from pomona.ops.batch_norm import Gate, backprop_rows, sum_block_moments
from pomona.ops.bf16_matmul import multiply_pairs
from pomona.ops.conv_layout import ConvLayout, compute_conv_layout
from pomona.ops.jit import (
    Gradients,
    compile_entry_point,
    compile_parallel,
    compile_serial,
    to_array,
    to_storage_type,
)

PIXELS_PER_PRODUCT = 96  # of the weight gradient, so that its operands stay in the L1 cache


class BF16Conv(torch.autograd.Function):
    """`conv(x)`, or with `norm` `activation(norm(conv(x)))`. The three parameters are those of the layers."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Any, bias: Any, conv: Any, norm: Any, activation: Any
    ) -> Tensor:
        out_channels, kernel, stride = len(weight), weight.shape[2], conv.stride[0]
        pixels, height, width = _to_pixels(x), -(-x.shape[2] // stride), -(-x.shape[3] // stride)
        ctx.layout = compute_conv_layout(*pixels.shape[1:], out_channels, kernel, stride, conv.padding[0])
        ctx.geometry = conv.stride, conv.padding, conv.dilation
        y = _allocate_features(len(x), out_channels, height, width)
        column_count = 0 if norm is None else batch_norm.count_columns(width, out_channels)
        moments = np.zeros((len(x) * -(-height // ctx.layout.band_height), 2, column_count), np.float32)
        pairs = _pack_weight(_to_taps(weight).transpose(1, 2, 0), np.arange(kernel**2))
        _convolve_batch(pixels, pairs, ctx.layout, _to_pixels(y), moments, torch.get_num_threads())
        ctx.save_for_backward(x, weight, *[y, scale, bias] * (norm is not None))
        return y if norm is None else batch_norm.normalize_batch(ctx, y, moments, 0, norm, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        x, weight, *norm_inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            x, weight, *parameters = inputs = batch_norm.create_views(x, weight, *norm_inputs[1:])
            y = nn.functional.conv2d(x, weight.bfloat16(), None, *ctx.geometry)
            y = batch_norm.normalize_natively(ctx, y, *parameters) if parameters else y
            gradients = torch.autograd.grad(y, inputs, grad_output, create_graph=True)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(inputs))
        gradient, grad_scale, grad_bias = _to_pixels(grad_output), None, None
        norm_arguments = gradient, np.zeros((0, 0), np.float32), None
        if norm_inputs:
            y_pixels = _to_pixels(norm_inputs[0])
            grad_scale, grad_bias, factors = batch_norm.sum_gradients(ctx, y_pixels, gradient)
            norm_arguments = y_pixels, factors, ctx.gate
        grad_x = _allocate_features(len(x) * ctx.needs_input_grad[0], *x.shape[1:])
        pairs = _pack_weight(_to_taps(weight).transpose(1, 0, 2), ctx.layout.phase_taps)
        sums = np.zeros((torch.get_num_threads(), weight.numel()), np.float32)
        _backprop_batch(_to_pixels(x), gradient, *norm_arguments, pairs, ctx.layout, _to_pixels(grad_x), sums)
        grad_weight = (
            torch.from_numpy(sums).sum(0).view(*weight.shape[2:], -1, len(weight)).permute(3, 2, 0, 1)
        )
        return grad_x if len(grad_x) else None, grad_weight, grad_scale, grad_bias, None, None, None


def _allocate_features(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last)


def _to_pixels(x: Tensor) -> ndarray:
    return to_array(x.permute(0, 2, 3, 1).contiguous())


def _to_taps(weight: Tensor) -> ndarray:
    """Return `weight` as (out channels, taps, channels)."""
    return weight.numpy(force=True).transpose(0, 2, 3, 1).reshape(len(weight), -1, weight.shape[1])


@compile_entry_point
def _pack_weight(weight: ndarray, taps: ndarray) -> ndarray:
    """Return the `taps` of `weight` (taps, terms, columns) as a matrix of pairs of terms, padded by zeros."""
    _, term_count, column_count = weight.shape
    pairs = np.zeros((len(taps), (term_count + 1) // 2, column_count, 2), uint16)
    for index, tap in enumerate(taps):
        for term in range(term_count):
            for column in range(column_count):
                pairs[index, term // 2, column, term % 2] = to_storage_type(weight[tap, term, column], pairs)
    return pairs.reshape(-1, 2 * column_count).view(uint32)


@compile_serial
def _allocate_band(image: ndarray, height: int, padding: int) -> ndarray:
    """The extra row holds the second half of the last pair, if the channel count is odd."""
    return np.zeros((height + 2 * padding + 1, (image.shape[1] + 2 * padding) * image.shape[2]), uint16)


@compile_serial
def _pad_rows(image: ndarray, top: int, padding: int, band: ndarray) -> ndarray:
    """Return the rows of `image` from `top` with `padding` on all sides, flattened, in `band` if needed."""
    if padding == 0:
        return image[top : top + len(band) - 1].ravel()
    for index in range(len(band) - 1):
        target = band[index, padding * image.shape[2] :]
        if 0 <= top + index - padding < len(image):
            source = image[top + index - padding].ravel()
            for k in range(len(source)):
                target[k] = source[k]
        else:
            target[:] = 0
    return band.ravel()


@compile_serial
def _interleave_halves(first: ndarray, second: ndarray, pairs: ndarray) -> None:
    for k in range(len(first)):
        pairs[k] = uint32(first[k]) | uint32(second[k]) << uint32(16)


@compile_serial
def _convolve_bands(
    x: ndarray, weight: ndarray, layout: ConvLayout, y: ndarray, moments: ndarray, part: int, part_count: int
) -> None:
    """Write `part` of `part_count` of the bands of `y`, and their `moments` unless those have no columns."""
    height, band_count = layout.band_height, -(-y.shape[1] // layout.band_height)
    band, unit_count = _allocate_band(x[0], height * layout.stride, layout.padding), len(x) * band_count
    origin = np.zeros(moments.shape[2], np.float32)  # bfloat16 has too few digits for float32 sums to cancel
    for index in range(part * unit_count // part_count, (part + 1) * unit_count // part_count):
        image, top = index // band_count, index % band_count * height
        padded, out = (
            _pad_rows(x[image], top * layout.stride, layout.padding, band),
            y[image, top : top + height],
        )
        pixels = layout.pixels[: len(out) * out.shape[1]]
        multiply_pairs(padded, pixels, layout.patch_pairs, weight, out.ravel(), layout.out_rows)
        if len(origin):
            sum_block_moments(out.reshape(-1, len(origin)), origin, moments[index])


@compile_serial
def _backprop_bands(
    x: ndarray, gradient: ndarray, y: ndarray, factors: ndarray, gate: Gate, weight: ndarray,
    layout: ConvLayout, grad_x: ndarray, sums: ndarray, part: int, part_count: int,
) -> None:  # fmt: skip
    """For `part` of `part_count`, write `grad_x` unless it is empty, and add to the weight's `sums`.

    `gradient` is that of the activation's output, or with empty `factors` that of the convolution's, `y`.
    """
    stride, padding, height = layout.stride, layout.padding, layout.band_height
    band_count, out_channels = -(-y.shape[1] // height), y.shape[3]
    x_bands = [_allocate_band(x[0], height * stride, padding) for _ in range(2)]
    grad_band = _allocate_band(y[0], height, padding)
    buffers = np.empty((2, height + 2 * padding, *y.shape[2:]), uint16)
    x_pairs, grad_pairs = (
        np.empty(x_bands[0].size, uint32),
        np.empty((len(layout.pixels), out_channels), uint32),
    )
    unit_count = (len(x) + 1) // 2 * band_count
    for index in range(part * unit_count // part_count, (part + 1) * unit_count // part_count):
        top = index % band_count * height
        start, stop = max(top - padding, 0), top + height + padding
        inputs, gradients = [x_bands[0].ravel()] * 2, [grad_band.ravel()] * 2
        for half in range(2):
            image = index // band_count * 2 + half
            if image == len(x):  # the last image of an odd batch is paired with zeros
                inputs[1], gradients[1] = inputs[0], np.zeros_like(gradients[0])
                break
            grad_y = gradient[image, start:stop]
            if len(factors):
                rows, grad_y = grad_y, buffers[half, : len(grad_y)]
                backprop_rows(y[image, start:stop].ravel(), rows.ravel(), factors, gate, grad_y.ravel())
            if len(grad_x):
                padded = _pad_rows(grad_y, top - start, padding, grad_band)
                out = grad_x[image, top * stride : (top + height) * stride].ravel()
                for phase, targets in enumerate(layout.phase_targets):
                    first, last = layout.phase_bounds[phase], layout.phase_bounds[phase + 1]
                    pixels = layout.phase_pixels[phase, : np.searchsorted(targets, len(out))]
                    multiply_pairs(
                        padded, pixels, layout.phase_pairs[first:last], weight[first:last], out, targets
                    )
            inputs[half] = _pad_rows(x[image], top * stride, padding, x_bands[half])
            gradients[half] = grad_y[top - start : top - start + height].ravel()
        _interleave_halves(inputs[0], inputs[1], x_pairs)
        _interleave_halves(gradients[0], gradients[1], grad_pairs.ravel())
        pixels = layout.pixels[: len(gradients[0]) // out_channels]
        for first in range(0, len(pixels), PIXELS_PER_PRODUCT):
            columns = pixels[first : first + PIXELS_PER_PRODUCT]
            multiply_pairs(x_pairs, layout.patch, columns, grad_pairs[first:], sums, layout.out_rows)


@compile_parallel
def _convolve_batch(
    x: ndarray, weight: ndarray, layout: ConvLayout, y: ndarray, moments: ndarray, part_count: int
) -> None:
    for part in prange(part_count):
        _convolve_bands(x, weight, layout, y, moments, np.int64(part), part_count)


@compile_parallel
def _backprop_batch(
    x: ndarray, gradient: ndarray, y: ndarray, factors: ndarray, gate: Gate, weight: ndarray,
    layout: ConvLayout, grad_x: ndarray, sums: ndarray,
) -> None:  # fmt: skip
    for part in prange(len(sums)):
        _backprop_bands(
            x, gradient, y, factors, gate, weight, layout, grad_x, sums[part], np.int64(part), len(sums)
        )
