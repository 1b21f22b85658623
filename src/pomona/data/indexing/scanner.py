"""Reads the images and labels of a directory. This is the slow step, so its result is cached."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pomona.data import paths
from pomona.data.bit_depth import SampleRange
from pomona.data.cache import read_cache_entry, write_cache_entry
from pomona.data.diagnostics import Problem
from pomona.data.index import ImageRecord
from pomona.data.indexing import duplicates, metadata, sanitize
from pomona.data.indexing.metadata import ImageMetadata
from pomona.data.indexing.pairing import ImageFinder, select_format
from pomona.data.indexing.unknown_files import format_unknown_files, match_unknown_files
from pomona.data.indexing.white_levels import select_white_levels
from pomona.data.options import DatasetOptions
from pomona.data.readers.base import ImageLabels, TextLoader
from pomona.data.readers.discovery import LABEL_FORMATS, ReadOptions, read_label_files
from pomona.data.readers.project import read_project
from pomona.errors import InputError

_ARRAY_FIELDS = ("boxes", "labels", "is_crowd")


@dataclass(eq=False)
class ScannedImage(ImageRecord):
    """An image with the findings that grouping, splitting and `pomona check` need."""

    label_file: str = ""
    unread_label_file: str = ""  # without a label_file, a file that may contain its boxes
    has_label_error: bool = False
    corrected_box_count: int = 0
    has_exif_orientation: bool = False
    predefined_splits: list[str] = field(default_factory=list)
    duplicate_id: str = ""  # shared by duplicates
    copy_source: str = ""  # the source image, if names show that this is an augmented copy or has one
    tile_source: str = ""  # the source image, if the pixels show that this is a tile
    suspected_tile_source: str = ""  # the source image, if only the name suggests a tile


@dataclass
class RawDataset:
    """The content of a directory, before any image is excluded or assigned to a split."""

    format: str
    classes: list[str]
    box_count: int  # including unusable boxes
    images: list[ScannedImage]
    problems: list[Problem]
    orphan_files: list[str]  # the label files that have boxes but match no image


def load_raw_dataset(listing: paths.FileListing, options: DatasetOptions) -> RawDataset:
    """Read the files in `listing`, or return the cached result if none of them has changed."""
    cache_key = (str(listing.root), _get_read_options(options), options.encoding, options.bit_depth)
    if entry := read_cache_entry(cache_key, listing.stamps):
        return _deserialize_dataset(*entry)
    listing.wait_until_stable()
    dataset = _read_dataset(listing, options)
    if not any(problem.severity == "error" for problem in dataset.problems):  # an I/O error may be transient
        write_cache_entry(cache_key, *_serialize_dataset(dataset), state=listing.stamps)
    return dataset


def _get_read_options(options: DatasetOptions) -> ReadOptions:
    return ReadOptions(options.format, options.labels, options.difficult, options.class_attribute)


def _read_dataset(listing: paths.FileListing, options: DatasetOptions) -> RawDataset:
    loader = TextLoader(listing.root, options.encoding)
    project = read_project(listing, loader)
    by_format, unknown_names, mask_names = read_label_files(
        listing, loader, project, _get_read_options(options)
    )
    names = [name for name in listing.filter_by_suffix(*paths.IMAGE_SUFFIXES) if name not in mask_names]
    if not by_format or options.format not in ("auto", *by_format):
        titles = [entry.title for key, entry in LABEL_FORMATS.items() if options.format in ("auto", key)]
        message = f"{listing.root} contains {len(names):,} images and no labels ({', '.join(titles)})"
        advice = (
            format_unknown_files(unknown_names) if unknown_names else "Pass the directory that contains both."
        )
        raise InputError(f"{message}. {advice}")
    measured, image_problems, finder = _index_images(listing, names)
    format_key, pairing, problems = select_format(by_format, finder, options.format)
    if embedded := [name for name in pairing.labels if paths.get_suffix(name) == ".json"]:
        measured, image_problems, finder = _index_images(listing, sorted(names + embedded))
    box_count = sum(labels.box_count for labels in pairing.all_labels)
    classes, class_problems = sanitize.unify_classes(format_key, pairing.all_labels, project)
    label_files = {labels.file for all_labels in by_format.values() for labels in all_labels}
    list_files = [name for name in listing.filter_by_suffix(".txt") if name not in label_files]
    splits, split_problems = metadata.find_predefined_splits(list_files, loader, project, pairing, finder)

    unlabelled_names = [name for name in measured if name not in pairing.labels]
    unknown_files, unknown_problems = match_unknown_files(unknown_names, unlabelled_names, loader)
    pairing.unread_files = unknown_files | pairing.unread_files
    ranges = {name: SampleRange(info.camera, info.peak) for name, info in measured.items()}
    white_levels, depth_problems = select_white_levels(ranges, options.bit_depth)
    problems += [*unknown_problems, *depth_problems, *sanitize.validate_box_origin(pairing.labels, measured)]

    class_indices = {name: index for index, name in enumerate(classes)}
    resized = sanitize.find_resized_images(pairing.labels, measured)
    duplicate_ids = duplicates.find_components(duplicates.find_duplicate_pairs(listing.root, measured))
    copies = duplicates.find_augmented_copies(measured)
    tiles, suspected_tiles = duplicates.find_tiles(listing.root, measured)
    images = []
    for name, info in measured.items():
        image = _build_image(name, info, pairing.labels.get(name), class_indices, name in resized)
        _assign_tags_and_white_level(image, info, white_levels)
        image.unread_label_file = "" if image.label_file else pairing.unread_files.get(name, "")
        image.predefined_splits = sorted(splits.get(name, ()))
        image.duplicate_id, image.copy_source = duplicate_ids.get(name, name), copies.get(name, "")
        image.tile_source, image.suspected_tile_source = tiles.get(name, ""), suspected_tiles.get(name, "")
        images.append(image)

    problems += [*project.problems, *pairing.problems, *class_problems, *split_problems, *image_problems]
    for name in listing.filter_by_suffix(*paths.UNSUPPORTED_SUFFIXES):
        problems.append(Problem("unsupported_image", name, "save it as JPEG or PNG"))
    problems += [problem for labels in pairing.all_labels for problem in labels.problems]
    images.sort(key=lambda image: image.name)
    return RawDataset(format_key, classes, box_count, images, problems, pairing.orphan_files)


def _index_images(
    listing: paths.FileListing, names: list[str]
) -> tuple[dict[str, ImageMetadata], list[Problem], ImageFinder]:
    measured, problems = metadata.measure_images(listing, names)
    digests = {name: measured[name].digest if name in measured else name for name in names}
    return measured, problems, ImageFinder(digests)


def _build_image(
    name: str, info: ImageMetadata, labels: ImageLabels | None, classes: dict[str, int], is_resized: bool
) -> ScannedImage:
    annotations, corrected_count = sanitize.sanitize_boxes(labels, info, is_resized) if labels else ([], 0)
    image = ScannedImage(
        name,
        info.width,
        info.height,
        info.digest,
        np.array([annotation.box for annotation in annotations], np.float64).reshape(-1, 4),
        np.array([classes[annotation.class_name] for annotation in annotations], np.int64),
        np.array([annotation.is_crowd for annotation in annotations], bool),
        corrected_box_count=corrected_count,
        has_exif_orientation=info.orientation != 1,
    )
    if labels:
        image.label_file = labels.file
        image.has_label_error = labels.has_errors
        if labels.file == name:
            suffix = paths.get_suffix(paths.normalize_path(labels.image_path))
            image.embedded_in = name
            image.name = name[: -len(".json")] + (suffix if suffix in paths.IMAGE_SUFFIXES else ".jpg")
        for problem in labels.problems:
            problem.image = image.name
    return image


def _assign_tags_and_white_level(
    image: ScannedImage, info: ImageMetadata, white_levels: dict[str, int]
) -> None:
    """The thumbnail is scaled by the image's own range, but its brightness is that of the training pixels."""
    sample_range, thumbnail = SampleRange(info.camera, info.peak), info.thumbnail
    if info.camera:
        key = info.camera if info.camera in white_levels else sample_range.sample_type
        image.white_levels = {key: white_levels[key]}
        thumbnail = thumbnail * (sample_range.white_level / sample_range.select_white_level(white_levels))
    image.tags = metadata.compute_derived_tags(image, thumbnail)


def _serialize_dataset(dataset: RawDataset) -> tuple[dict[str, Any], np.ndarray]:
    """Return JSON content, and a (box count, 6) array with the _ARRAY_FIELDS of all images."""
    images = [
        (len(image.boxes), {key: value for key, value in vars(image).items() if key not in _ARRAY_FIELDS})
        for image in dataset.images
    ]
    rows = [np.column_stack([image.boxes, image.labels, image.is_crowd]) for image in dataset.images]
    content = {**vars(dataset), "images": images, "problems": [vars(problem) for problem in dataset.problems]}
    return content, np.concatenate([np.empty((0, 6)), *rows])


def _deserialize_dataset(content: dict[str, Any], rows: np.ndarray) -> RawDataset:
    boxes, labels, is_crowd = rows[:, :4].copy(), rows[:, 4].astype(np.int64), rows[:, 5].astype(bool)
    images, end = [], 0
    for box_count, fields in content["images"]:
        span = slice(end, end := end + box_count)
        images.append(ScannedImage(boxes=boxes[span], labels=labels[span], is_crowd=is_crowd[span], **fields))
    problems = [Problem(**fields) for fields in content["problems"]]
    return RawDataset(**{**content, "images": images, "problems": problems})
