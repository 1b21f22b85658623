"""Pairs each label file with its image, whatever the layout or stored path, and selects the label format."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from pomona.data import paths
from pomona.data.diagnostics import Problem
from pomona.data.indexing.renames import RenameIndex
from pomona.data.paths import fold_text, get_directory, get_file_name, get_stem, normalize_path
from pomona.data.readers.base import ImageLabels

_AUXILIARY_DIRECTORY = re.compile(r"mask|depth|preview|visuali[sz]", re.IGNORECASE)
_TABLE_MARGIN = 2  # a CSV file is preferred to other labels if it annotates over this many times more images

type Rank = tuple[int, ...]  # of a candidate; the lowest is the best


class ImageFinder:
    """Looks up images by stem, and disambiguates them by directory. `digests` has every image by name."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self.digests = digests
        self._index: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._directory_keys = {_get_directory_keys(get_directory(name)) for name in digests}
        for name in digests:
            stem = fold_text(get_stem(name))
            for key in ("", *_get_directory_keys(get_directory(name))):
                self._index[stem, key].append(name)

    def is_in_other_subset(self, image: str, directory: str) -> bool:
        """Return whether `directory` is in a subset (`north`) that has images, and `image` in another."""
        keys, image_keys = _get_directory_keys(directory), _get_directory_keys(get_directory(image))
        return keys in self._directory_keys and not (keys <= image_keys or image_keys <= keys)

    def find_images(self, path: str, directory: str = "", split: str = "", path_hint: str = "") -> list[str]:
        """Return the best matches for a `path` stored by a file in `directory`; several if it is ambiguous.

        `split` is the expected split, and the file name in `path_hint` breaks ties between suffixes.
        """
        path = normalize_path(path)
        stem = fold_text(paths.strip_image_suffix(path))
        names = self._index.get((stem, ""), [])
        if len(names) < 2:
            return names
        expected_keys = _get_directory_keys(directory) | _get_directory_keys(get_directory(path))
        expected_keys |= {f"/{split}"} if split else set()
        # Starting from the rarest key keeps this linear when many directories repeat the same stems.
        names_by_key = (self._index.get((stem, key)) for key in sorted(expected_keys))
        names = min(filter(None, names_by_key), key=len, default=names)
        file_name = get_file_name(normalize_path(path_hint) or path)

        def rank_image(name: str) -> Rank:
            return (
                name != f"{directory}/{path}".lstrip("/"),
                not (get_directory(path) and f"/{name}".endswith(f"/{path}")),
                len(_get_directory_keys(get_directory(name)) ^ expected_keys),
                get_directory(name) != directory,
                bool(_AUXILIARY_DIRECTORY.search(get_directory(name))),
                paths.strip_image_suffix(path) != get_stem(name),
                fold_text(get_file_name(name)) != fold_text(file_name),
            )

        best_rank = min(map(rank_image, names))
        names = [name for name in names if rank_image(name) == best_rank]
        return names[:1] if len({self.digests[name] for name in names}) == 1 else names


@dataclass
class Pairing:
    """The labels of one format. The dictionaries are keyed by image name."""

    labels: dict[str, ImageLabels] = field(default_factory=dict)
    splits: dict[str, set[str]] = field(default_factory=dict)  # those that its label files specify
    unread_files: dict[str, str] = field(default_factory=dict)  # a file that may label it, but is not used
    unpaired: list[ImageLabels] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def all_labels(self) -> list[ImageLabels]:
        """The paired labels, then the unpaired ones."""
        return [*self.labels.values(), *self.unpaired]

    @property
    def annotated_count(self) -> int:
        """The number of images that have an annotation."""
        return sum(bool(labels.annotations) for labels in self.labels.values())

    @property
    def has_confidences(self) -> bool:
        """Whether some box has a confidence, as predictions do."""
        return any(
            problem.kind == "extra_column" for labels in self.all_labels for problem in labels.problems
        )

    @property
    def coverage(self) -> tuple[int, int]:
        """A sort key: the annotated images, or if there are none, the images that have a label file."""
        return self.annotated_count, 0 if self.annotated_count else len(self.labels)

    @property
    def orphan_files(self) -> list[str]:
        """The single-image label files that have boxes, and whose stem no image has."""
        matched_files = set(self.unread_files.values())
        files = (labels.file for labels in self.unpaired if labels.annotations and not labels.is_multi_image)
        return [file for file in files if file not in matched_files]

    def describe_size(self) -> str:
        """Return the box and image counts, for a message."""
        box_count = sum(labels.box_count for labels in self.labels.values())
        return f"{box_count:,} boxes on {self.annotated_count:,} images"


