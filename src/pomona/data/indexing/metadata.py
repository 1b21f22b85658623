"""Per-image properties: measurements of the file, tags derived from the data, and predefined splits."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pomona.boxes import compute_box_areas, compute_intersection_areas
from pomona.data import paths
from pomona.data.cache import read_cache_entry, write_cache_entry
from pomona.data.diagnostics import Problem
from pomona.data.images import ImageError, compute_image_digest, decode_image, read_image_bytes
from pomona.data.index import ImageRecord
from pomona.data.indexing.feature_cache import read_capture_time, read_features, write_features
from pomona.data.indexing.features import DECODE_SIZE, ImageFeatures, compute_features
from pomona.data.indexing.pairing import ImageFinder, Pairing
from pomona.data.paths import fold_text, get_directory, parse_directory_split
from pomona.data.readers.base import ReadError, TextLoader
from pomona.data.readers.project import Project
from pomona.errors import InputError
from pomona.runtime import map_in_threads, retain_freed_memory

THUMBNAIL_SIZE = 16
# The bins of each derived tag, with their inclusive upper bounds.
DERIVED_TAGS: dict[str, Mapping[str, float]] = {
    "count": {"0": 0, "1": 1, "2-10": 10, "11-30": 30, "31+": np.inf},
    "brightness": {"dark": 85, "medium": 150, "bright": 255},  # mean luma
    "overlap": {"none": 0, "some": 0.5, "heavy": 1},  # the fraction of boxes that overlap another
}
_BGR_TO_LUMA = np.array([0.114, 0.587, 0.299])
_BOX_CHUNK_SIZE = 128
_MIN_OVERLAP = 0.1  # as a fraction of the smaller box's area


class ImageMetadata(NamedTuple):
    """The measured properties of an image file. The size is in EXIF-oriented pixels."""

    digest: str
    width: int
    height: int
    orientation: int
    camera: str  # with `peak`, the image's SampleRange
    peak: float
    thumbnail: np.ndarray  # (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) BGR


def measure_images(
    listing: paths.FileListing, names: list[str]
) -> tuple[dict[str, ImageMetadata], list[Problem]]:
    """Return the metadata of the readable images in `names`, and a problem for each of the others.

    Metadata is cached until the file's stamp changes. Local features are cached from the same decode.
    """
    cache_key = ("metadata", str(listing.root))
    rows, thumbnails = read_cache_entry(cache_key) or ([], [])
    metadata = {
        name: ImageMetadata._make([*values, thumbnail])
        for (name, stamp, *values), thumbnail in zip(rows, thumbnails, strict=True)
        if listing.stamps.get(name) == stamp
    }
    uncached, problems = [name for name in names if name not in metadata], []
    retain_freed_memory()  # page faults would take a third of the time
    results = map_in_threads(lambda name: _measure_image(listing.root / name), uncached)
    features: dict[str, ImageFeatures] = {}
    for name, result in zip(uncached, results, strict=True):
        if isinstance(result, str):
            problems.append(Problem("damaged_image", name, result))
        else:
            metadata[name], features[result[0].digest] = result
    if features:
        features |= read_features(listing.root)
        digests = features.keys() & {image.digest for image in metadata.values()}
        write_features(listing.root, {digest: features[digest] for digest in digests})
        rows = [(name, listing.stamps[name], *image[:-1]) for name, image in metadata.items()]
        write_cache_entry(cache_key, rows, np.array([image.thumbnail for image in metadata.values()]))
    return {name: metadata[name] for name in names if name in metadata}, problems


def resize_to_square(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize `pixels` to `size` × `size`, ignoring the aspect ratio."""
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA)


def _measure_image(path: Path) -> tuple[ImageMetadata, ImageFeatures] | str:
    """Return the image's metadata and features, or the reason why it cannot be read."""
    try:
        content = read_image_bytes(path)
        image = decode_image(content, DECODE_SIZE)
    except ImageError as error:
        return str(error)
    digest, thumbnail = compute_image_digest(content), resize_to_square(image.pixels, THUMBNAIL_SIZE)
    metadata = ImageMetadata(
        digest, image.width, image.height, image.orientation, *image.sample_range, thumbnail
    )
    return metadata, compute_features(image.pixels, read_capture_time(content))


def compute_derived_tags(image: ImageRecord, thumbnail: np.ndarray) -> dict[str, str]:
    """Return the `folder` tag and the DERIVED_TAGS of `image`, whose `thumbnail` is (..., 3) BGR."""
    boxes = image.boxes[~image.is_crowd]
    values = {
        "count": len(boxes),
        "brightness": round(float((thumbnail @ _BGR_TO_LUMA).mean())),
        "overlap": _count_overlapping_boxes(boxes) / max(1, len(boxes)),
    }
    tags = {"folder": paths.get_subset(get_directory(image.name)) or "."}
    for tag, bins in DERIVED_TAGS.items():
        tags[tag] = next(name for name, upper_bound in bins.items() if values[tag] <= upper_bound)
    return tags


