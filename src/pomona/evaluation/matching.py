"""COCO matching of detections to ground truth, and the match table from which any subset can be scored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pomona.boxes import compute_box_areas, compute_intersection_areas
from pomona.data.index import ImageRecord

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# COCO's ranges, in square pixels of the source image. Both bounds are inclusive.
AREA_RANGES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
ALL_THRESHOLDS_MASK = 2 ** len(IOU_THRESHOLDS) - 1
_THRESHOLD_BITS = (1 << np.arange(len(IOU_THRESHOLDS))).astype(np.uint16)
_UNPACKED_MASKS = (np.arange(ALL_THRESHOLDS_MASK + 1)[:, None] & _THRESHOLD_BITS).astype(bool)


class Detections(NamedTuple):
    """One image's detections, in its pixels, by descending score."""

    boxes: np.ndarray  # (n, 4)
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,)

    @classmethod
    def split_by_image(cls, rows: np.ndarray, image_count: int) -> list["Detections"]:
        """Split unordered `rows` of (x1, y1, x2, y2, score, label, image index) into `image_count` items."""
        rows = rows[np.lexsort((-rows[:, 4], rows[:, 6]))]
        chunks = np.split(rows, rows[:, 6].searchsorted(np.arange(1, image_count)))
        return [cls(chunk[:, :4], chunk[:, 4], chunk[:, 5].astype(int)) for chunk in chunks]

    def to_coco(self, image_id: int) -> list[dict[str, Any]]:
        """Return the detections as COCO results for `image_id`. A category id is the label plus 1."""
        rows = zip(self.boxes.tolist(), self.scores.tolist(), (self.labels + 1).tolist(), strict=True)
        return [
            {"image_id": image_id, "category_id": category_id, "bbox": [x, y, x2 - x, y2 - y], "score": score}
            for (x, y, x2, y2), score, category_id in rows
        ]


class Matches(NamedTuple):
    """A detection that is neither a true nor a false positive matches a crowd region, and is ignored."""

    scores: np.ndarray  # (detections,)
    labels: np.ndarray  # (detections,)
    true_positives: np.ndarray  # (detections, IoU thresholds) bool
    false_positives: np.ndarray  # (detections, IoU thresholds) bool
    gt_labels: np.ndarray  # (ground truth,), without crowd regions


