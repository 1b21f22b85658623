"""Label assignment for the anchor-based head: the rules of YOLOv3 and v4, YOLOv5 and YOLOv7."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from pomona.boxes import compute_box_sizes
from pomona.data.batching import Targets
from pomona.errors import InputError
from pomona.losses.anchors import ANCHORS_PER_POINT, AnchorGrid, AnchorLogits, compute_shape_iou
from pomona.losses.base import rank_within_groups
from pomona.losses.iou import BoxPairs, CIoU, expand_boxes


class AnchorAssignment(NamedTuple):
    """The positive (prior, box) pairs, and the objectness target of every prior."""

    prior_indices: Tensor  # into the flattened (batch, priors)
    box_indices: Tensor  # into the targets
    objectness: Tensor  # (batch, priors), in [0, 1]
    objectness_mask: Tensor  # (batch, priors): False where the objectness is not trained


@dataclass(frozen=True)
class ShapeIoUAssigner:
    """YOLOv3 and v4: a box is assigned to the anchor of highest shape IoU, in the cell of its center."""

    extra_iou: float = 1.0  # a box is also assigned to every anchor whose shape IoU exceeds this
    ignore_iou: float = 0.5  # any other prior whose IoU with a box exceeds this is not trained as background

    def __post_init__(self) -> None:
        if not 0 < self.ignore_iou <= 1:
            raise InputError(f"assigner.ignore_iou must be above 0 and at most 1, not {self.ignore_iou}.")

    @torch.no_grad()
    def __call__(self, logits: AnchorLogits, targets: Targets) -> AnchorAssignment:
        grid = logits.anchor_grid
        shape_iou = compute_shape_iou(compute_box_sizes(targets.boxes), grid.anchors)
        is_match = (shape_iou > self.extra_iou).scatter_(1, shape_iou.argmax(1, keepdim=True), True)
        box_indices, anchor_indices = is_match.nonzero(as_tuple=True)
        prior_indices = grid.find_center_priors(targets.boxes[box_indices], anchor_indices)[0]
        prior_indices += targets.image_indices[box_indices] * grid.prior_count
        groups = prior_indices.unique(return_inverse=True)[1]
        is_best = rank_within_groups(shape_iou[box_indices, anchor_indices], groups) == 0
        prior_indices, box_indices = prior_indices[is_best], box_indices[is_best]

        objectness = targets.boxes.new_zeros(logits.values.shape[:2])
        objectness_mask = torch.ones_like(objectness, dtype=torch.bool)
        objectness_mask.view(-1)[self._find_ignored_priors(logits, targets)] = False
        objectness_mask.view(-1)[prior_indices] = True
        objectness.view(-1)[prior_indices] = 1
        return AnchorAssignment(prior_indices, box_indices, objectness, objectness_mask)

    def _find_ignored_priors(self, logits: AnchorLogits, targets: Targets) -> Tensor:
        """Tests only the priors near a box: a prediction with an IoU above 0.5 has its center in the box."""
        grid, boxes = logits.anchor_grid, targets.boxes
        max_shift = max(grid.offset_ranges) * grid.grid.levels[-1][2] / 2
        margin = compute_box_sizes(boxes) * max(0.5 / self.ignore_iou - 1, 0) + max_shift
        box_indices, point_indices, _ = grid.grid.find_points_in_boxes(expand_boxes(boxes, margin))
        offsets = targets.image_indices[box_indices] * grid.prior_count + point_indices * ANCHORS_PER_POINT
        candidates = (offsets[:, None] + torch.arange(ANCHORS_PER_POINT, device=offsets.device)).flatten()
        nearby_boxes = boxes[box_indices.repeat_interleave(ANCHORS_PER_POINT)]
        return candidates[BoxPairs(logits.decode_boxes(candidates), nearby_boxes).iou > self.ignore_iou]


@dataclass(frozen=True)
class RatioAssigner:
    """YOLOv5: a box is assigned to every anchor of a similar size, in the three nearest cells."""

    max_ratio: float = 4.0  # of a box's side to the anchor's, or the inverse; the closest anchor is exempt

    @torch.no_grad()
    def __call__(self, logits: AnchorLogits, targets: Targets) -> AnchorAssignment:
        return _build_soft_assignment(logits, targets, *self.match_priors(logits.anchor_grid, targets))

    def match_priors(self, grid: AnchorGrid, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the prior indices and box indices of the matches. A prior may match several boxes."""
        ratios = compute_box_sizes(targets.boxes)[:, None] / grid.anchors
        ratios = torch.maximum(ratios, 1 / ratios).amax(2)
        is_match = (ratios < self.max_ratio).scatter_(1, ratios.argmin(1, keepdim=True), True)
        box_indices, anchor_indices = is_match.nonzero(as_tuple=True)
        priors, offsets, has_neighbor = grid.find_center_priors(targets.boxes[box_indices], anchor_indices)
        priors += targets.image_indices[box_indices] * grid.prior_count
        match_indices, axes = has_neighbor.nonzero(as_tuple=True)
        neighbors = priors[match_indices] + offsets[match_indices, axes]
        return torch.cat([priors, neighbors]), torch.cat([box_indices, box_indices[match_indices]])


