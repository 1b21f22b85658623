"""Merges the detections on an image's tiles, so that each object is counted once.

Two tiles are comparable only where they overlap. Two boxes are one object if they agree within that overlap,
however far either extends beyond it; two boxes of one tile never are. The tiles that contain the whole object
determine its box and score. If there are none, its box encloses its fragments.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pomona.boxes import compute_box_areas, compute_intersection_areas
from pomona.data.images import compute_resized_size, unletterbox_boxes
from pomona.data.index import Window
from pomona.evaluation.matching import Detections

SAME_OBJECT_IOU = 0.5
BOUNDARY_MARGIN = 0.005  # of the tile size: a box that ends this near a tile boundary may be truncated
# The exponent of the power mean of an object's scores. At a threshold chosen on single views, the maximum
# over several views counts too many objects, and the arithmetic mean too few.
SCORE_POWER = 3
_CHUNK_SIZE = 128  # boxes compared at once


def merge_tile_detections(
    rows: Sequence[np.ndarray], windows: Sequence[Window], size: int, max_detections: int | None = None
) -> Detections:
    """Convert network outputs to detections on the source image, rounded so that JSON stores them exactly.

    Args:
        rows: For each window, (n, 6) rows of (x1, y1, x2, y2, score, label) in letterboxed input pixels.
        windows: As from `compute_windows`, or one that covers the image.
        size: The side of the network input, in pixels.
        max_detections: The limit on the merged detections of several windows.
    """
    tiles = []
    for tile_rows, window in zip(rows, windows, strict=True):
        values, shape = tile_rows.astype(float), compute_resized_size(window.width, window.height, size)[::-1]
        boxes = unletterbox_boxes(values[:, :4], window.width, window.height, shape)
        tiles.append(Detections(boxes, values[:, 4], values[:, 5].astype(np.int64)))
    boxes, scores, labels = merge_detections(tiles, windows, max_detections) if len(tiles) > 1 else tiles[0]
    return Detections((boxes * 128).round() / 128, scores.round(7), labels)


def merge_detections(
    detections: Sequence[Detections], windows: Sequence[Window], max_detections: int | None = None
) -> Detections:
    """Merge the `detections` of row-major `windows`, in tile pixels, and keep the top `max_detections`."""
    counts = [len(tile.scores) for tile in detections]
    tile_indices = np.repeat(np.arange(len(windows)), counts)
    bounds = np.array(windows, float)
    boxes, scores, labels = map(np.concatenate, zip(*detections, strict=True))
    merged = Detections(boxes + bounds[tile_indices][:, [0, 1, 0, 1]], scores, labels)
    if len(windows) > 1:
        pairs = _find_duplicate_pairs(merged, bounds, np.cumsum([0, *counts]))
        object_ids = _cluster_boxes(pairs, tile_indices)
        merged = _fuse_clusters(merged, object_ids, tile_indices, _shrink_bounds(bounds))
    order = np.argsort(-merged.scores, kind="stable")[:max_detections]
    return Detections(*(array[order] for array in merged))


def _find_duplicate_pairs(detections: Detections, bounds: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return (n, 2) indices of boxes in different tiles that may be one object, by descending confidence."""
    boxes, scores, labels = detections
    chunks = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for tiles in _find_overlapping_tiles(bounds):
        low, high = np.tile(bounds[tiles, :2].max(0), 2), np.tile(bounds[tiles, 2:].min(0), 2)
        first, second = (boxes[starts[tile] : starts[tile + 1]].clip(low, high) for tile in tiles)
        for rows, columns, ious in _match_boxes(first, second, axis=int((high - low).argmax())):
            chunks.append((starts[tiles[0]] + rows, starts[tiles[1]] + columns, ious))
    rows, columns, ious = map(np.concatenate, zip(*chunks, strict=True))
    order = np.argsort(-ious * np.sqrt(scores[rows] * scores[columns]), kind="stable")
    return np.column_stack([rows, columns])[order[(labels[rows] == labels[columns])[order]]]


def _find_overlapping_tiles(bounds: np.ndarray) -> Iterator[list[int]]:
    ends = np.searchsorted(bounds[:, 1], bounds[:, 3])  # the first tile that lies wholly below each tile
    for index, end in enumerate(ends):
        areas = compute_intersection_areas(bounds[index : index + 1], bounds[index + 1 : end])[0]
        yield from ([index, index + 1 + offset] for offset in areas.nonzero()[0])


