"""A 3×3 convolution and its gradients by Winograd's F(4×4, 3×3) (Lavin and Gray 2016).

It takes a quarter of the multiplications. The kernels take feature maps as (N, H, W × C) and tiles as
(6, 6, tiles, C), in row-major order. They work on bands, each one row of tiles, so that the intermediate
result of a transform's two passes stays in the CPU cache.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from numpy import float32, ndarray
from torch import Tensor

from pomona.ops.dispatch import WINOGRAD_KERNEL_TRANSFORM
from pomona.ops.jit import Gradients, compile_parallel, compile_serial, split_rows, to_row_array

KERNEL_TRANSFORM_2D = torch.kron(WINOGRAD_KERNEL_TRANSFORM, WINOGRAD_KERNEL_TRANSFORM)
MIN_TILE_COUNT = 64  # per matrix product; with fewer, reading the weights takes longer than multiplying
TWO, FOUR, FIVE, EIGHT = map(float32, (2, 4, 5, 8))


class WinogradConv(torch.autograd.Function):
    """A 3×3 convolution of stride 1 and padding 1, in float32."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        y, kernel = _allocate_features(x, len(weight)), _transform_kernel(weight.permute(2, 3, 1, 0))
        x_rows, y_rows = to_row_array(x), to_row_array(y)
        for chunk in _split_bands(x):
            chunk.write_output(chunk.transform_input(x_rows) @ kernel, y_rows)
        return y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: only PyTorch's gradients are differentiable
            geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            return torch.ops.aten.convolution_backward(
                grad_y, x, weight, None, *geometry, [*ctx.needs_input_grad, False]
            )[:2]
        grad_x = _allocate_features(x, x.shape[1])
        kernel = _transform_kernel(weight.permute(2, 3, 0, 1).flip(0, 1))
        x_rows, grad_x_rows, grad_y_rows = to_row_array(x), to_row_array(grad_x), to_row_array(grad_y)
        grad_kernel = torch.zeros_like(kernel)
        for chunk in _split_bands(x):
            grad_tiles = chunk.transform_input(grad_y_rows)  # both gradients are convolutions of grad_y
            chunk.write_output(grad_tiles @ kernel, grad_x_rows)
            grad_kernel.baddbmm_(grad_tiles.mT, chunk.transform_input(x_rows, is_inner=True))
        grad_weight = (KERNEL_TRANSFORM_2D @ grad_kernel.view(36, -1)).view(3, 3, *weight.shape[:2])
        return grad_x, grad_weight.flip(0, 1).permute(2, 3, 0, 1)


