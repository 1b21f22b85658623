"""COCO's AP, and precision, recall and F1 at one confidence threshold."""

import numpy as np

from pomona.evaluation.matching import Matches

RECALL_POINTS = np.linspace(0, 1, 101)


def compute_detection_limit(max_box_count: int) -> int:
    """Return how many detections to keep per image, given the `max_box_count` of any image's ground truth."""
    return max(300, max_box_count * 3 // 2)


def compute_scores(matches: Matches, threshold: float | None = None) -> dict[str, float]:
    """Return `map50` and `map50_95`, and the `precision`, `recall` and `f1` at the confidence `threshold`.

    The result includes `threshold`. None selects the one of highest F1, which is valid only on the val split.
    """
    order = np.argsort(-matches.scores, kind="stable")
    scores, labels, gt_count = matches.scores[order], matches.labels[order], len(matches.gt_labels)
    is_matched = ~np.logical_and.reduce(matches.false_positives.T.copy())[order]  # faster when contiguous
    curves = []
    for label, count in zip(*np.unique(matches.gt_labels, return_counts=True), strict=True):
        ranks, rows = np.flatnonzero(is_matched[labels == label]), order[is_matched & (labels == label)]
        flags = matches.true_positives[rows], matches.false_positives[rows]
        curves.append(compute_precision_curves(ranks, *flags, count))

    # Entry k counts the top k detections of all classes, at IoU 0.5.
    tp_counts = np.append(0, matches.true_positives[:, 0][order].cumsum())
    fp_counts = np.append(0, matches.false_positives[:, 0][order].cumsum())
    if threshold is None:
        cutoffs = np.flatnonzero(np.diff(scores, append=-1))  # a threshold cannot separate equal scores
        f1 = compute_rates(tp_counts[cutoffs + 1], fp_counts[cutoffs + 1], gt_count)["f1"]
        threshold = float(scores[cutoffs[f1.argmax()]]) if len(scores) else 1.0
    top_k = np.count_nonzero(scores >= threshold)
    values = compute_map(np.array(curves)) | compute_rates(tp_counts[top_k], fp_counts[top_k], gt_count)
    return {name: float(value) for name, value in values.items()} | {"threshold": threshold}


def compute_rates(
    tp_count: np.ndarray, fp_count: np.ndarray, gt_count: np.ndarray | int
) -> dict[str, np.ndarray]:
    """Return `precision`, `recall` and `f1` from counts of true and false positives and of ground truth."""
    precision = tp_count / np.maximum(tp_count + fp_count, 1)
    f1 = 2 * tp_count / (tp_count + fp_count + gt_count)
    return {"precision": precision, "recall": tp_count / gt_count, "f1": f1}


def compute_map(curves: np.ndarray) -> dict[str, np.ndarray]:
    """Return `map50` and `map50_95` of the (classes, IoU thresholds, recall points) `curves`."""
    return {"map50": curves[:, 0].mean(), "map50_95": curves.mean()}


def compute_precision_curves(
    ranks: np.ndarray, true_positives: np.ndarray, false_positives: np.ndarray, gt_count: int
) -> np.ndarray:
    """Return one class's interpolated precision, of shape (IoU thresholds, recall points).

    Most detections are false positives at every IoU threshold, and may be omitted.

    Args:
        ranks: (n,) the ranks of the other detections among all, by descending score.
        true_positives, false_positives: (n, IoU thresholds) booleans.
        gt_count: The number of ground-truth boxes of the class.
    """
    curves = []
    for is_true, is_false in zip(true_positives.T.copy(), false_positives.T.copy(), strict=True):
        indices = np.flatnonzero(is_true)
        tp_counts = np.arange(1, len(indices) + 1)
        ignored_counts = np.flatnonzero(~(is_true | is_false)).searchsorted(indices)
        precision = tp_counts / (ranks[indices] + 1 - ignored_counts)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        curves.append(envelope[np.searchsorted(tp_counts / gt_count, RECALL_POINTS)])
    return np.array(curves)
