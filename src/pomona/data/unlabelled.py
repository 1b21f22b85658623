"""Decides whether images without labels are background, excluded or an error."""

import re
from collections.abc import Iterator, Sequence

from pomona.data.diagnostics import Problem
from pomona.data.indexing.scanner import RawDataset, ScannedImage
from pomona.data.paths import fold_text, get_directory, get_stem
from pomona.data.readers.discovery import LABEL_FORMATS
from pomona.data.readers.masks import MASK_STEM_SUFFIX

MAX_BACKGROUND_FRACTION = 0.1  # of the images; more suggest that the labelling is incomplete
_MAX_DIRECTORY_FRACTION = 0.25
_MAX_ISOLATED_IMAGES = 2  # so few are accepted in a dataset or directory of any size
_BACKGROUND_NAME = re.compile(
    r"(^|/)(backgrounds?|negatives?|empty|no[ _-]?fruits?|背景|负样本)[/\d _.-]", re.IGNORECASE
)
_ADVICE = "If they show no fruit, set dataset.unlabelled=background; dataset.unlabelled={} excludes them"


def exclude_unlabelled(raw: RawDataset, policy: str) -> tuple[list[ScannedImage], list[Problem]]:
    """Return the labelled and background images. `policy` is dataset.unlabelled.

    A labelled image without a predefined split inherits that of an unlabelled duplicate.
    """
    labelled = [image for image in raw.images if image.label_file]
    by_duplicate_id = {image.duplicate_id: image for image in labelled if len(image.boxes)}
    by_stem = {fold_text(get_stem(image.name)): image for image in labelled}
    directories = {get_directory(image.name) for image in labelled}
    label_format, hint = LABEL_FORMATS[raw.format], "dataset.unlabelled=background uses it"
    empty = [image for image in labelled if policy == "skip_empty" and not len(image.boxes)]
    reasons = dict.fromkeys(empty, "dataset.unlabelled=skip_empty")
    for image in (image for image in raw.images if not image.label_file):
        directory, stem = get_directory(image.name), fold_text(get_stem(image.name))
        source_stem = MASK_STEM_SUFFIX.sub("", stem)
        if match := by_duplicate_id.get(image.duplicate_id):
            match.predefined_splits = match.predefined_splits or image.predefined_splits
            reasons[image] = f"it is a copy of {match.name}, which has labels"
        elif policy == "background":
            continue
        elif policy != "auto":
            reasons[image] = f"dataset.unlabelled={policy}"
        elif image.unread_label_file:
            reasons[image] = f"{image.unread_label_file} may contain its boxes, but is not read for it"
        elif not label_format.omits_background:
            reasons[image] = f"no {label_format.title} file covers it; {hint}"
        elif (directory not in directories or source_stem != stem) and (match := by_stem.get(source_stem)):
            reasons[image] = f"it may be a mask or preview of {match.name}; {hint}"
        elif raw.orphan_files and not _is_named_background(image):
            orphans = f"{len(raw.orphan_files):,} label files match no image, such as {raw.orphan_files[0]}"
            reasons[image] = f"{orphans}: if one labels this image, give both the same stem; otherwise {hint}"
    problems = [Problem("unlabelled_left_out", image.name, reason) for image, reason in reasons.items()]
    return [image for image in raw.images if image not in reasons], problems


def report_background(images: Sequence[ScannedImage], policy: str) -> Iterator[Problem]:
    """Yield the background `images`, and an error if there are too many to assume that they show no fruit."""
    yield from (
        Problem("background", image.name, "it has no label file") for image in images if not image.label_file
    )
    if policy == "background":
        return
    images = [image for image in images if len(image.boxes) or not _is_named_background(image)]
    empty = [image for image in images if image.label_file and not len(image.boxes)]
    if 2 * len(empty) > len(images):
        message = (
            f"the labels of {len(empty):,} of {len(images):,} images are empty, such as {empty[0].label_file}"
        )
        yield Problem("mostly_empty", "", f"{message}. {_ADVICE.format('skip_empty')}")
    if message := _describe_missing_labels(images):
        yield Problem("mostly_unlabelled", "", f"{message}. {_ADVICE.format('skip')}")


def _describe_missing_labels(images: Sequence[ScannedImage]) -> str:
    """Return a sentence on the first set of `images` that has too many without a label file, else ""."""
    subsets: dict[tuple[str, float], list[ScannedImage]] = {("images", MAX_BACKGROUND_FRACTION): list(images)}
    for image in images:
        subsets.setdefault(
            (f"images in {get_directory(image.name) or '.'}", _MAX_DIRECTORY_FRACTION), []
        ).append(image)
        subsets.setdefault((f"{image.split} images", 1), []).append(image)
    for (title, max_fraction), subset in subsets.items():
        names = [image.name for image in subset if not image.label_file]
        is_whole_split = max_fraction == 1 and len(names) == len(subset)
        if is_whole_split or len(names) > max(_MAX_ISOLATED_IMAGES, max_fraction * len(subset)):
            return f"{len(names):,} of {len(subset):,} {title} have no label file, such as {names[0]}"
    return ""


def _is_named_background(image: ScannedImage) -> bool:
    return bool(_BACKGROUND_NAME.search(image.name))
