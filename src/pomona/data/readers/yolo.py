"""YOLO text: one row per box or polygon, in fractions of the image size."""

import re
import unicodedata

from pomona.data.paths import get_stem, parse_split_name
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, ImageLabels, ReadError
from pomona.data.readers.label_file import LabelFile

_ROW_START = re.compile(r"\W*\d[\d.]*([\s,;\"]+[-+\d.eE]+){4}")


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels in `file`, or None if it is other text, such as a split list."""
    if not _is_label_file(file):
        return None
    labels = ImageLabels(file.name, is_normalized=True)
    if len(rows := file.loader.read_lines(file.name)) > base.MAX_BOXES:
        raise ReadError(base.TOO_MANY_BOXES)
    for line, row in rows:
        class_cell, *cells = _split_row(row)
        try:
            box = _parse_box(cells, bool(file.class_list and file.class_list.has_keypoints))
        except ReadError as error:
            labels.reject_annotation("bad_box", str(error), line)
            continue
        try:
            class_name = base.parse_class_index(class_cell, file.class_list)
            labels.annotations.append(Annotation(class_name, box, line))
        except ReadError as error:
            labels.reject_annotation("unknown_class", str(error), line)
        if len(cells) == 5 and not labels.problems:
            labels.add_problem("extra_column", "a confidence or track id? Are these predictions?", line)
    return [labels]


def _is_label_file(file: LabelFile) -> bool:
    stem = get_stem(file.name)
    if file.has_image and not (stem.isalpha() and parse_split_name(stem)):  # test.txt may be a split list
        return True
    try:
        return any(_ROW_START.match(row[:200]) for _, row in file.loader.read_lines(file.name)[:1])
    except ReadError:
        return False


def _split_row(row: str) -> list[str]:
    row = unicodedata.normalize("NFKC", row).partition("#")[0].replace(";", " ").replace('"', " ")
    cells = [cell for cell in (cell.strip(",") for cell in row.split()) if cell]
    # If there are five cells already, a comma inside one is a decimal comma.
    return cells if len(cells) >= 5 else row.replace(",", " ").split() or [""]


def _parse_box(cells: list[str], has_keypoints: bool) -> base.Box:
    values = [base.parse_number(cell) for cell in cells]
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
        if len(values) == 5 and (values[4] < -1 or not (values[4].is_integer() or 0 < values[4] < 1)):
            advice = "write a rotated box as its four corners"
            raise ReadError(f"the sixth value, {values[4]:g}, may be an angle of unknown unit: {advice}")
        values = values[:4]
        box = geometry.convert_center_box(*values)
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = geometry.bound_coordinates(values)
    else:
        expected = "a class, then x, y, width and height or the points of a polygon"
        raise ReadError(f"the row has {len(values) + 1} values; expected {expected}")
    if max(values) > 2:
        raise ReadError(f"{max(values):g} looks like pixels, but YOLO labels are fractions from 0 to 1")
    return box
