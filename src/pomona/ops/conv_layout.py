"""The offset tables that turn a convolution and its gradients into products of gathered matrices.

A band is a range of output rows of one image. The kernels copy the rows that it reads into a zero-padded
buffer, where the offset of a value is that of its output pixel plus that of its kernel tap and channel.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy import ndarray

BAND_ELEMENT_COUNT = 40_000  # of a band's input or output, so that its buffers stay in the L2 cache
MAX_STRIDE = 2


class ConvLayout(NamedTuple):
    """The tables of a convolution with "same" padding. Offsets count elements.

    The input gradient is one product for each phase: the input pixels whose row and column have the same
    remainders by the stride, and so receive the same taps. A stride of 1 leaves three phases empty.
    """

    stride: int
    padding: int
    band_height: int
    pixels: ndarray  # in the padded input, of each output pixel of a band
    patch: ndarray  # from such a pixel, of each tap and channel
    patch_pairs: ndarray  # likewise of each tap and even channel
    out_rows: ndarray  # multiples of the output's channel count
    phase_pixels: ndarray  # (phases, pixels): in the padded output gradient, of each input pixel
    phase_targets: ndarray  # (phases, pixels): in the input gradient; ascending, and padded with a maximum
    phase_taps: ndarray  # the indices of the taps, ordered by phase
    phase_pairs: ndarray  # from a phase's pixel, of each of `phase_taps` and even output channel
    phase_bounds: ndarray  # where each phase starts in `phase_pairs`, and the last ends


@lru_cache(1024)
def compute_conv_layout(
    height: int, width: int, channels: int, out_channels: int, kernel: int, stride: int, padding: int
) -> ConvLayout:
    """Return the tables for an input of `height`, `width` and `channels`. `padding` implies the dilation."""
    out_height, out_width = -(-height // stride), -(-width // stride)
    row_size = max(stride * width * channels, out_width * out_channels)
    band_count = -(-out_height // max(BAND_ELEMENT_COUNT // row_size, 4 * padding, 1))
    band_height = -(-out_height // band_count)
    shifts = np.linspace(0, 2 * padding, kernel).astype(int)  # of the taps along one axis

    def compute_offsets(rows: ndarray, columns: ndarray, row_width: int, channel_count: int) -> ndarray:
        return np.add.outer(rows * row_width, columns).ravel() * channel_count

    padded_width, padded_out_width = width + 2 * padding, out_width + 2 * padding
    taps = compute_offsets(shifts, shifts, padded_width, channels)
    phase_shape = MAX_STRIDE**2, band_height * out_width
    phase_pixels, phase_targets = np.zeros(phase_shape, int), np.full(phase_shape, np.iinfo(int).max)
    phase_taps, phase_pairs = [np.zeros(0, int)] * MAX_STRIDE**2, [np.zeros(0, int)] * MAX_STRIDE**2
    for phase, (top, left) in enumerate(product(range(stride), repeat=2)):
        rows, columns = np.arange(top, band_height * stride, stride), np.arange(left, width, stride)
        pixel_count = len(rows) * len(columns)
        phase_pixels[phase, :pixel_count] = compute_offsets(
            rows // stride, columns // stride, padded_out_width, out_channels
        )
        phase_targets[phase, :pixel_count] = compute_offsets(rows, columns, width, channels)
        sources, remainders = np.divmod(np.subtract.outer([top + padding, left + padding], shifts), stride)
        phase_taps[phase] = np.flatnonzero(np.add.outer(*remainders) == 0)
        source_rows, source_columns = sources + padding
        offsets = compute_offsets(source_rows, source_columns, padded_out_width, out_channels)
        phase_pairs[phase] = np.add.outer(offsets[phase_taps[phase]], np.arange(0, out_channels, 2)).ravel()
    return ConvLayout(
        stride,
        padding,
        band_height,
        pixels=stride * compute_offsets(np.arange(band_height), np.arange(out_width), padded_width, channels),
        patch=np.add.outer(taps, np.arange(channels)).ravel(),
        patch_pairs=np.add.outer(taps, np.arange(0, channels, 2)).ravel(),
        out_rows=np.arange(max(band_height * out_width, len(taps) * channels)) * out_channels,
        phase_pixels=phase_pixels,
        phase_targets=phase_targets,
        phase_taps=np.concatenate(phase_taps),
        phase_pairs=np.concatenate(phase_pairs),
        phase_bounds=np.cumsum([0, *map(len, phase_pairs)]),
    )
