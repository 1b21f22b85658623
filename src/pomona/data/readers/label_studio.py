"""Label Studio's exports: JSON, and the flat JSON-MIN and CSV. Coordinates are percentages of the image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from pomona.data.images import MAX_PIXELS
from pomona.data.paths import IMAGE_SUFFIXES, get_suffix
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, NoBoxError, ReadError
from pomona.data.readers.label_file import LabelFile

_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle", "sequence")
_SIZE_KEYS = ("original_width", "original_height")

type Region = dict[str, Any]  # the `value` of a result, with its _SIZE_KEYS


class Submission(NamedTuple):
    """One annotator's regions on one image."""

    image_path: str
    regions: list[Region]
    priority: tuple[bool, str]  # whether it is marked as ground truth, and the time of its last update


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels of each annotated task in `file`, or None if it is in another format."""
    tasks = _read_csv_tasks(file) if file.is_table else file.document
    tasks = [tasks] if isinstance(tasks, dict) else tasks
    if not (isinstance(tasks, list) and all(isinstance(task, dict) for task in tasks)):
        return None
    # A storage export has one annotation per file, with its task inside.
    tasks = [
        entry["task"] | {"annotations": [entry]} if isinstance(entry.get("task"), dict) else entry
        for entry in tasks
    ]
    if any(
        isinstance(task.get("data"), dict) and task.keys() & {"annotations", "completions"} for task in tasks
    ):
        submissions = [submission for task in tasks for submission in _parse_task(task)]
    elif any(_is_flat_task(task) for task in tasks):
        submissions = [submission for task in tasks for submission in _parse_flat_task(task)]
    else:
        return None
    by_image: dict[str, list[Submission]] = defaultdict(list)
    for submission in submissions:
        by_image[submission.image_path].append(submission)
    return [_create_labels(file, image_submissions) for image_submissions in by_image.values()]


def _read_csv_tasks(file: LabelFile) -> list[dict[str, Any]] | None:
    if (records := file.read_records("annotation_id")) is None:
        return None
    return [
        {
            key: base.parse_json(cell, line) if re.match(r"\[\s*{", cell) else cell
            for key, cell in record.items()
        }
        for line, record in records
    ]


def _parse_task(task: dict[str, Any]) -> Iterator[Submission]:
    """Predictions, drafts and skipped annotations are not labels."""
    for annotation in base.get_entries(task, "annotations") or base.get_entries(task, "completions"):
        if any(base.parse_flag(annotation.get(key)) for key in ("was_cancelled", "skipped")):
            continue
        by_id: dict[str, Region] = defaultdict(dict)  # a shape and its labels may be results with one id
        for index, result in enumerate(base.get_entries(annotation, "result")):
            if isinstance(value := result.get("value"), dict):
                size = {key: result[key] for key in _SIZE_KEYS if key in result}
                by_id[str(result.get("id") or f"#{index}")] |= value | size
        regions = [region for region in by_id.values() if region.keys() & _GEOMETRY_KEYS]
        yield Submission(_find_image_path(task.get("data")), regions, _get_priority(annotation))


def _find_flat_regions(task: dict[str, Any]) -> Iterator[Region]:
    for value in task.values():
        for region in value if isinstance(value, list) else ():
            if isinstance(region, dict) and region.keys() & _GEOMETRY_KEYS:
                yield region


def _is_flat_task(task: dict[str, Any]) -> bool:
    if {"annotation_id", "image"} <= task.keys() and task.get("label") in ([], "[]"):
        return True
    keys = (key for region in _find_flat_regions(task) for key in region)
    return any(key in (*_SIZE_KEYS, "rectanglelabels", "polygonlabels", "ellipselabels") for key in keys)


def _parse_flat_task(task: dict[str, Any]) -> Iterator[Submission]:
    by_geometry: dict[str, list[Region]] = defaultdict(list)
    for region in _find_flat_regions(task):
        by_geometry[json.dumps([region.get(key) for key in _GEOMETRY_KEYS])].append(region)
    # A shape and its separate labels are two entries with equal geometry.
    regions = [region for group in by_geometry.values() for region in [*filter(_get_classes, group)] or group]
    if regions or task.get("annotation_id"):
        yield Submission(_find_image_path(task), regions, _get_priority(task))


def _get_priority(annotation: dict[str, Any]) -> tuple[bool, str]:
    return base.parse_flag(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _find_image_path(fields: Any) -> str:
    """Return the path in the first URL of an image among the task's `fields`, preferring `image`."""
    fields = fields if isinstance(fields, dict) else {}
    for value in [fields.get("image"), *fields.values()]:
        with suppress(ValueError):
            url = urlsplit(value.strip() if isinstance(value, str) else "")
            local_paths = parse_qs(url.query.replace("+", "%2B")).get("d", [])  # /data/local-files/?d=PATH
            for path in [*local_paths, unquote(url.path), str(value)]:
                if get_suffix(path) in IMAGE_SUFFIXES:
                    return path
    raise ReadError("every task needs the path or URL of an image")


