import errno
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from pomona.data import images
from pomona.data.cache import (
    clear_cache,
    measure_cache_usage,
    open_image_cache,
    read_cache_entry,
    write_cache_entry,
)
from pomona.data.datasets import load_directory_dataset
from pomona.data.index import DatasetIndex, ImageRecord
from pomona.data.tiling import apply_tiling, split_into_tiles
from pomona.errors import InputError
from tests.data.builders import ImageSpec, make_image, make_specs, write_file, write_yolo


@pytest.fixture(autouse=True)
def shard_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/images/64"


@pytest.fixture
def dataset(tmp_path):
    return load_directory_dataset(str(write_yolo(tmp_path / "dataset", make_specs(5))))


@pytest.fixture
def rotated_dataset(tmp_path):
    """One image of 230 × 150 pixels, stored with EXIF orientation 6."""
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(256, size=(230, 150, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)
    annotations = np.empty((0, 4)), np.empty(0, int), np.empty(0, bool)
    record = ImageRecord(path.name, 230, 150, images.compute_image_digest(path.read_bytes()), *annotations)
    return DatasetIndex(tmp_path, ["pear"], [record])


@pytest.fixture
def decode_calls(monkeypatch):
    calls, decode_image = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *args: calls.append(args) or decode_image(*args))
    return calls


def assert_matches_files(cache, dataset):
    for image in dataset.images:
        assert np.array_equal(cache[image], Image.open(dataset.root / image.name))


@pytest.mark.parametrize(
    ("size", "expected_shape"), [((1603, 403), (25, 100)), ((30, 45), (100, 67)), ((190, 2), (1, 100))]
)
def test_long_side_is_resized_to_size(tmp_path, size, expected_shape):
    specs = [ImageSpec("a.jpg", [("apple", 0, 0, 2, 2)], size), *make_specs(2)]
    dataset = load_directory_dataset(str(write_yolo(tmp_path / "dataset", specs)))
    (image,) = [image for image in dataset.images if image.name == "images/a.jpg"]
    pixels = open_image_cache(dataset, 100)[image]
    expected = Image.open(dataset.root / "images/a.jpg").resize(
        expected_shape[::-1], Image.Resampling.BILINEAR
    )
    assert pixels.shape == (*expected_shape, 3)
    assert np.abs(pixels - np.array(expected, float)).mean() < 5


def test_concurrent_writers_decode_each_image_once(dataset, decode_calls, shard_directory, monkeypatch):
    monkeypatch.setattr("pomona.data.cache.SHARD_BYTES", 20_000)
    with ThreadPoolExecutor(4) as pool:
        caches = list(pool.map(lambda _: open_image_cache(dataset, 64), range(4)))
    for cache in [*caches, open_image_cache(dataset, 64)]:
        assert_matches_files(cache, dataset)
    assert (len(decode_calls), len(list(shard_directory.iterdir()))) == (5, 3)


def test_pickled_cache_contains_no_pixels(dataset):
    cache = open_image_cache(dataset, 64)
    assert_matches_files(cache, dataset)
    assert len(pickle.dumps(cache)) < 64 * 48
    assert_matches_files(pickle.loads(pickle.dumps(cache)), dataset)


def test_edited_image_invalidates_its_cache_entry(dataset, decode_calls):
    open_image_cache(dataset, 64)
    write_file(dataset.root / "images/p1.png", make_image("new"))
    edited = load_directory_dataset(str(dataset.root))
    decode_calls.clear()
    assert_matches_files(open_image_cache(edited, 64), edited)
    assert len(decode_calls) == 1
    with pytest.raises(InputError, match=r"p1\.png: the file changed"):
        open_image_cache(dataset, 32)