class MatchTable(NamedTuple):
    """The detections of a split by descending score, and its ground truth in image order."""

    image_indices: np.ndarray  # (detections,)
    boxes: np.ndarray  # (detections, 4)
    scores: np.ndarray  # (detections,)
    labels: np.ndarray  # (detections,)
    matched_gt: np.ndarray  # (detections,) index of the box or crowd region matched at IoU 0.5, or -1
    true_positives: np.ndarray  # (area ranges, detections) bit mask over IOU_THRESHOLDS; bit 0 is 0.5
    false_positives: np.ndarray  # (area ranges, detections) likewise
    gt_image_indices: np.ndarray  # (ground truth,)
    gt_boxes: np.ndarray  # (ground truth, 4)
    gt_labels: np.ndarray  # (ground truth,)
    gt_is_counted: np.ndarray  # (area ranges, ground truth) in the area range, and not a crowd region

    def select_detections(self, threshold: float, area_index: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the true and the false positives at IoU 0.5 with a score >= `threshold`."""
        rows = area_index, slice(np.count_nonzero(self.scores >= threshold))
        return np.flatnonzero(self.true_positives[rows] & 1), np.flatnonzero(self.false_positives[rows] & 1)

    def find_false_negatives(self, threshold: float) -> np.ndarray:
        """Return the indices of the ground truth that no detection with a score >= `threshold` matches."""
        true_positives, _ = self.select_detections(threshold)
        return np.setdiff1d(np.flatnonzero(self.gt_is_counted[0]), self.matched_gt[true_positives])


class _BoxList(NamedTuple):
    """The boxes of many images, in image order."""

    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class _Matcher:
    """Matches the `detections` of all `images` in one pass."""

    def __init__(self, detections: Sequence[Detections], images: Sequence[ImageRecord]) -> None:
        self.predicted, self.gt = _concatenate_boxes(detections), _concatenate_boxes(images)
        self.scores = np.concatenate([image_detections.scores for image_detections in detections])
        self.is_crowd = np.concatenate([image.is_crowd for image in images]).astype(bool)
        rows, columns, ious = _find_overlaps(self.predicted, self.gt, self.is_crowd)
        same_class = self.predicted.labels[rows] == self.gt.labels[columns]
        self.overlaps = rows[same_class], columns[same_class], ious[same_class]

    def classify_detections(self, is_ignored: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (detections, IoU thresholds) true and false positives, and `MatchTable.matched_gt`."""
        levels, rows, columns = _assign_greedily(*self.overlaps, self.is_crowd, is_ignored)
        true_positives = np.zeros((len(self.scores), len(IOU_THRESHOLDS)), bool)
        false_positives, matched_gt = ~true_positives, np.full(len(self.scores), -1)
        true_positives[rows, levels], false_positives[rows, levels] = ~is_ignored[columns], False
        matched_gt[rows[levels == 0]] = columns[levels == 0]
        return true_positives, false_positives, matched_gt


def match_detections(detections: Sequence[Detections], images: Sequence[ImageRecord]) -> Matches:
    """Match `detections`, one item for each of `images`. The result is in image order."""
    matcher = _Matcher(detections, images)
    true_positives, false_positives, _ = matcher.classify_detections(matcher.is_crowd)
    gt_labels = matcher.gt.labels[~matcher.is_crowd]
    return Matches(matcher.scores, matcher.predicted.labels, true_positives, false_positives, gt_labels)


def build_match_table(detections: Sequence[Detections], images: Sequence[ImageRecord]) -> MatchTable:
    """Match `detections`, one item for each of `images`, in each of `AREA_RANGES`."""
    matcher = _Matcher(detections, images)
    predicted, order = matcher.predicted, np.argsort(-matcher.scores, kind="stable")
    is_counted = ~matcher.is_crowd & _mask_area_ranges(matcher.gt.boxes)
    is_true, is_false, matched_gt = zip(*map(matcher.classify_detections, ~is_counted), strict=True)
    true_masks = np.array([flags @ _THRESHOLD_BITS for flags in is_true])
    false_masks = np.array([flags @ _THRESHOLD_BITS for flags in is_false])
    return MatchTable(
        predicted.image_indices[order].astype(np.int32),
        predicted.boxes[order].astype(np.float32),
        matcher.scores[order],
        predicted.labels[order].astype(np.int32),
        matched_gt[0][order].astype(np.int32),
        true_masks.take(order, axis=1),
        (false_masks * _mask_area_ranges(predicted.boxes)).take(order, axis=1),
        *matcher.gt,
        is_counted,
    )


def unpack_threshold_bits(masks: np.ndarray) -> np.ndarray:
    """Convert the (n,) bit `masks` of a `MatchTable` to (n, IoU thresholds) booleans."""
    return _UNPACKED_MASKS.take(masks, axis=0)


def compute_confusion_matrix(table: MatchTable, threshold: float, class_count: int) -> np.ndarray:
    """Return counts at IoU 0.5 by true class (rows) and predicted class. Index `class_count` is background.

    Detections below the score `threshold` are dropped. A false positive that overlaps a false negative of
    another class counts as a confusion of the two classes.
    """
    true_positives, false_positives = table.select_detections(threshold)
    fp_rows = false_positives[np.argsort(table.image_indices[false_positives], kind="stable")]
    fn_rows = table.find_false_negatives(threshold)
    predicted = _BoxList(table.image_indices[fp_rows], table.boxes[fp_rows], table.labels[fp_rows])
    gt = _BoxList(table.gt_image_indices[fn_rows], table.gt_boxes[fn_rows], table.gt_labels[fn_rows])
    is_crowd = np.zeros(len(gt.labels), bool)
    rows, columns, ious = _find_overlaps(predicted, gt, is_crowd)
    differs = predicted.labels[rows] != gt.labels[columns]
    assignments = _assign_greedily(rows[differs], columns[differs], ious[differs], is_crowd, is_crowd)
    _, rows, columns = assignments[:, assignments[0] == 0]
    counts = np.zeros((class_count + 1, class_count + 1), int)
    np.add.at(counts, (table.labels[true_positives], table.labels[true_positives]), 1)
    np.add.at(counts, (gt.labels[columns], predicted.labels[rows]), 1)
    np.add.at(counts[:, -1], np.delete(gt.labels, columns), 1)
    np.add.at(counts[-1], np.delete(predicted.labels, rows), 1)
    return counts


def _concatenate_boxes(images: Sequence[Detections] | Sequence[ImageRecord]) -> _BoxList:
    indices = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])
    boxes = np.concatenate([image.boxes for image in images]).astype(float, copy=False)
    labels = np.concatenate([image.labels for image in images]).astype(int, copy=False)
    return _BoxList(indices, boxes, labels)


