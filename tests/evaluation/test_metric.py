import math

import numpy as np
import pytest
import torch

from pomona.data.index import ImageRecord
from pomona.evaluation.metric import DetectionMetric

# Each 128 px image has one box, and is scaled by a half to the 64 px input.
BOXES = np.array([[[0.0, 0, 40, 40]], [[60.0, 60, 100, 100]]])
IMAGES = [ImageRecord("", 128, 128, "", boxes, np.zeros(1, int), np.zeros(1, bool)) for boxes in BOXES]
DETECTIONS = [torch.tensor([[0, 0, 20, 20, 0.75, 0]]), torch.tensor([[30, 30, 50, 50, 0.5, 0]])]


@pytest.fixture
def metric():
    return DetectionMetric(IMAGES, tile_size=None, image_size=64, max_detections=300)


def test_repeated_and_reordered_inputs_count_once(metric):
    for index, loss in [(1, 3.0), (0, 1.0), (1, 3.0)]:
        metric.update([DETECTIONS[index]], [index], loss)
    scores = metric.compute()
    assert scores == {"loss": 2, "threshold": 0.5} | dict.fromkeys(
        ("map50", "map50_95", "precision", "recall", "f1"), 1
    )
    np.testing.assert_array_equal([detections.boxes for detections in metric.image_detections], BOXES)


@pytest.mark.parametrize("second_input", [[], [torch.empty(0, 6)]])
def test_omitted_or_empty_input_is_a_false_negative(metric, second_input):
    detections = [DETECTIONS[0], *second_input]
    metric.update(detections, list(range(len(detections))))
    scores = metric.compute()
    assert (scores["precision"], scores["recall"]) == (1, 0.5) and math.isnan(scores["loss"])


def test_fixed_threshold_replaces_the_best_one(metric):
    metric.threshold = 0.6
    metric.update(DETECTIONS, [0, 1])
    assert metric.compute()["recall"] == 0.5
