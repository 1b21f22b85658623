from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pomona.config.compose import compose_config
from pomona.config.instantiate import build_dataset_index
from pomona.data.index import DatasetIndex, ImageRecord
from pomona.data.tiling import analyze_small_boxes, apply_tiling, compute_windows, split_into_tiles
from pomona.errors import InputError
from tests.tiny import DATASET_OVERRIDES


def make_record(width, height, boxes):
    boxes = np.array(boxes, float)
    return ImageRecord("a.png", width, height, "0", boxes, np.arange(len(boxes)), np.zeros(len(boxes), bool))


@given(st.integers(1, 900), st.integers(1, 900), st.integers(64, 400))
def test_windows_cover_image_and_contain_every_box_up_to_the_overlap(width, height, tile_size):
    windows, box_size = compute_windows(width, height, tile_size), round(tile_size / 5)
    expected_size = min(width, tile_size), min(height, tile_size)
    assert {(window.width, window.height) for window in windows} == {expected_size}
    assert windows == sorted(set(windows), key=lambda window: (window.top, window.left))
    assert (windows[0][:2], windows[-1][2:]) == ((0, 0), (width, height))
    is_contained = np.zeros((height, width), bool)  # by the top left corner of the box
    for left, top, right, bottom in windows:
        is_contained[top : bottom - box_size + 1, left : right - box_size + 1] = True
    assert is_contained[: max(0, height - box_size + 1), : max(0, width - box_size + 1)].all()


def test_tiles_clip_boxes_and_drop_thin_fragments():
    image = make_record(180, 100, [(10, 10, 30, 30), (70, 40, 110, 60), (98, 0, 138, 20)])
    left, right = split_into_tiles(image, 100)
    assert (left.window, right.window) == ((0, 0, 100, 100), (80, 0, 180, 100))
    assert (left.boxes.tolist(), left.labels.tolist()) == ([[10, 10, 30, 30], [70, 40, 100, 60]], [0, 1])
    assert (right.boxes.tolist(), right.labels.tolist()) == ([[0, 40, 30, 60], [18, 0, 58, 20]], [1, 2])
    assert split_into_tiles(image, None) == [image]


def test_box_spanning_many_tiles_is_kept_in_each():
    tiles = split_into_tiles(make_record(700, 700, [(0, 0, 700, 700)]), 64)
    assert {len(tile.boxes) for tile in tiles} == {1}


def test_tile_size_changes_digest_but_not_images():
    configs = (compose_config([*DATASET_OVERRIDES, f"dataset.tile={size}"]) for size in ("null", 64, 96))
    untiled, *tiled = map(build_dataset_index, configs)
    assert len({dataset.digest for dataset in (untiled, *tiled)}) == 3
    assert untiled.digest == untiled.compute_digest(tiled[0].images)
    assert "only when predicting" in tiled[0].notes[-1]


@pytest.mark.parametrize("tile_size", [0, 63, True, 640.5, "big"])
def test_invalid_tile_size_is_rejected(tile_size):
    with pytest.raises(InputError, match=f"dataset.tile must be null or an integer >= 64, not {tile_size!r}"):
        apply_tiling(DatasetIndex(Path(), [], []), tile_size)


def test_recommended_image_size_leaves_no_small_boxes():
    images = [make_record(64, 48, [(8, 6, 24, 30), (0, 0, 40, 3)])]
    stats = analyze_small_boxes(images, 128)
    assert (stats.count, stats.total) == (1, 2)
    assert "recipe.image_size=192" in stats.advice
    assert [analyze_small_boxes(images, size).count for size in (160, 192)] == [1, 0]


def test_recommended_tile_size_leaves_no_small_boxes():
    images = [make_record(6000, 4000, [(0, 0, 20, 20)])]
    stats = analyze_small_boxes(images, 640)
    tile_size = int(stats.advice.rpartition("dataset.tile=")[2].rstrip("."))
    assert (stats.count, analyze_small_boxes(images, 640, tile_size).count) == (1, 0)


def test_small_box_analysis_accepts_no_images():
    assert analyze_small_boxes([], 640).total == 0
