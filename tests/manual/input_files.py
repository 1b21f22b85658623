"""The input files that the manual's commands assume. Each is created when a command first names it."""

import csv
import json
import re

import numpy as np
from PIL import Image

from pomona.data.synthetic import draw_orchard
from pomona.seeding import derive_seed
from tests.data.builders import ImageSpec, to_labelme, write_file
from tests.models.yolov8_files import build_yolov8n, save_checkpoint
from tests.tiny import REPOSITORY_ROOT

IMAGE_SIZE, IMAGE_COUNT = 64, 20


def draw_image(name):
    return draw_orchard(IMAGE_SIZE, 3, np.random.default_rng(derive_seed(0, name)))


def write_labelme_dataset(root):
    fruit = "apple" if "apple" in root.name else "pear"
    for index in range(IMAGE_COUNT):
        pixels, boxes = draw_image(f"{root.name}/{index}")
        spec = ImageSpec(
            f"tree{index}.png", [(fruit, *box) for box in boxes.tolist()], (IMAGE_SIZE, IMAGE_SIZE)
        )
        write_file(root / spec.name, Image.fromarray(pixels))
        write_file(root / f"{spec.stem}.json", to_labelme(spec))
    with (root / "tags.csv").open("w", newline="") as stream:
        rows = [
            (f"tree{n}.png", ("Morris", "Red Fuji")[n % 2], "south" if n % 5 else "north", "backlit")
            for n in range(IMAGE_COUNT)
        ]
        csv.writer(stream).writerows([("file", "variety", "orchard", "light"), *rows])


def write_timm_weights(directory):
    import timm
    from safetensors.torch import save_file

    directory.mkdir()
    save_file(timm.create_model(directory.name).state_dict(), directory / "model.safetensors")


def write_coco_results(path, split, seed):
    """As another tool would: the ground truth of the split that `pomona check --out checked` has written."""
    truth = json.loads((path.parent / "checked/annotations.json").read_bytes())
    names = {image["id"]: image["file_name"] for image in truth["images"] if image["split"] == split}
    detections = [
        {"file_name": names[box["image_id"]], "category_id": 0, "bbox": box["bbox"], "score": 0.9 - seed / 10}
        for box in truth["annotations"]
        if box["image_id"] in names
    ]
    path.write_text(json.dumps(detections))


def create_input_file(directory, argument):
    key, _, name = argument.rpartition("=")
    if name.startswith("results/"):
        write_file(directory / name, (REPOSITORY_ROOT / name).read_text(encoding="utf-8"))
    if not re.fullmatch(r"[\w.-]+", name) or (path := directory / name).exists():
        return
    if key == "dataset.root" or name == "photos":
        write_labelme_dataset(path)
    elif name == "tree.jpg":
        write_file(path, Image.fromarray(draw_image(name)[0]))
    elif name == "yolov8n.pt":
        save_checkpoint(path, {"model": build_yolov8n().half()})
    elif name == "resnet18":
        write_timm_weights(path)
    elif match := re.fullmatch(r"(seed|val)(\d)\.json", name):
        write_coco_results(path, "val" if match[1] == "val" else "test", int(match[2]))
