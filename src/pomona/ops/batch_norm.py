"""Training-mode BatchNorm fused with its activation, in fewer passes over memory.

The kernels take a feature map as (rows, columns), where a row holds the channels of one or more pixels.
Each block of `BLOCK_ROWS` rows accumulates into its own entry of `sums`. `affine` holds the mean, scale
and bias of each column. A `gate` of None selects SiLU.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32, int32, ndarray, uint64
from torch import Tensor, nn

from pomona.ops.dispatch import ACTIVATION_GATES, PiecewiseLinearGate
from pomona.ops.jit import (
    Gradients,
    clamp_value,
    compile_parallel,
    compile_serial,
    to_float32,
    to_row_array,
    to_storage_type,
)

Gate = PiecewiseLinearGate | None

VECTOR_WIDTH = 64  # elements per iteration of a vectorized loop; a remainder takes the scalar path
MIN_ROW_WIDTH, BLOCK_ROWS = 256, 64
ZERO, ONE, MAX_LOGIT, LOG2_E, LN_2 = map(float32, (0, 1, 40, np.log2(np.e), np.log(2)))
ROUNDING_OFFSET = float32(1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits
PADE_1, PADE_2, PADE_3 = map(float32, (1 / 2, 1 / 10, 1 / 120))


class BatchNormAct(torch.autograd.Function):
    """`activation(norm(x))` for channels-last `x`; `weight` and `bias` are those of `norm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, activation: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        rows = to_row_array(x).reshape(-1, count_columns(x.shape[3], x.shape[1]))
        # Moments about a value near the mean avoid cancellation; a corner pixel would be an outlier.
        origin = x[0, :, x.shape[2] // 2, x.shape[3] // 2].float().numpy(force=True)
        _sum_moments(rows, _tile_channels(origin, rows), moments := _allocate_sums(rows))
        return normalize_batch(ctx, x, moments, origin, norm, activation)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            inputs = create_views(*ctx.saved_tensors)
            y = normalize_natively(ctx, *inputs)
            return *torch.autograd.grad(y, inputs, grad_y, create_graph=True), None, None
        x = ctx.saved_tensors[0]
        values, gradient, grad_x = to_row_array(x), to_row_array(grad_y), torch.empty_like(x)
        grad_weight, grad_bias, factors = sum_gradients(ctx, values, gradient)
        _backprop_blocks(values.ravel(), gradient.ravel(), factors, ctx.gate, to_row_array(grad_x).ravel())
        return grad_x, grad_weight, grad_bias, None, None


def count_columns(width: int, channels: int) -> int:
    """Return the row length for a map of `width` pixels: whole vectors if possible, within an image row."""
    aligned_count = VECTOR_WIDTH // math.gcd(VECTOR_WIDTH, channels)
    return channels * math.gcd(width, max(aligned_count, MIN_ROW_WIDTH // 2 ** (channels - 1).bit_length()))


def normalize_batch(ctx: Any, x: Tensor, moments: ndarray, origin: Any, norm: Any, activation: Any) -> Tensor:
    """Return `activation(norm(x))`, update the statistics of `norm`, and keep the batch's in `ctx`.

    `moments` are the partial sums of `sum_block_moments`, about the value `origin` of each channel.
    """
    channels, pixel_count, y = x.shape[1], x.numel() // x.shape[1], torch.empty_like(x)
    rows = to_row_array(x).reshape(-1, moments.shape[2])
    offset, mean_square = _reduce_sums(moments, channels) / pixel_count
    mean, variance = origin + offset, np.maximum(mean_square - offset**2, 0)
    ctx.inverse_std = (variance + norm.eps) ** -0.5
    scale = norm.weight.numpy(force=True) * ctx.inverse_std
    ctx.affine = _tile_channels([mean, scale, norm.bias.numpy(force=True)], rows)
    ctx.eps, ctx.activation, ctx.gate = norm.eps, activation, ACTIVATION_GATES[type(activation)]
    _apply_norm_act(rows, ctx.affine, ctx.gate, to_row_array(y).reshape(rows.shape))

    unbiased_variance = variance * pixel_count / (pixel_count - 1)
    norm.running_mean.lerp_(torch.from_numpy(mean).float(), norm.momentum)
    norm.running_var.lerp_(torch.from_numpy(unbiased_variance).float(), norm.momentum)
    norm.num_batches_tracked += 1
    return y


def sum_gradients(ctx: Any, x: ndarray, grad_y: ndarray) -> tuple[Tensor, Tensor, ndarray]:
    """Return the gradients of the weight and the bias, and the `factors` of `backprop_rows`."""
    rows, channels = x.reshape(-1, ctx.affine.shape[1]), len(ctx.inverse_std)
    sums = _allocate_sums(rows)
    _sum_gradients(rows, ctx.affine, ctx.gate, grad_y.reshape(rows.shape), sums)
    grad_bias, grad_scale = _reduce_sums(sums, channels)
    grad_weight = grad_scale * ctx.inverse_std
    means = _tile_channels([grad_bias, grad_weight * ctx.inverse_std], rows) / (x.size // channels)
    factors = np.concatenate([ctx.affine, means])
    return torch.from_numpy(grad_weight).float(), torch.from_numpy(grad_bias).float(), factors


def normalize_natively(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Repeat `normalize_batch` in PyTorch, whose gradients can be differentiated, as `create_graph` needs."""
    return ctx.activation(nn.functional.batch_norm(x, None, None, weight, bias, True, eps=ctx.eps))


def create_views(*tensors: Tensor) -> list[Tensor]:
    """Return views of `tensors`: their gradients are one call's alone, even if a layer is applied twice."""
    return [tensor.view_as(tensor).requires_grad_() for tensor in tensors]


def _tile_channels(channel_values: Any, rows: ndarray) -> ndarray:
    values = np.array(channel_values, float32)
    return np.concatenate([values] * (rows.shape[1] // values.shape[-1]), -1)


def _allocate_sums(rows: ndarray) -> ndarray:
    return np.zeros((math.ceil(len(rows) / BLOCK_ROWS), 2, rows.shape[1]), float32)


def _reduce_sums(sums: ndarray, channel_count: int) -> ndarray:
    return sums.sum(0, dtype=np.float64).reshape(2, -1, channel_count).sum(1)


@compile_serial
def _compute_sigmoid(x: float32) -> float32:
    """A call to `exp` is not vectorized, so e^x is 2^n × e^r, with e^r by its (3, 3) Padé approximant."""
    x = clamp_value(x, -MAX_LOGIT, MAX_LOGIT)
    rounded = float32(x * LOG2_E + ROUNDING_OFFSET)
    r = x - (rounded - ROUNDING_OFFSET) * LN_2
    even, odd = ONE + r * r * PADE_2, PADE_1 + r * r * PADE_3
    numerator = (even + r * odd) * int32((rounded.view(int32) + 127) << 23).view(float32)
    return numerator / (numerator + (even - r * odd))


@compile_serial
def _evaluate_gate(x: float32, gate: Gate) -> tuple[float32, float32]:
    """Return the factor by which the activation multiplies `x`, and the factor's derivative."""
    if gate is None:
        factor = _compute_sigmoid(x)
        return factor, factor * (ONE - factor)
    slope = float32(gate.slope)
    factor = x * slope + float32(gate.intercept)
    return clamp_value(factor, ZERO, ONE), slope if (factor > ZERO) & (factor < ONE) else ZERO


@compile_serial
def sum_block_moments(x: ndarray, origin: ndarray, sums: ndarray) -> None:
    """Accumulate `x - origin` and its square into `sums`."""
    for row in range(len(x)):
        for k in range(len(origin)):
            value = to_float32(x[row, k]) - origin[k]
            sums[0, k] += value
            sums[1, k] += value * value


@compile_serial
def _apply_block_norm_act(x: ndarray, affine: ndarray, gate: Gate, y: ndarray) -> None:
    for row in range(len(x)):
        for k in range(x.shape[1]):
            value = (to_float32(x[row, k]) - affine[0, k]) * affine[1, k] + affine[2, k]
            y[row, k] = to_storage_type(value * _evaluate_gate(value, gate)[0], y)


@compile_serial
def _backprop_activation(value: float32, gradient: float32, gate: Gate) -> float32:
    factor, derivative = _evaluate_gate(value, gate)
    return gradient * (factor + value * derivative)


@compile_serial
def _sum_block_gradients(x: ndarray, affine: ndarray, gate: Gate, grad_y: ndarray, sums: ndarray) -> None:
    for row in range(len(x)):
        for k in range(x.shape[1]):
            centered = to_float32(x[row, k]) - affine[0, k]
            value = centered * affine[1, k] + affine[2, k]
            gradient = _backprop_activation(value, to_float32(grad_y[row, k]), gate)
            sums[0, k] += gradient
            sums[1, k] += gradient * centered


@compile_serial
def backprop_rows(x: ndarray, grad_y: ndarray, factors: ndarray, gate: Gate, grad_x: ndarray) -> None:
    """Write the gradient of `x` to `grad_x`. These arrays and `grad_y` are whole rows, flattened."""
    width = uint64(factors.shape[1])  # unsigned, so that indexing has no branch for negative values
    for start in range(uint64(0), uint64(len(x)), width):
        for k in range(width):
            centered = to_float32(x[start + k]) - factors[0, k]
            value = centered * factors[1, k] + factors[2, k]
            gradient = _backprop_activation(value, to_float32(grad_y[start + k]), gate)
            projection = factors[3, k] + centered * factors[4, k]  # through the batch mean and variance
            grad_x[start + k] = to_storage_type((gradient - projection) * factors[1, k], grad_x)


@compile_parallel
def _sum_moments(x: ndarray, origin: ndarray, sums: ndarray) -> None:
    for block in prange(len(sums)):
        sum_block_moments(x[block * BLOCK_ROWS : block * BLOCK_ROWS + BLOCK_ROWS], origin, sums[block])


@compile_parallel
def _apply_norm_act(x: ndarray, affine: ndarray, gate: Gate, y: ndarray) -> None:
    for block in prange(-(-len(x) // BLOCK_ROWS)):
        start = block * BLOCK_ROWS
        _apply_block_norm_act(x[start : start + BLOCK_ROWS], affine, gate, y[start:])


@compile_parallel
def _sum_gradients(x: ndarray, affine: ndarray, gate: Gate, grad_y: ndarray, sums: ndarray) -> None:
    """Accumulate the gradient of the activation's input, and its product with x - mean, into `sums`."""
    for block in prange(len(sums)):
        start, stop = block * BLOCK_ROWS, block * BLOCK_ROWS + BLOCK_ROWS
        _sum_block_gradients(x[start:stop], affine, gate, grad_y[start:], sums[block])


@compile_parallel
def _backprop_blocks(x: ndarray, grad_y: ndarray, factors: ndarray, gate: Gate, grad_x: ndarray) -> None:
    block_size = BLOCK_ROWS * factors.shape[1]
    for block in prange(-(-len(x) // block_size)):
        start = block * block_size
        backprop_rows(x[start : start + block_size], grad_y[start:], factors, gate, grad_x[start:])
