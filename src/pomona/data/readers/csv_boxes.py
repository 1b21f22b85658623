"""Tables with one row per box, in one file for the dataset or a split, or in one file per image."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pomona.data.paths import IMAGE_SUFFIXES, fold_text, get_suffix, parse_split_name
from pomona.data.readers import base, geometry
from pomona.data.readers.base import Annotation, Box, ImageLabels, ReadError
from pomona.data.readers.label_file import LabelFile
from pomona.data.readers.table import MAX_HEADER_ROWS, Row

CONVERTERS_BY_FORMAT = {"csv_corner": geometry.convert_corner_box, "csv_center": geometry.convert_center_box}
_HEADER_ADVICE = "name the columns, as in `filename,class,xmin,ymin,xmax,ymax`"
_MAX_FRACTION = 1.5  # a file whose coordinates are all below this is not in pixels
_EMPTY_CELLS = ("", "na", "n/a", "nan", "null", "none", "-", "[]")
_SPACED_DIGITS = re.compile(r"\d{1,2} \d{3}([.,]\d+)?")
_GROUPED_DIGITS = re.compile(r"[1-9]\d?[.,]\d{3}")
_UNSUPPORTED_UNIT = re.compile(r"%|\((mm|cm|m|in|percent)\)", re.IGNORECASE)
_MAKESENSE_COLUMNS = {"label_name", "bbox_x", "bbox_y"}  # makesense.ai writes the top left corner

# These match column names after `_normalize_column`.
_LEFT, _TOP = "xmin|minx|left|xtl|xleft|topleftx", "ymin|miny|top|ytl|ytop|toplefty"
_RIGHT, _BOTTOM = "xmax|maxx|right|xbr|xright|bottomrightx", "ymax|maxy|bottom|ybr|ybottom|bottomrighty"
_CENTER = tuple(f"c{axis}|{axis}c|{axis}cent(er|re)|cent(er|re){axis}" for axis in "xy")
_SIZE = ("w|dx|width", "h|dy|height")
_IMAGE_SIZE = ("(image|img)w(idth)?|width", "(image|img)h(eight)?|height")
_IMAGE = "(image|img|photo|frame|file)(file)?(name|path|id|url)?|path"
_CLASS = "(class|label|category)(name|id)?|name|type|object|species|fruit"


class Layout(NamedTuple):
    """A convention for the columns of a box."""

    patterns: tuple[str, ...]
    convert_to_box: Callable[..., Box]
    origin_evidence: base.OriginEvidence = "stated"


def _bound_corners(*coordinates: float) -> Box:
    return geometry.bound_coordinates(coordinates)


def _bound_circle(x: float, y: float, radius: float) -> Box:
    return x - radius, y - radius, x + radius, y + radius


_LAYOUTS = (
    Layout(tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy"), _bound_corners),
    Layout((_LEFT, _TOP, _RIGHT, _BOTTOM), _bound_corners),
    Layout(("x0", "y0", "x1", "y1"), _bound_corners),
    Layout(("x1", "y1", "x2", "y2"), _bound_corners),
    Layout((f"{_LEFT}|x0|x1", f"{_TOP}|y0|y1", *_SIZE), geometry.convert_corner_box),
    Layout((*_CENTER, *_SIZE), geometry.convert_center_box),
    Layout(("x", "y", *_SIZE), geometry.convert_corner_box, "none"),
    Layout((f"{_CENTER[0]}|x", f"{_CENTER[1]}|y", "r|radius"), _bound_circle),
    Layout(("",), geometry.convert_corner_box, "convention"),  # COCO's `bbox`, with four numbers per cell
)


def read_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Return the labels of each image in `file`, or None if the table has no box columns."""
    for index, (line, header) in enumerate(file.rows[:MAX_HEADER_ROWS]):
        if not any(map(_is_image_name, header)) and (table := BoxTable.from_header(header, line)):
            return table.read_rows(file, [row for row in file.rows[index + 1 :] if row[1] != header])
    if table := BoxTable.from_header(_infer_header(file.rows), None):
        return table.read_rows(file, file.rows)
    return None


