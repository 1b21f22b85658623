"""Ground truth and detections that several test modules share."""

import numpy as np

from pomona.data.index import ImageRecord
from pomona.evaluation.matching import Detections

BOXES = np.array([[x, 0, x + 10, 10] for x in range(0, 100, 20)], float)
IMAGES = [
    ImageRecord("a", 99, 99, "", BOXES[:3], np.array([0, 0, 1]), np.zeros(3, bool)),
    ImageRecord("b", 99, 99, "", BOXES[:0], np.zeros(0, int), np.zeros(0, bool)),
]
DETECTIONS = [
    Detections(BOXES[:3], np.array([0.9, 0.8, 0.1]), np.array([0, 1, 1])),
    Detections(BOXES[:3], np.array([0.9, 0.8, 0.7]), np.array([0, 0, 1])),
]
NO_DETECTIONS = [Detections(BOXES[:0], np.zeros(0), np.zeros(0, int))] * 2


def make_crowded_split(seed):
    """Return five images and their detections, on a coarse grid.

    The grid gives tied IoUs, chains of competing detections, and areas on the bounds of the area ranges.
    """
    rng, images, detections = np.random.default_rng(seed), [], []

    def sample_boxes(count):
        corners = 8 * rng.integers(0, 3, (count, 2))
        sizes = rng.choice([24, 32, 40, 80, 96, 104], (count, 1)) + 8 * rng.integers(0, 2, (count, 2))
        return np.hstack([corners, corners + sizes]).astype(float)

    for gt_count, detection_count in rng.integers([0, 1], [12, 25], (5, 2)):
        labels, is_crowd = rng.integers(0, 2, gt_count), rng.random(gt_count) < 0.15
        images.append(ImageRecord("", 200, 200, "", sample_boxes(gt_count), labels, is_crowd))
        scores = np.sort(rng.integers(1, 20, detection_count))[::-1] / 20
        detections.append(
            Detections(sample_boxes(detection_count), scores, rng.integers(0, 2, detection_count))
        )
    return images, detections


def encode_results(detections):
    """Return `detections`, one item for each image, as COCO results."""
    return [row for image_id, image in enumerate(detections, 1) for row in image.to_coco(image_id)]