def _create_labels(file: LabelFile, submissions: list[Submission]) -> ImageLabels:
    image_path, regions, _ = max(reversed(submissions), key=lambda submission: submission.priority)
    sizes = (base.parse_image_size(*map(region.get, _SIZE_KEYS)) for region in regions)
    size = next((size for size in sizes if size and min(size) > 0), None)
    labels = ImageLabels(file.name, image_path, size, not size, is_multi_image=True, split=file.split)
    labels.is_scalable = True
    if len(submissions) > 1:
        message = (
            f"{image_path} has {len(submissions)} annotations: the ground truth or else the latest is read"
        )
        labels.add_problem("other_annotators", message)
    for number, region in enumerate(regions, 1):
        with labels.catch_errors(f"region {number} of {image_path}", None):
            box, names = _parse_box(region, size), _get_classes(region)
            if len(names) > 1:
                raise ReadError(f"it has {len(names)} labels, but a box has one class")
            class_name = base.parse_class_name(names[0]) if names else file.default_class
            labels.annotations.append(Annotation(class_name, box, None))
    return labels


def _get_classes(region: Region) -> list[Any]:
    values = [value for key, value in region.items() if key.endswith("labels")] or [region.get("choices")]
    return next((value for value in values if value and isinstance(value, list)), [])


def _parse_box(region: Region, size: tuple[float, float] | None) -> Box:
    """Return the box in pixels of `size`, or in fractions if it is None."""
    angle = geometry.parse_degrees(region.get("rotation"))
    if not size and (angle or "rle" in region):
        raise ReadError("a rotated shape or a brush mask needs original_width and original_height")

    def scale_percentages(values: list[float]) -> list[float]:
        return [round(value * (size or (1, 1))[index % 2] / 100, 9) for index, value in enumerate(values)]

    if size and "rle" in region:
        return geometry.bound_mask(_decode_brush(region["rle"], int(size[0]), int(size[1])))
    if "points" in region:
        return geometry.bound_coordinates(scale_percentages(geometry.parse_points(region["points"])))
    if "radiusX" in region:
        x, y, radius_x, radius_y = scale_percentages(
            base.parse_fields(region, "x", "y", "radiusX", "radiusY")
        )
        return geometry.bound_ellipse(x, y, radius_x, radius_y, angle)
    if "keypointlabels" in region or region.keys() & {"y", "height"} == {"y"}:
        raise NoBoxError("is a keypoint")
    x, y, width, height = scale_percentages(base.parse_fields(region, "x", "y", "width", "height"))
    return geometry.bound_rotated_box(geometry.convert_corner_box(x, y, width, height), angle, pivot=(x, y))


def _decode_brush(encoded: Any, width: int, height: int) -> np.ndarray:
    """Return the (height, width) alpha channel of `encoded`, a bit stream of runs of RGBA samples."""
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(list(encoded)))
        sample_count, sample_bits = read_bits(32), read_bits(5) + 1
        if sample_count != 4 * width * height or width * height > MAX_PIXELS:
            raise ReadError("the size of its brush mask differs from that of the image")
        length_bits = [read_bits(4) + 1 for _ in range(4)]
        samples, start = np.zeros(sample_count, bool), 0
        while start < sample_count:
            is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
            samples[start : start + length] = [
                read_bits(sample_bits) for _ in range(1 if is_repeated else length)
            ]
            start += length
    except (ValueError, TypeError) as error:
        raise ReadError("its brush mask is corrupt") from error
    return samples.reshape(height, width, 4)[..., 3]
