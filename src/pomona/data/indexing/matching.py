"""Finds overlapping images by their local features: an index proposes pairs, and geometry verifies them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from pomona.data.indexing.features import (
    GRID_SIZE,
    KEYPOINT,
    LEVEL_SCALE,
    MAX_PADDING_LEVEL,
    MIRROR_MASK,
    POSITION_RANGE,
    ImageFeatures,
)

MIN_OVERLAP = 0.2  # as a fraction of the image that shows the smaller area

# The index.
_TABLE_COUNT, _HASHED_BITS, _SORT_WINDOW = 8, 40, 2
_MAX_INDEX_DISTANCE = 11  # Hamming distance
_MIN_VOTES, _STATIC_VOTE_WEIGHT = 2, 0.1

# Descriptor matching.
_MAX_MATCH_DISTANCE, _MIN_MARGIN = 18, 4  # Hamming distances: to the match, and from it to the runner-up
_CHANCE_DISTANCE = 15  # a runner-up this far away occurs in any texture
_SAME_BLOB_RADIUS = 12  # in units of POSITION_RANGE
_MAX_MATCHES, _MAX_MODELS = 96, 32

# Geometric verification. Matches are counted at distinct positions; lengths are fractions of the image.
_MIN_INLIERS, _SUFFICIENT_INLIERS = 7, 12
_MIN_STATIC_MATCHES = 4  # so many suggest a static camera or an overlay
_MAX_ERROR, _MAX_EXACT_ERROR = 0.04, 0.006
_MIN_SPREAD = 0.02  # the inliers' standard deviation in any direction
_MAX_ZOOM, _MAX_STRETCH = 5, 1.8

# Photometric verification. The agreement is the fraction of the textured grid cells that correlate.
_MIN_VARIANCE, _STRONG_VARIANCE = 0.1, 100  # of a grid's high-pass, in squared gray levels
_MIN_CORRELATION = 0.6
_MIN_CORRELATED_CELLS, _SUFFICIENT_CORRELATED_CELLS = 60, 300
_MIN_PARALLAX_AGREEMENT, _MIN_AGREEMENT, _MIN_EXACT_AGREEMENT = 0.25, 0.4, 0.65
_MIN_TEXTURED_FRACTION, _MIN_SPARSE_AGREEMENT = 0.6, 0.85
_MIN_STATIC_FRACTION = 0.75  # of the images of a fixed camera; a slow pan has fewer near its median


class _Matches(NamedTuple):
    """Pairs of keypoints in two images."""

    source: np.ndarray  # (n, 2) float32 positions in the first image, as fractions of its size
    target: np.ndarray
    factors: np.ndarray  # (n,) complex: the scaling and rotation from the source patch to the target patch
    is_mirrored: np.ndarray

    def select_rows(self, index: np.ndarray | slice) -> "_Matches":
        return _Matches(*(column[index] for column in self))


def propose_pairs(features: Sequence[ImageFeatures], query_count: int | None = None) -> np.ndarray:
    """Return (n, 2) ascending index pairs of `features` that share descriptors, those with most first.

    Each table sorts all descriptors by a random subset of their bits, and compares only neighbors in that
    order, so the cost per image is constant. With `query_count`, a pair joins one of the first
    `query_count` images with one of the others.
    """
    owners = np.repeat(np.arange(len(features)), [len(image.keypoints) for image in features])
    keypoints = np.frombuffer(b"".join(image.keypoints.tobytes() for image in features), KEYPOINT)
    first, second = np.divmod(
        _match_descriptors(keypoints["descriptor"], owners, query_count), len(owners) or 1
    )
    shifts = np.maximum(
        *(np.abs(keypoints[axis][first].astype(np.int16) - keypoints[axis][second]) for axis in "xy")
    )
    pairs, inverse, votes = np.unique(
        owners[first] * len(features) + owners[second], return_inverse=True, return_counts=True
    )
    # An overlay gives many static matches, which must not outvote those between the scenes.
    scores = np.bincount(inverse, np.where(shifts < _MAX_ERROR * POSITION_RANGE / 2, _STATIC_VOTE_WEIGHT, 1))
    order = np.argsort(-scores, kind="stable")
    return np.column_stack(np.divmod(pairs[order[votes[order] >= _MIN_VOTES]], len(features) or 1))


def _match_descriptors(descriptors: np.ndarray, owners: np.ndarray, query_count: int | None) -> np.ndarray:
    """Return `i * len(descriptors) + j` for close descriptors i < j of different `owners`."""
    rng = np.random.RandomState(0)  # the only generator whose stream NumPy never changes
    indices, matches = np.arange(len(owners), dtype=np.uint64), []
    for table in range(_TABLE_COUNT):
        # Inverting MIRROR_MASK wherever one of its bits is set makes mirrored descriptors equal.
        canonical = descriptors ^ (descriptors >> (5 + 2 * (table % 4)) & 1) * MIRROR_MASK
        keys = _select_bits(canonical, rng.permutation(_HASHED_BITS)[:32])
        order = np.sort(keys << 32 | indices).astype(np.uint32)
        sorted_descriptors, sorted_owners = canonical[order], owners[order]
        for first, second in _list_neighbors(sorted_owners, query_count):
            distances = np.bitwise_count(sorted_descriptors[first] ^ sorted_descriptors[second])
            is_match = (distances <= _MAX_INDEX_DISTANCE) & (sorted_owners[first] != sorted_owners[second])
            pair = order[first][is_match].astype(np.int64), order[second][is_match].astype(np.int64)
            matches.append(np.minimum(*pair) * len(owners) + np.maximum(*pair))
    return np.unique(np.concatenate(matches), return_counts=True)[0]  # this variant sorts, and is faster


def _select_bits(descriptors: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return keys that consist of the `bits` of the `descriptors`, with one table lookup for each byte."""
    keys, values = np.zeros(len(descriptors), np.uint64), np.arange(256, dtype=np.uint64)
    columns = descriptors.astype("<u8").view(np.uint8).reshape(-1, 8)
    for byte in range(_HASHED_BITS // 8):
        lookup = np.zeros(256, np.uint64)
        for position in np.flatnonzero(bits // 8 == byte).tolist():
            lookup |= (values >> int(bits[position] % 8) & 1) << position
        keys |= lookup[columns[:, byte]]
    return keys


def _list_neighbors(owners: np.ndarray, query_count: int | None) -> list[tuple[np.ndarray | slice, ...]]:
    """Return pairs of indices into a table whose descriptors belong to the images `owners`."""
    if query_count is None:
        return [(slice(None, -step), slice(step, None)) for step in range(1, _SORT_WINDOW + 1)]
    queries, references = np.flatnonzero(owners < query_count), np.flatnonzero(owners >= query_count)
    if not len(references):
        return [(references, references)]
    following = np.searchsorted(references, queries)
    steps = range(-_SORT_WINDOW, _SORT_WINDOW)
    return [(queries, references.take(following + step, mode="clip")) for step in steps]


def measure_overlap(first: ImageFeatures, second: ImageFeatures) -> float:
    """Return the fraction of one image that the other shows too, or 0 if it is below MIN_OVERLAP.

    Enough keypoints must fit one affine transform, and the images must then agree over most of their
    intersection. A shared watermark, timestamp or border passes only the first test.
    """
    if min(len(first.keypoints), len(second.keypoints)) < _MIN_INLIERS:
        return 0.0
    matches = _match_keypoints(first, second)
    shifts = np.abs(matches.source - matches.target).max(axis=1)
    is_overlay = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    if (static_count := _count_cells(matches.source[shifts < _MAX_EXACT_ERROR])) >= _MIN_STATIC_MATCHES:
        _, is_textured, is_correlated = _compare_grids(first.grid, second.grid, np.eye(2, 3))
        # In images that are largely blank, an overlay is most of the texture.
        is_sparse = is_textured.mean() < _MIN_TEXTURED_FRACTION
        min_agreement = _MIN_SPARSE_AGREEMENT if is_sparse else _MIN_EXACT_AGREEMENT
        if not _have_agreement(is_textured, is_correlated, min_agreement):
            # The static keypoints lie on an overlay, behind which the scenes may still match.
            columns, rows = (matches.source * (GRID_SIZE - 0.01)).astype(int).T
            is_in_scene = (is_textured & ~is_correlated)[rows, columns] & (shifts > _MAX_EXACT_ERROR)
            matches, is_overlay = matches.select_rows(is_in_scene | (shifts > _MAX_ERROR)), is_correlated
        elif static_count >= _MIN_INLIERS:
            return 1.0
    support = matches.select_rows(
        _find_consistent_matches(matches.select_rows(slice(_MAX_MATCHES)), first, second)
    )
    if not (fit := _fit_transform(support, first, second)):
        return 0.0
    transform, inlier_count, error = fit
    grids = first.grid, second.grid
    if abs(np.linalg.det(transform[:, :2])) > 1:  # the first grid must show the smaller area
        grids, transform = grids[::-1], cv2.invertAffineTransform(transform)
    overlap, is_textured, is_correlated = _compare_grids(*grids, transform, is_overlay)
    is_weak = inlier_count < _SUFFICIENT_INLIERS  # two or three similar shapes can give so many by chance
    if overlap < MIN_OVERLAP or (is_weak and is_correlated.sum() < _SUFFICIENT_CORRELATED_CELLS):
        return 0.0
    # Parallax lowers the agreement, but an overlay has none, so an exact fit must agree almost everywhere.
    min_agreement = _MIN_EXACT_AGREEMENT if is_weak or error < _MAX_EXACT_ERROR else _MIN_AGREEMENT
    if inlier_count >= 2 * _SUFFICIENT_INLIERS and error > 1.5 * _MAX_EXACT_ERROR:
        min_agreement = _MIN_PARALLAX_AGREEMENT
    return overlap if _have_agreement(is_textured, is_correlated, min_agreement) else 0.0


def classify_background(features: Sequence[ImageFeatures]) -> Literal["moving", "textured", "blank"]:
    """Return "moving" unless most `features` agree with their median, as the images of a fixed camera do."""
    median = np.median([image.grid for image in features], axis=0)
    masks = [_compare_grids(median, image.grid, np.eye(2, 3))[1:] for image in features]
    if np.mean([_have_agreement(*pair, _MIN_EXACT_AGREEMENT) for pair in masks]) < _MIN_STATIC_FRACTION:
        return "moving"
    is_sparse = np.mean([is_textured for is_textured, _ in masks]) < _MIN_TEXTURED_FRACTION
    return "blank" if is_sparse else "textured"


def _have_agreement(is_textured: np.ndarray, is_correlated: np.ndarray, min_fraction: float) -> bool:
    return bool(is_correlated.sum() > max(_MIN_CORRELATED_CELLS, min_fraction * is_textured.sum()))


def _match_keypoints(first: ImageFeatures, second: ImageFeatures) -> _Matches:
    """Return the keypoints of `first` and `second` whose descriptors are mutually nearest, best first."""
    candidates = np.concatenate(
        [second.keypoints["descriptor"], second.keypoints["descriptor"] ^ MIRROR_MASK]
    )
    distances = np.bitwise_count(first.keypoints["descriptor"][:, None] ^ candidates)
    nearest = distances.argmin(axis=1)
    best = distances[np.arange(len(nearest)), nearest]
    rows = np.flatnonzero((best <= _MAX_MATCH_DISTANCE) & (best == distances.min(axis=0)[nearest]))
    # A repeated texture or shape matches about as well at another position.
    limits = np.minimum(best[rows] + _MIN_MARGIN, _CHANCE_DISTANCE)
    indices, alternatives = np.divmod(np.flatnonzero(distances[rows] < limits[:, None]), len(candidates))
    x, y = (second.keypoints[axis].astype(np.int16) for axis in "xy")
    alternatives, selected = alternatives % len(x), nearest[rows[indices]] % len(x)
    is_elsewhere = (
        np.abs(x[alternatives] - x[selected]) + np.abs(y[alternatives] - y[selected]) > _SAME_BLOB_RADIUS
    )
    rows = np.delete(rows, indices[is_elsewhere])
    rows = rows[np.argsort(best[rows], kind="stable")]
    is_mirrored, columns = np.divmod(nearest[rows], len(second.keypoints))
    queries, references = first.keypoints.take(rows), second.keypoints.take(columns)
    source, target = (
        np.column_stack([side["x"], side["y"]]) / np.float32(POSITION_RANGE) for side in (queries, references)
    )
    angles = (references["angle"] + (2 * is_mirrored - 1) * queries["angle"]) * (np.pi / 128)
    factors = np.exp(
        (references["level"].astype(int) - queries["level"]) * math.log(LEVEL_SCALE) + 1j * angles
    )
    return _Matches(source, target, factors.astype(np.complex64), is_mirrored == 1)


def _find_consistent_matches(matches: _Matches, first: ImageFeatures, second: ImageFeatures) -> np.ndarray:
    """Return the indices of the most `matches` that roughly fit the similarity transform of one of them."""
    source, target = _to_complex(matches.source, first), _to_complex(matches.target, second)
    source, factors = np.where(matches.is_mirrored, source.conj(), source), matches.factors
    models = np.s_[:_MAX_MODELS, None]
    predicted = factors[models] * (source - source[models])
    is_consistent = np.abs(target - target[models] - predicted) < 0.35 * np.abs(predicted) + 0.02
    is_consistent &= np.abs(factors - factors[models]) < 0.5 * np.abs(factors[models])
    is_consistent &= matches.is_mirrored == matches.is_mirrored[models]
    return np.flatnonzero(is_consistent[is_consistent.sum(axis=1).argmax()] if len(source) else [])


def _to_complex(positions: np.ndarray, image: ImageFeatures) -> np.ndarray:
    """Convert `positions` from fractions of the size of `image` to a frame in which its area is 1."""
    stretch = math.sqrt(image.aspect_ratio)
    return positions[:, 0] * stretch + positions[:, 1] * (1j / stretch)


def _fit_transform(
    matches: _Matches, first: ImageFeatures, second: ImageFeatures
) -> tuple[np.ndarray, int, float] | None:
    """Return the (2, 3) affine transform that enough `matches` fit, their count and their median error."""
    if len(matches.source) < _MIN_INLIERS:
        return None
    transform, _ = cv2.estimateAffine2D(
        matches.source, matches.target, ransacReprojThreshold=_MAX_ERROR, maxIters=50, refineIters=2
    )
    if transform is None:
        return None
    linear = np.outer([second.aspect_ratio, 1], [1 / first.aspect_ratio, 1]) * transform[:, :2]
    major, minor = np.linalg.svd(linear, compute_uv=False)
    if not (minor > 1 / _MAX_ZOOM and major < min(_MAX_ZOOM, _MAX_STRETCH * minor)):
        return None
    errors = np.linalg.norm(matches.source @ transform[:, :2].T + transform[:, 2] - matches.target, axis=1)
    inliers = matches.select_rows(errors < _MAX_ERROR)
    if (count := max(_count_cells(inliers.source), _count_cells(inliers.target))) < _MIN_INLIERS:
        return None
    if min(np.linalg.eigvalsh(np.cov(side.T))[0] for side in inliers[:2]) < _MIN_SPREAD**2:
        return None  # the inliers lie on a line, such as one of text
    return transform, count, float(np.sort(errors)[len(inliers.source) // 2])


def _count_cells(positions: np.ndarray) -> int:
    """Count `positions` by the cells of a 16 × 16 grid, since one blob is a keypoint at several levels."""
    return len(set(((positions * 16).astype(int) @ (1, 17)).tolist()))


def _compare_grids(
    first: np.ndarray, second: np.ndarray, transform: np.ndarray, is_overlay: np.ndarray | None = None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Compare the grid `first` with the cells of `second` that `transform` maps it to.

    Returns the fraction of `first` that lies in `second`; the mask of those cells that have texture in both
    and are in the mask `is_overlay` in neither; and the mask of the latter cells that correlate locally.
    """
    linear = transform[:, :2]
    matrix = np.column_stack([linear, GRID_SIZE * transform[:, 2] + (linear.sum(axis=1) - 1) / 2])
    size, flags = (GRID_SIZE, GRID_SIZE), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    is_inside = cv2.warpAffine(np.ones(size, np.float32), matrix, size, flags=flags) > 0.5
    source: np.ndarray = first.astype(np.float32)
    target = cv2.warpAffine(
        second.astype(np.float32), matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    is_padding = (
        np.minimum(source, target) <= MAX_PADDING_LEVEL
    )  # its edge would dominate the correlation near it
    is_textured = is_inside & (cv2.dilate(is_padding.view(np.uint8), np.ones((5, 5))) == 0)
    if is_overlay is not None:
        is_textured &= ~is_overlay & (
            cv2.warpAffine(is_overlay.astype(np.uint8), matrix, size, flags=flags) == 0
        )
    zoom = abs(np.linalg.det(linear)) ** -0.5
    source, target = cv2.GaussianBlur(source, (0, 0), 0.6 * zoom), cv2.GaussianBlur(target, (0, 0), 0.5)
    # A mean in place of the median would spread an overlay's edges.
    source, target = (grid - cv2.medianBlur(grid, 5) for grid in (source, target))
    variances = cv2.blur(source * source, (3, 3)), cv2.blur(target * target, (3, 3))
    covariance = cv2.blur(source * target, (3, 3))
    # Overexposure can erase weak texture from one of the images, but not strong texture.
    is_textured &= (np.minimum(*variances) > _MIN_VARIANCE) | (np.maximum(*variances) > _STRONG_VARIANCE)
    return (
        float(is_inside.mean()),
        is_textured,
        is_textured & (covariance > _MIN_CORRELATION * np.sqrt(np.abs(np.multiply(*variances)))),
    )
