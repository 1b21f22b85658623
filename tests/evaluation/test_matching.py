import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pomona.evaluation.matching import (
    Detections,
    build_match_table,
    compute_confusion_matrix,
    match_detections,
)
from tests.evaluation.cases import DETECTIONS, IMAGES, NO_DETECTIONS, make_crowded_split


@given(st.integers(0, 10_000))
def test_joint_matching_equals_per_image_matching(seed):
    images, detections = make_crowded_split(seed)
    per_image = [match_detections([detections[index]], [image]) for index, image in enumerate(images)]
    expected = tuple(map(np.concatenate, zip(*per_image, strict=True)))
    np.testing.assert_equal(tuple(match_detections(detections, images)), expected)


def test_split_by_image_sorts_by_score_and_keeps_empty_images():
    rows = np.array([[0, 0, 1, 1, 0.2, 1, 2], [0, 0, 1, 1, 0.5, 0, 0], [0, 0, 1, 1, 0.9, 0, 2]])
    assert [image.scores.tolist() for image in Detections.split_by_image(rows, 4)] == [
        [0.5],
        [],
        [0.9, 0.2],
        [],
    ]


def test_confusion_matrix_counts_class_errors_and_background():
    matrix = compute_confusion_matrix(build_match_table(DETECTIONS, IMAGES), 0.5, 2)
    assert matrix.tolist() == [[1, 1, 0], [0, 0, 1], [2, 1, 0]]


def test_confusion_matrix_without_detections_has_only_false_negatives():
    matrix = compute_confusion_matrix(build_match_table(NO_DETECTIONS, IMAGES), 1.0, 2)
    assert matrix.tolist() == [[0, 0, 2], [0, 0, 1], [0, 0, 0]]
