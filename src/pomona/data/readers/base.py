"""What all readers share: their output records, and text parsing within size limits."""

import codecs
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pomona.data.diagnostics import Problem
from pomona.data.paths import normalize_text

MAX_BOXES = 10_000  # per image
MAX_CLASSES = 10_000
MAX_LINES = 1_000_000
MAX_MEGABYTES = {".json": 500, ".xml": 200, ".yaml": 0.25, ".yml": 0.25}
DEFAULT_MAX_MEGABYTES = 50
TOO_MANY_BOXES = f"the image exceeds the limit of {MAX_BOXES:,} boxes"
ORIGIN_ADVICE = "set dataset.format=csv_corner if x and y are the top left corner, or csv_center"
UNNAMED_CLASS = "0"  # as YOLO classes without a class list are named

type Box = tuple[float, float, float, float]
# The reason to read a box's x and y as its top left corner rather than as its center.
type OriginEvidence = Literal["stated", "convention", "none"]


class ReadError(Exception):
    """A file, or one annotation in it, that cannot be read. `line` is 1-based."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class NoBoxError(ReadError):
    """A valid shape that has no box, such as a point. The message is a predicate: `is a point`."""


class Annotation(NamedTuple):
    """One labelled object."""

    class_name: str
    box: Box  # two opposite corners, in the file's order and units
    line: int | None
    is_crowd: bool = False


@dataclass(eq=False)
class ImageLabels:
    """The content of one label file for one image, before it is validated against that image."""

    file: str
    image_path: str = ""  # as stored in the file; may be stale
    image_size: tuple[float, float] | None = None  # width and height, as stored in the file
    is_normalized: bool = False  # coordinates are fractions of the image size, not pixels
    has_embedded_image: bool = False
    is_scalable: bool = False  # `image_size` covers the whole image, whatever its size in pixels
    origin_evidence: OriginEvidence = "stated"
    is_video_frame: bool = False  # users often keep only some frames
    alias: str = ""  # the name that identifies the image, if it is not `file`
    is_multi_image: bool = False  # the file labels many images, so its name does not identify this one
    split: str = ""
    file_classes: list[str] | None = None  # in order, if the file declares its classes
    annotations: list[Annotation] = field(default_factory=list)
    rejected_count: int = 0
    problems: list[Problem] = field(default_factory=list)

    @property
    def box_count(self) -> int:
        """The number of annotations in the file, including rejected ones."""
        return len(self.annotations) + self.rejected_count

    @property
    def has_errors(self) -> bool:
        """Whether a problem has the severity "error"."""
        return any(problem.severity == "error" for problem in self.problems)

    def add_problem(self, kind: str, message: str, line: int | None = None) -> None:
        """Record a problem of this `kind` at `line` of the file."""
        self.problems.append(Problem(kind, self.file, message, line))

    def reject_annotation(self, kind: str, message: str, line: int | None) -> None:
        """Count the annotation at `line` as unusable, and record the problem."""
        self.rejected_count += 1
        self.add_problem(kind, message, line)

    @contextmanager
    def catch_errors(self, subject: str, line: int | None) -> Iterator[None]:
        """Reject the annotation `subject` at `line` if the block raises ReadError."""
        try:
            yield
        except NoBoxError as error:
            self.reject_annotation("not_a_box", f"{subject} {error}", line)
        except ReadError as error:
            self.reject_annotation("bad_box", f"{subject} cannot be read: {error}", line)


@dataclass
class ClassList:
    """The class names that `file` declares, by class index."""

    file: str
    names: dict[int, str]
    has_keypoints: bool = False


@dataclass(frozen=True)
class TextLoader:
    """Reads files by their name below `root`, within the size limits. Failures raise ReadError."""

    root: Path
    encoding: str | None = None  # dataset.encoding

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        path = self.root / name
        limit = MAX_MEGABYTES.get(path.suffix.lower(), DEFAULT_MAX_MEGABYTES)
        try:
            if path.stat().st_size > limit * 10**6:
                raise ReadError(f"the file exceeds the limit of {limit} MB")
            return path.read_bytes()
        except OSError as error:
            raise ReadError(f"the file cannot be read: {error.strerror}") from error

    def decode_text(self, content: bytes, declared_encoding: str | None = None) -> str:
        """Decode `content` and convert its line endings to LF. `declared_encoding` takes precedence."""
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = declared_encoding or self.encoding or ("UTF-16" if is_utf16 else "UTF-8")
        try:
            if "\0" in (text := content.decode(encoding)):  # UTF-16 without a BOM can be valid UTF-8
                raise UnicodeError
        except (UnicodeError, LookupError) as error:
            hint = "save it as UTF-8, or set its encoding, such as dataset.encoding=gbk or cp1252"
            raise ReadError(f"the text is not {encoding}: {hint}") from error
        return text.replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\x1a")

    def read_text(self, name: str) -> str:
        """Return the decoded content of the file `name`."""
        return self.decode_text(self.read_bytes(name))

    def read_lines(self, name: str) -> list[tuple[int, str]]:
        """Return the line number and text of each line of `name` that is neither blank nor a comment."""
        if (text := self.read_text(name)).count("\n") > MAX_LINES:
            raise ReadError(f"the file exceeds the limit of {MAX_LINES:,} lines")
        lines = enumerate((line.strip().strip("\ufeff") for line in text.split("\n")), 1)
        return [(number, line) for number, line in lines if line.strip(',;" \t') and line[0] != "#"]


def parse_json(text: str, line: int | None = None) -> Any:
    """Parse `text`, which is a file or a cell at `line`, dropping each `segmentation` that is redundant."""
    try:
        return json.loads(text, object_hook=_drop_segmentation)
    except json.JSONDecodeError as error:
        raise ReadError(f"invalid JSON: {error.msg}", line or error.lineno) from error
    except RecursionError as error:
        raise ReadError("the JSON is nested too deeply") from error
    except ValueError as error:
        raise ReadError("the JSON contains a number with too many digits") from error


def _drop_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons take most of a COCO file's memory, and are needed only where there is no upright box."""
    if entry.get("bbox") and not get_rotation(entry):
        entry.pop("segmentation", None)
    return entry


