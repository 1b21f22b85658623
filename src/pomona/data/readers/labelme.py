"""LabelMe JSON: one file per image, with shapes that are defined by their points."""

import math
from typing import Any

from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, ImageLabels, NoBoxError, ReadError
from pomona.data.readers.label_file import LabelFile

_ZERO_AREA_TYPES = ("point", "points", "line", "linestrip")


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels in `file`, or None if it is JSON of another kind."""
    if not (isinstance(document := file.document, dict) and "shapes" in document):
        return None
    if not isinstance(shapes := document["shapes"] or [], list):
        raise ReadError("`shapes` must be a list")
    path = document["imagePath"] if isinstance(document.get("imagePath"), str) else ""
    size = base.parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    labels = ImageLabels(file.name, path, size, has_embedded_image=bool(document.get("imageData")))
    lines = file.find_key_lines("label", len(shapes))
    for number, (shape, line) in enumerate(zip(shapes, lines, strict=True), 1):
        with labels.catch_errors(f"shape {number}", line):
            if not isinstance(shape, dict):
                raise ReadError("it is not an object")
            shape_type = str(shape.get("shape_type") or "polygon").strip().lower()
            if shape_type in _ZERO_AREA_TYPES:
                raise NoBoxError(f"is a {shape_type}")
            if shape.get("label") == "__ignore__":
                raise NoBoxError("is marked __ignore__")
            box = _parse_box(shape_type, shape.get("points"))
            labels.annotations.append(Annotation(base.parse_class_name(shape.get("label")), box, line))
    return [labels]


def _parse_box(shape_type: str, points: Any) -> base.Box:
    coordinates = geometry.parse_points(points)
    if shape_type != "circle":
        return geometry.bound_coordinates(coordinates)  # a rectangle's corners are in the order of drawing
    if len(points) != 2:
        raise ReadError("a circle needs a center and a point on its circumference")
    x, y, radius = coordinates[0], coordinates[1], math.dist(coordinates[:2], coordinates[2:])
    return geometry.convert_center_box(x, y, 2 * radius, 2 * radius)
