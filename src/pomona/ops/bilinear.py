"""Weighted bilinear sampling of a channels-last feature map. `grid_sample` visits each channel separately."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32, ndarray
from torch import Tensor

from pomona.ops.jit import compile_parallel, compile_serial, to_array, to_float32, to_storage_type

ZERO, ONE = float32(0), float32(1)


class BilinearSampling(torch.autograd.Function):
    """`points` is (N, P, 3): row and column in pixels, and a weight. The map `x` is padded with zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, points: Tensor) -> Tensor:
        ctx.save_for_backward(x, points)
        samples = x.new_empty(*points.shape[:2], x.shape[1])
        _sample_images(to_array(x.permute(0, 2, 3, 1).contiguous()), to_array(points), to_array(samples))
        return samples

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_samples: Tensor) -> tuple[Tensor, Tensor]:
        x, points = ctx.saved_tensors
        pixels, grad_points = to_array(x.permute(0, 2, 3, 1).contiguous()), torch.zeros_like(points)
        grad_array, grad_x = to_array(grad_samples.contiguous()), np.zeros(pixels.shape, float32)
        _backprop_images(pixels, to_array(points), grad_array, grad_x, to_array(grad_points))
        return torch.from_numpy(grad_x).permute(0, 3, 1, 2), grad_points


@compile_serial
def _find_neighbors(coordinate: float32, size: int) -> tuple[int, int, float32, float32, float32, float32]:
    """Return the two pixel indices around `coordinate`, their weights, and 1 for each that is in bounds."""
    floor = np.floor(coordinate)
    lower = int(floor) if -2 < floor < size else -2
    has_lower, has_upper = (ONE if lower >= 0 else ZERO), (ONE if -1 <= lower < size - 1 else ZERO)
    lower_weight, upper_weight = (ONE - coordinate + floor) * has_lower, (coordinate - floor) * has_upper
    return max(lower, 0), min(max(lower + 1, 0), size - 1), lower_weight, upper_weight, has_lower, has_upper


@compile_serial
def _sample_image(x: ndarray, points: ndarray, samples: ndarray) -> None:
    for i in range(len(points)):
        top, bottom, w_top, w_bottom, _, _ = _find_neighbors(points[i, 0], x.shape[0])
        left, right, w_left, w_right, _, _ = _find_neighbors(points[i, 1], x.shape[1])
        w_top, w_bottom = w_top * points[i, 2], w_bottom * points[i, 2]
        for k in range(x.shape[2]):
            upper = w_left * to_float32(x[top, left, k]) + w_right * to_float32(x[top, right, k])
            lower = w_left * to_float32(x[bottom, left, k]) + w_right * to_float32(x[bottom, right, k])
            samples[i, k] = to_storage_type(w_top * upper + w_bottom * lower, samples)


@partial(compile_serial, fastmath={"contract", "reassoc"})  # without reassoc the sum is not vectorized
def _backprop_pixel(
    x: ndarray, grad_x: ndarray, row: int, column: int, grad_samples: ndarray, i: int, weight: float32
) -> float32:
    """Add `weight` × the gradient of sample `i` to one pixel of `grad_x`; return the gradient of `weight`."""
    grad_weight = ZERO
    for k in range(x.shape[2]):
        gradient = to_float32(grad_samples[i, k])
        grad_x[row, column, k] += weight * gradient
        grad_weight += gradient * to_float32(x[row, column, k])
    return grad_weight


@compile_serial
def _backprop_image(
    x: ndarray, points: ndarray, grad_samples: ndarray, grad_x: ndarray, grad_points: ndarray
) -> None:
    for i in range(len(points)):
        top, bottom, w_top, w_bottom, has_top, has_bottom = _find_neighbors(points[i, 0], x.shape[0])
        left, right, w_left, w_right, has_left, has_right = _find_neighbors(points[i, 1], x.shape[1])
        weight = points[i, 2]
        for row, w_row, slope in ((top, w_top, -has_top), (bottom, w_bottom, has_bottom)):
            scale = weight * w_row
            grad_left = _backprop_pixel(x, grad_x, row, left, grad_samples, i, scale * w_left)
            grad_right = _backprop_pixel(x, grad_x, row, right, grad_samples, i, scale * w_right)
            grad_row = w_left * grad_left + w_right * grad_right
            grad_points[i, 0] += weight * slope * grad_row
            grad_points[i, 1] += scale * (has_right * grad_right - has_left * grad_left)
            grad_points[i, 2] += w_row * grad_row


@compile_parallel
def _sample_images(x: ndarray, points: ndarray, samples: ndarray) -> None:
    for image in prange(len(x)):
        _sample_image(x[image], points[image], samples[image])


@compile_parallel
def _backprop_images(
    x: ndarray, points: ndarray, grad_samples: ndarray, grad_x: ndarray, grad_points: ndarray
) -> None:
    for image in prange(len(x)):
        _backprop_image(x[image], points[image], grad_samples[image], grad_x[image], grad_points[image])
