import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pomona.data.tiling import compute_windows
from pomona.evaluation.matching import Detections
from pomona.evaluation.tile_merging import merge_detections, merge_tile_detections

TWO_WINDOWS = compute_windows(180, 100, 100)  # they overlap from x = 80 to 100


def make_detections(boxes, scores, labels=None):
    labels = np.zeros(len(scores), np.int64) if labels is None else np.array(labels, np.int64)
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), labels)


def simulate_perfect_detections(objects, windows, labels=None):
    """Return the visible fragment of each of `objects` in each of `windows`, however thin."""
    tiles = []
    for window in windows:
        boxes = (np.array(objects, float) - window.offset).clip(0, (window.width, window.height) * 2)
        is_visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
        detections = make_detections(boxes, [0.9] * len(boxes), labels)
        tiles.append(Detections(*(array[is_visible] for array in detections)))
    return tiles


def assert_objects_recovered(objects, windows):
    merged = merge_detections(simulate_perfect_detections(objects, windows), windows)
    assert sorted(merged.boxes.round().tolist()) == sorted(map(list, objects))
    assert merged.scores == pytest.approx(0.9)


@given(st.integers(101, 400), st.integers(60, 400), st.data())
def test_object_of_any_size_and_position_is_counted_once(width, height, data):
    (x1, x2), (y1, y2) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in (width, height)
    )
    assert_objects_recovered([(x1, y1, x2, y2)], compute_windows(width, height, 100))


@given(st.integers(4, 70), st.integers(0, 60), st.sampled_from([0, 0.2]))
def test_adjacent_and_overlapping_objects_stay_separate(side, start, overlap):
    coordinates = range(start, 300 - side, round(side * (1 - overlap)))
    objects = [(x, y, x + side, y + side) for x in coordinates for y in coordinates]
    assert_objects_recovered(objects, compute_windows(300, 300, 100))


def test_dense_tiles_keep_every_object():
    coordinates = range(0, 1100, 11)
    objects = [(x, y, x + 10, y + 10) for x in coordinates for y in coordinates]
    assert_objects_recovered(objects, compute_windows(1100, 1100, 640))


def test_coincident_boxes_of_different_classes_stay_separate():
    tiles = simulate_perfect_detections([(70, 10, 110, 40)] * 2, TWO_WINDOWS, labels=[0, 1])
    assert sorted(merge_detections(tiles, TWO_WINDOWS).labels) == [0, 1]


def test_containing_tile_determines_the_box():
    tiles = [make_detections([(88, 12, 100, 28)], [0.95]), make_detections([(6, 10, 30, 30)], [0.6])]
    assert merge_detections(tiles, TWO_WINDOWS).boxes.round(9).tolist() == [[86, 10, 110, 30]]


def test_fragments_ending_before_tile_boundaries_are_joined():
    tiles = [make_detections([(40, 20, 97, 80)], [0.9]), make_detections([(3, 22, 60, 78)], [0.8])]
    assert merge_detections(tiles, TWO_WINDOWS).boxes.tolist() == [[40, 20, 140, 80]]


def test_containing_tile_without_detection_lowers_the_score():
    contained, truncated = (84, 10, 96, 22), (90, 50, 100, 70)
    tiles = [make_detections([contained, truncated], [0.8, 0.8]), make_detections([], [])]
    merged = merge_detections(tiles, TWO_WINDOWS)
    assert merged.boxes.round(9).tolist() == [list(contained)]
    assert 0.4 < merged.scores[0] < 0.8


def test_low_score_duplicate_does_not_displace_high_score_match():
    tiles = [
        make_detections([(82, 10, 96, 24), (84, 10, 98, 26)], [0.9, 0.01]),
        make_detections([(4, 10, 18, 26)], [0.9]),
    ]
    assert (merge_detections(tiles, TWO_WINDOWS).scores > 0.1).sum() == 1


def test_result_is_sorted_and_limited_to_max_detections():
    tiles = [
        make_detections([(0, 0, 9, 9), (20, 0, 29, 9)], [0.5, 0.2]),
        make_detections([(50, 0, 59, 9)], [0.7]),
    ]
    merged = merge_detections(tiles, TWO_WINDOWS, max_detections=2)
    assert merged.scores.round(9).tolist() == [0.7, 0.5]
    assert merged.boxes[0].round(9).tolist() == [130, 0, 139, 9]


def test_single_tile_is_unchanged():
    detections = make_detections([(0, 0, 9, 9), (0, 0, 9, 9), (5, 5, 5, 5)], [0.5, 0.4, 0.3])
    np.testing.assert_equal(merge_detections([detections], compute_windows(90, 90, 100)), detections)


def test_empty_tiles_produce_no_detections():
    assert merge_detections([make_detections([], [])] * 2, TWO_WINDOWS).boxes.shape == (0, 4)


def test_network_outputs_are_mapped_to_image_pixels():
    rows = [np.empty((0, 6), np.float32), np.array([[20, 5, 30, 15, 0.5, 1]], np.float32)]
    merged = merge_tile_detections(rows, TWO_WINDOWS, size=50)
    assert [array.tolist() for array in merged] == [[[120, 10, 140, 30]], [0.5], [1]]
