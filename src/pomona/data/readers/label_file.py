"""The input of a reader: a file that may contain labels, parsed once for all readers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pomona.data import paths
from pomona.data.paths import fold_text, parse_split_name
from pomona.data.readers.base import UNNAMED_CLASS, ClassList, ReadError, TextLoader, parse_json
from pomona.data.readers.markup import XmlDocument, parse_xml
from pomona.data.readers.table import MAX_HEADER_ROWS, Row, parse_csv

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,80}?encoding=["'](?!utf)([\w-]+)""", re.IGNORECASE)
_CLASS_ATTRIBUTE = re.compile(r"(class|label|category)([ _-]?name)?")


@dataclass
class LabelFile:
    """The file `name`, with the context that readers need."""

    name: str
    loader: TextLoader
    has_image: bool  # some image has the same stem
    class_list: ClassList | None  # the one that applies to the file's directory
    use_difficult: bool  # dataset.difficult=use
    class_attribute: str | None  # dataset.class_attribute
    requested_format: str  # dataset.format

    @property
    def is_table(self) -> bool:
        """Whether the suffix is that of delimiter-separated text."""
        return paths.get_suffix(self.name) in paths.TABLE_SUFFIXES

    @cached_property
    def split(self) -> str:
        """The split that the name of a multi-image file or of its directory states, else ""."""
        directory_name = paths.get_file_name(paths.get_directory(self.name))
        return parse_split_name(paths.get_stem(self.name), lenient=True) or parse_split_name(directory_name)

    @property
    def default_class(self) -> str:
        """The class of an object whose label has none: the only entry of the class list, if it has one."""
        names = list(self.class_list.names.values()) if self.class_list else []
        return names[0] if len(names) == 1 else UNNAMED_CLASS

    @cached_property
    def text(self) -> str:
        """The decoded content."""
        return self.loader.read_text(self.name)

    @cached_property
    def document(self) -> Any:
        """The content, parsed as JSON."""
        return parse_json(self.text)

    @cached_property
    def xml(self) -> XmlDocument:
        """The content, parsed as XML."""
        content = self.loader.read_bytes(self.name)
        declaration = _DECLARED_ENCODING.match(content)
        return parse_xml(self.loader.decode_text(content, declaration and declaration[1].decode()))

    @cached_property
    def rows(self) -> list[Row]:
        """The content, parsed as CSV."""
        return parse_csv(self.text)

    def parse_content(self) -> object:
        """Return the content in the syntax that the suffix implies, raising ReadError if it is invalid."""
        if self.is_table:
            return self.rows
        suffix = paths.get_suffix(self.name)
        return self.document if suffix == ".json" else self.xml if suffix == ".xml" else None

    def read_records(self, column: str) -> list[tuple[int, dict[str, str]]] | None:
        """Return the line and the cells by column of each row, or None if no header has `column`."""
        for index, (_, header) in enumerate(self.rows[:MAX_HEADER_ROWS]):
            if column in (keys := [fold_text(cell).lstrip("# ").replace(" ", "_") for cell in header]):
                rows = (row for row in self.rows[index + 1 :] if row[1] != header)
                return [(line, dict(zip(keys, cells, strict=False))) for line, cells in rows]
        return None

    def find_key_lines(self, key: str, expected_count: int) -> list[int] | list[None]:
        """Return the line of each occurrence of the JSON `key`, or Nones unless `expected_count` occur."""
        lines, line, position = [], 1, 0
        for match in re.finditer(rf'"{key}"\s*:', self.text):  # the JSON parser does not record lines
            line += self.text.count("\n", position, match.start())
            position = match.start()
            lines.append(line)
        return lines if len(lines) == expected_count else [None] * expected_count

    def select_class_attribute(self, names: Sequence[str], line: int | None = None) -> str | None:
        """Return which of the attributes or columns `names` holds the class; None if there are none."""
        if requested := self.class_attribute:
            matches = [name for name in names if fold_text(name) == fold_text(requested)]
        else:
            matches = [name for name in names if _CLASS_ATTRIBUTE.fullmatch(fold_text(name))] or list(names)
        if names and len(matches) != 1:
            cause = f"it has no attribute {requested!r}" if requested else "the class is ambiguous"
            raise ReadError(f"{cause}: set dataset.class_attribute to one of {', '.join(names):.300}", line)
        return matches[0] if matches else None
