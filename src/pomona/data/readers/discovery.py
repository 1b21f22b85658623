"""The table of label formats, and the dispatch of each file to its reader."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pomona.data import paths
from pomona.data.paths import TABLE_SUFFIXES, fold_text, get_directory, get_stem, get_suffix
from pomona.data.readers import (
    coco,
    csv_boxes,
    cvat,
    label_studio,
    labelme,
    masks,
    supervisely,
    via,
    voc,
    yolo,
)
from pomona.data.readers.base import ImageLabels, ReadError, TextLoader
from pomona.data.readers.label_file import LabelFile
from pomona.data.readers.project import Project, is_class_list
from pomona.errors import InputError


class LabelFormat(NamedTuple):
    """A label format. Its `suffixes` must be in `paths.TEXT_SUFFIXES`."""

    title: str
    suffixes: tuple[str, ...]
    # Returns None for a file in another format, and raises ReadError for an unreadable one.
    read_labels: Callable[[LabelFile], list[ImageLabels] | None]
    is_multi_image: bool = False  # one file labels many images
    omits_background: bool = False  # tools write no file for an image without objects


# The keys are the values of dataset.format. Readers are tried in this order, which also breaks ties
# between formats that label equally many images.
LABEL_FORMATS = {
    "voc": LabelFormat("Pascal VOC XML", (".xml",), voc.read_labels, omits_background=True),
    "labelme": LabelFormat("LabelMe JSON", (".json",), labelme.read_labels, omits_background=True),
    "coco": LabelFormat("COCO JSON", (".json",), coco.read_labels, is_multi_image=True),
    "yolo": LabelFormat("YOLO text", (".txt",), yolo.read_labels, omits_background=True),
    "cvat": LabelFormat("CVAT XML", (".xml",), cvat.read_labels, is_multi_image=True),
    "supervisely": LabelFormat("Supervisely JSON", (".json",), supervisely.read_labels),
    "via": LabelFormat("VIA", (".json", *TABLE_SUFFIXES), via.read_labels, is_multi_image=True),
    "label_studio": LabelFormat(
        "Label Studio", (".json", *TABLE_SUFFIXES), label_studio.read_labels, is_multi_image=True
    ),
    "csv": LabelFormat("CSV box", TABLE_SUFFIXES, csv_boxes.read_labels, is_multi_image=True),
    # These are "csv" with a stated meaning for the columns x and y, so they are never detected.
    "csv_corner": LabelFormat("CSV corner box", (), csv_boxes.read_labels, is_multi_image=True),
    "csv_center": LabelFormat("CSV center box", (), csv_boxes.read_labels, is_multi_image=True),
    "masks": LabelFormat("instance mask", (), lambda _: None),  # these are images, which `_add_masks` reads
}


class ReadOptions(NamedTuple):
    """The `dataset.*` keys that affect how label files are read."""

    format: str
    labels: str | None
    difficult: str
    class_attribute: str | None


class LabelFiles(NamedTuple):
    """The result of reading every file that may contain labels."""

    by_format: dict[str, list[ImageLabels]]
    unknown_names: list[str]  # the files that no reader understood
    mask_names: set[str]  # the image files that were read as labels


def read_label_files(
    listing: paths.FileListing, loader: TextLoader, project: Project, options: ReadOptions
) -> LabelFiles:
    """Return the labels of every format present, from the files at or below dataset.labels if it is set."""
    image_names = listing.filter_by_suffix(*paths.IMAGE_SUFFIXES)
    stems = {fold_text(get_stem(name)) for name in image_names}

    def create_file(name: str) -> LabelFile:
        has_image = _get_image_stem(name) in stems
        class_list = project.find_class_list(get_directory(name))
        use_difficult = options.difficult == "use"
        return LabelFile(
            name, loader, has_image, class_list, use_difficult, options.class_attribute, options.format
        )

    suffixes = {suffix for label_format in LABEL_FORMATS.values() for suffix in label_format.suffixes}
    names = listing.filter_by_suffix(*suffixes, *paths.UNSUPPORTED_LABEL_SUFFIXES)
    aliases = masks.find_masks(image_names)
    names = [name for name in names if not (is_class_list(name) or paths.is_tags_file(name))] + [*aliases]
    names = _filter_by_path(names, listing.root, options.labels) if options.labels else names
    result = LabelFiles({key: [] for key in LABEL_FORMATS}, [], set())
    unassigned: list[tuple[str, bool, ReadError | None]] = []
    for file in (create_file(name) for name in names if name not in aliases):
        try:
            if key_and_labels := _read_label_file(file):
                result.by_format[key_and_labels[0]] += key_and_labels[1]
            else:
                unassigned.append((file.name, file.has_image, None))
        except ReadError as error:
            unassigned.append((file.name, file.has_image, error))
    _assign_unreadable_files(result, unassigned)
    if options.format in csv_boxes.CONVERTERS_BY_FORMAT:
        result.by_format[options.format] = result.by_format.pop("csv")
    _add_masks(result, [create_file(name) for name in names if name in aliases], aliases, options.format)
    return result._replace(by_format={key: labels for key, labels in result.by_format.items() if labels})


def _get_image_stem(label_name: str) -> str:
    return fold_text(paths.strip_image_suffix(get_stem(label_name)))


def _filter_by_path(names: list[str], root: Path, label_path: str) -> list[str]:
    path = root / Path(label_path.replace("\\", "/")).expanduser()
    prefix = Path(os.path.relpath(path if path.exists() else label_path, root)).as_posix()
    if not (selected := [name for name in names if prefix == "." or f"{name}/".startswith(f"{prefix}/")]):
        raise InputError(f"dataset.labels={label_path} matches no label files in {root}.")
    return selected


def _list_formats(name: str) -> list[str]:
    return [key for key, label_format in LABEL_FORMATS.items() if get_suffix(name) in label_format.suffixes]


def _read_label_file(file: LabelFile) -> tuple[str, list[ImageLabels]] | None:
    """Return the format and labels of `file`, or None if it is in none. A syntax error raises ReadError."""
    file.parse_content()
    for key in _list_formats(file.name):
        try:
            if (labels := LABEL_FORMATS[key].read_labels(file)) is not None:
                return key, labels
        except ReadError as error:
            return key, [_create_placeholder(file.name, key, error)]
    return None


def _create_placeholder(name: str, key: str, error: ReadError) -> ImageLabels:
    placeholder = ImageLabels(name, is_multi_image=LABEL_FORMATS[key].is_multi_image)
    placeholder.add_problem("bad_file", str(error), error.line)
    return placeholder


def _assign_unreadable_files(result: LabelFiles, files: list[tuple[str, bool, ReadError | None]]) -> None:
    """Make each of `files` an error of its most likely format, or an unknown file.

    An entry is a name, whether an image has its stem, and its syntax error if it has one.
    """
    label_names = {(key, labels.file) for key, entries in result.by_format.items() for labels in entries}
    file_counts = Counter((key, get_suffix(name)) for key, name in label_names)
    directories = {(key, get_directory(name)) for key, name in label_names}
    for name, has_image, error in files:
        keys, suffix = _list_formats(name), get_suffix(name)
        if error:  # reversed, so that a table defaults to CSV boxes
            key = max(
                reversed(keys) if suffix in TABLE_SUFFIXES else keys,
                key=lambda key: (file_counts[key, suffix], LABEL_FORMATS[key].is_multi_image != has_image),
            )
            result.by_format[key].append(_create_placeholder(name, key, error))
            continue
        keys = [
            key
            for key in keys
            if not LABEL_FORMATS[key].is_multi_image and (key, get_directory(name)) in directories
        ]
        if has_image and keys and suffix != ".txt":
            error = ReadError(f"the file is not {LABEL_FORMATS[keys[0]].title}, unlike the files beside it")
            result.by_format[keys[0]].append(_create_placeholder(name, keys[0], error))
        else:
            result.unknown_names.append(name)


def _add_masks(result: LabelFiles, files: list[LabelFile], aliases: dict[str, str], format_key: str) -> None:
    """Read the masks `files`, unless another format labels most of their images: decoding them is slow."""
    labelled_stems = {
        fold_text(paths.strip_image_suffix(paths.normalize_path(labels.image_path)))
        if labels.is_multi_image
        else _get_image_stem(labels.file)
        for entries in result.by_format.values()
        for labels in entries
    }
    unlabelled_count = sum(_get_image_stem(aliases[file.name]) not in labelled_stems for file in files)
    if format_key == "masks" or (format_key == "auto" and 2 * unlabelled_count > len(files)):
        result.by_format["masks"] = masks.read_masks(files, aliases)
        result.mask_names.update(aliases)
