"""Writes synthetic orchard images as a YOLO dataset of JPEG files, for benchmarks that need no real data."""

import argparse
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from PIL import Image

from pomona.data.index import encode_yolo
from pomona.data.synthetic import draw_orchard

IMAGE_SIZE = 640


def write_orchards(root: Path, train_count: int, held_out_count: int, fruit_range: tuple[int, int]) -> None:
    """Write `train_count` training images, and `held_out_count` for each of val and test, under `root`."""
    counts = {"train": train_count, "val": held_out_count, "test": held_out_count}
    splits = [split for split, count in counts.items() for _ in range(count)]
    for split in counts:
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True)
    Parallel(-1)(delayed(_write_image)(root, split, index, fruit_range) for index, split in enumerate(splits))
    (root / "data.yaml").write_text("".join(f"{key}: images/{key}\n" for key in counts) + "names: [fruit]\n")


def _write_image(root: Path, split: str, index: int, fruit_range: tuple[int, int]) -> None:
    rng = np.random.default_rng(index)
    pixels, boxes = draw_orchard(IMAGE_SIZE, int(rng.integers(*fruit_range, endpoint=True)), rng)
    Image.fromarray(pixels).save(root / "images" / split / f"{index:05}.jpg", quality=90)
    label_text = encode_yolo(boxes, np.zeros(len(boxes), int), IMAGE_SIZE, IMAGE_SIZE)
    (root / "labels" / split / f"{index:05}.txt").write_text(label_text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--train", type=int, default=3000)
    parser.add_argument("--held-out", type=int, default=300, help="images in each of val and test")
    parser.add_argument("--fruit", type=int, nargs=2, default=(5, 30), help="minimum and maximum per image")
    options = parser.parse_args()
    write_orchards(options.root, options.train, options.held_out, options.fruit)
