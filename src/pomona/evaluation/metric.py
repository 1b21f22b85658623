"""Detection scores as a torchmetrics Metric."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from pomona.data.index import ImageRecord, Window
from pomona.data.tiling import split_into_tiles
from pomona.evaluation.matching import Detections, match_detections
from pomona.evaluation.scores import compute_scores
from pomona.evaluation.tile_merging import merge_tile_detections


class DetectionMetric(Metric):
    """mAP50, mAP50-95, precision, recall and F1 of one split, and the score threshold of the last three.

    An input is a tile, or an untiled image; inputs are numbered image by image. Every rank must call
    `update` at least once. An input that is repeated counts once, and an omitted one has no detections.

    Args:
        images: The split's images, with their ground truth.
        tile_size: The side of a tile in image pixels, or None.
        image_size: The side of the network's input in pixels.
        max_detections: The limit for one image after its tiles are merged.
    """

    full_state_update = False
    rows: list[Tensor]  # (n, 6): x1, y1, x2, y2, score, label
    row_counts: list[Tensor]  # (inputs, 2): input index, number of rows
    losses: list[Tensor]  # (inputs,)

    def __init__(
        self, images: Sequence[ImageRecord], tile_size: int | None, image_size: int, max_detections: int
    ) -> None:
        super().__init__()
        self.images, self.tile_size = images, tile_size
        self.image_size, self.max_detections = image_size, max_detections
        self.threshold: float | None = None  # None selects the one of highest F1
        self.image_detections: list[Detections] = []  # of the last `compute`, in image pixels
        for name in ("rows", "row_counts", "losses"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, detections: list[Tensor], input_indices: list[int], loss: float = math.nan) -> None:
        """Add one batch: (n, 6) `detections` in input pixels for each input, and optionally its `loss`."""
        row_counts = list(zip(input_indices, map(len, detections), strict=True))
        self.rows.append(torch.cat(detections).float())
        self.row_counts.append(torch.tensor(row_counts, device=self.device))
        self.losses.append(torch.full((len(input_indices),), loss, device=self.device))

    def compute(self) -> dict[str, float]:
        """Return the scores, and `loss`: the mean over inputs, which is NaN unless `update` received it."""
        input_indices, row_counts = dim_zero_cat(self.row_counts).T.tolist()
        rows = np.split(dim_zero_cat(self.rows).cpu().numpy(), np.cumsum(row_counts))
        rows_by_input = dict(zip(input_indices, rows[:-1], strict=True))
        losses = dict(zip(input_indices, dim_zero_cat(self.losses).tolist(), strict=True))

        self.image_detections, first_input = [], 0
        for image in self.images:
            tiles = split_into_tiles(image, self.tile_size)
            windows = [tile.window or Window(0, 0, tile.width, tile.height) for tile in tiles]
            tile_rows = [rows_by_input.get(first_input + i, np.empty((0, 6))) for i in range(len(tiles))]
            merged = merge_tile_detections(tile_rows, windows, self.image_size, self.max_detections)
            self.image_detections.append(merged)
            first_input += len(tiles)
        scores = compute_scores(match_detections(self.image_detections, self.images), self.threshold)
        return {"loss": math.fsum(losses.values()) / len(losses)} | scores
