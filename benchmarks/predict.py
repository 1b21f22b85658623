"""Times `pomona predict` against Ultralytics' predict, its OpenVINO export and SAHI, at 640 px on the CPU.

Each is a whole process that has the same weights and writes its boxes. Conversions are not included.
The peer gets every core, although by default it leaves one idle. The peer draws an untiled image
at full size and pomona draws it smaller, so boxes only is the like-for-like comparison.
The last lines give pomona's peak memory on few images and on many.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch
from monitor import measure_commands
from race import POMONA_COMMAND, add_peer_option
from safetensors.torch import load_file

from pomona.models.weights.ultralytics import convert_ultralytics_names
from pomona.runtime import count_usable_cores

IMAGE_SIZE, LARGE_WIDTH, LARGE_HEIGHT = 640, 4000, 3000
PEER_MODELS = {"PyTorch": "peer.pt", "OpenVINO": "peer_openvino_model"}
PEER_SCRIPT = Path(__file__).absolute().with_name("peer_predict.py")


def measure_peak_megabytes(command: list, directory: Path) -> float:
    """`measure_commands` samples too rarely for a command that ends within two seconds."""
    process, peak_bytes = psutil.Popen(list(map(str, command)), cwd=directory, stdout=sys.stderr), 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return peak_bytes / 1e6


def build_predict_command(run: str, source: Path, *arguments: object) -> list:
    return [*POMONA_COMMAND, "predict", run, source, "--out", "out", *arguments]


def copy_run(source: Path, destination: Path, image_size: int) -> dict:
    """Copy a run directory with its `image_size` replaced, and return its result.json."""
    shutil.copytree(source, destination)
    result = json.loads((source / "result.json").read_bytes())
    result["model"]["image_size"] = image_size
    (destination / "result.json").write_text(json.dumps(result))
    return result


def copy_images(directory: Path, image_count: int, images: list[Path]) -> Path:
    directory.mkdir()
    for index, image in zip(range(image_count), itertools.cycle(images)):
        shutil.copy(image, directory / f"{index:05}{image.suffix}")
    return directory


def write_mosaic(images: list[Path], path: Path) -> Path:
    """Write a 12-megapixel grid of `images`, so that it has the detail of a real photograph."""
    tiles = (cv2.resize(cv2.imread(str(file)), (IMAGE_SIZE, IMAGE_SIZE)) for file in itertools.cycle(images))
    columns, rows = LARGE_WIDTH // IMAGE_SIZE + 1, LARGE_HEIGHT // IMAGE_SIZE + 1
    pixels = np.vstack([np.hstack(list(itertools.islice(tiles, columns))) for _ in range(rows)])
    cv2.imwrite(str(path), pixels[:LARGE_HEIGHT, :LARGE_WIDTH], [cv2.IMWRITE_JPEG_QUALITY, 92])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of the default model")
    parser.add_argument("images", type=Path, help="a directory of 640 px JPEG files")
    parser.add_argument("--counts", type=int, nargs=3, default=(300, 60, 6), help="640 px, 12 MP, tiled")
    parser.add_argument("--memory", type=int, nargs="*", default=(100, 10_000), help="image counts")
    add_peer_option(parser)
    options = parser.parse_args()
    images, peer_python = sorted(options.images.glob("*.jpg")), options.peer_python.absolute()

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ.update(POMONA_CACHE=str(directory / "cache"), CUDA_VISIBLE_DEVICES="")

        def time_peer(action: str, **settings: object) -> float:
            command = [peer_python, PEER_SCRIPT, action, json.dumps(settings)]
            return measure_commands([command], directory).seconds

        def time_pomona(run: str, source: Path, *arguments: object) -> float:
            return measure_commands([build_predict_command(run, source, *arguments)], directory).seconds

        result = copy_run(options.run, directory / "run", IMAGE_SIZE)
        if any(options.counts):
            time_peer("create", class_count=len(result["data"]["classes"]), weights=None)
            peer_keys = json.loads((directory / "names.json").read_bytes())
            key_map = convert_ultralytics_names({key: key for key in peer_keys})
            weights = load_file(options.run / "weights.safetensors")
            torch.save({key_map[key]: tensor for key, tensor in weights.items()}, directory / "weights.pt")
            time_peer("create", class_count=len(result["data"]["classes"]), weights="weights.pt")
            cold, warm = (time_pomona("run", images[0].absolute()) for _ in range(2))
            print(f"One image: {cold:.1f} s with the conversion of the run, and {warm:.1f} s afterwards.")

        large_images = [write_mosaic(images[i:] + images, directory / f"{i}.jpg") for i in (0, 35, 70)]
        workloads = {
            "640 px images": (images, 0),
            "12 MP images": (large_images, 0),
            "12 MP images, tiled": (large_images, IMAGE_SIZE),
        }
        for (name, (paths, tile)), image_count in zip(workloads.items(), options.counts, strict=True):
            if not image_count:
                continue
            source = copy_images(directory / name, image_count, paths)
            settings = {"source": str(source), "confidence": result["val"]["threshold"], "tile": tile}
            settings["threads"] = count_usable_cores()
            for draw in (False, True):
                seconds = time_pomona("run", source, "--tile", tile, *["--no-pictures"] * (not draw))
                print(
                    f"{image_count:,} × {name}, {'with drawing' if draw else 'boxes only'}: {seconds:.1f} s"
                )
                for runtime, model_file in PEER_MODELS.items():
                    if not (tile and runtime == "OpenVINO"):
                        peer_seconds = time_peer("predict", model_file=model_file, draw=draw, **settings)
                        print(f"  the peer on {runtime}: {peer_seconds:.1f} s, {peer_seconds / seconds:.2f}×")

        if options.memory:  # at a small image size, where a per-image leak is most visible
            copy_run(options.run, directory / "small", 128)
            cv2.imwrite(str(directory / "small.jpg"), cv2.resize(cv2.imread(str(images[0])), (256, 256)))
            time_pomona("small", directory / "small.jpg")
        for image_count in options.memory:
            source = copy_images(directory / str(image_count), image_count, [directory / "small.jpg"])
            command = build_predict_command("small", source, "--confidence", 0.01)
            print(f"{image_count:,} images: peak {measure_peak_megabytes(command, directory):.0f} MB")


if __name__ == "__main__":
    main()
