"""Decides which pairs of images to verify, a bounded number for each image, and caches the results."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from pomona.data.cache import read_cache_entry, write_cache_entry
from pomona.data.index import ImageRecord, sort_by_content
from pomona.data.indexing.feature_cache import load_features
from pomona.data.indexing.features import ImageFeatures
from pomona.data.indexing.matching import classify_background, measure_overlap, propose_pairs

MAX_FAILURES = 2  # an image's further candidates from the index are not verified
MAX_CAPTURE_INTERVAL = 120  # seconds
MAX_BOX_SHIFT = 0.03  # as a fraction of the image's size; or half of the box's, if that is more

type Link = tuple[str, str, float]  # two digests, and the overlap of their images


class OverlapFinder:
    """Finds overlaps among the `images` in `root`. Features are loaded only if a result is not cached."""

    def __init__(self, root: Path, images: Sequence[ImageRecord]) -> None:
        self.root, self.images = root, images
        self._fixed_boxes: dict[str, list[list[float]] | None] = {}  # by digest; None on a blank background

    def discount_fixed_background(self, digests: Sequence[str]) -> bool:
        """Return whether the scene `digests` has a fixed background; if so, its overlaps need equal boxes."""
        background = self._load_result(
            f"background {min(digests)}",
            sorted(digests),
            lambda: classify_background([self._features[digest] for digest in digests]),
        )
        members = set(digests) if background != "moving" else set()
        for image in sort_by_content([image for image in self.images if image.digest in members]):
            boxes = image.boxes / ((image.width, image.height) * 2)
            self._fixed_boxes[image.digest] = boxes.tolist() if background == "textured" else None
        return bool(members)

    def find_links(self) -> list[Link]:
        """Return a spanning forest of the graph of overlapping images, preferring large overlaps."""
        sequence = [image.digest for image in sorted(self.images, key=_get_natural_key)]
        return self._load_result("links", sequence, lambda: list(self._search_links(sequence)))

    def find_overlaps(self, queries: set[str], references: set[str], purpose: str) -> dict[str, str]:
        """Map each digest in `queries` that overlaps one of the `references` to it.

        One result is cached for each `purpose`.
        """
        digests = sorted(queries), sorted(references)

        def match_queries() -> dict[str, str]:
            first, second = ({digest: self._features[digest] for digest in side} for side in digests)
            return search_overlaps(first, second, self._measure_overlap)

        return self._load_result(purpose, digests, match_queries) if queries and references else {}

    def _load_result[Result](self, name: str, state: object, compute: Callable[[], Result]) -> Result:
        key, state = (name, str(self.root), len(self._fixed_boxes)), (state, self._fixed_boxes)
        if entry := read_cache_entry(key, state):
            return entry[0]
        result = compute()
        write_cache_entry(key, result, np.empty(0), state)
        digests = {image.digest for image in self.images}
        overlaps = {pair: value for pair, value in self._overlaps.items() if digests.issuperset(pair.split())}
        write_cache_entry(("overlaps", str(self.root)), overlaps, np.empty(0))
        return result

    @cached_property
    def _features(self) -> dict[str, ImageFeatures]:
        return load_features(self.root, self.images)

    @cached_property
    def _overlaps(self) -> dict[str, float]:
        """The overlap of every pair that has been verified, so that new images cost only their own pairs."""
        entry = read_cache_entry(("overlaps", str(self.root)))
        return entry[0] if entry else {}

    def _measure_overlap(self, *digests: str) -> float:
        first, second = sorted(digests)
        boxes = [self._fixed_boxes[digest] for digest in (first, second) if digest in self._fixed_boxes]
        if len(boxes) == 2 and not _have_same_boxes(*boxes):
            return 0.0
        if (key := f"{first} {second}") not in self._overlaps:
            self._overlaps[key] = measure_overlap(self._features[first], self._features[second])
        return self._overlaps[key]

    def _search_links(self, sequence: list[str]) -> Iterator[Link]:
        """Names come last, so that they affect only the images that their content does not connect."""
        from scipy.cluster.hierarchy import DisjointSet

        digests = sorted(set(sequence))
        components, failures = DisjointSet(digests), Counter[str]()
        proposed = propose_pairs([self._features[digest] for digest in digests]).tolist()
        sources = [
            ((digests[first], digests[second]) for first, second in proposed),
            self._pair_by_time(digests),
            pairwise(sequence),
        ]
        for source in sources:
            for first, second in source:
                is_exhausted = min(failures[first], failures[second]) >= MAX_FAILURES
                if is_exhausted or components.connected(first, second):
                    continue
                if overlap := self._measure_overlap(first, second):
                    components.merge(first, second)
                    yield first, second, overlap
                else:
                    failures.update((first, second))
            failures.clear()

    def _pair_by_time(self, digests: list[str]) -> Iterator[tuple[str, str]]:
        times = {digest: self._features[digest].capture_time for digest in digests}
        ordered = sorted((digest for digest in digests if np.isfinite(times[digest])), key=times.__getitem__)
        return (pair for pair in pairwise(ordered) if times[pair[1]] - times[pair[0]] <= MAX_CAPTURE_INTERVAL)


def search_overlaps(
    queries: Mapping[str, ImageFeatures],
    references: Mapping[str, ImageFeatures],
    measure: Callable[[str, str], float],
) -> dict[str, str]:
    """Map the keys of `queries` to those of `references` for which `measure` returns an overlap."""
    keys, matches, failures = [*queries, *references], dict[str, str](), Counter[int]()
    for query, reference in propose_pairs([*queries.values(), *references.values()], len(queries)).tolist():
        if keys[query] not in matches and failures[query] < MAX_FAILURES:
            if measure(keys[query], keys[reference]):
                matches[keys[query]] = keys[reference]
            else:
                failures[query] += 1
    return matches


def _have_same_boxes(first: list[list[float]] | None, second: list[list[float]] | None) -> bool:
    """Return whether most of the normalized boxes in both `first` and `second` occur in the other too."""
    if not first or not second:
        return first == second == []
    boxes = np.array(first)[:, None]
    tolerances = np.maximum(np.tile(boxes[..., 2:] - boxes[..., :2], 2) / 2, MAX_BOX_SHIFT)
    is_match = (np.abs(boxes - second) < tolerances).all(axis=2)
    return bool(min(is_match.any(axis=0).mean(), is_match.any(axis=1).mean()) > 0.5)


def _get_natural_key(image: ImageRecord) -> str:
    """Sorts `frame9` before `frame10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), image.name)
