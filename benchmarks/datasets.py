"""How `pomona check`, a warm start and the image cache scale, on generated datasets.

python benchmarks/datasets.py                          10,000 and 100,000 small images
python benchmarks/datasets.py --images --photos 100    the cache, on 12-megapixel images
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from monitor import measure_commands

from pomona.data.cache import open_image_cache, read_image
from pomona.data.datasets import load_directory_dataset

DUPLICATE_INTERVAL = 100  # one image in this many is a recompressed copy of the previous one
START_SCRIPT = (
    "import sys; from pomona.data import cache, datasets; "
    "cache.open_image_cache(datasets.load_directory_dataset(sys.argv[1]), 64)"
)


def write_dataset(root: Path, image_count: int, size: tuple[int, int], noise_level: int = 0) -> None:
    """Write JPEG files of smooth noise with five boxes each, in the YOLO layout and without splits."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, noise_level + 1, (size[1], size[0], 3), np.uint8)
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True)
    for index in range(image_count):
        is_duplicate = index % DUPLICATE_INTERVAL == 1
        if not is_duplicate:
            pixels = cv2.resize(rng.integers(0, 220, (6, 8, 3), np.uint8), size) + noise
            boxes = np.hstack([rng.uniform(0.2, 0.8, (5, 2)), rng.uniform(0.05, 0.3, (5, 2))])
        quality = 75 if is_duplicate else 92
        cv2.imwrite(str(root / f"images/{index}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
        rows = (f"0 {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n" for x, y, width, height in boxes)
        (root / f"labels/{index}.txt").write_text("".join(rows))


def write_large_images(root: Path, image_count: int) -> None:
    write_dataset(root, image_count, (4000, 3000), noise_level=24)


def measure_scaling(directory: Path, image_count: int) -> str:
    root, output_directory = directory / "data", directory / "check"
    write_dataset(root, image_count, (96, 72))
    check_command = [sys.executable, "-m", "pomona", "check", root, "--out", output_directory]
    check_seconds = measure_commands([check_command], directory).seconds
    problems = json.loads((output_directory / "check.json").read_bytes())["problems"]
    duplicate_count = sum(problem["kind"] == "duplicate" for problem in problems)
    start_command = [sys.executable, "-c", START_SCRIPT, root]
    _, warm_seconds = (measure_commands([start_command], directory).seconds for _ in range(2))
    return (
        f"{image_count:,} images: first check {check_seconds:.1f} s "
        f"({check_seconds / image_count * 1000:.2f} ms per image), warm start {warm_seconds:.2f} s, "
        f"{duplicate_count} of {len(range(1, image_count, DUPLICATE_INTERVAL))} duplicates found"
    )


def measure_cache(directory: Path, image_count: int) -> str:
    write_large_images(directory / "data", image_count)
    times = [time.perf_counter()]
    dataset = load_directory_dataset(str(directory / "data"))
    times.append(time.perf_counter())
    cache = open_image_cache(dataset, 640)
    times.append(time.perf_counter())
    for image in dataset.images:
        cache[image].copy()
    times.append(time.perf_counter())
    for image in dataset.images:
        read_image(dataset.root, image, 640)
    check, build, cached, uncached = np.diff([*times, time.perf_counter()])
    return (
        f"{image_count} images of 12 megapixels at 640 px: check {check:.1f} s, cache build {build:.1f} s, "
        f"one pass {cached:.3f} s with the cache and {uncached:.1f} s without it"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000], help="small image counts")
    parser.add_argument("--photos", type=int, nargs="*", default=[], help="12-megapixel image counts")
    parser.add_argument("--save", type=Path, metavar="DIR", help="only write 100 large images, for race.py")
    options = parser.parse_args()
    if options.save:
        write_large_images(options.save, 100)
        return
    for measure, image_counts in ((measure_scaling, options.images), (measure_cache, options.photos)):
        for image_count in image_counts:
            with tempfile.TemporaryDirectory() as directory:
                os.environ["POMONA_CACHE"] = str(Path(directory) / "cache")
                print(measure(Path(directory), image_count), flush=True)


if __name__ == "__main__":
    main()
