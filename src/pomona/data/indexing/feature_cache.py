"""The local features of a dataset's images, cached by the digest of each file."""

import io
import math
import struct
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from pomona.data.cache import read_cache_entry, write_cache_entry
from pomona.data.images import ImageError, decode_image, read_image_bytes
from pomona.data.index import ImageRecord
from pomona.data.indexing.features import (
    DECODE_SIZE,
    ImageFeatures,
    compute_features,
    pack_features,
    unpack_features,
)
from pomona.runtime import map_in_threads


def read_features(root: Path) -> dict[str, ImageFeatures]:
    """Return the cached features of the dataset in `root`, by digest."""
    if not (entry := read_cache_entry(("features", str(root)))):
        return {}
    return dict(zip(entry[0], unpack_features(entry[1]), strict=True))


def write_features(root: Path, features: Mapping[str, ImageFeatures]) -> None:
    """Replace the cached features of the dataset in `root` with `features`, by digest."""
    write_cache_entry(("features", str(root)), list(features), pack_features(list(features.values())))


def load_features(root: Path, images: Sequence[ImageRecord]) -> dict[str, ImageFeatures]:
    """Return features by digest for at least the `images` in `root`, computing those that are not cached."""
    features = read_features(root)
    paths = {
        image.digest: root / (image.embedded_in or image.name)
        for image in images
        if image.digest not in features
    }
    if paths:
        features |= zip(paths, map_in_threads(_compute_file_features, list(paths.values())), strict=True)
        write_features(root, features)
    return features


def _compute_file_features(path: Path) -> ImageFeatures:
    try:
        content = read_image_bytes(path)
        return compute_features(decode_image(content, DECODE_SIZE).pixels, read_capture_time(content))
    except ImageError:  # reported where the image is used; until then, it matches nothing
        return compute_features(np.zeros((1, 1, 3), np.uint8))


def read_capture_time(content: bytes) -> float:
    """Return the EXIF capture time of the JPEG file `content` in seconds since the year 1, or NaN."""
    try:
        exif = Image.open(io.BytesIO(content), formats=["JPEG"]).getexif()
        text = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        return (datetime.strptime(text.strip("\0 "), "%Y:%m:%d %H:%M:%S") - datetime.min).total_seconds()
    except (OSError, LookupError, ValueError, TypeError, AttributeError, SyntaxError, struct.error):
        return math.nan
