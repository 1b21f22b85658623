"""A depthwise convolution: PyTorch's forward pass, with faster gradients."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from pomona.ops.jit import Gradients, compile_parallel, compile_serial, to_float32, to_row_array


class DepthwiseConv(torch.autograd.Function):
    """A depthwise convolution. oneDNN's gradients of it take many times as long as its forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *geometry: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        stride, padding, dilation = ctx.geometry = geometry
        return functional.conv2d(x, weight.to(x.dtype), None, stride, padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        (stride, padding, dilation), create_graph = ctx.geometry, torch.is_grad_enabled()
        if stride != (1, 1):  # insert zeros: oneDNN has a fast input gradient for a stride of 1 only
            size = [x.shape[2 + i] + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) for i in (0, 1)]
            strided_grad, grad_y = grad_y, grad_y.new_zeros(len(x), *size, len(weight)).permute(0, 3, 1, 2)
            grad_y[:, :, :: stride[0], :: stride[1]] = strided_grad
        geometry = [1, 1], padding, dilation, False, [0, 0], len(weight)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad_y, x, weight.to(x.dtype), None, *geometry, [ctx.needs_input_grad[0], create_graph, False]
        )
        if ctx.needs_input_grad[1] and not create_graph:
            sums = np.zeros((len(x), *weight.shape[2:], len(weight)), np.float32)
            _correlate_images(to_row_array(x), to_row_array(grad_y), np.array(ctx.geometry), sums)
            grad_weight = torch.from_numpy(sums.sum(0)).permute(2, 0, 1).unsqueeze(1)
        return grad_x, grad_weight, None, None, None


@compile_serial
def _accumulate_products(x: ndarray, grad_y: ndarray, total: ndarray) -> None:
    for k in range(len(total)):
        total[k] += to_float32(x[k]) * to_float32(grad_y[k])


@compile_serial
def _correlate_image(x: ndarray, grad_y: ndarray, geometry: ndarray, sums: ndarray) -> None:
    (stride, padding, dilation), (height, width, channels) = geometry, sums.shape
    for column in range(width):
        shift = (column * dilation[1] - padding[1]) * channels
        start, stop = max(0, -shift), min(grad_y.shape[1], x.shape[1] - shift)
        totals = np.zeros((height, max(0, stop - start)), np.float32)
        for y in range(0, len(grad_y), stride[0]):
            for row in range(height):
                source_row = y + row * dilation[0] - padding[0]
                if 0 <= source_row < len(x):
                    _accumulate_products(x[source_row, start + shift :], grad_y[y, start:], totals[row])
        for row in range(height):
            for offset in range(0, totals.shape[1], channels):
                pixel = totals[row, offset:]
                for k in range(channels):
                    sums[row, column, k] += pixel[k]


@compile_parallel
def _correlate_images(x: ndarray, grad_y: ndarray, geometry: ndarray, sums: ndarray) -> None:
    """Write each image's weight gradient to `sums` (N, h, w, C)."""
    for image in prange(len(x)):
        _correlate_image(x[image], grad_y[image], geometry, sums[image])