def _mask_area_ranges(boxes: np.ndarray) -> np.ndarray:
    areas = compute_box_areas(boxes)
    return np.array([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])


def _find_overlaps(
    predicted: _BoxList, gt: _BoxList, is_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `predicted` index, `gt` index and IoU of each pair in one image with IoU >= 0.5.

    Classes are ignored. For a crowd region, the denominator of the IoU is the area of the detection.
    """
    areas, image_indices = compute_box_areas(predicted.boxes), (predicted.image_indices, gt.image_indices)
    images = np.intersect1d(*image_indices)
    min_intersections = 0.99 * IOU_THRESHOLDS[0] * areas[:, None]
    bounds = (indices.searchsorted(images + step).tolist() for indices in image_indices for step in (0, 1))
    chunks = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for start, end, gt_start, gt_end in zip(*bounds, strict=True):
        overlap = compute_intersection_areas(predicted.boxes[start:end], gt.boxes[gt_start:gt_end])
        rows, columns = np.divmod(np.flatnonzero(overlap > min_intersections[start:end]), gt_end - gt_start)
        chunks.append((rows + start, columns + gt_start, overlap[rows, columns]))
    rows, columns, intersections = map(np.concatenate, zip(*chunks, strict=True))
    unions = areas[rows] + compute_box_areas(gt.boxes)[columns] - intersections
    ious = intersections / np.where(is_crowd[columns], areas[rows], unions)
    keep = ious >= IOU_THRESHOLDS[0]
    return rows[keep], columns[keep], ious[keep]


def _assign_greedily(
    rows: np.ndarray, columns: np.ndarray, ious: np.ndarray, is_crowd: np.ndarray, is_ignored: np.ndarray
) -> np.ndarray:
    """Return (3, matches): the IoU threshold index, the detection index and the ground-truth index.

    `rows`, `columns` and `ious` are from `_find_overlaps`. Each detection in turn matches the unmatched box
    of highest IoU, an ignored one only if there is no other. A tie goes to the later box. A crowd region can
    be matched repeatedly.
    """
    order = np.lexsort((-columns, -ious, is_ignored[columns], rows))
    levels, pairs = np.nonzero(IOU_THRESHOLDS[:, None] <= ious[order])
    candidates = np.stack([levels, rows[order][pairs], columns[order][pairs]])
    # Vectorized in rounds: a first choice is final once no earlier detection has that box as a candidate.
    matches = [candidates[:, :0]]
    while candidates.size:
        levels, rows, columns = candidates
        keys, positions = levels * len(is_crowd) + columns, np.arange(len(columns))
        is_first_choice = np.append(True, (rows[1:] != rows[:-1]) | (levels[1:] != levels[:-1]))
        earliest = np.full(len(IOU_THRESHOLDS) * len(is_crowd), len(columns))
        np.minimum.at(earliest, keys, positions)
        is_match = is_first_choice & (is_crowd[columns] | (earliest[keys] == positions))
        is_row_matched = is_match[is_first_choice][is_first_choice.cumsum() - 1]
        is_column_matched = is_match[earliest[keys]] & ~is_crowd[columns]
        matches.append(candidates[:, is_match])
        candidates = candidates[:, ~(is_row_matched | is_column_matched)]
    return np.hstack(matches)
