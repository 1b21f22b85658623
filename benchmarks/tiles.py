"""The accuracy cost of tile boundaries: a run's scores on a split's images, and on tiled mosaics of them.

python benchmarks/tiles.py RUN DATA                 the test split of DATA, whose images are square
python benchmarks/tiles.py RUN DATA --split val     for tuning the windows or the merge
"""

import argparse
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np

from pomona.data.cache import read_image
from pomona.data.datasets import load_directory_dataset
from pomona.data.images import PAD_VALUE
from pomona.data.index import ImageRecord, Window
from pomona.data.tiling import compute_windows, split_into_tiles
from pomona.evaluation.matching import Detections, match_detections
from pomona.evaluation.scores import compute_scores
from pomona.evaluation.tile_merging import merge_detections
from pomona.inference.loading import load
from pomona.inference.metadata import ModelMetadata

# Columns and rows of images, and the left and top margins as fractions of one image.
LAYOUTS = ((4, 3, (0.33, 0.54)), (6, 4, (0.5, 0.2)), (3, 2, (0.15, 0.7)))

Sample = tuple[ImageRecord, np.ndarray]


def build_mosaics(samples: Sequence[Sample], columns: int, rows: int, margins: tuple) -> Iterator[Sample]:
    size = samples[0][0].width
    left, top = (round(size * fraction) for fraction in margins)
    height, width = top + rows * size, left + columns * size
    for batch in batched(samples, columns * rows):
        canvas, annotations = np.full((height, width, 3), PAD_VALUE, np.uint8), []
        for index, (image, pixels) in enumerate(batch):
            x, y = left + index % columns * size, top + index // columns * size
            window = Window(x, y, x + size, y + size)
            window.crop_pixels(canvas)[:] = pixels
            annotations.append((image.boxes + window.offset, image.labels, image.is_crowd))
        boxes, labels, is_crowd = map(np.concatenate, zip(*annotations, strict=True))
        record = replace(image, width=width, height=height, boxes=boxes, labels=labels, is_crowd=is_crowd)
        yield record, canvas


def compute_clipped_fraction(images: Sequence[ImageRecord], tile_size: int) -> float:
    """Return the fraction of ground-truth boxes that at least one tile clips."""
    clipped_count = 0
    for image in images:
        clipped_indices = [
            tile.labels[~np.isclose(tile.boxes + tile.window.offset, image.boxes[tile.labels]).all(1)]
            for tile in split_into_tiles(replace(image, labels=np.arange(len(image.boxes))), tile_size)
        ]
        clipped_count += len(np.unique(np.concatenate(clipped_indices)))
    return clipped_count / sum(len(image.boxes) for image in images)


def evaluate_samples(predictor, samples: Iterable[Sample], threshold: float) -> dict:
    images, detections, detection_count = [], [], 0
    for image, pixels in samples:
        prediction = predictor.predict(pixels)
        images.append(image)
        detections.append(Detections(prediction.boxes, prediction.scores, prediction.labels))
        detection_count += int((prediction.scores >= threshold).sum())
    return compute_scores(match_detections(detections, images), threshold) | {"count": detection_count}


def evaluate_untiled(predictor, samples: Sequence[Sample], threshold: float) -> dict:
    """Evaluate in one pass at the tiles' scale. This also loses AP, on fruit at the mosaic's inner edges."""
    metadata, (height, width) = predictor.metadata, samples[0][1].shape[:2]
    factor = math.ceil(max(height, width) / metadata.tile)
    padding = (0, factor * metadata.tile - height), (0, factor * metadata.tile - width), (0, 0)
    image_size, max_detections = factor * metadata.image_size, factor**2 * metadata.max_detections
    untiled = replace(metadata, tile=None, image_size=image_size, max_detections=max_detections)
    padded = ((image, np.pad(pixels, padding, constant_values=PAD_VALUE)) for image, pixels in samples)
    return evaluate_samples(replace(predictor, metadata=untiled), padded, threshold)


def time_merge(size: int, boxes_per_tile: int) -> tuple[int, float]:
    """Return the detection count and the CPU seconds of the merge, for a square image of `size` pixels."""
    rng, windows = np.random.default_rng(0), compute_windows(size, size, 640)
    corners = rng.uniform(0, size - 20, (boxes_per_tile * size**2 // 640**2, 2))
    labels = np.zeros(len(corners), np.int64)
    image = ImageRecord("", size, size, "", np.hstack([corners, corners + 20]), labels, labels > 0)
    tiles = split_into_tiles(image, 640)
    detections = [Detections(tile.boxes, rng.random(len(tile.boxes)), tile.labels) for tile in tiles]
    start_time = time.process_time()
    merge_detections(detections, windows)
    return sum(len(tile.boxes) for tile in tiles), time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    dataset, threshold = load_directory_dataset(options.data), ModelMetadata.from_run(options.run).threshold
    size = (split := dataset.get_split(options.split))[0].width
    samples = [(image, read_image(dataset.root, image, size)) for image in split]
    predictor = load(options.run, confidence=0.001, tile=size, engine="torch")

    baseline = evaluate_samples(predictor, samples, threshold)
    print("| Images | Inference | Boxes clipped by a tile | AP50 | AP50-95 | Count |")
    print("|---|---|---:|---:|---:|---:|")

    def print_row(label: str, scores: dict) -> None:
        count = f"{scores['count']:,} ({scores['count'] / max(baseline['count'], 1) - 1:+.1%})"
        print(f"| {label} | {scores['map50']:.1%} | {scores['map50_95']:.1%} | {count} |", flush=True)

    print_row(f"{len(split)} of {size} px | per image |", baseline)
    for layout in LAYOUTS:
        mosaics = list(build_mosaics(samples, *layout))
        images = [image for image, _ in mosaics]
        label = f"{len(mosaics)} of {images[0].width} × {images[0].height} px"
        tiled_label = f"{label} | tiled | {compute_clipped_fraction(images, size):.0%}"
        print_row(tiled_label, evaluate_samples(predictor, mosaics, threshold))
        if layout == LAYOUTS[0]:
            print_row(f"{label} | in one pass |", evaluate_untiled(predictor, mosaics, threshold))
    print("\n| Detections merged | Per tile | CPU seconds |\n|---:|---:|---:|")
    for size, boxes_per_tile in ((2000, 300), (6000, 300), (12000, 300), (2000, 3000)):
        detection_count, seconds = time_merge(size, boxes_per_tile)
        print(f"| {detection_count:,} | {boxes_per_tile:,} | {seconds:.3f} |")


if __name__ == "__main__":
    main()
