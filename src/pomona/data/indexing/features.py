"""Local features with 64-bit descriptors that are invariant to rotation, scale and brightness.

Keypoints are difference-of-Gaussian extrema on an image pyramid. A descriptor holds the signs of the
circular harmonics of the patch around a keypoint. Unlike ORB's bits, these are nearly independent, so they
can be hashed, and mirroring an image only inverts the bits in MIRROR_MASK.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

WORKING_SIZE = 192  # the geometric mean of the width and height at which keypoints are detected
DECODE_SIZE = 256  # the long side that gives a 16:9 image that size
GRID_SIZE = 32
LEVEL_SCALE = 2 ** (1 / 3)
# `x` and `y` are fractions of the image's size, times POSITION_RANGE. `angle` is in 256ths of a turn.
KEYPOINT = np.dtype([("descriptor", "<u8"), ("x", "u1"), ("y", "u1"), ("angle", "u1"), ("level", "u1")])
POSITION_RANGE = 255
MAX_PADDING_LEVEL = 2  # a darker gray level counts as padding

_KEYPOINTS_PER_LEVEL = np.array([50, 48, 42, 34, 22, 12, 6])
_PATCH_RADIUS, _RING_COUNT, _RING_SAMPLES = 11, 6, 20
_MIN_RESPONSE = 0.6  # in gray levels; JPEG noise in a flat region stays below it
_MAX_CURVATURE_RATIO = 8  # an extremum on an edge has no stable position
# The (angular, radial) frequencies, most stable first. (1, 0) is absent, because it defines the angle.
_HARMONICS = [(2, 0), (1, 1), (3, 0), (2, 1), (1, 3), (4, 0), (3, 1), (2, 2), (4, 1), (5, 0)]
_HARMONICS += [(7, 0), (3, 2), (5, 1), (2, 3), (6, 0), (4, 2), (6, 1), (3, 3), (2, 4), (5, 2)]
_HARMONICS += [(1, 2), (1, 4), (4, 3), (7, 1), (6, 2), (8, 0), (3, 4), (5, 3), (8, 1), (7, 2)]
_RADIAL = [(0, 1), (0, 2), (0, 3), (0, 4)]  # these are real, so each gives one bit
MIRROR_MASK = np.uint64(sum(1 << (len(_RADIAL) + 2 * i + 1) for i in range(len(_HARMONICS))))


class ImageFeatures(NamedTuple):
    """What matching needs of one image."""

    keypoints: np.ndarray  # (n,) KEYPOINT
    grid: np.ndarray  # (GRID_SIZE, GRID_SIZE) uint8: the gray image, resized to a square
    aspect_ratio: float  # width / height
    capture_time: float  # in seconds; NaN if the file has no EXIF time


_RECORD = np.dtype(
    [
        ("count", "<u2"),
        ("keypoints", KEYPOINT, (_KEYPOINTS_PER_LEVEL.sum(),)),
        ("grid", "u1", (GRID_SIZE, GRID_SIZE)),
        ("aspect_ratio", "<f8"),
        ("capture_time", "<f8"),
    ]
)


def _build_basis() -> tuple[np.ndarray, np.ndarray]:
    """Return the complex offsets of a patch's samples, and the (samples, 1 + harmonics) filters."""
    radii = (np.arange(_RING_COUNT) + 0.7) / (_RING_COUNT - 0.3)
    angles = 2 * np.pi * np.arange(_RING_SAMPLES) / _RING_SAMPLES
    filters = []
    for order, index in [(1, 0), *_RADIAL, *_HARMONICS]:
        profiles = radii[:, None] ** (order / 3) * np.cos(np.pi * radii[:, None] * np.arange(index + 1))
        orthonormal, triangular = np.linalg.qr(profiles)
        profile = orthonormal[:, index] * np.sign(triangular[index, index])
        filters.append(np.outer(profile, np.exp(1j * order * angles)).ravel())
    offsets = _PATCH_RADIUS * np.outer(radii, np.exp(1j * angles)).ravel()
    return offsets.astype(np.complex64), np.column_stack(filters).astype(np.complex64)


_OFFSETS, _FILTERS = _build_basis()
# For each angle, the factors that rotate a patch's harmonics back by it.
_ROTATIONS = np.exp(-2j * np.pi / 256 * np.outer(range(256), np.array(_HARMONICS)[:, 0])).astype(np.complex64)


