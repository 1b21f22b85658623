"""The on-disk cache: decoded images in memory-mapped shards that processes share, and dataset indexes.

A shard is raw RGB pixels, then a JSON index of them, then the length of that index. It is written
atomically, so a killed process or a full disk leaves nothing that a reader could map.
The key of an image is the digest of its bytes, so an edited file is decoded again.
At the size limit, the least recently used shards that no process has mapped are evicted.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import platformdirs
from filelock import FileLock

from pomona.data import images
from pomona.data.eviction import evict_files, map_file, mark_as_used, stat_files
from pomona.data.index import DatasetIndex, ImageRecord
from pomona.data.tiling import split_into_tiles
from pomona.errors import InputError
from pomona.fileio import open_atomic
from pomona.runtime import map_in_threads

DEFAULT_LIMIT_GB = 20
MAX_INDEX_BYTES = 4 * 10**9  # of all dataset indexes together
SHARD_BYTES = 2**28
RESERVED_DISK_BYTES = 2**30  # for checkpoints and other programs
MAX_RESIDENT_FRACTION = 1 / 3  # of the device memory; training needs the rest
_FOOTER_BYTES = 8
_INDEX_ENTRY_BYTES = 80  # an upper bound, without the key, even for a shard's only image
# Files are matched by pattern, because POMONA_CACHE may name a directory that has other content.
_CACHE_PATTERNS = {
    "images at {} px": ("images/*/*.shard", "images/*/.*.partial"),
    "converted models": ("models/*.onnx", "models/*.bf16", "models/.*.partial"),
    "dataset indexes": ("datasets/*.index", "datasets/.*.partial"),
    "synthetic datasets": ("synthetic/**/*",),
}

type ShardLocations = dict[str, tuple[str, int]]  # image key -> (shard path, byte offset)


def get_cache_directory() -> Path:
    """Return `POMONA_CACHE`, or the platform's cache directory."""
    return Path(os.environ.get("POMONA_CACHE") or platformdirs.user_cache_dir("pomona")).expanduser()