def select_format(
    by_format: dict[str, list[ImageLabels]], finder: ImageFinder, requested: str
) -> tuple[str, Pairing, list[Problem]]:
    """Pair every format, and return the `requested` one; for "auto", the one that annotates most images."""
    pairings = {key: _pair_labels(labels, finder) for key, labels in by_format.items()}
    selected_key = _select_best_format(pairings) if requested == "auto" else requested
    selected, problems = pairings.pop(selected_key), []
    summary = f"the {selected_key} labels were read ({selected.describe_size()})"
    for key, other in pairings.items():
        if other.annotated_count:
            message = f"{summary}; dataset.format={key} reads these ({other.describe_size()})"
            problems.append(Problem("other_labels", next(iter(other.labels.values())).file, message))
        file_errors = (
            problem
            for labels in other.all_labels
            for problem in labels.problems
            if problem.kind == "bad_file"
        )
        problems += [Problem("other_labels", error.file, error.message, error.line) for error in file_errors]
        unreadable = {name: labels.file for name, labels in other.labels.items() if labels.has_errors}
        selected.unread_files = other.unread_files | unreadable | selected.unread_files
        if requested == "auto" and not (key == "csv" and other.has_confidences):
            selected.labels |= dict(_reject_mixed_formats(selected, other, finder, selected_key))
    return selected_key, selected, problems


def _select_best_format(pairings: Mapping[str, Pairing]) -> str:
    """Return the format that annotates most images. A table beside labels may hold predictions or crops."""
    keys = sorted(pairings, key=lambda key: pairings[key].coverage, reverse=True)
    if keys[0] == "csv" and len(keys) > 1 and (other_count := pairings[keys[1]].annotated_count):
        table = pairings["csv"]
        if table.has_confidences or table.annotated_count <= _TABLE_MARGIN * other_count:
            return keys[1]
    return keys[0]


def _reject_mixed_formats(
    selected: Pairing, other: Pairing, finder: ImageFinder, format_key: str
) -> Iterator[tuple[str, ImageLabels]]:
    """Yield erroneous labels for each image that only `other` annotates, so that it is not background."""
    labelled_digests = {finder.digests.get(name, name) for name in selected.labels}
    hint = f"convert its labels, or exclude it with dataset.format={format_key}"
    for name, labels in other.labels.items():
        if labels.annotations and name in finder.digests and finder.digests[name] not in labelled_digests:
            placeholder = ImageLabels(labels.file, rejected_count=labels.box_count)
            placeholder.add_problem("mixed_formats", f"{name} has no {format_key} labels: {hint}")
            yield name, placeholder


def _pair_labels(all_labels: list[ImageLabels], finder: ImageFinder) -> Pairing:
    pairing = Pairing()
    candidates: dict[str, list[tuple[Rank, ImageLabels]]] = defaultdict(list)
    for labels, (matches, by_stored_path) in _match_labels(all_labels, finder):
        directory = get_directory(labels.alias or labels.file)
        names = [
            name
            for name in matches
            if labels.is_multi_image or not finder.is_in_other_subset(name, directory)
        ]
        if labels.box_count:
            pairing.unread_files |= dict.fromkeys(matches, labels.file)
        if len(names) == 1:
            candidates[names[0]].append((_rank_labels(labels, names[0], by_stored_path), labels))
            continue
        pairing.unpaired.append(labels)
        if names:
            labels.add_problem("ambiguous_image", f"it matches both {names[0]} and {names[1]}: rename one")
        elif matches:
            message = f"its image was not found, and {matches[0]} is in another directory"
            labels.add_problem("missing_image", f"{message} (boxes: {labels.box_count})")
        elif labels.box_count if labels.is_video_frame else labels.image_path or not labels.is_multi_image:
            message = f"its image, {labels.image_path or get_stem(labels.file)!r}, was not found"
            labels.add_problem("missing_image", f"{message} (boxes: {labels.box_count})")
    for ranked in candidates.values():
        ranked.sort(key=lambda candidate: candidate[0])
    superseded = _find_superseded_sources(candidates.values())
    for source in sorted(superseded):
        message = f"other files label the same images; dataset.labels={source or '.'} reads these instead"
        pairing.problems.append(Problem("other_labels", source or ".", message))
    pairing.unpaired = [labels for labels in pairing.unpaired if _get_source(labels) not in superseded]
    for name, ranked in candidates.items():
        pairing.splits[name] = {labels.split for rank, labels in ranked if labels.split and not rank[1]}
        if current := [labels for _, labels in ranked if _get_source(labels) not in superseded]:
            pairing.labels[name] = current[0]
        for labels in current[1:]:
            message = f"{name} takes its labels from {current[0].file} (boxes not read: {labels.box_count})"
            pairing.problems.append(Problem("other_labels", labels.file, message))
            pairing.unpaired.append(ImageLabels(labels.file, rejected_count=labels.box_count))
    return pairing


