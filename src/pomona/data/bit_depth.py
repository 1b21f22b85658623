"""Converts images of more than 8 bits per sample to 8 bits.

A file rarely states how many of its 16 bits the sensor fills, or the range of its floats. The *white level*,
the sample value that becomes 255, is therefore inferred, and shared by all images of one camera.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

MIN_CAMERA_IMAGES = 3  # fewer images of one size are crops, and do not identify another camera
_MIN_FILLED_FRACTION = 0.75
_INTEGER_LEVELS = tuple(2**bits - 1 for bits in range(8, 66, 2))
_FLOAT_LEVELS = (1, 4, 16, 64, *_INTEGER_LEVELS)
_FLOAT_HEADROOM = 1.25  # calibration and interpolation overshoot the nominal range
_NO_DATA_VALUE = 2**16 - 1
_MAX_SAMPLED_SIDE = 512

type WhiteLevels = Mapping[str, int]  # by camera


class SampleRange(NamedTuple):
    """The range of an image's samples. An 8-bit image has no `camera`."""

    camera: str = ""  # the sample type and the image size, such as `integer 1920x1080`
    peak: float = 0

    @property
    def sample_type(self) -> str:
        """`integer` or `float`."""
        return self.camera.partition(" ")[0]

    @property
    def white_level(self) -> int:
        """The lowest standard white level that holds `peak`."""
        if self.sample_type == "float":
            levels = (level for level in _FLOAT_LEVELS if self.peak <= _FLOAT_HEADROOM * level)
            return next(levels, _FLOAT_LEVELS[-1])
        return next(level for level in _INTEGER_LEVELS if self.peak <= level)

    def select_white_level(self, white_levels: WhiteLevels) -> int:
        """Return the level of `camera` in `white_levels`, else the highest of its sample type.

        The result is at least `white_level`, so that an image is never clipped as a whole.
        """
        same_type = [level for camera, level in white_levels.items() if camera.startswith(self.sample_type)]
        return max(self.white_level, white_levels.get(self.camera) or max(same_type, default=0))


def measure_sample_range(pixels: np.ndarray) -> SampleRange:
    """Return the range of the (height, width, channels) `pixels`, ignoring outliers and no-data values."""
    size = "{}x{}".format(*sorted(pixels.shape[:2], reverse=True))
    if pixels.dtype.kind != "f":
        return SampleRange(f"integer {size}", float(pixels.max(initial=0, where=pixels != _NO_DATA_VALUE)))
    step = 1 + max(pixels.shape[:2]) // _MAX_SAMPLED_SIDE
    samples = np.nan_to_num(pixels[::step, ::step].astype(np.float64), posinf=0, neginf=0)
    return SampleRange(f"float {size}", float(np.quantile(samples, 0.999)))


def convert_to_uint8(pixels: np.ndarray, white_level: int) -> np.ndarray:
    """Map `pixels` linearly from 0..`white_level` to 0..255. NaN and negative samples become 0."""
    if pixels.dtype.kind != "f":
        return (pixels >> (white_level.bit_length() - 8)).clip(0, 255).astype(np.uint8)
    clipped = np.nan_to_num(pixels.astype(np.float32)).clip(0, white_level)
    return (clipped * (255 / white_level)).round().astype(np.uint8)


def infer_white_levels(ranges: Iterable[SampleRange]) -> dict[str, int]:
    """Return the highest white level of each sample type in `ranges`, and that of each distinct camera.

    A size is a distinct camera only if its images fill their range. Otherwise they may be dark crops.
    """
    groups: dict[str, list[SampleRange]] = defaultdict(list)
    for sample_range in ranges:
        for key in (sample_range.camera, sample_range.sample_type) if sample_range.camera else ():
            groups[key].append(sample_range)
    levels = {}
    for key, group in sorted(groups.items()):
        brightest = max(group, key=lambda sample_range: sample_range.peak)
        fills_range = brightest.peak >= _MIN_FILLED_FRACTION * brightest.white_level
        if key == brightest.sample_type or (fills_range and len(group) >= MIN_CAMERA_IMAGES):
            levels[key] = brightest.white_level
    return levels
