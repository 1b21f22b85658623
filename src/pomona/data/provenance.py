"""Records the images that a run has seen, and recognizes them and their scenes in any other dataset."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from pomona.data.cache import read_cache_entry, write_cache_entry
from pomona.data.index import DatasetIndex, ImageRecord
from pomona.data.indexing.feature_cache import load_features
from pomona.data.indexing.features import ImageFeatures, pack_features, unpack_features
from pomona.data.indexing.matching import measure_overlap
from pomona.data.indexing.overlaps import search_overlaps
from pomona.data.paths import get_file_name
from pomona.errors import InputError
from pomona.fileio import open_atomic

type SourceRecord = Mapping[str, ImageFeatures]  # by digest


def create_source_record(root: Path, images: Sequence[ImageRecord]) -> SourceRecord:
    """Return what identifies the `images` in `root`: for one with a fixed background, only its digest."""
    features = load_features(root, images)
    for digest in {image.digest for image in images if image.has_fixed_background}:
        features[digest] = features[digest]._replace(keypoints=features[digest].keypoints[:0])
    return {digest: features[digest] for digest in sorted({image.digest for image in images})}


def write_source_record(path: Path, dataset: DatasetIndex, inherited: Sequence[Path] = ()) -> None:
    """Write to `path` the record of the train and val images of `dataset`, and the `inherited` records."""
    seen_images = [image for image in dataset.images if image.split != "test"]
    record = dict(create_source_record(dataset.root, seen_images))
    for inherited_path in inherited:
        record |= read_source_record(inherited_path)
    with open_atomic(path) as stream:
        digests, features = np.array(list(record), "S"), pack_features(list(record.values()))
        np.savez(stream, format=1, digests=digests, features=features)


def read_source_record(path: Path) -> SourceRecord:
    """Return the record that `write_source_record` wrote to `path`."""
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            digests = arrays["digests"].astype(str).tolist()
            return dict(zip(digests, unpack_features(arrays["features"]), strict=True))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is truncated or corrupt: copy the run again, or repeat it.") from error


def find_seen_images(path: Path, dataset: DatasetIndex, images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the `images` of `dataset` that share a source image or scene with the record in `path`."""
    return match_source_record(read_source_record(path), dataset.root, images)


def match_source_record(record: SourceRecord, root: Path, images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the `images` in `root` that are in `record` or overlap an image in it, and their groups."""
    remaining = [image for image in images if image.digest not in record]
    cache_key = ("seen", str(root))
    state = (
        sorted((digest, len(features.keypoints)) for digest, features in record.items()),
        sorted((image.digest, image.has_fixed_background) for image in remaining),
    )
    if entry := read_cache_entry(cache_key, state):
        matches = entry[0]
    else:
        queries = create_source_record(root, remaining)
        matches = search_overlaps(
            queries, record, lambda query, reference: measure_overlap(queries[query], record[reference])
        )
        write_cache_entry(cache_key, matches, np.empty(0), state)
    seen = {image for image in images if image.digest in record or image.digest in matches}
    group_ids = {image.group_id for image in seen if image.group_id}
    return [image for image in images if image in seen or image.group_id in group_ids]


def locate_stored_images[Record: ImageRecord](
    stored: Sequence[ImageRecord], images: Sequence[Record]
) -> list[Record]:
    """Return the `images` that the `stored` records of a truth.json describe, in the order of `stored`.

    Such a record has no digest. It matches by the first of its path, boxes and file name that is unique.
    """

    def list_keys(image: ImageRecord) -> list[object]:
        size, boxes = (image.width, image.height), repr(sorted(image.boxes.round(1).tolist()))
        file_name = get_file_name(image.name)
        keys = [(image.name, boxes), (file_name, boxes), (boxes,), image.name, file_name]
        return [(size, key) for key in keys if len(image.boxes) or key != (boxes,)]

    by_key: dict[object, list[Record]] = defaultdict(list)
    for image in images:
        for key in dict.fromkeys(list_keys(image)):
            by_key[key].append(image)
    unique = {key: group[0] for key, group in by_key.items() if len({image.digest for image in group}) == 1}
    matches = (next((unique[key] for key in list_keys(record) if key in unique), None) for record in stored)
    return [image for image in matches if image]
