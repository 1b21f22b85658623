"""The axis-aligned bounding box of each shape that labelling tools draw. Angles are clockwise radians."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pomona.data.readers.base import Box, ReadError, parse_number

_DECIMALS = 9  # removes the error of sin and cos at multiples of 90°


def convert_corner_box(x: float, y: float, width: float, height: float) -> Box:
    """Return the box of `width` × `height` whose top left corner is (`x`, `y`)."""
    return x, y, x + width, y + height


def convert_center_box(x: float, y: float, width: float, height: float) -> Box:
    """Return the box of `width` × `height` whose center is (`x`, `y`)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def bound_coordinates(coordinates: Sequence[float]) -> Box:
    """Return the box around the points whose `coordinates` are x1, y1, x2, y2, and so on."""
    if not coordinates or len(coordinates) % 2:
        raise ReadError("`points` must be pairs of numbers")
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def parse_points(points: Any) -> list[float]:
    """Return the coordinates x1, y1, x2, y2, and so on of `points`, a list of [x, y] lists."""
    if not (
        points
        and isinstance(points, list)
        and all(isinstance(point, list) and len(point) == 2 for point in points)
    ):
        raise ReadError("`points` must be pairs of numbers")
    return [parse_number(value) for point in points for value in point]


def bound_rotated_box(box: Box, angle: float, pivot: tuple[float, float] | None = None) -> Box:
    """Return the box around `box` after a rotation by `angle` about `pivot`, by default its center."""
    if not angle:
        return box
    pivot_x, pivot_y = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = [(x - pivot_x, y - pivot_y) for x in box[0::2] for y in box[1::2]]
    corners = [(pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets]
    return bound_coordinates([round(value, _DECIMALS) for corner in corners for value in corner])


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> Box:
    """Return the box around an ellipse that is rotated by `angle` about its center (`x`, `y`)."""
    cos, sin = math.cos(angle), math.sin(angle)
    half_sizes = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    half_width, half_height = (round(half_size, _DECIMALS) for half_size in half_sizes)
    return convert_center_box(x, y, 2 * half_width, 2 * half_height)


def bound_mask(mask: np.ndarray, left: float = 0, top: float = 0) -> Box:
    """Return the box around the non-zero pixels of the 2D `mask`, whose origin is (`left`, `top`)."""
    columns, rows = (np.flatnonzero(mask.any(axis)).tolist() for axis in (0, 1))
    if not rows:
        return left, top, left, top
    return left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1


def parse_degrees(value: Any) -> float:
    """Return the angle `value`, in degrees, as radians. An absent value is 0."""
    return math.radians(parse_number(value or 0))
