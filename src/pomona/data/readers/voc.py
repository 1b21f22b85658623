"""Pascal VOC XML, as LabelImg writes it.

Coordinates are used as written. The original VOC challenge counts pixels from 1 and LabelImg counts from 0,
and a file does not state its convention.
"""

import re

from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, ReadError
from pomona.data.readers.label_file import LabelFile
from pomona.data.readers.markup import Element, find_child, find_descendants, get_tag, get_text


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels in `file`, or None if it is XML of another kind."""
    root = file.xml.root
    if get_tag(root) != "annotation":
        return None
    size = find_child(root, "size", default=root)
    labels = ImageLabels(file.name, get_text(root, "filename") or get_text(root, "path"))
    labels.image_size = base.parse_image_size(get_text(size, "width"), get_text(size, "height"))
    for element in find_descendants(root, "object"):
        line = file.xml.get_line(element)
        is_ignored = not file.use_difficult and base.parse_flag(get_text(element, "difficult"))
        with labels.catch_errors("the object", line):
            class_name = base.parse_class_name(get_text(element, "name"))
            labels.annotations.append(Annotation(class_name, _parse_box(element), line, is_ignored))
    return [labels]


def _parse_box(element: Element) -> Box:
    rotated_box = find_child(element, "robndbox", default=())
    if get_text(rotated_box, "cx"):  # roLabelImg's, in radians
        x, y, width, height, angle = _parse_children(rotated_box, "cx", "cy", "w", "h", "angle")
        return geometry.bound_rotated_box(geometry.convert_center_box(x, y, width, height), angle)
    if len(box := find_child(element, "bndbox", default=())):
        x1, y1, x2, y2 = _parse_children(box, "xmin", "ymin", "xmax", "ymax")
        return geometry.bound_rotated_box((x1, y1, x2, y2), _parse_rotation(element))
    # A polygon has <pt><x/><y/></pt> children, or <x1/><y1/><x2/> or <x_left_top/> and so on.
    polygon = find_child(element, "polygon", default=rotated_box)
    leaves = [leaf for child in polygon for leaf in list(child) or [child]]
    xs, ys = (
        [base.parse_number(leaf.text or "") for leaf in leaves if re.fullmatch(pattern, get_tag(leaf))]
        for pattern in (r"x(\d*|_\w+)", r"y(\d*|_\w+)")
    )
    if not len(xs) == len(ys) >= 3:
        raise ReadError("it has neither a bndbox nor a polygon")
    is_rectangle = get_text(element, "type") == "bounding_box"
    angle = _parse_rotation(element) if is_rectangle else 0
    return geometry.bound_rotated_box((min(xs), min(ys), max(xs), max(ys)), angle)


def _parse_children(parent: Element, *tags: str) -> list[float]:
    if not all(texts := [get_text(parent, tag) for tag in tags]):
        raise ReadError(f"its {get_tag(parent)} needs {', '.join(tags[:-1])} and {tags[-1]}")
    return [base.parse_number(text) for text in texts]


def _parse_rotation(element: Element) -> float:
    """CVAT writes it among the attributes: as elements in VOC's XML, and as text in LabelMe's."""
    for attribute in find_child(element, "attributes", default=()):
        if get_text(attribute, "name").lower() == "rotation":
            return geometry.parse_degrees(get_text(attribute, "value"))
    match = re.search(r"\brotation=([^,\s]+)", get_text(element, "attributes"))
    return geometry.parse_degrees(match and match[1])
