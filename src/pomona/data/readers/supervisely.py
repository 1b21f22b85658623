"""Supervisely's projects: `meta.json` with the classes, and `ann/IMAGE.json` with each image's objects."""

import base64
import io
import zlib
from typing import Any

import numpy as np
from PIL import Image

from pomona.data.images import MAX_PIXELS
from pomona.data.paths import get_file_name
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, NoBoxError, ReadError
from pomona.data.readers.label_file import LabelFile

_TYPES_WITHOUT_BOX = ("point", "line", "polyline", "graph", "cuboid", "cuboid_2d")
_PNG_SIGNATURE = b"\x89PNG"


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels in `file`, or None if it is JSON of another kind."""
    if not isinstance(document := file.document, dict):
        return None
    if get_file_name(file.name).lower() == "meta.json" and {"classes", "tags"} <= document.keys():
        entries = base.get_entries(document, "classes")
        titles = [entry.get("title") for entry in entries if entry.get("shape") not in _TYPES_WITHOUT_BOX]
        return [
            ImageLabels(file.name, is_multi_image=True, file_classes=[*map(base.parse_class_name, titles)])
        ]
    if not ("objects" in document and isinstance(size := document.get("size"), dict)):
        return None
    objects = base.get_entries(document, "objects")
    if "frames" in document or (objects and not any("classTitle" in entry for entry in objects)):
        return None  # a video's annotation, or another tool's
    labels = ImageLabels(file.name, image_size=base.parse_image_size(size.get("width"), size.get("height")))
    lines = file.find_key_lines("classTitle", len(objects))
    for number, (entry, line) in enumerate(zip(objects, lines, strict=True), 1):
        with labels.catch_errors(f"object {number}", line):
            box = _parse_box(entry)
            labels.annotations.append(Annotation(base.parse_class_name(entry.get("classTitle")), box, line))
    return [labels]


def _parse_box(entry: dict[str, Any]) -> Box:
    shape_type = str(entry.get("geometryType") or entry.get("shape") or "").strip().lower()
    if shape_type in _TYPES_WITHOUT_BOX:
        raise NoBoxError(f"is a {shape_type}")
    if isinstance(bitmap := entry.get("bitmap"), dict):
        left, top = geometry.parse_points([bitmap.get("origin")])
        return geometry.bound_mask(_decode_bitmap(bitmap.get("data")), left, top)
    points = entry.get("points")
    coordinates = geometry.parse_points(points.get("exterior") if isinstance(points, dict) else points)
    left, top, right, bottom = geometry.bound_coordinates(coordinates)
    if shape_type == "polygon" or len(coordinates) != 4:
        return left, top, right, bottom
    # A rectangle's corners are pixel indices, and both pixels belong to it.
    return geometry.bound_rotated_box(
        (left, top, right + 1, bottom + 1), base.parse_number(entry.get("angle") or 0)
    )


def _decode_bitmap(text: Any) -> np.ndarray:
    """Return the mask in `text`: base64 of a PNG, usually compressed with zlib."""
    try:
        content = base64.b64decode(text)
        if not content.startswith(_PNG_SIGNATURE):
            content = zlib.decompressobj().decompress(content, MAX_PIXELS)
        image = Image.open(io.BytesIO(content), formats=["PNG"])
        if image.has_transparency_data:
            return np.asarray(image.convert("RGBA"))[..., 3]
        return np.asarray(image.convert("L"))
    except (ValueError, TypeError, OSError, SyntaxError, zlib.error, Image.DecompressionBombError) as error:
        raise ReadError("its bitmap is not a PNG in base64") from error