def _normalize_column(name: str) -> str:
    """Map `X_Min (px)` and `bbox_xmin` to `xmin`, and `bbox_width` to `w`, which is not the image's width."""
    if not (key := re.sub(r"\(.*\)|[\W_]|(px|pixels?|norm(alized)?)$", "", fold_text(name))):
        return "?"
    if match := re.fullmatch("(?:bounding|bnd|b)?box(.*)", key):
        return {"width": "w", "height": "h"}.get(match[1], match[1])
    return key


def _is_image_name(cell: str) -> bool:
    return get_suffix(cell) in IMAGE_SUFFIXES


def _infer_header(rows: list[Row]) -> list[str]:
    """Return the columns of a headerless table of boxes, or none if `rows` are another table."""
    filled_rows = [(line, cells) for line, cells in rows if sum(map(base.is_number, cells)) >= 4]
    if not (filled_rows and all(_is_image_name(cells[0]) for _, cells in rows)):
        return []
    header, corners = ["filename"], ["xmin", "ymin", "xmax", "ymax"]
    match [base.is_number(cell) for cell in filled_rows[0][1][1:]]:
        case [True, True, True, True] | [True, True, True, True, False]:
            header += [*corners, "class"][: len(filled_rows[0][1]) - 1]
        case [False, True, True, True, True]:
            header += ["class", *corners]
        case _:
            raise ReadError(f"the table has no header: {_HEADER_ADVICE}", rows[0][0])
    for line, cells in filled_rows:
        x1, y1, x2, y2 = [base.parse_number(cell) for cell in cells if base.is_number(cell)][:4]
        if x2 < x1 or y2 < y1:
            raise ReadError(
                f"the table has no header, and this row is not two corners: {_HEADER_ADVICE}", line
            )
    return header


