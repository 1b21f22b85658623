import numpy as np

from pomona.evaluation.matching import Detections


def write_empty_test_results(run):
    """Write the test files of the RunSpec `run`, as a detector that finds nothing would."""
    images = run.dataset.get_split("test")
    detections = Detections.split_by_image(np.empty((0, 7)), len(images))
    run.directory.write_test_results(images, run.dataset.classes, detections)
