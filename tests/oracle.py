"""Reference AP from pycocotools, read from its arrays, because its summary is fixed at 100 detections."""

import copy

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def compute_coco_precision(truth, predictions, max_detections=300, image_ids=None):
    """Return the precision by IoU threshold, recall point, class and area range; -1 where undefined."""
    annotations = COCO()
    annotations.dataset = copy.deepcopy(truth)
    annotations.createIndex()
    evaluation = COCOeval(annotations, annotations.loadRes(copy.deepcopy(predictions)), "bbox")
    evaluation.params.maxDets = [1, 10, max_detections]
    evaluation.params.imgIds = image_ids or evaluation.params.imgIds
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., -1]


def summarize_precision(precision):
    """Return `map50` and `map50_95` of `precision`, whose first axis is the IoU threshold."""
    return {"map50": precision[0][precision[0] > -1].mean(), "map50_95": precision[precision > -1].mean()}


def compute_coco_ap(truth, predictions, max_detections=300):
    """Return `map50` and `map50_95` of the COCO results `predictions` on the COCO document `truth`."""
    return summarize_precision(compute_coco_precision(truth, predictions, max_detections)[..., 0])