class BoxTable:
    """The columns of a table of boxes. `box_columns` are the indices that match the patterns of `layout`."""

    def __init__(self, header: list[str], line: int | None, layout: Layout, box_columns: list[int]) -> None:
        self.header, self.line, self.layout, self.box_columns = header, line, layout, box_columns

    @classmethod
    def from_header(cls, header: list[str], line: int | None) -> "BoxTable | None":
        """Return the table whose `header` is at `line`, or None if it matches no layout."""
        keys = [_normalize_column(name) for name in header]
        for layout in _LAYOUTS:
            matches = [_match_columns(keys, pattern) for pattern in layout.patterns]
            if all(matches):
                if repeated := [columns for columns in matches if keys.count(keys[columns[0]]) > 1]:
                    raise ReadError(f"two columns are named {header[repeated[0][0]]!r}", line)
                return cls(header, line, layout, [columns[0] for columns in matches])
        return None

    def find_columns(self, pattern: str) -> list[int]:
        """Return the indices of the columns that match `pattern` and do not hold coordinates."""
        columns = _match_columns([_normalize_column(name) for name in self.header], pattern)
        return [column for column in columns if column not in self.box_columns]

    def read_rows(self, file: LabelFile, rows: list[Row]) -> list[ImageLabels]:
        """Return the labels in the data `rows` of `file`."""
        self.layout = self._resolve_origin(file.requested_format)
        rows = [(line, cells + [""] * (len(self.header) - len(cells))) for line, cells in rows]
        rows = [(line, cells) for line, cells in rows if not cells[0].startswith("#") or any(cells[1:])]
        image_column = self._find_image_column(file, rows)
        class_column = self._find_class_column(file, rows, image_column)
        is_normalized = self._validate_coordinates(rows)
        size_columns = [self.find_columns(pattern) for pattern in _IMAGE_SIZE]
        split_columns = self.find_columns("split|(sub)?set")
        crowd_columns = self.find_columns(
            "iscrowd|isgroupof|ignore" + "|difficult" * (not file.use_difficult)
        )
        angle_columns = self.find_columns("(angle|rot|rotation|theta)(deg|degrees|rad|radians)?")
        score_columns = self.find_columns("score|conf(idence)?")
        by_image = {"": ImageLabels(file.name)} if image_column is None else {}
        object_classes = self._list_object_classes(rows, class_column)
        for line, cells in rows:
            path = "" if image_column is None else cells[image_column]
            coordinates = self._get_coordinates(cells)
            if image_column is not None and not path:
                if not any(map(base.is_number, coordinates)):
                    continue  # units or a comment
                raise ReadError(f"the row has no {self.header[image_column]}", line)
            if path not in by_image:
                by_image[path] = ImageLabels(file.name, path, is_multi_image=True, split=file.split)
            labels = by_image[path]
            labels.is_normalized, labels.origin_evidence = is_normalized, self.layout.origin_evidence
            if all(size_columns) and all(size := [cells[columns[0]] for columns in size_columns]):
                labels.image_size = base.parse_image_size(*size)
            splits = (parse_split_name(cells[column]) for column in split_columns)
            labels.split = next(filter(None, splits), labels.split)
            if not coordinates:  # a background image, unless the row names a class of objects
                if class_column is not None and (name := cells[class_column]) in object_classes:
                    labels.reject_annotation("bad_box", f"the {name!r} row has no coordinates", line)
                continue
            with labels.catch_errors("the row", line):
                if any(cells[len(self.header) :]):
                    raise ReadError("it has more cells than the header; quote any value that has a comma")
                box = self._parse_box(coordinates)
                for column in angle_columns[:1]:
                    box = geometry.bound_rotated_box(box, self._parse_angle(cells, column, is_normalized))
                name = file.default_class if class_column is None else _parse_class(cells[class_column], file)
                is_crowd = any(base.parse_flag(cells[column]) for column in crowd_columns)
                labels.annotations.append(Annotation(name, box, line, is_crowd))
                scores = filter(base.is_number, (cells[column] for column in score_columns))
                if min(map(base.parse_number, scores), default=1) < 1 and not labels.problems:
                    labels.add_problem("extra_column", "a confidence? Are these predictions?", line)
        return list(by_image.values())

    def _resolve_origin(self, requested_format: str) -> Layout:
        """Return `layout` with the meaning of x and y that dataset.format or a tool's header gives them."""
        if self.layout.origin_evidence != "stated" and requested_format in CONVERTERS_BY_FORMAT:
            return Layout(self.layout.patterns, CONVERTERS_BY_FORMAT[requested_format])
        if self.layout.origin_evidence == "none" and _MAKESENSE_COLUMNS.issubset(map(fold_text, self.header)):
            return self.layout._replace(origin_evidence="convention")
        return self.layout

    def _find_image_column(self, file: LabelFile, rows: list[Row]) -> int | None:
        named_columns = self.find_columns(_IMAGE)
        for column in [*named_columns, *range(len(self.header))]:
            if any(_is_image_name(cells[column]) for _, cells in rows[:MAX_HEADER_ROWS]):
                return column
        if not (named_columns or file.has_image):
            raise ReadError(f"no column has the image's name: {_HEADER_ADVICE}", self.line)
        return None if file.has_image and not named_columns else named_columns[0]

    def _find_class_column(self, file: LabelFile, rows: list[Row], image_column: int | None) -> int | None:
        columns = self.find_columns(".*" if file.class_attribute else _CLASS)
        columns = [
            column
            for column in columns
            if column != image_column and (not rows or any(cells[column] for _, cells in rows))
        ]
        if not file.class_attribute:  # names take precedence over indices
            textual = [
                column
                for column in columns
                if any(cells[column] and not base.is_number(cells[column]) for _, cells in rows)
            ]
            columns = textual or columns
        name = file.select_class_attribute([self.header[column] for column in columns], self.line)
        return self.header.index(name) if name else None

    def _list_object_classes(self, rows: list[Row], class_column: int | None) -> set[str]:
        """Return the class names of the `rows` that have a box. An index may also denote background."""
        if class_column is None:
            return set()
        names = {cells[class_column] for _, cells in rows if self._get_coordinates(cells)}
        return {name for name in names if name and not base.is_number(name)}

    def _get_coordinates(self, cells: list[str]) -> list[str]:
        coordinates = [cells[column] for column in self.box_columns]
        coordinates = [
            cell.replace(" ", "") if _SPACED_DIGITS.fullmatch(cell) else cell for cell in coordinates
        ]
        if all(cell.lower() in _EMPTY_CELLS for cell in coordinates):
            return []
        return (
            re.findall(r"[^\s,;()\[\]]+", coordinates[0]) or ["?"] if len(coordinates) == 1 else coordinates
        )

    def _validate_coordinates(self, rows: list[Row]) -> bool:
        """Raise ReadError if the coordinates have two interpretations. Return whether they are fractions."""
        for name in filter(_UNSUPPORTED_UNIT.search, (self.header[column] for column in self.box_columns)):
            raise ReadError(f"the column {name!r} must be in pixels or fractions of the image", self.line)
        by_line = {line: self._get_coordinates(cells) for line, cells in rows}
        cells = [(line, cell) for line, row in by_line.items() for cell in row if base.is_number(cell)]
        decimals = [(line, cell) for line, cell in cells if not cell.lstrip("+-").isdigit()]
        decimal_marks = {mark for _, cell in decimals if not _GROUPED_DIGITS.fullmatch(cell) for mark in cell}
        grouped = [entry for entry in decimals if _GROUPED_DIGITS.fullmatch(entry[1])]
        for line, cell in (entry for entry in grouped if entry[1][-4] not in decimal_marks):
            raise ReadError(
                f"{cell} may be a decimal or have a thousands separator: remove the separators", line
            )
        is_normalized = bool(decimals) and all(base.parse_number(cell) <= _MAX_FRACTION for _, cell in cells)
        if self.layout.origin_evidence == "stated":
            return is_normalized
        if is_normalized:
            raise ReadError(
                f"fractions x and y may be the box's corner or its center: {base.ORIGIN_ADVICE}", self.line
            )
        if len(self.box_columns) == 1:
            valid_rows = [row for row in by_line.values() if len(row) == 4 and all(map(base.is_number, row))]
            boxes = [[base.parse_number(cell) for cell in row] for row in valid_rows]
            if boxes and all(box[2] > box[0] and box[3] > box[1] for box in boxes):
                name = self.header[self.box_columns[0]]
                choices = f"for a size, set dataset.format=csv_corner; otherwise {_HEADER_ADVICE}"
                raise ReadError(f"{name} may be two corners, or a corner and a size: {choices}", self.line)
        return is_normalized

    def _parse_box(self, coordinates: list[str]) -> Box:
        if len(self.box_columns) == 1 and len(coordinates) != 4:
            raise ReadError(f"its {self.header[self.box_columns[0]]} must be four numbers")
        return self.layout.convert_to_box(*map(base.parse_number, coordinates))

    def _parse_angle(self, cells: list[str], column: int, is_normalized: bool) -> float:
        angle, unit = base.parse_number(cells[column] or 0), re.search("deg|rad", self.header[column].lower())
        if angle and (
            is_normalized or not unit or self.layout.convert_to_box is not geometry.convert_center_box
        ):
            choices = "use the columns cx, cy, w, h in pixels, and angle_deg or angle_rad"
            raise ReadError(f"the unit or pivot of its {self.header[column]} is ambiguous: {choices}")
        return math.radians(angle) if unit and unit[0] == "deg" else angle


def _match_columns(keys: Sequence[str], pattern: str) -> list[int]:
    """Return the indices of the `keys` that match `pattern`. `width` is last, as it may be the image's."""
    columns = [column for column, key in enumerate(keys) if re.fullmatch(pattern, key)]
    return sorted(columns, key=lambda column: keys[column] in ("width", "height"))


def _parse_class(cell: str, file: LabelFile) -> str:
    if base.is_number(cell) and not (file.class_list and cell in file.class_list.names.values()):
        return base.parse_class_index(cell, file.class_list)
    return base.parse_class_name(cell)
