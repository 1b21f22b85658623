"""The problems that a dataset can have, with the severity and handling of each kind."""

from collections.abc import Iterable
from dataclasses import dataclass

from pomona.data.paths import escape_unprintable

SEVERITIES = ("error", "warning", "note")  # an error stops training

# Errors in a single file. `dataset.skip_bad` excludes the image, and makes them warnings.
SKIPPABLE_KINDS = {
    "damaged_image": ("error", "images that cannot be read"),
    "bad_file": ("error", "label files that cannot be read"),
    "bad_box": ("error", "labels that cannot be read"),
    "unknown_class": ("error", "labels whose class is not in the class list"),
    "ambiguous_image": ("error", "labels that match several images"),
    "wrong_frame": ("error", "labels for another orientation of the image"),
    "semantic_masks": ("error", "masks that do not separate their objects"),
    "mixed_formats": ("error", "images that are labelled only in another format"),
}
# Severity and title by kind. The kinds are written to check.json, so they must not be renamed.
PROBLEM_KINDS = SKIPPABLE_KINDS | {
    "class_lists": ("error", "class lists that are invalid or contradict each other"),
    "bad_tags": ("error", "errors in the tags file"),
    "no_boxes": ("error", "no usable labels"),
    "mostly_off_image": ("error", "many boxes are out of bounds"),
    "in_fractions": ("error", "boxes that are not in pixels"),
    "mostly_unlabelled": ("error", "images that may be background or not yet labelled"),
    "ambiguous_origin": ("error", "boxes whose x and y may be corners or centers"),
    "mixed_bit_depths": ("error", "images that may be dark, or have fewer bits than the others"),
    "mostly_leaked": ("error", "most of train is also in val or test"),
    "empty_split": ("warning", "splits with no boxes, which training requires"),
    "leak": ("warning", "training images whose source image is also in val or test, excluded"),
    "kept_leak": (
        "warning",
        "training images whose source image is also in val or test, kept, inflating scores",
    ),
    "possible_leak": ("warning", "training images that may share a source image with val or test, kept"),
    "fixed_background": ("warning", "images with one background, treated as independent"),
    "val_in_test": ("warning", "val images whose source image is also in test, excluded from val"),
    "kept_val_in_test": ("warning", "val images whose source image is also in test, kept, inflating scores"),
    "other_labels": ("warning", "other copies of the labels, not read"),
    "missing_image": ("warning", "labels or list entries with no image, excluded"),
    "unsupported_image": ("warning", "images in an unsupported format, excluded"),
    "in_no_split": ("warning", "images in no predefined split, excluded"),
    "unlabelled_left_out": ("warning", "images with no labels, excluded"),
    "mostly_empty": ("warning", "most images have empty labels, and are used as background"),
    "unknown_format": ("warning", "files that name unlabelled images, in a format that is not understood"),
    "other_annotators": ("warning", "images with several annotations, of which one is read"),
    "nearly_black": ("warning", "images that are nearly black at their camera's scale"),
    "no_area": ("warning", "boxes with no area, excluded"),
    "not_a_box": ("warning", "shapes that have no box, excluded"),
    "off_image": ("warning", "boxes far out of bounds, clipped or excluded"),
    "repeated_box": ("warning", "duplicate boxes, kept"),
    "extra_column": ("warning", "label files with a confidence or sixth column, which is ignored"),
    "wrong_size": ("warning", "stored image sizes that are missing or wrong"),
    "unsure_rotation": ("warning", "rotated images whose labels are assumed to be EXIF-oriented"),
    "duplicate": ("warning", "duplicate images"),
    "class_names": ("warning", "missing or inconsistent class names"),
    "rare_class": ("warning", "classes that are absent from a split"),
    "split_list": ("warning", "splits that are declared but not found"),
    "ungrouped": ("warning", "images that dataset.group does not match"),
    "tags": ("warning", "tags with no image, or images with no tags"),
    "other_runs": ("note", "output directories of another trainer, skipped"),
    "unread_file": ("note", "files that are in no label format, not read"),
    "renamed_label": ("note", "labels paired with an image of a similar name"),
    "scene_gap": ("note", "frames between the splits of one long scene, excluded"),
    "background": ("note", "images with no label file, used as background"),
    "clipped": ("note", "boxes slightly out of bounds, clipped"),
    "corners": ("note", "boxes with swapped corners, sorted"),
    "turned": ("note", "images whose EXIF orientation was also applied to the boxes"),
    "ignored_region": ("note", "crowd or difficult regions, ignored in training and scoring"),
}


@dataclass
class Problem:
    """One finding about a dataset. The field names are keys of check.json."""

    kind: str
    file: str  # relative to the dataset's root; empty if the whole dataset is affected
    message: str
    line: int | None = None
    severity: str = ""
    image: str = ""  # for a problem in a label file, the affected image

    def __post_init__(self) -> None:
        self.severity = self.severity or PROBLEM_KINDS[self.kind][0]

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else self.file
        return escape_unprintable(f"{location}: {self.message}" if location else self.message)


def group_problems(problems: Iterable[Problem]) -> list[tuple[str, list[Problem]]]:
    """Return a headline and the `problems` of each kind that occurs, the most severe kind first."""
    by_kind: dict[str, list[Problem]] = {kind: [] for kind in PROBLEM_KINDS}
    for problem in problems:
        by_kind[problem.kind].append(problem)
    groups = sorted(filter(None, by_kind.values()), key=lambda group: SEVERITIES.index(group[0].severity))
    return [(_format_headline(group), group) for group in groups]


def _format_headline(group: list[Problem]) -> str:
    title = PROBLEM_KINDS[group[0].kind][1]
    return title[0].upper() + title[1:] + (f": {len(group):,}" if group[0].file else "")
