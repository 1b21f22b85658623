"""Overlapping tiles of large images, and the small-box analysis that recommends them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pomona.boxes import clip_boxes, compute_box_sizes
from pomona.data.index import DatasetIndex, ImageRecord, Window
from pomona.errors import InputError

MIN_TILE_SIZE = 64
MIN_OVERLAP = 0.2  # of adjacent tiles, as a fraction of the tile size
MIN_VISIBLE_FRACTION = 0.2  # of a box's width and of its height; a thinner fragment resembles a leaf
FINEST_STRIDE = 8  # of the default feature pyramid; a narrower box is smaller than any grid cell
MAX_SMALL_FRACTION = 0.05  # of the boxes; above it, a larger image size is recommended
NO_ADVICE = "No change is needed."


def validate_tile_size(tile_size: int | None) -> None:
    """Raise InputError unless `tile_size` is None or an integer of at least `MIN_TILE_SIZE`."""
    if tile_size is not None and (type(tile_size) is not int or tile_size < MIN_TILE_SIZE):
        raise InputError(f"dataset.tile must be null or an integer >= {MIN_TILE_SIZE}, not {tile_size!r}.")


def apply_tiling(dataset: DatasetIndex, tile_size: int | None) -> DatasetIndex:
    """Return `dataset` with its `tile_size` set, and a note on the number of tiles."""
    validate_tile_size(tile_size)
    if tile_size is None:
        return dataset
    note = describe_tiling(dataset.images, tile_size)
    return replace(dataset, tile_size=tile_size, notes=[*dataset.notes, note])


def count_tiles(images: Sequence[ImageRecord], tile_size: int | None) -> int:
    """Return the number of network inputs for `images`: one for each if `tile_size` is None."""
    if tile_size is None:
        return len(images)
    return sum(len(compute_windows(image.width, image.height, tile_size)) for image in images)


def describe_tiling(images: Sequence[ImageRecord], tile_size: int) -> str:
    """Return a sentence on how many tiles of `tile_size` pixels `images` give."""
    tile_count = count_tiles(images, tile_size)
    if tile_count == len(images):
        return f"No image is larger than dataset.tile={tile_size}, so it applies only when predicting."
    return f"The {len(images):,} images give {tile_count:,} tiles of {tile_size} px, and are scored whole."


def compute_windows(width: int, height: int, tile_size: int) -> list[Window]:
    """Return evenly spaced windows in row-major order, of `tile_size` limited to `width` and `height`."""
    columns, rows = _compute_spans(width, tile_size), _compute_spans(height, tile_size)
    return [Window(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def _compute_spans(length: int, tile_size: int) -> list[tuple[int, int]]:
    if length <= tile_size:
        return [(0, length)]
    step_count = math.ceil((length - tile_size) / (tile_size - round(tile_size * MIN_OVERLAP)))
    starts = (step * (length - tile_size) // step_count for step in range(step_count + 1))
    return [(start, start + tile_size) for start in starts]


def split_into_tiles(image: ImageRecord, tile_size: int | None) -> list[ImageRecord]:
    """Return a record for each of `compute_windows`, with boxes in tile coordinates; for None, `[image]`."""
    if tile_size is None:
        return [image]
    min_sizes = MIN_VISIBLE_FRACTION * compute_box_sizes(image.boxes).clip(max=tile_size)
    tiles = []
    for window in compute_windows(image.width, image.height, tile_size):
        boxes = clip_boxes(image.boxes - window.offset, window.width, window.height)
        keep = (compute_box_sizes(boxes) >= min_sizes).all(1)
        annotations = {"boxes": boxes[keep], "labels": image.labels[keep], "is_crowd": image.is_crowd[keep]}
        tiles.append(replace(image, width=window.width, height=window.height, window=window, **annotations))
    return tiles


@dataclass(frozen=True)
class SmallBoxStats:
    """At `image_size`, `count` of `total` boxes have a side under `min_side` pixels."""

    image_size: int
    min_side: int
    count: int
    total: int
    advice: str

    def __str__(self) -> str:
        return (
            f"At recipe.image_size={self.image_size}, {self.count:,} of {self.total:,} boxes "
            f"({self.count / max(1, self.total):.1%}) have a side under {self.min_side} px. {self.advice}"
        )


def analyze_small_boxes(
    images: Sequence[ImageRecord], image_size: int, tile_size: int | None = None
) -> SmallBoxStats:
    """Count the boxes of `images` under `FINEST_STRIDE` pixels at `image_size`, and recommend settings."""
    box_counts = [(~image.is_crowd).sum() for image in images]
    long_sides = np.repeat([max(image.width, image.height) for image in images], box_counts or 0)
    long_sides = long_sides.clip(max=tile_size or math.inf)  # of each box's network input
    boxes = np.concatenate([np.empty((0, 4)), *(image.boxes[~image.is_crowd] for image in images)])
    short_sides = compute_box_sizes(boxes).min(axis=1) * image_size / long_sides
    small_count = int((short_sides < FINEST_STRIDE).sum())
    advice = NO_ADVICE
    if small_count > MAX_SMALL_FRACTION * len(boxes):
        quantile = max(float(np.quantile(short_sides, MAX_SMALL_FRACTION, method="lower")), 1e-3)
        required_size = math.ceil(image_size * FINEST_STRIDE / quantile / 32) * 32
        remaining_count = int((short_sides < FINEST_STRIDE / 2).sum())
        advice = (
            f"Use recipe.image_size={required_size}, which leaves at most {MAX_SMALL_FRACTION:.0%}, or "
            f"model.levels=[2,3,4], whose stride of {FINEST_STRIDE // 2} px leaves {remaining_count:,}."
        )
        if required_size > np.median(long_sides):
            advice += " That size upscales the images, which adds no detail."
        elif tile_size is None and required_size > 2 * image_size:
            side = int(np.median(long_sides) * image_size / required_size) // 32 * 32
            advice += f" Or keep the size, and tile the images with dataset.tile={max(side, MIN_TILE_SIZE)}."
    return SmallBoxStats(image_size, FINEST_STRIDE, small_count, len(boxes), advice)