def _match_boxes(first: np.ndarray, second: np.ndarray, axis: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield indices into `first` and `second`, and IoUs. Chunking along `axis` avoids quadratic cost."""
    first_areas, second_areas = compute_box_areas(first), compute_box_areas(second)
    order = first_areas.nonzero()[0]
    order = order[first[order, axis].argsort()]
    for start in range(0, len(order), _CHUNK_SIZE):
        rows = order[start : start + _CHUNK_SIZE]
        extent = np.hstack([first[rows, :2].min(0), first[rows, 2:].max(0)])
        columns = compute_intersection_areas(extent[None], second)[0].nonzero()[0]
        intersections = compute_intersection_areas(first[rows], second[columns])
        ious = intersections / (first_areas[rows, None] + second_areas[columns] - intersections)
        matches = (ious >= SAME_OBJECT_IOU).nonzero()
        yield rows[matches[0]], columns[matches[1]], ious[matches]


def _cluster_boxes(pairs: np.ndarray, tile_indices: np.ndarray) -> np.ndarray:
    """Return each box's object id, joining `pairs` in order, but never two boxes of one tile."""
    cluster_ids, tiles = list(range(len(tile_indices))), tile_indices.tolist()
    clusters: dict[int, dict[int, int]] = {}  # cluster id -> tile index -> box index
    for first, second in pairs.tolist():
        target_id, source_id = cluster_ids[first], cluster_ids[second]
        target, source = (clusters.setdefault(box, {tiles[box]: box}) for box in (target_id, source_id))
        if target_id != source_id and target.keys().isdisjoint(source.keys()):
            target.update(clusters.pop(source_id))
            for box in source.values():
                cluster_ids[box] = target_id
    return np.unique(np.array(cluster_ids, int), return_inverse=True)[1]


def _shrink_bounds(bounds: np.ndarray) -> np.ndarray:
    """Inset `bounds` by `BOUNDARY_MARGIN`. The image's edges truncate nothing, so they become infinite."""
    margin = BOUNDARY_MARGIN * (bounds[0, 2:] - bounds[0, :2]).max()
    low, high = bounds[:, :2], bounds[:, 2:]
    low, high = np.where(low > 0, low + margin, -np.inf), np.where(high < high.max(0), high - margin, np.inf)
    return np.hstack([low, high])


def _fuse_clusters(
    detections: Detections, object_ids: np.ndarray, tile_indices: np.ndarray, bounds: np.ndarray
) -> Detections:
    count, signs = object_ids.max(initial=-1) + 1, np.array([-1, -1, 1, 1])
    extents, labels = np.full((count, 4), -np.inf), np.zeros(count, np.int64)
    np.maximum.at(extents, object_ids, detections.boxes * signs)
    boxes, labels[object_ids] = extents * signs, detections.labels

    def sum_per_object(values: np.ndarray) -> np.ndarray:
        return np.bincount(object_ids, values, count)

    # A tile that contains the whole object and has no box for it votes with a score of 0.
    tile_counts = _count_containing_tiles(boxes, bounds)
    is_contained = (extents[object_ids] <= bounds[tile_indices] * signs).all(1)
    vote_counts = np.where(tile_counts, tile_counts, np.bincount(object_ids, minlength=count))
    votes = sum_per_object(detections.scores**SCORE_POWER * (is_contained | (tile_counts[object_ids] == 0)))
    weights = detections.scores * is_contained
    weighted_sums = np.column_stack([sum_per_object(column * weights) for column in detections.boxes.T])
    weight_sums = sum_per_object(weights)
    np.divide(weighted_sums, weight_sums[:, None], out=boxes, where=weight_sums[:, None] > 0)
    scores = (votes / vote_counts) ** (1 / SCORE_POWER)
    return Detections(*(array[votes > 0] for array in (boxes, scores, labels)))


def _count_containing_tiles(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The tiles form a grid, so each count is a number of columns times a number of rows."""
    counts = np.ones(len(boxes), int)
    for axis in (0, 1):
        started = np.unique(bounds[:, axis]).searchsorted(boxes[:, axis], "right")
        ended = np.unique(bounds[:, axis + 2]).searchsorted(boxes[:, axis + 2])
        counts *= (started - ended).clip(0)
    return counts
