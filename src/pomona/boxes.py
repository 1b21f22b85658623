"""Box geometry on NumPy arrays, and the limits of NMS. A box is (x1, y1, x2, y2) in pixels."""

from typing import Any

import numpy as np

NMS_MIN_SCORE = 0.001
NMS_MAX_CANDIDATES = 30_000


def compute_box_sizes(boxes: Any) -> Any:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`, an array or a tensor."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) `boxes`, in square pixels."""
    return compute_box_sizes(boxes).prod(-1)


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    """Clip (..., 4) `boxes` to an image of `width` × `height` pixels."""
    return boxes.clip(0, (width, height, width, height))


def compute_intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) pairwise intersection areas of the (n, 4) boxes `first` and the (m, 4) `second`."""
    width, height = (
        np.minimum.outer(first[:, axis + 2], second[:, axis + 2])
        - np.maximum.outer(first[:, axis], second[:, axis])
        for axis in (0, 1)
    )
    return width.clip(0) * height.clip(0)
