"""COCO JSON: one file for the whole dataset, or one per split."""

from typing import Any

from pomona.data.index import SPLITS
from pomona.data.paths import fold_text
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, ImageLabels, ReadError, format_value, get_entries
from pomona.data.readers.label_file import LabelFile


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels of each image in `file`, or None if it is JSON of another kind."""
    if not (isinstance(file.document, dict) and {"images", "annotations"} <= file.document.keys()):
        return None
    if not _has_detections(file.document["annotations"], file.split):
        return []
    images, entries = get_entries(file.document, "images"), get_entries(file.document, "annotations")
    used_ids = {normalize_id(entry.get("category_id")) for entry in entries}
    classes = _parse_categories(get_entries(file.document, "categories"), used_ids)
    file_fields: dict[str, Any] = {"is_multi_image": True, "file_classes": list(classes.values())}
    by_id: dict[str, ImageLabels] = {}
    for image in images:
        image_id = normalize_id(image.get("id"))
        path = image.get("file_name") or image.get("filename") or image.get("coco_url")
        if not image_id or not isinstance(path, str):
            raise ReadError("every image needs an id and a file_name")
        if image_id in by_id:
            image_paths = f"{format_value(by_id[image_id].image_path)} and {format_value(path)}"
            raise ReadError(f"the image id {image_id} is used for both {image_paths}")
        split = image["split"] if image.get("split") in SPLITS else file.split
        size = base.parse_image_size(image.get("width"), image.get("height"))
        by_id[image_id] = ImageLabels(file.name, path, size, split=split, **file_fields)
    orphans = ImageLabels(file.name, **file_fields)
    for entry, line in zip(entries, file.find_key_lines("image_id", len(entries)), strict=True):
        prefix = f"annotation {format_value(entry.get('id'))}"
        category = normalize_id(entry.get("category_id"))
        if (labels := by_id.get(normalize_id(entry.get("image_id")))) is None:
            orphans.reject_annotation("missing_image", f"{prefix} has an unknown image_id", line)
        elif category not in classes:
            message = f"{prefix} has the unknown category {category or 'null'}"
            labels.reject_annotation("unknown_class", message, line)
        else:
            with labels.catch_errors(prefix, line):
                is_crowd = any(base.parse_flag(entry.get(key)) for key in ("iscrowd", "ignore"))
                labels.annotations.append(Annotation(classes[category], _parse_box(entry), line, is_crowd))
    return [*by_id.values(), *([orphans] if orphans.rejected_count else [])]


def normalize_id(value: Any) -> str:
    """Return an id as text, or "" if `value` is not an id. Tools write the same id as 1, 1.0 or "1"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() if isinstance(value, int | str) else ""


def _has_detections(entries: Any, split: str) -> bool:
    """False for captions and panoptic segments, and for a held-out split whose labels are withheld."""
    if not entries:
        return split not in ("val", "test")
    first = entries[0] if isinstance(entries, list) else None
    return not isinstance(first, dict) or "bbox" in first or not first.keys() & {"caption", "segments_info"}


def _parse_categories(categories: list[dict[str, Any]], used_ids: set[str]) -> dict[str, str]:
    """Return the class names by category id, in the order of the ids."""
    classes: dict[str, str] = {}
    parents = {entry["supercategory"] for entry in categories if isinstance(entry.get("supercategory"), str)}
    for entry in categories:
        if not (key := normalize_id(entry.get("id"))) or entry.get("name") is None:
            raise ReadError("every category needs an id and a name")
        name = base.parse_class_name(entry["name"])
        # Roboflow adds a parent of all classes, and other tools add a background class. No box has either.
        is_parent = name in parents and entry.get("supercategory") == "none"
        if key not in used_ids and (is_parent or fold_text(name).strip("_") == "background"):
            continue
        if classes.setdefault(key, name) != name:
            raise ReadError(f"the category id {key} is used for both {classes[key]!r} and {name!r}")
    return dict(sorted(classes.items(), key=lambda item: (len(item[0]), item[0])))


def _parse_box(entry: dict[str, Any]) -> base.Box:
    box, segmentation = entry.get("bbox"), entry.get("segmentation")
    outline = _parse_outline(segmentation)
    if isinstance(box, list) and len(box) == 4:
        box = geometry.convert_corner_box(*map(base.parse_number, box))
        # CVAT stores the unrotated rectangle. A mask, or an outline other than that rectangle, is final.
        if segmentation and isinstance(segmentation, dict):
            return box
        if all(
            min(abs(value - edge) for edge in box[index % 2 :: 2]) < 1 for index, value in enumerate(outline)
        ):
            return geometry.bound_rotated_box(box, geometry.parse_degrees(base.get_rotation(entry)))
    elif box or not outline:
        raise ReadError("it needs a bbox of four numbers, or a polygon")
    return geometry.bound_coordinates(outline)


def _parse_outline(segmentation: Any) -> list[float]:
    """Return the coordinates of all polygons in `segmentation`; none if it is not a list of polygons."""
    if not isinstance(segmentation, list):
        return []
    polygons = segmentation if all(isinstance(item, list) for item in segmentation) else [segmentation]
    if not all(len(polygon) >= 6 and len(polygon) % 2 == 0 for polygon in polygons):
        return []
    return [base.parse_number(value) for polygon in polygons for value in polygon]
