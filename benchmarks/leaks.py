"""How well generated splits keep related images together, on real photos.

python benchmarks/leaks.py DATA/pear DATA/green-apple    pans, bursts and altered copies of their tiles
python benchmarks/leaks.py DATA/pear --scale 2000 20000  the CPU time of `pomona check`

Each photo contributes one tile, so images of different sources are unrelated. File names are random.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations, pairwise
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from pomona.data.datasets import scan_dataset
from pomona.data.options import DatasetOptions

type Pixels = np.ndarray


def crop_randomly(pixels: Pixels, fraction: float, rng: Generator) -> Pixels:
    size = round(len(pixels) * fraction)
    left, top = rng.integers(0, len(pixels) - size + 1, 2)
    return pixels[top : top + size, left : left + size]


def rotate_image(pixels: Pixels, degrees: float) -> Pixels:
    height, width = pixels.shape[:2]
    return cv2.warpAffine(
        pixels, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height)
    )


def scale_brightness(pixels: Pixels, gain: float) -> Pixels:
    return cv2.convertScaleAbs(pixels, alpha=gain)


ALTERATIONS: dict[str, Callable[[Pixels, Generator], Pixels]] = {
    "brightness × 1.3": lambda pixels, _: scale_brightness(pixels, 1.3),
    "brightness × 0.5 or 1.8": lambda pixels, rng: scale_brightness(pixels, rng.choice([0.5, 1.8])),
    "grayscale": lambda pixels, _: cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY),
    "3 px crop": lambda pixels, _: pixels[3:-3, 3:-3],
    "crop to 50-90% of the side": lambda pixels, rng: crop_randomly(pixels, rng.uniform(0.5, 0.9), rng),
    "rotation by any angle": lambda pixels, rng: rotate_image(pixels, rng.uniform(0, 360)),
    "blur and noise": lambda pixels, rng: np.uint8(
        (cv2.GaussianBlur(pixels, (0, 0), 3) + rng.normal(0, 12, (*pixels.shape[:2], 1))).clip(0, 255)
    ),
    "crop, stretched to 4:3": lambda pixels, rng: cv2.resize(crop_randomly(pixels, 0.9, rng), (640, 480)),
    "mirror, rotation, crop and brightness": lambda pixels, rng: scale_brightness(
        crop_randomly(rotate_image(pixels[:, ::-1], rng.uniform(-45, 45)), 0.8, rng), rng.uniform(0.7, 1.3)
    ),
}


def make_pan(pixels: Pixels, rng: Generator) -> list[Pixels]:
    """Return frames of half the tile's side, of which consecutive ones overlap by 50% to 90%."""
    step, top = rng.integers(32, 161), rng.integers(8, 312)
    corners = [(left, top + rng.integers(-8, 9)) for left in range(0, 321, step)]
    return [scale_brightness(pixels[y : y + 320, x : x + 320], rng.uniform(0.9, 1.1)) for x, y in corners]