@dataclass(frozen=True)
class SimOTAAssigner:
    """YOLOv7: SimOTA (Ge et al. 2021) among the priors that `candidates` matches."""

    candidates: RatioAssigner = field(default_factory=RatioAssigner)
    top_k: int = 10  # a box is assigned as many priors as the sum of its `top_k` highest IoUs
    overlap_weight: float = 3.0  # of the IoU cost, relative to the classification cost

    @torch.no_grad()
    def __call__(self, logits: AnchorLogits, targets: Targets) -> AnchorAssignment:
        priors = self.candidates.match_priors(logits.anchor_grid, targets)[0].unique()
        predictions = logits.decode_boxes(priors), logits.compute_scores(priors)
        prior_counts, box_counts = (
            torch.bincount(image_indices, minlength=len(logits.values)).tolist()
            for image_indices in (priors // logits.anchor_grid.prior_count, targets.image_indices)
        )
        image_predictions = (values.split(prior_counts) for values in predictions)
        image_targets = (values.split(box_counts) for values in (targets.boxes, targets.labels))
        image_matches, box_offset = [], 0
        for predicted, scores, boxes, labels in zip(*image_predictions, *image_targets, strict=True):
            matches = self._match_image(predicted, scores, boxes, labels) if len(boxes) else labels
            image_matches.append(torch.where(matches < 0, matches, matches + box_offset))
            box_offset += len(boxes)
        matches = torch.cat(image_matches)
        return _build_soft_assignment(logits, targets, priors[matches >= 0], matches[matches >= 0])

    def _match_image(self, predicted: Tensor, class_scores: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return the index into `boxes` that each of one image's candidate priors is assigned, or -1."""
        iou = box_iou(boxes, predicted).nan_to_num()
        probabilities = class_scores.sqrt().clamp(1e-7, 1 - 1e-7)
        # The cross-entropy with a one-hot target is that with an all-zero target, minus the label's logit.
        class_cost = -torch.log1p(-probabilities).sum(1) - probabilities.logit().T[labels]
        cost = class_cost - self.overlap_weight * torch.log(iou + 1e-8)

        top_k = min(self.top_k, len(predicted))
        dynamic_k = iou.topk(top_k).values.sum(1, keepdim=True).floor().clamp(min=1)
        is_selected = (torch.arange(top_k, device=cost.device) < dynamic_k).float()
        matrix = torch.zeros_like(cost).scatter_(1, cost.topk(top_k, largest=False).indices, is_selected)
        box_counts = matrix.sum(0)
        return torch.where(box_counts > 1, cost.argmin(0), torch.where(box_counts == 1, matrix.argmax(0), -1))


def _build_soft_assignment(
    logits: AnchorLogits, targets: Targets, prior_indices: Tensor, box_indices: Tensor
) -> AnchorAssignment:
    """A prior's objectness target is its highest CIoU with its boxes, whichever box loss is trained."""
    image_size = logits.anchor_grid.grid.image_size
    ciou = 1 - CIoU()(logits.decode_boxes(prior_indices), targets.boxes[box_indices], image_size)
    objectness = ciou.new_zeros(logits.values.shape[:2])
    objectness.view(-1).scatter_reduce_(0, prior_indices, ciou, "amax")
    objectness_mask = torch.ones_like(objectness, dtype=torch.bool)
    return AnchorAssignment(prior_indices, box_indices, objectness, objectness_mask)