def _match_labels(
    all_labels: list[ImageLabels], finder: ImageFinder
) -> Iterator[tuple[ImageLabels, tuple[list[str], bool]]]:
    """Yield the candidates of each of `all_labels`. Those with none may take an image of a similar name."""
    candidates = {labels: _find_candidate_images(labels, finder) for labels in all_labels}
    yield from ((labels, matches) for labels, matches in candidates.items() if matches[0])
    if not (orphans := [labels for labels, (names, _) in candidates.items() if not names]):
        return
    matched_names = {name for names, _ in candidates.values() for name in names}
    unmatched = ImageFinder(
        {name: digest for name, digest in finder.digests.items() if name not in matched_names}
    )
    index = RenameIndex(unmatched.digests)
    similar_names = {labels: _find_renamed_images(labels, index, unmatched) for labels in orphans}
    claim_counts = Counter(
        (_get_source(labels), name) for labels, names in similar_names.items() for name in names
    )
    for labels, names in similar_names.items():
        subject = labels.image_path if labels.is_multi_image else "it"
        if len(names) == 1 and claim_counts[_get_source(labels), names[0]] > 1:
            message = (
                f"{subject} is one of several labels with a name similar to {names[0]}: remove or rename one"
            )
            labels.add_problem("ambiguous_image", message)
        elif len(names) == 1:
            labels.add_problem("renamed_label", f"{subject} is paired with {names[0]}")
        yield labels, (names, False)


def _find_renamed_images(labels: ImageLabels, index: RenameIndex, finder: ImageFinder) -> list[str]:
    name = labels.alias or labels.file
    path = normalize_path(labels.image_path) if labels.is_multi_image else get_stem(name)
    stems = index.find_stems(paths.strip_image_suffix(path))
    similar_paths = (f"{get_directory(path)}/{stem}" for stem in stems)
    return [
        image
        for similar_path in similar_paths
        for image in finder.find_images(similar_path, get_directory(name), labels.split)
    ]


def _find_candidate_images(labels: ImageLabels, finder: ImageFinder) -> tuple[list[str], bool]:
    """Return the matching images, and whether only the stored path, which may be stale, matched."""
    directory = get_directory(labels.alias or labels.file)
    if labels.is_multi_image:
        return finder.find_images(labels.image_path, directory, labels.split), False
    by_stem = finder.find_images(
        get_stem(labels.alias or labels.file), directory, path_hint=labels.image_path
    )
    if labels.has_embedded_image:  # an image with the same stem in another subset is a different image
        stored_name = posixpath.normpath(posixpath.join(directory, labels.image_path.replace("\\", "/")))
        names = [name for name in by_stem if name == stored_name or not _compute_distance(name, labels.file)]
        return names or [labels.file], False
    return by_stem or finder.find_images(labels.image_path, directory), not by_stem


def _rank_labels(labels: ImageLabels, image: str, by_stored_path: bool) -> Rank:
    label_split = labels.split or paths.parse_directory_split(get_directory(labels.file))
    stored_name = normalize_path(labels.image_path) if labels.is_multi_image else image
    return (
        by_stored_path,
        len({label_split, paths.parse_directory_split(get_directory(image))} - {"", "trainval"}) > 1,
        _compute_distance(labels.alias or labels.file, image),
        labels.split in ("", "trainval"),
        len(labels.file),
        # These decide between two entries of one file, such as a missing `day1/a.jpg` and `day2/a.jpg`.
        _compute_distance(stored_name, image),
        fold_text(get_file_name(stored_name)) != fold_text(get_file_name(image)),
        not labels.annotations,
    )


def _get_source(labels: ImageLabels) -> str:
    return labels.file if labels.is_multi_image else get_directory(labels.file)


def _find_superseded_sources(ranked_by_image: Iterable[list[tuple[Rank, ImageLabels]]]) -> set[str]:
    """Return the sources that mostly repeat others. They are dropped whole, so stale labels fill no gaps."""
    net_wins: Counter[str] = Counter()
    for (_, best), *others in ranked_by_image:
        net_wins[_get_source(best)] += 1
        net_wins.subtract({_get_source(labels) for _, labels in others} - {_get_source(best)})
    return {source for source, count in net_wins.items() if count < 0}


def _compute_distance(first: str, second: str) -> int:
    """Return the number of keys in which the directories of two files differ."""
    return len(_get_directory_keys(get_directory(first)) ^ _get_directory_keys(get_directory(second)))


@lru_cache(maxsize=4096)
def _get_directory_keys(directory: str) -> frozenset[str]:
    """Return what distinguishes `directory` from others: the segments of its subset, and its split."""
    split = paths.parse_directory_split(directory)
    segments = paths.ROLE_AFFIX.sub("", fold_text(paths.get_subset(directory))).split("/")
    return frozenset(filter(None, [*(segment.strip(" _.-") for segment in segments), split and f"/{split}"]))