class _BandChunk(NamedTuple):
    first_band: int
    band_count: int
    width: int  # of the feature map, in pixels

    def transform_input(self, x: ndarray, is_inner: bool = False) -> Tensor:
        tiles = torch.empty(6, 6, self.band_count * ceil(self.width / 4), x.shape[2] // self.width)
        _transform_input(x, self.first_band, self.band_count, tiles.numpy(), is_inner)
        return tiles.flatten(0, 1)

    def write_output(self, products: Tensor, y: ndarray) -> None:
        _transform_output(y, self.first_band, self.band_count, products.unflatten(0, (6, 6)).numpy())


def _split_bands(x: Tensor) -> Iterator[_BandChunk]:
    batch_size, channels, height, width = x.shape
    rows, columns = batch_size * ceil(height / 4), ceil(width / 4)
    chunks = split_rows(rows, 36 * columns * channels, ceil(MIN_TILE_COUNT / columns))
    return (_BandChunk(first_band, band_count, width) for first_band, band_count in chunks)


def _allocate_features(x: Tensor, channels: int) -> Tensor:
    return torch.empty((len(x), channels, *x.shape[2:]), dtype=x.dtype, memory_format=torch.channels_last)


def _transform_kernel(kernel: Tensor) -> Tensor:
    """Transform `kernel` (3, 3, in, out) to (36, in, out)."""
    return (KERNEL_TRANSFORM_2D.T @ kernel.reshape(9, -1)).view(36, *kernel.shape[2:])


@compile_serial
def _transform_input_1d(
    a: float32, b: float32, c: float32, d: float32, e: float32, f: float32, is_inner: bool
) -> tuple:
    """Multiply six values by Bᵀ, or if `is_inner` the inner four by A."""
    if is_inner:
        p, q, r, s = b + d, c + e, b + FOUR * d, TWO * c + EIGHT * e
        return b, p + q, p - q, r + s, r - s, e
    p, q, r, s = e - FOUR * c, d - FOUR * b, e - c, TWO * (d - b)
    return FOUR * a - FIVE * c + e, p + q, p - q, r + s, r - s, FOUR * b - FIVE * d + f


@compile_serial
def _transform_output_1d(a: float32, b: float32, c: float32, d: float32, e: float32, f: float32) -> tuple:
    """Multiply six values by Aᵀ."""
    p, q, r, s = b + c, b - c, d + e, d - e
    return a + p + r, q + TWO * s, p + FOUR * r, q + EIGHT * s + f


@compile_serial
def _get_row(image: ndarray, y: int, default: ndarray) -> ndarray:
    return image[y] if 0 <= y < len(image) else default


@compile_serial
def _transform_input_band(
    image: ndarray, top: int, tiles: ndarray, first_tile: int, tile_count: int, is_inner: bool
) -> None:
    channels = tiles.shape[3]
    band = np.zeros((7, (4 * tile_count + 2) * channels), float32)  # the last row is the zero padding
    a, b = _get_row(image, top - 1, band[6]), image[top]
    c, d = _get_row(image, top + 1, band[6]), _get_row(image, top + 2, band[6])
    e, f = _get_row(image, top + 3, band[6]), _get_row(image, top + 4, band[6])
    for x in range(image.shape[1]):
        i = np.uint64(x + channels)  # unsigned, so that Numba emits no check for a negative index
        values = _transform_input_1d(a[x], b[x], c[x], d[x], e[x], f[x], is_inner)
        band[0, i], band[1, i], band[2, i], band[3, i], band[4, i], band[5, i] = values
    pixels = band.reshape(7, -1, channels)
    for row in range(6):
        out = tiles[row]
        for column in range(tile_count):
            p, t = pixels[row, 4 * column :], first_tile + column
            for k in range(channels):
                values = _transform_input_1d(p[0, k], p[1, k], p[2, k], p[3, k], p[4, k], p[5, k], is_inner)
                out[0, t, k], out[1, t, k], out[2, t, k], out[3, t, k], out[4, t, k], out[5, t, k] = values


@compile_serial
def _transform_output_band(
    image: ndarray, top: int, tiles: ndarray, first_tile: int, tile_count: int
) -> None:
    channels = tiles.shape[3]
    band = np.empty((9, 4 * tile_count * channels), float32)  # the last three rows absorb the overhang
    pixels = band.reshape(9, -1, channels)
    for row in range(6):
        src = tiles[row]
        for column in range(tile_count):
            p, t = pixels[row, 4 * column :], first_tile + column
            for k in range(channels):
                p[0, k], p[1, k], p[2, k], p[3, k] = _transform_output_1d(
                    src[0, t, k], src[1, t, k], src[2, t, k], src[3, t, k], src[4, t, k], src[5, t, k]
                )
    a, b = image[top], _get_row(image, top + 1, band[6])
    c, d = _get_row(image, top + 2, band[7]), _get_row(image, top + 3, band[8])
    for x in range(image.shape[1]):
        values = _transform_output_1d(band[0, x], band[1, x], band[2, x], band[3, x], band[4, x], band[5, x])
        a[x], b[x], c[x], d[x] = values


@compile_parallel
def _transform_input(x: ndarray, first_band: int, band_count: int, tiles: ndarray, is_inner: bool) -> None:
    """Transform each 6×6 patch of the padded `x` into `tiles`; if `is_inner`, the 4×4 patch at its center."""
    image_bands, tile_count = (x.shape[1] + 3) // 4, tiles.shape[2] // band_count
    for band in prange(band_count):
        image, row = divmod(first_band + np.int64(band), image_bands)
        _transform_input_band(x[image], 4 * row, tiles, np.int64(band) * tile_count, tile_count, is_inner)


@compile_parallel
def _transform_output(y: ndarray, first_band: int, band_count: int, tiles: ndarray) -> None:
    """Transform each of `tiles` into a 4×4 patch of `y`."""
    image_bands, tile_count = (y.shape[1] + 3) // 4, tiles.shape[2] // band_count
    for band in prange(band_count):
        image, row = divmod(first_band + np.int64(band), image_bands)
        _transform_output_band(y[image], 4 * row, tiles, np.int64(band) * tile_count, tile_count)
