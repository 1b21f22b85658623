"""User-defined tags from `tags.csv`, and filters such as `variety=morris|fuji & brightness!=dark`."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pomona.data import paths
from pomona.data.diagnostics import Problem
from pomona.data.indexing.metadata import DERIVED_TAGS
from pomona.data.indexing.scanner import ScannedImage
from pomona.data.options import DatasetOptions
from pomona.data.paths import fold_text, get_directory, get_file_name, strip_image_suffix
from pomona.data.readers.base import ReadError, TextLoader, parse_number
from pomona.data.readers.table import Row, parse_csv
from pomona.errors import InputError, suggest_choices

MAX_COLUMNS = 200
_CONJUNCTION = re.compile(r"(?:&+|,|\sand\s)(?=[^=<>&,|]+[=<>])")
_CONDITION = re.compile(r"([^=!<>]+)(!=|<=|>=|==?|<|>)(.*)")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def add_tags(
    listing: paths.FileListing, images: Sequence[ScannedImage], options: DatasetOptions
) -> list[Problem]:
    """Add the columns of the tags file, if there is one, to the `tags` of the `images` that its rows name."""
    if options.tags:
        candidates = [Path(options.tags).expanduser().absolute(), listing.root / options.tags]
        if not (file := next((str(path) for path in candidates if path.is_file()), "")):
            raise InputError(f"dataset.tags: there is no file {options.tags}.")
    else:
        names = filter(paths.is_tags_file, listing.stamps)
        if not (file := min(names, key=lambda name: name.count("/"), default="")):
            return []
    try:
        rows = parse_csv(TextLoader(listing.root, options.encoding).read_text(file))
        return list(_apply_rows(file, rows, images))
    except ReadError as error:
        return [Problem("bad_tags", file, str(error), error.line)]


def filter_images(images: Sequence[ScannedImage], expression: str, key: str) -> list[ScannedImage]:
    """Return the `images` that meet every condition in `expression`, the value of the config `key`."""
    try:
        predicates = [_parse_condition(text, images) for text in _CONJUNCTION.split(expression)]
    except ReadError as error:
        raise InputError(f"{key}={expression}: {error}") from error
    if not (matches := [image for image in images if all(predicate(image) for predicate in predicates)]):
        raise InputError(f"{key}={expression} matches no image.")
    return matches


def _normalize_tag(text: str) -> str:
    return fold_text(text).replace(" ", "_")


def _normalize_value(text: str) -> str | float:
    """Map `Red Fuji` to `red_fuji`, which needs no shell quotes, and both `2` and `2.0` to a number."""
    number = re.fullmatch(r"[-+]?\d{1,15}([.,]\d+)?(e[-+]\d\d)?", fold_text(text))
    return parse_number(number[0]) if number else _normalize_tag(text).rstrip(".")


def _parse_condition(text: str, images: Sequence[ScannedImage]) -> Callable[[ScannedImage], bool]:
    if not (match := _CONDITION.fullmatch(text)):
        raise ReadError("write a condition as tag=value, such as variety=morris.")
    tag, symbol, operand = _normalize_tag(match[1]), match[2], match[3].strip(" '\"")
    if not (values := {image.tags[tag] for image in images if tag in image.tags}):
        hint = suggest_choices(tag, {name for image in images for name in image.tags})
        raise ReadError(f"no image has the tag {tag!r}; custom tags go in tags.csv. {hint}")
    if compare := _COMPARISONS.get(symbol):
        if tag == "count" and values <= DERIVED_TAGS[tag].keys():
            bound = parse_number(operand)
            return lambda image: compare(int((~image.is_crowd).sum()), bound)
        numbers = {value: key for value in values if isinstance(key := _normalize_value(value), float)}
        if not numbers:
            raise ReadError(f"{tag} has values such as {min(values)!r}, which is not a number.")
        accepted = {value for value, number in numbers.items() if compare(number, parse_number(operand))}
        return lambda image: image.tags.get(tag) in accepted
    requested = {_normalize_value(choice): choice for choice in operand.split("|")}
    if unknown := requested.keys() - set(map(_normalize_value, [*values, *DERIVED_TAGS.get(tag, ())])):
        choice = min(requested[key] for key in unknown)
        hint = suggest_choices(fold_text(choice), map(fold_text, values))
        raise ReadError(f"no image has {tag}={choice}. {hint}")
    accepted = {value for value in values if _normalize_value(value) in requested}
    return lambda image: (image.tags.get(tag) in accepted) != (symbol == "!=")


class _ImageLookup:
    """Finds images by any tail of their path, with or without the suffix, or by their source image."""

    def __init__(self, images: Sequence[ScannedImage]) -> None:
        self._by_path: dict[str, list[ScannedImage]] = defaultdict(list)
        self._by_source: dict[str, list[ScannedImage]] = defaultdict(list)
        for image in images:
            directory, stem = get_directory(image.name), paths.get_stem(image.name)
            names = (image.name, f"{directory}/{stem}", f"{paths.get_subset(directory)}/{stem}")
            for key in {tail for name in names for tail in _list_path_tails(name)}:
                self._by_path[key].append(image)
            sources = (image.group_id, image.copy_source, image.tile_source, image.suspected_tile_source)
            aliases = (*map(get_file_name, sources), stem.lstrip("0") or "0")  # spreadsheets save 0276 as 276
            for key in {fold_text(alias) for alias in aliases if alias}:
                self._by_source[key].append(image)

    def find_images(self, cell: str) -> tuple[list[ScannedImage], bool]:
        """Return the images that `cell` names, and whether it names a file rather than a source image."""
        path = paths.normalize_path(cell)
        stem = strip_image_suffix(path)
        tails = zip(_list_path_tails(path), _list_path_tails(f"{get_directory(path)}/{stem}"), strict=False)
        for with_suffix, without_suffix in tails:
            if matches := self._by_path.get(with_suffix) or self._by_path.get(without_suffix):
                return matches, True
        return self._by_source.get(fold_text(stem), []), False


def _list_path_tails(path: str) -> list[str]:
    segments = fold_text(path).strip("/").split("/")
    return ["/".join(segments[start:]) for start in range(len(segments))]


def _detect_layout(rows: list[Row], lookup: _ImageLookup) -> tuple[int, list[str], list[Row]]:
    """Return the file name column's index, the header and the data rows. Titles may precede the header."""
    if any(len(cells) > MAX_COLUMNS for _, cells in rows):
        raise ReadError(f"the file exceeds the limit of {MAX_COLUMNS} columns")
    image_cells: dict[int, set[str]] = defaultdict(set)
    for _, cells in rows[:1000]:
        for column, cell in enumerate(cells):
            if cell and lookup.find_images(cell)[0]:
                image_cells[column].add(cell)
    if not image_cells:
        raise ReadError("no row has an image name and a tag, as in `IMG_1.jpg,morris`")
    # Digits count less, because a column of row numbers also matches images named 1.jpg, 2.jpg and so on.
    column = max(image_cells, key=lambda c: (sum(1 if cell.isdigit() else 2 for cell in image_cells[c]), -c))
    names = image_cells[column]
    start = next(index for index, (_, cells) in enumerate(rows) if cells[column:] and cells[column] in names)
    widths = [sum(map(bool, cells)) if _can_be_header(cells) else 0 for _, cells in rows[:start]]
    if max(widths, default=0) < 2:
        raise ReadError("the first row must name the columns, as in `file,variety`", rows[0][0])
    (header_line, header_cells), *data_rows = rows[widths.index(max(widths)) :]
    header = [_normalize_tag(cell.lstrip("#")) for cell in header_cells]
    if repeated := [name for index, name in enumerate(header) if name and name in header[:index]]:
        raise ReadError(f"two columns are named {repeated[0]!r}", header_line)
    return column, header, [(line, cells) for line, cells in data_rows if cells != header_cells]