def _count_overlapping_boxes(boxes: np.ndarray) -> int:
    """Compares each chunk of nearby boxes only with the boxes that reach it, so the time is about linear."""
    if len(boxes) <= _BOX_CHUNK_SIZE:
        return int(_find_overlapping_boxes(boxes, boxes).sum())
    strip_size = _BOX_CHUNK_SIZE * math.isqrt(len(boxes) // _BOX_CHUNK_SIZE)
    boxes = boxes[np.argsort(boxes[:, 0])]
    boxes, count = boxes[np.lexsort((boxes[:, 1], np.arange(len(boxes)) // strip_size))], 0
    x1, y1, x2, y2 = boxes.T.copy()
    for chunk in np.split(boxes, range(_BOX_CHUNK_SIZE, len(boxes), _BOX_CHUNK_SIZE)):
        isolated = chunk[~_find_overlapping_boxes(chunk, chunk)]  # few, where the boxes are crowded
        start, end = isolated[:, :2].min(axis=0, initial=np.inf), isolated[:, 2:].max(axis=0, initial=0)
        nearby = boxes[(x1 < end[0]) & (y1 < end[1]) & (x2 > start[0]) & (y2 > start[1])]
        count += len(chunk) - int((~_find_overlapping_boxes(isolated, nearby)).sum())
    return count


def _find_overlapping_boxes(boxes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return which `boxes` overlap one of the `candidates`, apart from themselves, which must be included."""
    thresholds = _MIN_OVERLAP * np.minimum(compute_box_areas(boxes)[:, None], compute_box_areas(candidates))
    return (compute_intersection_areas(boxes, candidates) > thresholds).sum(axis=1) > 1


def find_predefined_splits(
    list_files: list[str], loader: TextLoader, project: Project, pairing: Pairing, finder: ImageFinder
) -> tuple[dict[str, set[str]], list[Problem]]:
    """Return the splits that the dataset defines for each image; overlapping lists give it several.

    The sources are label files, `data.yaml`, the text files in `list_files` and directory names, in that
    order. The first source that names a split defines it, and an image that has a split is not moved.
    """
    problems: list[Problem] = []
    splits_by_image: dict[str, set[str]] = defaultdict(set)
    defined_splits: set[str] = set()

    def read_list_file(name: str, split: str) -> Iterator[tuple[str, str]]:
        try:
            lines = loader.read_lines(name)
        except ReadError as error:
            raise InputError(f"{loader.root / name}: {error}.") from error
        directory = re.sub(r"(?i)/?imagesets.*", "", get_directory(name))
        for line, text in lines:
            entry = text.strip('",; \t')
            matches = finder.find_images(entry, directory, split)
            # In some lists, boxes follow the path.
            if not (matches := matches or finder.find_images(re.split(r"\s", entry)[0], directory, split)):
                problems.append(Problem("missing_image", name, f"no image is named {entry!r:.200}", line))
            yield from ((image, split) for image in matches)

    def read_yaml_splits() -> Iterator[tuple[str, str]]:
        for file, split, path in project.split_paths:
            is_list = paths.get_suffix(path.strip()) == ".txt"
            names = list_files if is_list else list(finder.digests)
            if not (matches := _resolve_path(path, get_directory(file), names)):
                problems.append(Problem("split_list", file, f"{split} is {path!r}, which was not found"))
            for name in matches:
                yield from read_list_file(name, split) if is_list else [(name, split)]

    def read_list_splits() -> Iterator[tuple[str, str]]:
        lists = {
            name: split
            for name, split in _find_split_lists(list_files).items()
            if split not in defined_splits
        }
        voc_lists = [name for name in lists if get_directory(name).lower().endswith("imagesets/main")]
        for name in voc_lists or lists:
            yield from read_list_file(name, lists[name])

    label_splits = ((image, split) for image, splits in pairing.splits.items() for split in splits)
    directory_splits = _find_directory_splits(pairing, finder)
    for source in (label_splits, read_yaml_splits(), read_list_splits(), directory_splits):
        assignments = [
            (image, split)
            for image, split in source
            if split not in defined_splits and not splits_by_image[image] - {"trainval"}
        ]
        for image, split in assignments:
            splits_by_image[image].add(split)
            defined_splits.add(split)
    return {
        name: splits - {"trainval"} or {"train"} for name, splits in splits_by_image.items() if splits
    }, problems


def _find_split_lists(names: list[str]) -> dict[str, str]:
    """`train_list.txt` defines a split only beside another such list, and if there is no `train.txt`."""
    strict_lists, lenient_lists = (
        {name: split for name in names if (split := paths.parse_split_name(paths.get_stem(name), lenient))}
        for lenient in (False, True)
    )
    return strict_lists or (lenient_lists if set(lenient_lists.values()) > {"train"} else {})


def _resolve_path(path: str, directory: str, names: list[str]) -> list[str]:
    """Return the `names` below the longest existing tail of `path`, which may come from another machine."""
    segments = fold_text(paths.normalize_path(path)).split("/")
    keys = {name: f"/{fold_text(name)}/" for name in names}
    for start in range(len(segments)):
        tail = "/".join(segments[start:])
        # `train/images` must not resolve to a plain `images`.
        keeps_split = parse_directory_split(tail, True) or not parse_directory_split("/".join(segments[-2:]))
        for parent in (fold_text(directory), ""):
            prefix = "/".join(["", *filter(None, [parent, tail]), ""])
            if matches := [name for name, key in keys.items() if key.startswith(prefix)]:
                return matches if start == 0 or keeps_split else []
        if tail and (matches := [name for name, key in keys.items() if f"/{tail}/" in key]):
            return matches if keeps_split else []
    return []


def _find_directory_splits(pairing: Pairing, finder: ImageFinder) -> Iterator[tuple[str, str]]:
    """`pear_train` defines a split only beside another such directory; a lone `field test` does not."""
    lenient = {parse_directory_split(get_directory(name), True) for name in finder.digests} - {""} > {"train"}
    for name in finder.digests:
        label_file = pairing.labels[name].file if name in pairing.labels else ""
        split = parse_directory_split(get_directory(name), lenient)
        if split := split or parse_directory_split(get_directory(label_file), lenient):
            yield name, split
