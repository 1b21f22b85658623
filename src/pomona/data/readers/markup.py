"""XML parsing, and case-insensitive access to elements."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lxml import etree

from pomona.data.readers.base import ReadError

type Element = etree._Element


class XmlDocument(NamedTuple):
    """A parsed XML file, whose first `line_offset` lines are blank."""

    root: Element
    line_offset: int

    def get_line(self, element: Element) -> int:
        """Return the 1-based line of `element` in the file."""
        return element.sourceline + self.line_offset


def parse_xml(text: str) -> XmlDocument:
    """Parse `text`, which may start with blank lines although XML forbids them."""
    if not (body := text.lstrip()):
        raise ReadError("the file is empty")
    if match := re.search("<!(ENTITY|ATTLIST)", text):
        line = text.count("\n", 0, match.start()) + 1
        raise ReadError("XML that declares entities or attribute lists is not supported", line)
    line_offset = text.count("\n", 0, len(text) - len(body))
    # `recover` tolerates undeclared namespace prefixes; every fatal error is still reported below.
    parser = etree.XMLParser(
        encoding="utf-8", resolve_entities=False, no_network=True, remove_comments=True, recover=True
    )
    root = etree.fromstring(body.encode(), parser)
    for error in parser.error_log.filter_from_fatals():
        raise ReadError(f"invalid XML: {error.message.strip()}", error.line + line_offset)
    return XmlDocument(root, line_offset)


def get_tag(element: Element) -> str:
    """Return the lowercase tag of `element`, without its namespace or prefix."""
    return _normalize_name(element.tag)


def get_attributes(element: Element) -> dict[str, str]:
    """Return the stripped attribute values of `element`, by lowercase name."""
    return {_normalize_name(name): value.strip() for name, value in element.items()}


def _normalize_name(name: object) -> str:
    return str(name).rpartition("}")[2].rpartition(":")[2].lower()


def find_child(parent: Element, tag: str, default: Element = None) -> Element:
    """Return the first child of `parent` with `tag`, else `default`."""
    return next((child for child in parent if get_tag(child) == tag), default)


def get_text(parent: Element, tag: str) -> str:
    """Return the stripped text of the first child of `parent` with `tag`, else ""."""
    child = find_child(parent, tag)
    return "" if child is None else (child.text or "").strip()


def find_descendants(parent: Element, *tags: str) -> Iterator[Element]:
    """Yield the outermost elements below `parent` that have one of `tags`."""
    for child in parent:
        yield from [child] if get_tag(child) in tags else find_descendants(child, *tags)