def get_cache_limit() -> int:
    """Return `POMONA_CACHE_GB`, the size limit of the decoded images, in bytes."""
    text = os.environ.get("POMONA_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e9)) >= 0:
            return limit
    raise InputError(f"POMONA_CACHE_GB must be a number of gigabytes, not {text!r}.")


def measure_cache_usage() -> dict[str, int]:
    """Return the size of the cache in bytes, by category."""
    usage: Counter[str] = Counter()
    for category, path in _find_cache_files():
        with suppress(OSError):  # another process may rename or remove the file
            usage[category] += path.stat().st_size
    return dict(sorted(usage.items()))


def clear_cache() -> None:
    """Delete the cache. Active runs keep the shards they have mapped, and decode other images directly."""
    if get_cache_directory().is_dir():
        with _create_writer_lock():
            for _, path in list(_find_cache_files()):
                with suppress(OSError):  # Windows cannot delete a mapped file
                    path.unlink()
            shutil.rmtree(get_cache_directory() / "synthetic", ignore_errors=True)


def _find_cache_files() -> Iterator[tuple[str, Path]]:
    for category, patterns in _CACHE_PATTERNS.items():
        paths = chain.from_iterable(map(get_cache_directory().glob, patterns))
        yield from ((category.format(path.parent.name), path) for path in paths if path.is_file())


def _create_writer_lock() -> FileLock:
    return FileLock(get_cache_directory() / "images.lock")


class ImageCache:
    """`cache[record]` is the EXIF-oriented RGB image with a long side of `size`. It may be read-only.

    `uncached_count` images did not fit in the cache, and are decoded from `root` on every access.
    """

    def __init__(self, root: Path, size: int) -> None:
        self.root, self.size, self.uncached_count = root, size, 0
        self._locations: ShardLocations = {}
        self._memory_maps: dict[str, mmap.mmap] = {}

    def __getitem__(self, record: ImageRecord) -> np.ndarray:
        if location := self._locations.get(_format_image_key(record)):
            (shard, offset), shape = location, images.compute_resized_shape(record, self.size)
            with suppress(OSError):  # the cache has been cleared
                return np.ndarray(shape, np.uint8, self._map_shard(shard), offset)
        return read_image(self.root, record, self.size)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_memory_maps": {}}

    def map_images(self, directory: Path, records: dict[str, ImageRecord]) -> list[ImageRecord]:
        """Map the shards in `directory` that hold `records`, by image key. Return the missing records."""
        for key, location in _locate_images(directory, records).items():
            with suppress(OSError):  # the shard has just been evicted
                self._map_shard(location[0])
                self._locations[key] = location
        missing = [record for key, record in records.items() if key not in self._locations]
        self.uncached_count = len(missing)
        return missing

    def _map_shard(self, shard: str) -> mmap.mmap:
        if shard not in self._memory_maps:
            self._memory_maps[shard] = map_file(Path(shard))
        return self._memory_maps[shard]


def open_image_cache(dataset: DatasetIndex, size: int) -> ImageCache:
    """Cache the missing images or tiles of `dataset` at a long side of `size`, as far as they fit."""
    directory = get_cache_directory() / "images" / str(size)
    tiles = (tile for image in dataset.images for tile in split_into_tiles(image, dataset.tile_size))
    records = {_format_image_key(tile): tile for tile in tiles}
    image_cache = ImageCache(dataset.root, size)
    if image_cache.map_images(directory, records) or _measure_shard_bytes(directory) > get_cache_limit():
        with suppress(OSError):  # on a full or read-only disk, the run decodes directly
            directory.mkdir(parents=True, exist_ok=True)
            with _create_writer_lock():
                try:  # another process may have written some images while this one waited for the lock
                    _write_images(directory, dataset.root, image_cache.map_images(directory, records), size)
                finally:
                    image_cache.map_images(directory, records)  # before the next writer can evict them
    return image_cache


def read_image(root: Path, record: ImageRecord, size: int) -> np.ndarray:
    """Decode `record` from its file under `root` to RGB of long side `size`, bypassing the cache."""
    return _read_source_image(root, [record], size)[0]


def _read_source_image(root: Path, records: Sequence[ImageRecord], size: int) -> list[np.ndarray]:
    """`records` are one whole image, or tiles of one image."""
    path = root / (records[0].embedded_in or records[0].name)
    try:
        content = images.read_image_bytes(path)
        if images.compute_image_digest(content) != records[0].digest:
            raise images.ImageError("the file changed after the dataset was indexed; rerun the command")
        windows = [tile.window for tile in records if tile.window]
        return images.decode_resized(content, size, windows, records[0].white_levels)
    except images.ImageError as error:
        raise InputError(f"{path}: {error}.") from error


def _format_image_key(record: ImageRecord) -> str:
    return " ".join([record.digest, *map(str, [*(record.window or ()), *record.white_levels.values()])])


def _count_pixel_bytes(record: ImageRecord, size: int) -> int:
    return math.prod(images.compute_resized_shape(record, size))


def _locate_images(directory: Path, records: dict[str, ImageRecord]) -> ShardLocations:
    locations: ShardLocations = {}
    for shard in sorted(directory.glob("*.shard")):
        name = str(shard)
        locations |= {key: (name, offset) for key, offset in _read_offsets(shard).items() if key in records}
    return locations


def _read_offsets(shard: Path) -> dict[str, int]:
    """A corrupt or missing `shard` has no offsets."""
    try:
        with shard.open("rb") as stream:
            end = stream.seek(-_FOOTER_BYTES, os.SEEK_END)
            start = stream.seek(end - int.from_bytes(stream.read()))
            index = json.loads(stream.read(end - start))
        return index["offsets"] if index["format"] == 1 and index["bytes"] == start else {}
    except (OSError, ValueError):
        return {}


def _list_shards(directory: Path) -> Iterator[Path]:
    """Return the shards of every image size, given the `directory` of one."""
    return directory.parent.glob("*/*.shard")


def _measure_shard_bytes(directory: Path) -> int:
    return sum(status.st_size for status in stat_files(_list_shards(directory)).values())


def _count_stored_bytes(record: ImageRecord, size: int) -> int:
    return _count_pixel_bytes(record, size) + len(_format_image_key(record)) + _INDEX_ENTRY_BYTES


def _write_images(directory: Path, root: Path, missing: list[ImageRecord], size: int) -> None:
    for stale_file in directory.parent.glob("*/.*.partial"):  # of a killed writer; a live one holds the lock
        stale_file.unlink()
    disk_limit = _measure_shard_bytes(directory) + shutil.disk_usage(directory).free - RESERVED_DISK_BYTES
    limit = min(get_cache_limit(), disk_limit)
    required_bytes = sum(_count_stored_bytes(record, size) for record in missing)
    capacity = limit - evict_files(_list_shards(directory), limit - required_bytes)
    shards: dict[int, list[list[ImageRecord]]] = {}
    total_bytes = 0
    for tiles in (list(group) for _, group in groupby(missing, lambda record: record.digest)):
        total_bytes += sum(_count_stored_bytes(tile, size) for tile in tiles)
        if total_bytes > capacity:
            break
        shards.setdefault(total_bytes // SHARD_BYTES, []).append(tiles)
    with ThreadPoolExecutor(1) as pool:  # overlaps the fsync of one shard with the decoding of the next
        futures = [pool.submit(_write_shard(directory, root, shard, size).close) for shard in shards.values()]
    for future in futures:
        future.result()


def _write_shard(directory: Path, root: Path, groups: list[list[ImageRecord]], size: int) -> ExitStack:
    """Write `groups`, each the tiles of one image. Closing the returned stack commits the shard."""
    offsets = {}
    with ExitStack() as stack:
        stream = stack.enter_context(open_atomic(directory / f"{uuid.uuid4().hex}.shard"))
        decoded = map_in_threads(lambda tiles: _read_source_image(root, tiles, size), groups)
        for record, pixels in zip(chain.from_iterable(groups), chain.from_iterable(decoded), strict=True):
            offsets[_format_image_key(record)] = stream.tell()
            stream.write(pixels.data)
        index = json.dumps({"format": 1, "bytes": stream.tell(), "offsets": offsets}).encode()
        stream.write(index + len(index).to_bytes(_FOOTER_BYTES))
        return stack.pop_all()


def compute_resident_bytes(dataset: DatasetIndex, size: int) -> int:
    """Return the device memory that the training images of `dataset` need at a long side of `size`."""
    tiles = (split_into_tiles(image, dataset.tile_size) for image in dataset.get_split("train"))
    return sum(_count_pixel_bytes(tile, size) for tile in chain.from_iterable(tiles))


def validate_resident_bytes(resident_bytes: int, device_memory_bytes: float) -> None:
    """Raise InputError if `resident_bytes` exceeds `MAX_RESIDENT_FRACTION` of `device_memory_bytes`."""
    if resident_bytes > MAX_RESIDENT_FRACTION * device_memory_bytes:
        raise InputError(
            f"trainer.augment_on_device needs {resident_bytes / 1e9:.3g} GB for the training images, over a "
            f"third of the device's {device_memory_bytes / 1e9:.3g} GB. Unset it or lower recipe.image_size."
        )


def read_cache_entry(key: object, state: object = None) -> tuple[Any, np.ndarray] | None:
    """Return the content and array stored for `key`; None if `state` or the code of `pomona.data` differs."""
    unreadable = OSError, ValueError, KeyError, EOFError, BadZipFile
    with suppress(*unreadable), _get_entry_path(key).open("rb") as stream, np.load(stream) as entry:
        if str(entry["state"]) == _hash_value((state, _hash_data_package())):
            mark_as_used(_get_entry_path(key))
            return json.loads(entry["content"].tobytes())["content"], entry["array"]
    return None


def write_cache_entry(key: object, content: Any, array: np.ndarray, state: object = None) -> None:
    """Store the JSON-serializable `content` and `array` for `key` and `state`, ignoring I/O errors."""
    encoded = np.frombuffer(json.dumps({"format": 1, "content": content}).encode(), np.uint8)
    evict_files(_get_entry_path(key).parent.glob("*.index"), MAX_INDEX_BYTES)
    with suppress(OSError), open_atomic(_get_entry_path(key)) as stream:
        np.savez(stream, state=_hash_value((state, _hash_data_package())), content=encoded, array=array)


def _get_entry_path(key: object) -> Path:
    return get_cache_directory() / "datasets" / f"{_hash_value(key)}.index"


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


@cache
def _hash_data_package() -> str:
    return _hash_value([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
