"""Groups the duplicates, named copies and tiles of one source image. `scenes` merges these groups further."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pomona.data.diagnostics import Problem
from pomona.data.indexing.duplicates import find_components, get_source_name
from pomona.data.indexing.scanner import ScannedImage
from pomona.data.paths import get_file_name, get_stem
from pomona.errors import InputError


def assign_groups(
    images: Sequence[ScannedImage], pattern: str | None
) -> tuple[dict[str, str], list[Problem]]:
    """Set each image's `group_id`. `pattern` (dataset.group) replaces the detection of tiles.

    Returns the group ids by image name without suspected tiles, which define leaks, and the problems.
    """
    problems = list(_report_duplicates(images))
    if pattern:
        for image, source in zip(images, _match_group_pattern(images, pattern), strict=True):
            image.tile_source, image.suspected_tile_source = source, ""
            if not source:
                problems.append(Problem("ungrouped", image.name, "it forms a separate group"))
    group_ids = _compute_group_ids(images, include_suspected=True)
    for image in images:
        image.group_id = group_ids[image.name]
    return _compute_group_ids(images, include_suspected=False), problems


def _compute_group_ids(images: Sequence[ScannedImage], include_suspected: bool) -> dict[str, str]:
    def get_sources(image: ScannedImage) -> list[str]:
        suspected_source = image.suspected_tile_source if include_suspected else ""
        return [source for source in (image.copy_source, image.tile_source, suspected_source) if source]

    edges = [(image.duplicate_id, f"/{source}") for image in images for source in get_sources(image)]
    components = find_components(edges)
    representatives = [components.get(image.duplicate_id, image.duplicate_id) for image in images]
    group_ids: dict[str, str] = {}  # by representative: the smallest source name in the component
    for image, representative in zip(images, representatives, strict=True):
        source = min(get_sources(image), default="") or get_source_name(image.name)
        group_ids[representative] = min(group_ids.get(representative, source), source)
    owners: dict[str, str] = {}
    for representative, group_id in group_ids.items():
        if owners.setdefault(group_id, representative) != representative:  # such as train/1.jpg and val/1.jpg
            group_ids[representative] = representative
    return {image.name: group_ids[key] for image, key in zip(images, representatives, strict=True)}


def _match_group_pattern(images: Sequence[ScannedImage], pattern: str) -> list[str]:
    """Return each image's source name, matching `pattern` against stems, file names or whole names."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"dataset.group={pattern} is not a regular expression: {error}.") from error
    candidates = []
    for get_subject in (get_stem, get_file_name, str):
        matches = (regex.search(get_subject(image.name)) for image in images)
        candidates.append(
            ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in matches]
        )
    best = max(candidates, key=lambda sources: sum(map(bool, sources)))
    if images and not any(best):
        raise InputError(f"dataset.group={pattern} matches no file name, such as {images[0].name}.")
    return best


def _report_duplicates(images: Sequence[ScannedImage]) -> Iterator[Problem]:
    duplicates: dict[str, list[ScannedImage]] = defaultdict(list)
    for image in images:
        duplicates[image.duplicate_id].append(image)
    for first, *others in duplicates.values():
        for image in others:
            is_exact = image.digest == first.digest
            differs = len(image.boxes) != len(first.boxes) or (is_exact and not _match_labels(image, first))
            message = f"it is the same {'file' if is_exact else 'image'} as {first.name}"
            yield Problem("duplicate", image.name, message + ", with other labels" * differs)


def _match_labels(first: ScannedImage, second: ScannedImage) -> bool:
    have_same_boxes = np.allclose(np.sort(first.boxes, axis=0), np.sort(second.boxes, axis=0), atol=1)
    return have_same_boxes and sorted(first.labels) == sorted(second.labels)
