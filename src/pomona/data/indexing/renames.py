"""Matches file stems that a labelling tool, an upload or a spreadsheet has changed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

from pomona.data.paths import get_stem

# Label Studio prefixes an upload with 8 hexadecimal digits, or with a whole UUID.
_HASH_PREFIX = re.compile(r"[0-9a-f]{8}(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?(?:-|__)", re.IGNORECASE)


class RenameIndex:
    """Finds the stems of `image_names` that differ from a label's only in punctuation or a hash prefix."""

    def __init__(self, image_names: Iterable[str]) -> None:
        self._by_key: dict[str, set[str]] = defaultdict(set)
        self._by_unprefixed_key: dict[str, set[str]] = defaultdict(set)
        for stem in map(get_stem, image_names):
            self._by_key[_compute_key(stem)].add(stem)
            self._by_unprefixed_key[_compute_unprefixed_key(stem)].add(stem)

    def find_stems(self, stem: str) -> list[str]:
        """Return the image stems that match `stem`. Two different hash prefixes denote different uploads."""
        lookups = (
            (self._by_key, _compute_key(stem)),
            (self._by_unprefixed_key, _compute_key(stem)),
            (self._by_key, _compute_unprefixed_key(stem)),
        )
        return next((sorted(index[key]) for index, key in lookups if key and key in index), [])


def _compute_unprefixed_key(stem: str) -> str:
    return _compute_key(stem[match.end() :]) if (match := _HASH_PREFIX.match(stem)) else ""


def _compute_key(stem: str) -> str:
    """Return the letters and numbers of `stem`. `1_23` and `12_3` differ, but `0276` and `276` do not."""
    if stem.isdigit():
        return stem.lstrip("0") + "."
    tokens = re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKD", unquote(stem)).casefold())
    return "".join(f"{token}." if token.isdigit() else token for token in tokens)
