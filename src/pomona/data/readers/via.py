"""The VGG Image Annotator: JSON and CSV exports of VIA 1 and 2, and project files of VIA 2 and 3."""

import math
from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import unquote

from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, NoBoxError, ReadError
from pomona.data.readers.coco import normalize_id
from pomona.data.readers.label_file import LabelFile

# The shapes of VIA 3 by id: their name in VIA 2, and the fields that follow the id. 8 is four extreme points.
_VERSION3_SHAPES = {
    "1": ("point", ()),
    "2": ("rect", ("x", "y", "width", "height")),
    "3": ("circle", ("cx", "cy", "r")),
    "4": ("ellipse", ("cx", "cy", "rx", "ry")),
    "5": ("line", ()),
    "6": ("polyline", ()),
    "7": ("polygon", ()),
    "8": ("polygon", ()),
}


class Region(NamedTuple):
    """A shape in the fields of VIA 2, with the user's attributes."""

    shape: dict[str, Any]
    attributes: dict[str, Any]
    line: int | None = None


type RegionsByImage = dict[str, list[Region]]


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels of each image in `file`, or None if it is in another format."""
    by_image = _parse_csv(file) if file.is_table else _parse_version3(file.document) or _parse_version2(file)
    if not by_image:
        return None
    regions = [region for image_regions in by_image.values() for region in image_regions]
    names = {name for region in regions for name, value in region.attributes.items() if _get_values(value)}
    attribute = file.select_class_attribute(sorted(names))
    results = []
    for path, image_regions in by_image.items():
        results.append(labels := ImageLabels(file.name, path, is_multi_image=True, split=file.split))
        for number, (shape, attributes, line) in enumerate(image_regions, 1):
            with labels.catch_errors(f"region {number} of {path}", line):
                box = _parse_box(shape)
                values = _get_values(attributes.get(attribute)) if attribute else [file.default_class]
                if len(values) != 1:
                    raise ReadError(
                        f"its attribute {attribute!r} has {len(values)} values; expected one class"
                    )
                labels.annotations.append(Annotation(base.parse_class_name(values[0]), box, line))
    return results


def _get_values(value: Any) -> list[Any]:
    """A checkbox attribute is an object whose selected options are true."""
    if isinstance(value, dict):
        return [option for option, is_selected in value.items() if base.parse_flag(is_selected)]
    return [] if value is None or not str(value).strip() else [value]


def _parse_path(value: Any) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ReadError("every image needs a filename")
    return unquote(value.partition("?")[0]) if "://" in value else value


def _parse_version2(file: LabelFile) -> RegionsByImage:
    project = base.get_object(file.document)
    entries = project.get("_via_img_metadata", file.document)
    entries = list(entries.values()) if isinstance(entries, dict) else entries
    entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    if not any({"filename", "regions"} <= entry.keys() for entry in entries):
        return {}
    definitions = base.get_object(base.get_object(project.get("_via_attributes")).get("region"))
    by_image: RegionsByImage = defaultdict(list)
    for entry in entries:
        if isinstance(entry.get("regions"), dict):  # VIA 1 keys them by index
            entry["regions"] = list(entry["regions"].values())
        by_image[_parse_path(entry.get("filename"))] += [
            Region(
                base.get_object(region.get("shape_attributes")),
                {
                    name: _resolve_option(value, definitions.get(name))
                    for name, value in base.get_object(region.get("region_attributes")).items()
                },
            )
            for region in base.get_entries(entry, "regions")
        ]
    return by_image


def _resolve_option(value: Any, definition: Any) -> Any:
    """Return the description of a numbered option, and any other `value` unchanged."""
    options = base.get_object(base.get_object(definition).get("options"))
    return (options.get(normalize_id(value)) or value) if normalize_id(value).isdigit() else value


def _parse_version3(document: Any) -> RegionsByImage:
    project = base.get_object(document)
    if not {"file", "metadata", "attribute"} <= project.keys():
        return {}
    files, views, definitions = (base.get_object(project.get(key)) for key in ("file", "view", "attribute"))
    paths = {key: _parse_path(base.get_object(entry).get("fname")) for key, entry in files.items()}
    by_image: RegionsByImage = {path: [] for path in paths.values()}
    for entry in map(base.get_object, base.get_object(project["metadata"]).values()):
        if not (isinstance(values := entry.get("xy"), list) and values):
            continue  # an attribute of the file
        file_ids = base.get_object(views.get(normalize_id(entry.get("vid")))).get(
            "fid_list", [entry.get("vid")]
        )
        if entry.get("z") or not (
            isinstance(file_ids, list) and len(file_ids) == 1 and normalize_id(file_ids[0]) in paths
        ):
            raise ReadError("every region must belong to one image, not to a video or a pair of images")
        name, fields = _VERSION3_SHAPES.get(normalize_id(values[0]), (values[0], ()))
        shape = {"name": name, "all_points_x": values[1::2], "all_points_y": values[2::2]}
        attributes = {
            str(base.get_object(definitions.get(key)).get("aname", key)): _resolve_option(
                value, definitions.get(key)
            )
            for key, value in base.get_object(entry.get("av")).items()
        }
        by_image[paths[normalize_id(file_ids[0])]].append(
            Region(shape | dict(zip(fields, values[1:], strict=False)), attributes)
        )
    return by_image


def _parse_csv(file: LabelFile) -> RegionsByImage:
    by_image: RegionsByImage = {}
    for line, record in file.read_records("region_shape_attributes") or ():
        shape, attributes = (
            base.get_object(base.parse_json(record.get(key) or "{}", line))
            for key in ("region_shape_attributes", "region_attributes")
        )
        regions = by_image.setdefault(_parse_path(record.get("filename")), [])
        regions += [Region(shape, attributes, line)] if shape else []
    return by_image


def _parse_box(shape: dict[str, Any]) -> Box:
    match shape_type := str(shape.get("name")).strip().lower():
        case "rect":
            return geometry.convert_corner_box(*base.parse_fields(shape, "x", "y", "width", "height"))
        case "circle":
            return geometry.bound_ellipse(*base.parse_fields(shape, "cx", "cy", "r", "r"))
        case "ellipse":
            return geometry.bound_ellipse(
                *base.parse_fields({"theta": 0} | shape, "cx", "cy", "rx", "ry", "theta")
            )
        case "point" | "line":
            raise NoBoxError(f"is a {shape_type}")
        case "polygon" | "polyline":
            xs, ys = shape.get("all_points_x"), shape.get("all_points_y")
            if not (isinstance(xs, list) and isinstance(ys, list) and len(xs) == len(ys)):
                raise ReadError("all_points_x and all_points_y must be lists of equal length")
            coordinates = geometry.parse_points([[x, y] for x, y in zip(xs, ys, strict=True)])
            box = geometry.bound_coordinates(coordinates)
            # Outlines are often drawn with the polyline tool. Their ends are close together.
            is_open = 2 * math.dist(coordinates[:2], coordinates[-2:]) > math.dist(box[:2], box[2:])
            if shape_type == "polyline" and is_open:
                raise NoBoxError("is an open polyline")
            return box
    raise ReadError(f"the shape {base.format_value(shape.get('name'))} is not supported")
