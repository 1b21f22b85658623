"""Reports the files that no reader understood, and finds the images that they may label."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from pomona.data import paths
from pomona.data.diagnostics import Problem
from pomona.data.paths import fold_text, get_file_name, get_stem
from pomona.data.readers.base import ReadError, TextLoader

_MAX_LISTED_FILES = 10
_DOCUMENT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".xml")


def format_unknown_files(names: Sequence[str]) -> str:
    """Return a sentence that lists the files `names`, those most likely to hold labels first."""
    listed = sorted(names, key=lambda name: paths.get_suffix(name) == ".txt")[:_MAX_LISTED_FILES]
    remainder = f" and {len(names) - len(listed):,} more" * (len(names) > len(listed))
    return paths.escape_unprintable(f"These files were not understood: {', '.join(listed)}{remainder}.")


def match_unknown_files(
    names: Sequence[str], unlabelled_images: Collection[str], loader: TextLoader
) -> tuple[dict[str, str], list[Problem]]:
    """Return, for each of `unlabelled_images` that one of the files `names` refers to, that file.

    If every image has labels, the files are not reported.
    """
    by_stem: dict[str, list[str]] = {}
    for image in unlabelled_images:
        by_stem.setdefault(fold_text(get_stem(image)), []).append(image)
    files_by_image: dict[str, str] = {}
    problems = []
    for name in (name for name in names if by_stem and paths.get_suffix(name) != ".txt"):  # not split lists
        stems = set(_find_referenced_stems(name, loader))
        if images := sorted(image for stem in stems for image in by_stem.get(stem, ())):
            files_by_image |= dict.fromkeys(images, name)
            problems.append(Problem("unknown_format", name, f"it may hold the labels of {images[0]}"))
        else:
            problems.append(Problem("unread_file", name, "it is not understood"))
    return files_by_image, problems


def _find_referenced_stems(name: str, loader: TextLoader) -> Iterator[str]:
    yield fold_text(paths.strip_image_suffix(get_stem(name)))
    if paths.get_suffix(name) in _DOCUMENT_SUFFIXES:
        with suppress(ReadError):
            values = set(re.split(r"""["'<>]""", loader.read_text(name)))
            file_names = (get_file_name(value.strip().replace("\\", "/")) for value in values)
            yield from (
                fold_text(get_stem(file_name))
                for file_name in file_names
                if paths.get_suffix(file_name) in paths.IMAGE_SUFFIXES
            )