def test_images_beyond_size_limit_are_decoded_directly(dataset, shard_directory, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_GB", "0.00002")
    for _ in range(2):
        cache = open_image_cache(dataset, 64)
        assert cache.uncached_count == 3
        assert_matches_files(cache, dataset)
    assert sum(path.stat().st_size for path in shard_directory.iterdir()) <= 20_000


def test_full_disk_falls_back_to_decoding_and_leaves_no_files(dataset, shard_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    write_file(dataset.root / "images/p1.png", make_image("new"))
    edited = load_directory_dataset(str(dataset.root))
    cache = open_image_cache(edited, 64)
    assert (cache.uncached_count, list(shard_directory.iterdir())) == (5, [])
    assert_matches_files(cache, edited)


def test_partial_shard_of_killed_writer_is_removed(dataset, shard_directory):
    program = (
        "import os, pickle, sys; from pomona.data.cache import open_image_cache; "
        "os.fsync = lambda _: os._exit(9); open_image_cache(pickle.load(sys.stdin.buffer), 64)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(dataset), env=environment)
    assert process.returncode == 9
    assert [path.suffix for path in shard_directory.iterdir()] == [".partial"]
    assert_matches_files(open_image_cache(dataset, 64), dataset)
    assert [path.suffix for path in shard_directory.iterdir()] == [".shard"]


@pytest.mark.parametrize("length", [0, 5, 500])
def test_truncated_cache_files_are_replaced(dataset, shard_directory, length):
    open_image_cache(dataset, 64)
    for path in [*shard_directory.iterdir(), *(shard_directory.parents[1] / "datasets").iterdir()]:
        write_file(path, path.read_bytes()[:length])
    assert load_directory_dataset(str(dataset.root)).digest == dataset.digest
    cache = open_image_cache(dataset, 64)
    assert cache.uncached_count == 0
    assert_matches_files(cache, dataset)


def test_open_caches_survive_clear_cache(dataset):
    mapped = open_image_cache(dataset, 64)
    unmapped = pickle.loads(pickle.dumps(mapped))
    assert_matches_files(mapped, dataset)
    assert list(measure_cache_usage()) == ["dataset indexes", "images at 64 px"]
    clear_cache()
    assert measure_cache_usage() == {}
    assert_matches_files(mapped, dataset)
    assert_matches_files(unmapped, dataset)


@pytest.mark.parametrize("limit_gb", ["1", "0"])
def test_tiles_are_cropped_after_exif_orientation(rotated_dataset, monkeypatch, limit_gb):
    monkeypatch.setenv("POMONA_CACHE_GB", limit_gb)
    expected = np.array(ImageOps.exif_transpose(Image.open(rotated_dataset.root / "a.png")))
    cache = open_image_cache(apply_tiling(rotated_dataset, 96), 96)
    tiles = split_into_tiles(rotated_dataset.images[0], 96)
    assert cache.uncached_count == (len(tiles) if limit_gb == "0" else 0)
    for tile in tiles:
        left, top, right, bottom = tile.window
        assert np.array_equal(cache[tile], expected[top:bottom, left:right])


def test_image_is_decoded_once_per_tile_size(rotated_dataset, decode_calls):
    for tile_size in (96, 200, 96):
        cache = open_image_cache(apply_tiling(rotated_dataset, tile_size), 64)
        for tile in split_into_tiles(rotated_dataset.images[0], tile_size):
            assert cache[tile].shape == images.compute_resized_shape(tile, 64)
    assert len(decode_calls) == 2


def test_cache_entry_is_valid_only_for_its_key_and_state():
    write_cache_entry("key", {"name": "é"}, np.arange(3), state=1)
    np.testing.assert_equal(read_cache_entry("key", state=1), ({"name": "é"}, np.arange(3)))
    assert read_cache_entry("key", state=2) is read_cache_entry("other", state=1) is None


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Three datasets, of which the cache can hold two."""
    monkeypatch.setenv("POMONA_CACHE_GB", "0.00006")
    return [load_directory_dataset(str(write_yolo(tmp_path / key, make_specs(3, key)))) for key in "abc"]


def test_least_recently_used_shard_is_evicted(datasets, shard_directory, decode_calls):
    decode_counts = []
    for index in (0, 1, 0, 2, 0, 1):
        decode_calls.clear()
        for shard in shard_directory.glob("*.shard"):  # the file system's clock may be coarse
            os.utime(shard, (0, shard.stat().st_mtime - 10))
        assert open_image_cache(datasets[index], 64).uncached_count == 0
        assert measure_cache_usage()["images at 64 px"] <= 60_000
        decode_counts.append(len(decode_calls))
    assert decode_counts == [3, 3, 0, 3, 0, 3]


def test_shards_in_use_are_not_evicted(datasets):
    caches = [open_image_cache(dataset, 64) for dataset in datasets]
    assert [cache.uncached_count for cache in caches] == [0, 0, 3]
    unmapped = pickle.loads(pickle.dumps(caches.pop(0)))
    assert open_image_cache(datasets[2], 64).uncached_count == 0
    assert_matches_files(unmapped, datasets[0])
    assert_matches_files(caches[0], datasets[1])


def test_lowered_limit_applies_when_all_images_are_cached(datasets, monkeypatch):
    for dataset in datasets[:2]:
        open_image_cache(dataset, 64)
    monkeypatch.setenv("POMONA_CACHE_GB", "0.00003")
    assert open_image_cache(datasets[0], 64).uncached_count == 0
    assert measure_cache_usage()["images at 64 px"] <= 30_000
