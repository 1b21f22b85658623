import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pomona.data.index import ImageRecord, encode_coco
from pomona.evaluation.matching import Detections, match_detections
from pomona.evaluation.scores import compute_detection_limit, compute_scores
from tests.evaluation.cases import BOXES, IMAGES, NO_DETECTIONS, encode_results
from tests.oracle import compute_coco_ap


def sample_boxes(rng, count):
    corners = rng.integers(0, 12, (count, 2))
    return np.hstack([corners, corners + rng.integers(4, 9, (count, 2))]).astype(float)


@given(st.integers(0, 10_000), st.sampled_from([4, 25, 160]))
def test_ap_matches_pycocotools(seed, max_box_count):
    """Integer coordinates and coarse scores give ties, and IoUs exactly at a threshold."""
    rng, images, detections = np.random.default_rng(seed), [], []
    for gt_count in (max_box_count, *rng.integers(0, 5, 3)):
        is_crowd = (rng.random(gt_count) < 0.15) & (np.arange(gt_count) > 0)
        boxes, labels = sample_boxes(rng, gt_count), rng.integers(0, 3, gt_count)
        images.append(ImageRecord("", 99, 99, "", boxes, labels, is_crowd))
        detection_count = rng.integers(1, 2 * gt_count + 3)
        scores = np.sort(rng.integers(1, 20, detection_count))[::-1] / 20
        boxes, labels = sample_boxes(rng, detection_count), rng.integers(0, 4, detection_count)
        detections.append(Detections(boxes, scores, labels))
    expected = compute_coco_ap(encode_coco(images, "abcd"), encode_results(detections), 400)
    actual = compute_scores(match_detections(detections, images))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("threshold", "expected"), [(None, [0.6, 2 / 3, 2 / 3, 2 / 3]), (0.7, [0.7, 1 / 2, 1 / 3, 0.4])]
)
def test_rates_use_provided_threshold_or_that_of_highest_f1(threshold, expected):
    image = ImageRecord("", 99, 99, "", BOXES[:3], np.zeros(3, int), np.zeros(3, bool))
    # The first and the third detection are true positives.
    detections = Detections(BOXES[[0, 3, 1, 3, 0]], np.array([0.9, 0.8, 0.6, 0.5, 0.4]), np.zeros(5, int))
    scores = compute_scores(match_detections([detections], [image]), threshold)
    assert [scores[name] for name in ("threshold", "precision", "recall", "f1")] == expected


def test_scores_are_zero_without_detections():
    scores = compute_scores(match_detections(NO_DETECTIONS, IMAGES))
    assert [scores[name] for name in ("map50", "map50_95", "precision", "recall", "f1")] == [0] * 5


def test_detection_limit_grows_for_dense_images():
    assert [compute_detection_limit(box_count) for box_count in (0, 200, 500)] == [300, 300, 750]