def compute_features(pixels: np.ndarray, capture_time: float = math.nan) -> ImageFeatures:
    """Return the features of the (height, width, 3) BGR image `pixels`."""
    gray = _blacken_borders(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY))
    grid = cv2.resize(gray, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    return ImageFeatures(_compute_keypoints(gray), grid, gray.shape[1] / gray.shape[0], capture_time)


def pack_features(features: Sequence[ImageFeatures]) -> np.ndarray:
    """Return `features` as an array of fixed-size records. Runs store it, so its layout must not change."""
    records = np.zeros(len(features), _RECORD)
    for index, image in enumerate(features):
        records["keypoints"][index, : len(image.keypoints)] = image.keypoints
        records["count"][index] = len(image.keypoints)
    for name in ImageFeatures._fields[1:] if features else ():
        records[name] = [getattr(image, name) for image in features]
    return records


def unpack_features(records: np.ndarray) -> list[ImageFeatures]:
    """Return the features in the `records` from `pack_features`."""
    columns = zip(*(records[name] for name in ("count", *ImageFeatures._fields)), strict=True)
    return [ImageFeatures(keypoints[:count], *fields) for count, keypoints, *fields in columns]


def _compute_keypoints(gray: np.ndarray) -> np.ndarray:
    pyramid, is_interior, bounds = _build_pyramid(gray)
    # Keypoints at the edge of padding look alike in all images.
    is_padding = cv2.dilate(pyramid, np.ones((3, 3), np.uint8)) <= MAX_PADDING_LEVEL
    is_interior &= cv2.dilate(is_padding.view(np.uint8), np.ones((17, 17), np.uint8)) == 0
    smooth = cv2.GaussianBlur(pyramid.astype(np.float32), (7, 7), 1.3)
    x, y, strengths = _find_blobs(smooth - cv2.GaussianBlur(smooth, (9, 9), 1.8), is_interior)
    if not len(x):
        return np.empty(0, KEYPOINT)
    levels = np.searchsorted(bounds[:, 0], y) - 1
    selected = _select_strongest(strengths, levels, _KEYPOINTS_PER_LEVEL * 3 // 2)
    x, y, levels = x[selected], y[selected], levels[selected]
    patches = cv2.remap(smooth, x[:, None] + _OFFSETS.real, y[:, None] + _OFFSETS.imag, cv2.INTER_LINEAR)
    harmonics = cv2.gemm(patches, _FILTERS.view(np.float32), 1, None, 0).view(np.complex64)  # type: ignore[call-overload]
    selected = _select_strongest(np.abs(harmonics[:, 0]), levels, _KEYPOINTS_PER_LEVEL)  # stable angles
    x, y, levels, harmonics = x[selected], y[selected], levels[selected], harmonics[selected]

    angles, radial_end = np.rint(np.angle(harmonics[:, 0]) * (128 / np.pi)).astype(int), len(_RADIAL) + 1
    aligned = np.multiply(harmonics[:, radial_end:], _ROTATIONS[angles], order="C")
    signs = np.hstack([harmonics[:, 1:radial_end].real, aligned.view(np.float32)]) > 0
    top, width, height = bounds[levels].T
    keypoints = np.empty(len(selected), KEYPOINT)
    keypoints["descriptor"] = np.packbits(signs, axis=1, bitorder="little").view("<u8")[:, 0]
    keypoints["x"] = np.rint((x + 0.5) / width * POSITION_RANGE)
    keypoints["y"] = np.rint((y - top + 0.5) / height * POSITION_RANGE)
    keypoints["angle"], keypoints["level"] = angles % 256, levels
    return keypoints


def _blacken_borders(gray: np.ndarray) -> np.ndarray:
    """Return `gray` with its uniform borders set to 0, if opposite sides have them as in a letterbox."""
    result = gray.copy()
    for lines, output in ((gray, result), (gray.T, result.T)):
        if np.ptp(lines[[0, -1]]) <= MAX_PADDING_LEVEL:
            is_uniform = np.ptp(lines, axis=1) <= MAX_PADDING_LEVEL
            output[: is_uniform.argmin()] = output[len(lines) - is_uniform[::-1].argmin() :] = 0
    return result


def _build_pyramid(gray: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stack the levels in one array, because a NumPy call on a level costs less than its overhead.

    Returns the array, the mask of the positions where a patch fits, and each level's top, width and height.
    """
    factors = WORKING_SIZE / math.sqrt(gray.size) / LEVEL_SCALE ** np.arange(len(_KEYPOINTS_PER_LEVEL))
    sizes = np.rint(np.outer(factors, gray.shape[::-1])).astype(int)
    # Enlargement beyond 2 adds no detail.
    sizes[(factors > 2) | (sizes.min(axis=1) <= 2 * _PATCH_RADIUS)] = 0
    bounds = np.column_stack([np.cumsum(sizes[:, 1]) - sizes[:, 1], sizes])
    pyramid = np.zeros((max(1, sizes[:, 1].sum()), max(1, sizes[:, 0].max())), np.uint8)
    is_interior, margin = np.zeros(pyramid.shape, bool), _PATCH_RADIUS - 1
    for top, width, height in bounds[sizes[:, 0] > 0].tolist():
        interpolation = cv2.INTER_AREA if gray.shape[1] > 2 * width else cv2.INTER_LINEAR
        gray = cv2.resize(gray, (width, height), interpolation=interpolation)
        pyramid[top : top + height, :width] = gray
        is_interior[top + margin : top + height - margin, margin : width - margin] = True
    return pyramid, is_interior, bounds


def _find_blobs(response: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the subpixel x and y, and the Hessian's determinant, of the extrema of `response` in `mask`."""
    magnitude, width = np.abs(response), response.shape[1]
    maxima = cv2.dilate(magnitude, np.ones((3, 3), np.uint8))
    peaks = np.flatnonzero((magnitude == maxima) & (magnitude > _MIN_RESPONSE) & mask)
    steps = np.array([0, -1, 1, -width, width, -width - 1, width + 1, -width + 1, width - 1])
    center, left, right, up, down, *corners = response.ravel()[peaks + steps[:, None]]
    dxx, dyy = left + right - 2 * center, up + down - 2 * center
    determinant = dxx * dyy - ((corners[0] + corners[1] - corners[2] - corners[3]) / 4) ** 2
    is_blob = (dxx + dyy) ** 2 < (_MAX_CURVATURE_RATIO + 2) * determinant
    y, x = np.divmod(peaks[is_blob], width)
    x = x + ((left - right)[is_blob] / dxx[is_blob] / 2).clip(-1, 1)
    y = y + ((up - down)[is_blob] / dyy[is_blob] / 2).clip(-1, 1)
    return x.astype(np.float32), y.astype(np.float32), determinant[is_blob]


def _select_strongest(strengths: np.ndarray, levels: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the indices of the `limits[level]` largest `strengths` of each of the ascending `levels`."""
    ranks = np.arange(len(levels)) - np.searchsorted(levels, levels)
    return np.lexsort((-strengths, levels))[ranks < limits[levels]]