def change_viewpoint(pixels: Pixels, rng: Generator) -> Pixels:
    """Return a view with a random perspective, roll, zoom, parallax, blur and exposure."""
    frame = np.float32([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    roll = cv2.getRotationMatrix2D((0, 0), rng.uniform(-10, 10), rng.uniform(180, 240))[:, :2]
    corners = 320 + rng.uniform(-50, 50, 2) + frame @ roll + rng.uniform(-35, 35, (4, 2))
    homography = cv2.getPerspectiveTransform(240 + 240 * frame, np.float32(corners))
    coordinates = cv2.perspectiveTransform(np.float32(np.dstack(np.mgrid[:480, :480][::-1])), homography)
    depth = cv2.resize(np.float32(rng.uniform(-1, 1, (6, 6))), (480, 480), interpolation=cv2.INTER_CUBIC)
    coordinates += depth[..., None] * np.float32(rng.uniform(-10, 10, 2))
    view = cv2.remap(pixels, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return scale_brightness(cv2.GaussianBlur(view, (0, 0), rng.uniform(0.3, 1.5)), rng.uniform(0.8, 1.25))


def draw_text(pixels: Pixels, text: str, origin: tuple[int, int], scale: float) -> Pixels:
    return cv2.putText(pixels.copy(), text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 4)


def add_timestamp(pixels: Pixels, rng: Generator) -> Pixels:
    text = f"2024-08-17 10:{rng.integers(10, 60)}:{rng.integers(10, 60)} CAM 1"
    return draw_text(pixels, text, (20, len(pixels) - 20), len(pixels) / 500)


def add_overlays(pixels: Pixels, rng: Generator) -> Pixels:
    """Return `pixels` at 640 px, with black bars, a logo, a central watermark and a timestamp."""
    result = cv2.resize(pixels, (640, 640))
    result[:70] = result[-70:] = 0
    result = draw_text(draw_text(result, "Orchard Lab", (20, 55), 2), "SAMPLE", (140, 350), 3)
    return add_timestamp(result, rng)


def make_burst(pixels: Pixels, rng: Generator, frame_count: int = 2) -> list[Pixels]:
    return [change_viewpoint(pixels, rng) for _ in range(frame_count)]


# Each returns the images of one source. Consecutive images are the pairs that must share a split.
CASES: dict[str, Callable[[Pixels, Generator], list[Pixels]]] = {
    "pan": make_pan,
    "burst of four": lambda pixels, rng: make_burst(pixels, rng, 4),
    "burst of two": make_burst,
    **{
        name: lambda pixels, rng, alter=alter: [pixels, alter(pixels, rng)]
        for name, alter in ALTERATIONS.items()
    },
    "burst with a timestamp": lambda pixels, rng: [add_timestamp(i, rng) for i in make_burst(pixels, rng)],
    "burst with four overlays": lambda pixels, rng: [add_overlays(i, rng) for i in make_burst(pixels, rng)],
    "photo with four overlays": lambda pixels, rng: [add_overlays(pixels, rng)],
}


def list_photos(root: Path) -> list[list[Path]]:
    """Return the tiles `<photo>_<n>.jpg` below `root`, by photo."""
    photos = defaultdict(list)
    for path in sorted(root.rglob("*.jpg")):
        photos[path.stem.rpartition("_")[0]].append(path)
    return list(photos.values())


def write_image(root: Path, name: str, pixels: Pixels) -> str:
    cv2.imwrite(str(root / f"{name}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])
    (root / f"{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    return f"{name}.jpg"


def measure_case(root: Path, photos: list[list[Path]], case: str, seed: int) -> str:
    rng = np.random.default_rng([seed, *case.encode()])
    sources = []
    for tiles in photos:
        images = CASES[case](cv2.imread(str(tiles[rng.integers(len(tiles))])), rng)
        sources.append([write_image(root, rng.bytes(6).hex(), image) for image in images])
    by_name = {image.name: image for image in scan_dataset(root, DatasetOptions()).images}
    pairs = [(by_name[a], by_name[b]) for names in sources for a, b in pairwise(names)]
    group_ids = [{by_name[name].group_id for name in names} for names in sources]
    merged = {
        index
        for pair in combinations(range(len(sources)), 2)
        if group_ids[pair[0]] & group_ids[pair[1]]
        for index in pair
    }
    return (
        f"| {case} | {len(pairs)} | {sum(a.group_id == b.group_id for a, b in pairs)} "
        f"| {sum(a.split == b.split for a, b in pairs)} | {len(merged)} of {len(sources)} |"
    )


def generate_clips(photos: list[list[Path]], rng: Generator) -> Iterator[Pixels]:
    """Yield 640 px frames without end: single images and pans of 20, each of a new blend of two tiles."""
    tiles = [cv2.imread(str(path)) for paths in photos for path in paths]
    while True:
        # A random warp makes the blend unrelated to others of the same tiles.
        warps = (cv2.resize(np.float32(rng.uniform(0, 640, (4, 4, 2))), (800, 640)) for _ in range(2))
        layers = [cv2.remap(tiles[rng.integers(len(tiles))], warp, None, cv2.INTER_LINEAR) for warp in warps]
        scene = cv2.addWeighted(layers[0], 0.7, layers[1], 0.7, -40)
        yield from (
            scene[:, 8 * frame : 8 * frame + 640] for frame in range(20 if rng.random() < 0.05 else 1)
        )


def measure_scaling(root: Path, photos: list[list[Path]], image_count: int) -> str:
    for index, pixels in zip(
        range(image_count), generate_clips(photos, np.random.default_rng(0)), strict=False
    ):
        write_image(root, f"{index:06}", pixels)
    seconds = [sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "pomona", "check", root], check=True, stdout=subprocess.DEVNULL)
        seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
    first, second = np.diff(seconds)
    kilobytes = sum(path.stat().st_size for path in root.glob("*.jpg")) / image_count / 1000
    return f"{image_count:,} images of {kilobytes:.0f} kB: {first:.1f} s of CPU time, then {second:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("roots", type=Path, nargs="+", help="directories with tiles of 640 px")
    parser.add_argument("--scale", type=int, nargs="+", default=[], help="image counts to time instead")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for root in options.roots:
        photos = list_photos(root)
        if not options.scale:
            print(f"\n| {root.name} | Pairs | In one group | In one split | Unrelated photos merged |")
        for case in options.scale or CASES:
            with tempfile.TemporaryDirectory() as directory:
                os.environ["POMONA_CACHE"] = str(Path(directory) / "cache")
                (data := Path(directory) / "data").mkdir()
                if options.scale:
                    print(measure_scaling(data, photos, case), flush=True)
                else:
                    print(measure_case(data, photos, case, options.seed), flush=True)


if __name__ == "__main__":
    main()