def get_rotation(entry: dict[str, Any]) -> Any:
    """Return the rotation in degrees that CVAT adds to the COCO annotation `entry`, or None."""
    return get_object(entry.get("attributes")).get("rotation", entry.get("rotation"))


def parse_number(value: Any) -> float:
    """Return `value` as a finite float. Text may have a decimal point or a decimal comma."""
    try:
        number = float(value.replace(",", ".").replace("\u2212", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ReadError(f"{format_value(value)} is not a number")
    return number


def parse_image_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return the stored size in pixels: None if both values are absent, zeros if one is not a number."""
    try:
        return None if width is None and height is None else (parse_number(width), parse_number(height))
    except ReadError:
        return 0, 0


def parse_class_name(value: Any) -> str:
    """Return `value`, which must be non-blank text or an integer, as a normalized class name."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ReadError("it has no class name")
    return normalize_text(str(value))


def parse_class_index(cell: str, class_list: ClassList | None) -> str:
    """Return the name of the class whose index in `class_list` is `cell`; without a list, the index."""
    try:
        index = parse_number(cell)
    except ReadError:
        if class_list and cell in class_list.names.values():
            return cell
        raise ReadError(f"{format_value(cell)} is not a class index") from None
    if not (index.is_integer() and 0 <= index < MAX_CLASSES):
        raise ReadError(f"class {format_value(cell)} is not an integer from 0 to {MAX_CLASSES - 1:,}")
    if not class_list:
        return str(int(index))
    if int(index) not in class_list.names:
        index_range = f"{min(class_list.names)} to {max(class_list.names)}"
        raise ReadError(f"class {int(index)} is not in {class_list.file}, which has classes {index_range}")
    return class_list.names[int(index)]


def is_number(value: Any) -> bool:
    """Return whether `parse_number` accepts `value`."""
    try:
        parse_number(value)
    except ReadError:
        return False
    return True


def parse_fields(entry: Mapping[str, Any], *keys: str) -> list[float]:
    """Return the numbers that `entry` has for `keys`."""
    if missing_keys := [key for key in keys if entry.get(key) in (None, "")]:
        raise ReadError(f"it has no {missing_keys[0]}")
    return [parse_number(entry[key]) for key in keys]


def parse_flag(value: Any) -> bool:
    """Return whether `value` is 1, true or yes, as a value or as text in any letter case."""
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def get_entries(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the list of JSON objects at `key` of `document`. An absent list is empty."""
    entries = document.get(key) or []
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ReadError(f"`{key}` must be a list of objects")
    return entries


def get_object(value: Any) -> dict[str, Any]:
    """Return `value` if it is a JSON object, else an empty one."""
    return value if isinstance(value, dict) else {}


def format_value(value: Any) -> str:
    """Return a `value` from a file in a form that is short enough for a message."""
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!r:.60}"