def _can_be_header(cells: list[str]) -> bool:
    """False for a row with an image's file name, and for Excel's `sep=` line."""
    has_file_name = any(strip_image_suffix(cell) != get_file_name(cell) for cell in cells)
    return not (has_file_name or any(re.match("(?i)sep=", cell) for cell in cells))


def _apply_rows(file: str, rows: list[Row], images: Sequence[ScannedImage]) -> Iterator[Problem]:
    lookup = _ImageLookup(images)
    column, header, rows = _detect_layout(rows, lookup)
    spellings: dict[tuple[str, str | float], str] = {}
    assigned: dict[tuple[ScannedImage, str], tuple[bool, str]] = {}
    tagged: set[ScannedImage] = set()
    for line, cells in rows:
        name = cells[column] if column < len(cells) else ""
        matches, is_file = lookup.find_images(name) if name else ([], False)
        if not matches:
            yield Problem("tags", file, f"no image is named {name!r:.200}", line)
            continue
        if is_file and len({image.duplicate_id for image in matches}) > 1:
            message = f"{name!r} matches both {matches[0].name} and {matches[1].name}: add its directory"
            yield Problem("bad_tags", file, message, line)
            continue
        if any(cells[len(header) :]):
            message = "the row has more cells than the header: quote any value that contains a comma"
            yield Problem("bad_tags", file, message, line)
        tagged.update(matches)
        for index, (tag, cell) in enumerate(zip(header, cells, strict=False)):
            if index == column or not tag or not cell:
                continue
            value = spellings.setdefault((tag, key := _normalize_value(cell)), cell)
            if isinstance(key, float) and key % 1 and len(value) != len(cell):
                message = f"{tag} has {value!r} and {cell!r}: use one spelling, or add a letter to each"
                yield Problem("bad_tags", file, message, line)
            for image in matches:
                was_file, previous = assigned.setdefault((image, tag), (is_file, value))
                if is_file == was_file and value != previous:
                    message = f"{image.name} has {tag} {value!r} here, but {previous!r} in an earlier row"
                    yield Problem("bad_tags", file, message, line)
                elif is_file >= was_file:  # a tile's row takes precedence over its source image's
                    assigned[image, tag], image.tags[tag] = (is_file, value), value
    yield from (Problem("tags", image.name, f"no row in {file}") for image in images if image not in tagged)
