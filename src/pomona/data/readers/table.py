"""Parses delimiter-separated text, for tables of boxes and of tags."""

import csv
import io

from pomona.data.paths import normalize_text
from pomona.data.readers.base import DEFAULT_MAX_MEGABYTES, ReadError

MAX_HEADER_ROWS = 50  # titles and comments may precede the header

type Row = tuple[int, list[str]]  # a line number and its cells

# Label Studio writes all boxes of an image in one cell. The csv module has only this global setting.
csv.field_size_limit(DEFAULT_MAX_MEGABYTES * 10**6)


def parse_csv(text: str) -> list[Row]:
    """Return the non-empty rows, for the delimiter that gives most rows more than one cell."""

    def parse_rows(delimiter: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [normalize_text(cell) for cell in row]) for row in reader]
        except csv.Error as error:
            raise ReadError(f"invalid CSV: {error}", reader.line_num) from error
        return [(line, cells) for line, cells in rows if any(cells)]

    tables = (parse_rows(delimiter) for delimiter in "\t;,|" if delimiter in text)
    return max(tables, key=lambda rows: sum(len(cells) > 1 for _, cells in rows), default=[])
