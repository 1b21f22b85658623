"""The format-independent index of a dataset, and its COCO and YOLO encodings."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SPLITS = ("train", "val", "test")
EXCLUDED = "left_out"  # the split of an unused image, as check.json and annotations.json spell it


class Window(NamedTuple):
    """The bounds of a tile in its source image, in EXIF-oriented pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def offset(self) -> tuple[int, int, int, int]:
        """The translation of a box from tile coordinates to image coordinates."""
        return self.left, self.top, self.left, self.top

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return this window of the (height, width, ...) array `pixels`, as a view."""
        return pixels[self.top : self.bottom, self.left : self.right]


@dataclass(eq=False)
class ImageRecord:
    """One image and its annotations. The size and the boxes are in EXIF-oriented pixels."""

    name: str  # POSIX path relative to the dataset root
    width: int
    height: int
    digest: str  # of the image file's bytes
    boxes: np.ndarray  # (n, 4) float64: x1, y1, x2, y2
    labels: np.ndarray  # (n,) int64: indices into DatasetIndex.classes
    is_crowd: np.ndarray  # (n,) bool: regions that training and scoring ignore
    split: str = ""
    group_id: str = ""  # equal for the tiles and copies of one source image, and the frames of one scene
    tags: dict[str, str] = field(default_factory=dict)
    embedded_in: str = ""  # the LabelMe file that contains the pixels, if there is no image file
    white_levels: dict[str, int] = field(default_factory=dict)  # its camera's, if it has over 8 bits
    window: Window | None = None  # set for a tile, whose size and boxes are then relative to the window
    has_fixed_background: bool = False  # if so, its local features do not identify its scene


@dataclass(eq=False)
class DatasetIndex:
    """A dataset that is ready for training: every image is assigned to one of `SPLITS`."""

    root: Path
    classes: list[str]
    images: list[ImageRecord]
    counts: dict[str, int] = field(default_factory=dict)  # used, sanitized and excluded items
    notes: list[str] = field(default_factory=list)  # `counts` as sentences, logged before training
    tile_size: int | None = None  # in pixels; `images` still holds the whole images
    caveats: list[str] = field(default_factory=list)  # what remains wrong with the data, for the report

    def get_split(self, name: str) -> list[ImageRecord]:
        """Return the images of the split `name`."""
        return [image for image in self.images if image.split == name]

    @property
    def white_levels(self) -> dict[str, int]:
        """The sample value that becomes 255, by camera, for the images of over 8 bits per sample."""
        return dict(sorted({item for image in self.images for item in image.white_levels.items()}))

    @cached_property
    def digest(self) -> str:
        """A digest of the pixels, annotations, splits and `tile_size`, independent of `root`."""
        digest = self.compute_digest(self.images)
        if self.tile_size is None:
            return digest
        return hashlib.sha256(f"{digest} {self.tile_size}".encode()).hexdigest()

    def compute_digest(self, images: Sequence[ImageRecord]) -> str:
        """Return the SHA-256 of the classes and of the content, split and annotations of `images`."""
        hasher = hashlib.sha256(repr(self.classes).encode())
        for image in images:
            hasher.update(f"{image.digest} {image.split} {len(image.boxes)}".encode())
            hasher.update("".join(map(str, image.white_levels.values())).encode())
            for array in (image.boxes, image.labels, image.is_crowd):
                hasher.update(array.tobytes())
        return hasher.hexdigest()


def sort_by_content(images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return `images` in an order that no name affects, since the order sets the batches and the digest."""
    return sorted(
        images,
        key=lambda image: (
            image.digest,
            image.split,
            image.boxes.tobytes(),
            image.labels.tobytes(),
            image.is_crowd.tobytes(),
        ),
    )


def encode_coco(images: Sequence[ImageRecord], classes: Sequence[str]) -> dict[str, Any]:
    """Return `images` as a COCO document. Image and category ids are the indices plus 1."""
    entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        entry = {"id": image_id, "file_name": image.name, "width": image.width, "height": image.height}
        entries.append(entry | {"split": image.split, "photo": image.group_id, "tags": image.tags})
        rows = zip(image.boxes.tolist(), image.labels.tolist(), image.is_crowd.tolist(), strict=True)
        for (x1, y1, x2, y2), label, is_crowd in rows:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            geometry = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            annotations.append(ids | geometry | {"iscrowd": int(is_crowd)})
    return {
        "info": {"description": "Written by pomona. Sizes and boxes are in EXIF-oriented pixels."},
        "images": entries,
        "annotations": annotations,
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)],
    }


def decode_coco(document: dict[str, Any]) -> tuple[list[ImageRecord], list[str]]:
    """Return the images and classes of a `document` from `encode_coco`. Other files need `data.readers`."""
    rows: dict[int, list[list[float]]] = {entry["id"]: [] for entry in document["images"]}
    for box in document["annotations"]:
        x, y, width, height = box["bbox"]
        rows[box["image_id"]].append([x, y, x + width, y + height, box["category_id"] - 1, box["iscrowd"]])
    images = []
    for entry in document["images"]:
        values = np.array(rows[entry["id"]], float).reshape(-1, 6)
        annotations = values[:, :4], values[:, 4].astype(int), values[:, 5].astype(bool)
        size, metadata = (entry["width"], entry["height"]), (entry["split"], entry["photo"], entry["tags"])
        images.append(ImageRecord(entry["file_name"], *size, "", *annotations, *metadata))
    return images, [category["name"] for category in document["categories"]]


def encode_yolo(boxes: np.ndarray, labels: np.ndarray, width: int, height: int) -> str:
    """Return the YOLO label file for the (n, 4) `boxes` and (n,) `labels` of a `width` × `height` image."""
    return "".join(
        f"{label} {(x1 + x2) / 2:.8f} {(y1 + y2) / 2:.8f} {x2 - x1:.8f} {y2 - y1:.8f}\n"
        for label, (x1, y1, x2, y2) in zip(labels, boxes / (width, height, width, height), strict=True)
    )
