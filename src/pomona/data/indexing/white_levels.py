"""Selects the white level of each 10- to 16-bit or float image in a dataset."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from pomona.data.bit_depth import SampleRange, infer_white_levels
from pomona.data.diagnostics import Problem

_NEARLY_BLACK_RATIO = 16  # of the white level to an image's peak
_MIN_SATURATION = 0.98  # of an image's peak to its own white level
_MIN_SATURATED_IMAGES = 3


def select_white_levels(
    ranges: Mapping[str, SampleRange], bit_depth: int | str
) -> tuple[dict[str, int], list[Problem]]:
    """Return the white level of each camera in `ranges`, by image name. `bit_depth` is dataset.bit_depth."""
    ranges = {name: sample_range for name, sample_range in ranges.items() if sample_range.camera}
    if bit_depth == "auto":
        levels = infer_white_levels(ranges.values())
        return levels, list(_find_dark_images(ranges, levels))
    level = 2**bit_depth - 1 if isinstance(bit_depth, int) else 1
    return {sample_range.sample_type: level for sample_range in ranges.values()}, []


def _find_dark_images(ranges: Mapping[str, SampleRange], levels: Mapping[str, int]) -> Iterator[Problem]:
    """Dark frames have arbitrary peaks, but the frames of a camera with fewer bits saturate at one value."""
    advice = "dataset.bit_depth=per_image scales each image by its own range"
    groups: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for name, sample_range in ranges.items():
        if _NEARLY_BLACK_RATIO * sample_range.peak <= (level := sample_range.select_white_level(levels)):
            groups[sample_range.white_level, level][name] = sample_range.peak
    for (lower_level, level), peaks in groups.items():
        saturated = [name for name, peak in peaks.items() if peak >= _MIN_SATURATION * lower_level]
        if lower_level != 255 and len(saturated) >= max(_MIN_SATURATED_IMAGES, len(peaks) / 2):
            message = f"{len(saturated):,} images saturate at {lower_level:,}, but others reach {level:,}"
            choices = f"if they are dark frames, set dataset.bit_depth={level.bit_length()}; {advice}"
            yield Problem("mixed_bit_depths", saturated[0], f"{message}: {choices}")
            continue
        for name, peak in peaks.items():
            yield Problem("nearly_black", name, f"its samples reach {peak:g} of {level:,}; {advice}")
