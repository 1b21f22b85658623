"""Anchors: their layout on the grid, box decoding, and fitting to a dataset.

A prior is one anchor at one grid point. Priors are ordered by point, then by anchor. A prior index may
refer to the flattened (batch, priors).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pomona.losses.base import PointGrid

ANCHORS_PER_POINT = 3
OBJECTNESS_INDEX = 4  # among a prior's logits: after the four of the box, before the classes
MIN_BOX_SIDE = 2  # in pixels; k-means ignores smaller boxes
MAX_KMEANS_ITERATIONS = 300


@dataclass(frozen=True)
class AnchorGrid:
    """The priors of one image."""

    grid: PointGrid
    anchors: Tensor  # (levels × 3, 2): widths and heights in input pixels, finest level first
    offset_ranges: tuple[float, ...]  # per level: the range of a center's offset from its point, in strides
    exponential: bool  # a size is anchor · e^t if True, else anchor · (2σ(t))²

    @property
    def level_prior_counts(self) -> list[int]:
        """The number of priors on each level, finest first."""
        return [ANCHORS_PER_POINT * rows * columns for rows, columns, _ in self.grid.levels]

    @property
    def prior_count(self) -> int:
        """The number of priors on all levels."""
        return sum(self.level_prior_counts)

    def get_level_indices(self, prior_indices: Tensor) -> Tensor:
        """Return the level (n,) of each of `prior_indices`; the finest is 0."""
        level_ends = torch.tensor(self.level_prior_counts, device=prior_indices.device).cumsum(0)
        return (prior_indices[:, None] % self.prior_count >= level_ends).sum(1)

    def get_priors(self, prior_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the points (n, 2), strides (n, 1) and anchors (n, 2) of `prior_indices`."""
        point_indices = prior_indices % self.prior_count // ANCHORS_PER_POINT
        first_anchors = self.get_level_indices(prior_indices) * ANCHORS_PER_POINT
        anchors = self.anchors[first_anchors + prior_indices % ANCHORS_PER_POINT]
        return self.grid.points[point_indices], self.grid.strides[point_indices], anchors

    def decode_boxes(self, logits: Tensor, prior_indices: Tensor) -> Tensor:
        """Return corners (..., n, 4) in float32 input pixels from the `logits` (..., n, 4+) of n priors."""
        points, strides, anchors = self.get_priors(prior_indices)
        shift, size = logits[..., :OBJECTNESS_INDEX].float().split(2, -1)
        offset_ranges = points.new_tensor(self.offset_ranges)[self.get_level_indices(prior_indices), None]
        centers = points + (shift.sigmoid() - 0.5) * offset_ranges * strides
        scale = size.clamp(max=8).exp() if self.exponential else (2 * size.sigmoid()).square()
        half_size = anchors / 2 * scale
        return torch.cat([centers - half_size, centers + half_size], -1)

    def find_center_priors(self, boxes: Tensor, anchor_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find the prior of each of `anchor_indices` (n,) in the cell of the center of `boxes` (n, 4).

        Returns:
            Prior indices (n,) within the image; index offsets (n, 2) to the same anchor in the nearer
            horizontal and the nearer vertical neighbor cell; and a mask (n, 2) of the neighbors that exist.
        """
        levels = anchor_indices // ANCHORS_PER_POINT
        rows, columns, strides = self.grid.level_tensor[levels].unbind(1)
        counts = torch.tensor(self.level_prior_counts, device=boxes.device)
        last_cells = torch.stack([columns, rows], 1) - 1
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2 / strides[:, None]
        cells = torch.minimum(centers.long().clamp(min=0), last_cells)
        steps = ANCHORS_PER_POINT * torch.stack([torch.ones_like(columns), columns], 1)
        cell_offsets = (counts.cumsum(0) - counts)[levels] + (cells * steps).sum(1)
        directions = torch.where(centers - cells < 0.5, -1, 1)
        has_neighbor = (cells + directions >= 0) & (cells + directions <= last_cells)
        return cell_offsets + anchor_indices % ANCHORS_PER_POINT, directions * steps, has_neighbor


class AnchorLogits(NamedTuple):
    """The output of an anchor-based head."""

    values: Tensor  # (batch, priors, 5 + classes): x, y, width, height, objectness, classes
    anchor_grid: AnchorGrid

    def select_logits(self, prior_indices: Tensor) -> Tensor:
        """Return the float32 logits (n, 5 + classes) of `prior_indices`."""
        return self.values.flatten(0, 1).index_select(0, prior_indices).float()

    def decode_boxes(self, prior_indices: Tensor) -> Tensor:
        """Return the predicted corners (n, 4) of `prior_indices`, in input pixels."""
        return self.anchor_grid.decode_boxes(self.select_logits(prior_indices), prior_indices)

    def compute_scores(self, prior_indices: Tensor | None = None) -> Tensor:
        """Return the class scores (n, classes) of `prior_indices`, or by default (batch, priors, classes).

        A single class scores its objectness.
        """
        logits = self.values if prior_indices is None else self.select_logits(prior_indices)
        probabilities = logits[..., OBJECTNESS_INDEX:].float().sigmoid()
        objectness, classes = probabilities[..., :1], probabilities[..., 1:]
        return objectness if classes.shape[-1] == 1 else objectness * classes


def compute_shape_iou(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return the IoU (n, m) of `sizes` (n, 2) with `anchors` (m, 2), as boxes with a common center."""
    intersection = torch.minimum(sizes[:, None], anchors).prod(2)
    return intersection / (sizes.prod(1)[:, None] + anchors.prod(1) - intersection)


def fit_anchors(sizes: Tensor, anchor_count: int, seed: int) -> Tensor | None:
    """Cluster box `sizes` (n, 2) by shape IoU with k-means (Redmon and Farhadi 2017).

    Returns:
        Anchors (anchor_count, 2) by ascending area, or None if there are fewer distinct sizes than that.
    """
    sizes = sizes[sizes.amin(1) >= MIN_BOX_SIDE].double()
    if len(sizes.unique(dim=0)) < anchor_count:
        return None
    anchors = _sample_initial_anchors(sizes, anchor_count, torch.Generator().manual_seed(seed))
    for _ in range(MAX_KMEANS_ITERATIONS):
        best_iou, clusters = compute_shape_iou(sizes, anchors).max(1)
        updated = anchors.clone()
        for cluster in range(anchor_count):
            if len(members := sizes[clusters == cluster]):
                updated[cluster] = members.median(0).values
            else:
                updated[cluster] = sizes[best_iou.argmin()]
                best_iou = torch.maximum(best_iou, compute_shape_iou(sizes, updated[cluster, None])[:, 0])
        if torch.equal(updated, anchors):
            break
        anchors = updated
    return anchors[anchors.prod(1).argsort(stable=True)].float()


def _sample_initial_anchors(sizes: Tensor, anchor_count: int, generator: torch.Generator) -> Tensor:
    """k-means++: each anchor is one of `sizes`, sampled by its squared distance from the previous anchors."""
    anchors, weights = sizes[:0], torch.ones_like(sizes[:, 0])
    for _ in range(anchor_count):
        anchors = torch.cat([anchors, sizes[torch.multinomial(weights, 1, generator=generator)]])
        weights = (1 - compute_shape_iou(sizes, anchors).amax(1)).square()
    return anchors
