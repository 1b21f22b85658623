"""Unifies class names, converts boxes to EXIF-oriented pixels, and corrects or excludes invalid boxes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pomona.data.diagnostics import Problem
from pomona.data.images import get_orientation_flips
from pomona.data.indexing.metadata import ImageMetadata
from pomona.data.paths import fold_text
from pomona.data.readers.base import (
    MAX_BOXES,
    MAX_CLASSES,
    ORIGIN_ADVICE,
    TOO_MANY_BOXES,
    UNNAMED_CLASS,
    Annotation,
    Box,
    ImageLabels,
)
from pomona.data.readers.geometry import convert_center_box
from pomona.data.readers.project import Project
from pomona.errors import InputError

_ROUNDING_TOLERANCE = 0.01  # in pixels: the error of fractions that were written with few decimals
_ORIGIN_MARGIN = 2  # corners are confirmed if centers put over this many times more boxes out of bounds
_MAX_MISLABELLED_FRACTION = 0.1  # of the files, whose boxes may be out of bounds by mistake


def unify_classes(
    format_key: str, all_labels: list[ImageLabels], project: Project
) -> tuple[list[str], list[Problem]]:
    """Return the ordered classes. Each annotation gets the spelling of its class, or is rejected."""
    used = Counter(annotation.class_name for labels in all_labels for annotation in labels.annotations)
    lists = {entry.file: list(entry.names.values()) for entry in project.class_lists.values()}
    declared = {labels.file: labels.file_classes for labels in all_labels if labels.file_classes is not None}
    listed_keys = {fold_text(name) for names in lists.values() for name in names}
    if declared:
        lists = dict(sorted(declared.items()))
    elif format_key == "yolo" and not lists:
        indices = [str(index) for index in range(max(map(int, used), default=-1) + 1)]
        message = "there is no data.yaml or classes.txt, so the classes are named by their indices"
        return indices, [Problem("class_names", "", message)]
    elif format_key != "yolo" and listed_keys.isdisjoint(map(fold_text, used)):
        lists = {}  # they belong to other labels
    problems = list(_compare_class_lists(lists))
    by_frequency = ([name] for name, _ in used.most_common())
    classes = _merge_class_lists(lists.values()) or sorted(_merge_class_lists(by_frequency), key=fold_text)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"The labels exceed the limit of {MAX_CLASSES:,} classes.")
    if classes == [UNNAMED_CLASS] and not lists:
        advice = "name it in classes.txt, or set dataset.class_attribute to the column that holds the class"
        problems.append(
            Problem("class_names", "", f"the labels name no class, so it is {UNNAMED_CLASS!r}: {advice}")
        )
    spellings = {fold_text(name): name for name in classes}
    renames = {name: spellings.get(fold_text(name)) for name in sorted(used.keys() - set(classes))}
    problems += [
        Problem("class_names", "", f"{old!r} is read as {new!r}") for old, new in renames.items() if new
    ]
    for labels in all_labels if renames else ():
        _rename_classes(labels, renames, next(iter(lists), ""))
    return classes, problems


def _merge_class_lists(lists: Iterable[list[str]]) -> list[str]:
    """Two spellings of a name are two classes only if one list contains both."""
    classes: list[str] = []
    seen_keys: set[str] = set()
    for names in lists:
        classes += [name for name in dict.fromkeys(names) if fold_text(name) not in seen_keys]
        seen_keys.update(map(fold_text, names))
    return classes


def _compare_class_lists(lists: dict[str, list[str]]) -> Iterator[Problem]:
    first = next(iter(lists), "")
    for file, names in lists.items():
        if names != lists[first]:
            yield Problem("class_names", file, f"its classes differ from those of {first}: matched by name")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            yield Problem("class_names", file, f"{repeated[0]!r} is listed twice, and read as one class")


def _rename_classes(labels: ImageLabels, renames: dict[str, str | None], list_file: str) -> None:
    """Apply `renames` to `labels`, and reject the annotations whose class maps to None."""
    annotations, labels.annotations = labels.annotations, []
    for annotation in annotations:
        if name := renames.get(annotation.class_name, annotation.class_name):
            labels.annotations.append(annotation._replace(class_name=name))
        else:
            message = f"the class {annotation.class_name!r} is not in {list_file}"
            labels.reject_annotation("unknown_class", message, annotation.line)


def find_resized_images(
    by_image: Mapping[str, ImageLabels], metadata: Mapping[str, ImageMetadata]
) -> set[str]:
    """Return the names of the images that were resized after they were labelled.

    Boxes near the top left fit both sizes, so files with the same stored and actual size are judged together.
    """
    groups: dict[tuple[float, ...], dict[str, bool]] = defaultdict(dict)
    for name, labels in by_image.items():
        image, stored = metadata.get(name), labels.image_size
        if image and labels.annotations and stored and min(stored) > 0:
            actual = image.width, image.height
            if stored != actual and abs(stored[0] / stored[1] * image.height / image.width - 1) < 0.01:
                groups[*stored, *actual][name] = labels.is_scalable or (
                    _fits_size(labels, stored) and not _fits_size(labels, actual)
                )
    resized = (
        group for group in groups.values() if sum(group.values()) > _MAX_MISLABELLED_FRACTION * len(group)
    )
    return {name for group in resized for name in group}


def validate_box_origin(
    by_image: Mapping[str, ImageLabels], metadata: Mapping[str, ImageMetadata]
) -> Iterator[Problem]:
    """Test the assumption that `x` and `y` are corners. The wrong origin puts edge boxes out of bounds."""
    corner_count, center_count, file, is_conventional = 0, 0, "", True
    for name, labels in by_image.items():
        if labels.origin_evidence != "stated" and labels.annotations and (image := metadata.get(name)):
            is_conventional &= labels.origin_evidence == "convention"
            file, size = labels.file, (image.width, image.height)
            for x1, y1, x2, y2 in (annotation.box for annotation in labels.annotations):
                corner_count += _compute_overshoot((x1, y1, x2, y2), *size) > 1
                center_count += _compute_overshoot(convert_center_box(x1, y1, x2 - x1, y2 - y1), *size) > 1
    if corner_count > center_count or not (is_conventional or center_count > _ORIGIN_MARGIN * corner_count):
        message = f"as corners, {corner_count:,} boxes are out of bounds, and as centers {center_count:,}"
        yield Problem("ambiguous_origin", file, f"{message}: {ORIGIN_ADVICE}")


def sanitize_boxes(
    labels: ImageLabels, image: ImageMetadata, is_resized: bool
) -> tuple[list[Annotation], int]:
    """Return the usable annotations and how many of them were corrected. Problems are added to `labels`."""
    if len(labels.annotations) > MAX_BOXES:
        labels.add_problem("bad_file", TOO_MANY_BOXES)
        return [], 0

    def add_box_problem(kind: str, annotation: Annotation, box: Box, predicate: str = "") -> None:
        corners = "from ({:.6g}, {:.6g}) to ({:.6g}, {:.6g})".format(*box)
        labels.add_problem(kind, f"the {annotation.class_name!r} box {corners}{predicate}", annotation.line)

    boxes, is_transformed = _convert_to_pixels(labels, image, is_resized)
    size, corrected_count = (image.width, image.height), 0
    kept: list[Annotation] = []
    seen: set[tuple[str, Box]] = set()
    for annotation, (x1, y1, x2, y2) in zip(labels.annotations, boxes, strict=True):
        box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        clipped = max(box[0], 0), max(box[1], 0), min(box[2], image.width), min(box[3], image.height)
        if x1 == x2 or y1 == y2:
            add_box_problem("no_area", annotation, box, " has no area")
            continue
        if clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
            add_box_problem("off_image", annotation, box, " is outside the image: excluded")
            continue
        if is_swapped := annotation.box[0] > annotation.box[2] or annotation.box[1] > annotation.box[3]:
            add_box_problem("corners", annotation, box)
        if (overshoot := _compute_overshoot(box, *size)) > _ROUNDING_TOLERANCE:
            kind = "off_image" if overshoot > _compute_tolerance(*size) else "clipped"
            add_box_problem(kind, annotation, box, f" is {overshoot:.1f} px out of bounds: clipped")
        if (annotation.class_name, clipped) in seen:
            add_box_problem("repeated_box", annotation, box, " occurs twice")
        if annotation.is_crowd:
            add_box_problem("ignored_region", annotation, box)
        seen.add((annotation.class_name, clipped))
        corrected_count += is_transformed or is_swapped or overshoot > _ROUNDING_TOLERANCE
        kept.append(Annotation(annotation.class_name, clipped, annotation.line, annotation.is_crowd))
    return kept, corrected_count


def _convert_to_pixels(labels: ImageLabels, image: ImageMetadata, is_resized: bool) -> tuple[list[Box], bool]:
    """Return the boxes in EXIF-oriented pixels, and whether they had to be rotated or rescaled.

    Only some labelling tools apply the EXIF orientation. The stored size and the boxes' extent reveal it.
    """
    boxes, stored = [annotation.box for annotation in labels.annotations], labels.image_size
    oriented, transposed = (image.width, image.height), (image.height, image.width)
    if not (labels.is_normalized or is_resized) and image.orientation >= 5 and oriented != transposed:
        if stored == oriented:
            return boxes, False
        if _fits_size(labels, transposed) and (stored == transposed or not _fits_size(labels, oriented)):
            labels.add_problem("turned", "the boxes were drawn without the image's EXIF orientation")
            return [_orient_box(box, image) for box in boxes], True
    if image.orientation != 1 and boxes:
        labels.add_problem("unsure_rotation", "it does not show whether the EXIF orientation was applied")
    if labels.is_normalized:
        return _scale_boxes(boxes, *oriented), False
    if stored is None or stored == oriented:
        return boxes, False
    mismatch = "the stored size is {:g} × {:g}, but the image is {} × {}".format(*stored, *oriented)
    if is_resized:
        labels.add_problem("wrong_size", f"{mismatch}: it was resized later, so the boxes are scaled")
        return _scale_boxes(boxes, image.width / stored[0], image.height / stored[1]), True
    if labels.is_scalable and boxes:
        labels.add_problem("wrong_frame", f"{mismatch}: was it cropped or rotated later?")
    elif stored == transposed and not _fits_size(labels, oriented) and _fits_size(labels, transposed):
        labels.add_problem("wrong_frame", f"{mismatch}, and the boxes do not fit: was it rotated later?")
    else:
        labels.add_problem("wrong_size", f"{mismatch}: the boxes are assumed to be in the image's pixels")
    return boxes, False


def _orient_box(box: Box, image: ImageMetadata) -> Box:
    """Apply an EXIF orientation from 5 to 8, all of which transpose the axes."""
    y1, x1, y2, x2 = box
    flip_x, flip_y = get_orientation_flips(image.orientation)
    if flip_x:
        x1, x2 = image.width - x2, image.width - x1
    if flip_y:
        y1, y2 = image.height - y2, image.height - y1
    return x1, y1, x2, y2


def _scale_boxes(boxes: list[Box], scale_x: float, scale_y: float) -> list[Box]:
    return [(x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y) for x1, y1, x2, y2 in boxes]


def _compute_overshoot(box: Box, width: float, height: float) -> float:
    return max(0, -min(box), max(box[0], box[2]) - width, max(box[1], box[3]) - height)


def _compute_tolerance(width: float, height: float) -> float:
    """Return the largest overshoot, in pixels, that counts as imprecise drawing."""
    return max(2, 0.02 * max(width, height))


def _fits_size(labels: ImageLabels, size: tuple[float, float]) -> bool:
    tolerance = _compute_tolerance(*size)
    return all(_compute_overshoot(annotation.box, *size) <= tolerance for annotation in labels.annotations)
