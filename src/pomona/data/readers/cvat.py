"""CVAT's XML: shapes by image ("CVAT for images"), or tracks of shapes by frame ("CVAT for video")."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pomona.data.paths import MAX_FILES, parse_split_name
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, NoBoxError, ReadError
from pomona.data.readers.label_file import LabelFile
from pomona.data.readers.markup import (
    Element,
    find_child,
    find_descendants,
    get_attributes,
    get_tag,
    get_text,
)

_TYPES_WITHOUT_BOX = ("tag", "points", "polyline", "skeleton", "cuboid")


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels of each image or frame in `file`, or None if it is XML of another kind."""
    root = file.xml.root
    if get_tag(root) != "annotations":
        return None
    children = {tag: [child for child in root if get_tag(child) == tag] for tag in ("image", "track", "meta")}
    if not any(children.values()):
        return None
    meta = find_child(root, "meta", default=())
    results = [_read_image(file, image) for image in children["image"]]
    results = results or _read_tracks(file, children["track"], meta)
    used_classes = (annotation.class_name for labels in results for annotation in labels.annotations)
    classes = list(dict.fromkeys([*_read_classes(meta), *used_classes]))
    for labels in results:
        labels.file_classes = classes
    return results


def _read_classes(meta: Element) -> Iterator[str]:
    for label in find_descendants(meta, "label"):
        if get_text(label, "name") and get_text(label, "type").lower() not in _TYPES_WITHOUT_BOX:
            yield base.parse_class_name(get_text(label, "name"))


def _create_labels(file: LabelFile, name: str, subset: str, size: tuple[float, float] | None) -> ImageLabels:
    """A project's export has a directory of images for each `subset`."""
    split = parse_split_name(subset) or file.split
    return ImageLabels(file.name, f"{subset}/{name}".lstrip("/"), size, is_multi_image=True, split=split)


def _read_image(file: LabelFile, image: Element) -> ImageLabels:
    attributes = get_attributes(image)
    if not attributes.get("name"):
        raise ReadError("every image needs a name", file.xml.get_line(image))
    size = base.parse_image_size(attributes.get("width"), attributes.get("height"))
    labels = _create_labels(file, attributes["name"], attributes.get("subset", ""), size)
    for shape in image:
        if isinstance(shape.tag, str) and get_tag(shape) != "tag":
            _add_shape(labels, shape, get_attributes(shape).get("label"), file.xml.get_line(shape))
    return labels


def _add_shape(labels: ImageLabels, shape: Element, label: str | None, line: int) -> Annotation | None:
    with labels.catch_errors(f"the {get_tag(shape)}", line):
        box = _parse_box(shape)
        labels.annotations.append(Annotation(base.parse_class_name(label), box, line))
        return labels.annotations[-1]
    return None


def _parse_box(shape: Element) -> Box:
    attributes = get_attributes(shape)
    angle = geometry.parse_degrees(attributes.get("rotation"))
    match shape_type := get_tag(shape):
        case "box":
            x1, y1, x2, y2 = base.parse_fields(attributes, "xtl", "ytl", "xbr", "ybr")
            return geometry.bound_rotated_box((x1, y1, x2, y2), angle)
        case "ellipse":
            x, y, radius_x, radius_y = base.parse_fields(attributes, "cx", "cy", "rx", "ry")
            return geometry.bound_ellipse(x, y, radius_x, radius_y, angle)
        case "polygon":
            cells = re.findall(r"[^,;\s]+", attributes.get("points", ""))
            return geometry.bound_coordinates([base.parse_number(cell) for cell in cells])
        case "mask":  # the runs cover only the mask's bounding box
            return geometry.convert_corner_box(
                *base.parse_fields(attributes, "left", "top", "width", "height")
            )
    if shape_type in _TYPES_WITHOUT_BOX:
        raise NoBoxError("has no box")
    raise ReadError("its type is unknown")


def _read_tracks(file: LabelFile, tracks: list[Element], meta: Element) -> list[ImageLabels]:
    size_element = next(find_descendants(meta, "original_size"), ())
    size = base.parse_image_size(*(get_text(size_element, tag) or None for tag in ("width", "height")))
    declared_frames = _read_frame_range(meta)
    by_frame: dict[tuple[str, int], ImageLabels] = {}

    def get_labels(subset: str, frame: int) -> ImageLabels:
        if (subset, frame) not in by_frame:
            by_frame[subset, frame] = _create_labels(file, f"frame_{frame:06d}", subset, size)
            by_frame[subset, frame].is_video_frame = True
        return by_frame[subset, frame]

    for track in tracks:
        label, subset = (get_attributes(track).get(key, "") for key in ("label", "subset"))
        by_track_frame: dict[int, Annotation | None] = {}
        outside_boxes: dict[int, Box] = {}
        for shape in (child for child in track if isinstance(child.tag, str)):
            attributes, line = get_attributes(shape), file.xml.get_line(shape)
            frame = _parse_frame(attributes.get("frame"), line)
            if not base.parse_flag(attributes.get("outside")):
                by_track_frame[frame] = _add_shape(get_labels(subset, frame), shape, label, line)
            elif placeholder := _add_shape(ImageLabels(file.name), shape, label, line):
                by_track_frame[frame], outside_boxes[frame] = None, placeholder.box
        for frame, annotation in _interpolate_track(by_track_frame, outside_boxes, declared_frames.step):
            get_labels(subset, frame).annotations.append(annotation)
    subsets = {subset for subset, _ in by_frame}
    for frame in declared_frames if len(subsets) == 1 else ():
        get_labels(min(subsets), frame)
    return list(by_frame.values())


def _interpolate_track(
    by_frame: dict[int, Annotation | None], outside_boxes: dict[int, Box], step: int
) -> Iterator[tuple[int, Annotation]]:
    """Yield the frames between keyframes. CVAT writes them all, but converters may omit them."""
    for start, stop in pairwise(sorted(by_frame)):
        first, last = by_frame[start], by_frame[stop]
        if first and (last_box := last.box if last else outside_boxes.get(stop)):
            for frame in range(start + step, stop, step):
                box = first.box + np.subtract(last_box, first.box) * (frame - start) / (stop - start)
                yield frame, first._replace(box=tuple(box.tolist()))


def _read_frame_range(meta: Element) -> range:
    """Return the frames of the task or job. A project numbers its tasks' frames differently, so has none."""
    task = find_child(meta, "task", default=find_child(meta, "job", default=()))
    filtered_task = next(find_descendants(meta, "task", "job"), ())
    step_match = re.search(r"step\s*=\s*([1-9]\d{0,5})", get_text(filtered_task, "frame_filter"))
    start, step = _parse_frame(get_text(task, "start_frame") or 0), int(step_match[1]) if step_match else 1
    return range(start, min(MAX_FILES, start + step * _parse_frame(get_text(task, "size") or 0)), step)


def _parse_frame(value: object, line: int | None = None) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.0*)?", str(value)):
        raise ReadError(f"{base.format_value(value)} is not a frame number from 0 to 999,999", line)
    return int(float(str(value)))
