"""The inputs of prediction: image files, directories, videos and in-memory images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image, ImageOps

from pomona.data.bit_depth import SampleRange, WhiteLevels, infer_white_levels
from pomona.data.images import (
    FULL_SIZE,
    DecodedImage,
    ImageError,
    convert_to_bgr8,
    decode_image,
    read_header,
    read_image_bytes,
)
from pomona.data.paths import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, get_suffix, list_files
from pomona.errors import InputError

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts"}
HIGH_DEPTH_SUFFIXES = {".png", ".tif", ".tiff"}
DEFAULT_FRAME_RATE = 25.0  # frames per second, for a video that declares none
MAX_MISSING_FRACTION = 0.05  # a container's frame count is often only an estimate


@dataclass(frozen=True)
class Frame:
    """One input image: a file, a video frame or an array."""

    name: str
    content: Path | np.ndarray  # a file, or EXIF-oriented BGR pixels
    index: int | None = None  # in a video, from 0
    seconds: float | None = None  # its timestamp in a video
    white_levels: WhiteLevels | None = None  # for an image of over 8 bits per sample

    @classmethod
    def from_image(cls, image: Any) -> Self:
        """Create a frame from `image`: a path, a PIL image, or a uint8 RGB, RGBA or grayscale array."""
        if isinstance(image, str | Path):
            path = Path(image).expanduser()
            return cls(path.name, path)
        if isinstance(image, Image.Image):
            oriented = ImageOps.exif_transpose(image)
            if oriented.mode.startswith(("I", "F")):  # `convert` would clip the samples to 255
                return cls("", np.asarray(oriented))
            image = np.asarray(oriented.convert("RGB"))
        if not isinstance(image, np.ndarray):
            raise InputError(f"image must be a path, an array or a PIL image, got {type(image).__name__}.")
        has_valid_shape = image.ndim >= 2 and image.shape[2:] in ((), (1,), (3,), (4,))
        if image.dtype != np.uint8 or not has_valid_shape or not image.size:
            raise InputError(f"image must be uint8 RGB (height, width, 3), got {image.dtype} {image.shape}.")
        is_grayscale = image.shape[2:] in ((), (1,))
        return cls("", cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if is_grayscale else cv2.COLOR_RGB2BGR))

    def decode_image(self, long_side: int) -> DecodedImage:
        """Return the BGR image. A JPEG file may be decoded at a reduced size, down to `long_side` pixels."""
        if isinstance(self.content, Path):
            return decode_image(read_image_bytes(self.content), long_side, self.white_levels)
        pixels, sample_range = convert_to_bgr8(self.content, self.white_levels)
        return DecodedImage(pixels, pixels.shape[1], pixels.shape[0], 1, sample_range)


@dataclass(frozen=True)
class ReadFailure:
    """A file that cannot be read. The field names are keys of predict.json."""

    file_name: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file_name}: {self.cause}."


@dataclass(frozen=True)
class FrameSource:
    """A sequence of frames that can be iterated once."""

    frames: Iterator[Frame | ReadFailure]
    frame_count: int  # for a video, an estimate, or 0 if unknown
    frame_rate: float | None = None  # frames per second; None unless it is a video
    name: str = ""  # the file name of a video
    directory: Path = Path()
    file_names: Sequence[str] = ()  # below `directory`

    def measure_white_levels(self) -> dict[str, int]:
        """Return the white levels of `file_names`, decoding only the images of over 8 bits per sample."""
        names = [name for name in self.file_names if get_suffix(name) in HIGH_DEPTH_SUFFIXES]
        return infer_white_levels(_read_sample_range(self.directory / name) for name in names)


def _read_sample_range(path: Path) -> SampleRange:
    with suppress(ImageError, OSError), path.open("rb") as stream:  # prediction reports the error
        if read_header(stream).is_high_depth:
            return decode_image(read_image_bytes(path), FULL_SIZE).sample_range
    return SampleRange()


def open_source(path: Path, excluded_directories: Sequence[Path] = ()) -> FrameSource:
    """Open the image, video or directory `path`. A directory is listed recursively, in name order."""
    if path.is_dir():
        root = path.resolve()
        subdirectories = [item for item in map(Path.resolve, excluded_directories) if root in item.parents]
        excluded_prefixes = tuple(f"{item.relative_to(root).as_posix()}/" for item in subdirectories)
        names = list_files(path).filter_by_suffix(*IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES)
        if not (names := [name for name in names if not name.startswith(excluded_prefixes)]):
            raise InputError(f"{path} contains no images. For a video, pass the file itself.")
        files = (Frame(name, path / name) for name in names)
        return FrameSource(files, len(names), directory=path, file_names=names)
    if not path.is_file():
        raise InputError(f"No such file or directory: {path}")
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return FrameSource(iter([Frame(path.name, path)]), 1)

    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)  # FFmpeg can parse a relative one as a URL
    if not video.isOpened():
        raise InputError(f"{path} cannot be read as a video: it is corrupt, or its format is unsupported.")
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    frame_count, frame_rate = max(int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 0), video.get(cv2.CAP_PROP_FPS)
    frames = _read_video_frames(video, path.name, frame_count)
    return FrameSource(frames, frame_count, frame_rate if frame_rate > 0 else DEFAULT_FRAME_RATE, path.name)


def _read_video_frames(video: cv2.VideoCapture, name: str, frame_count: int) -> Iterator[Frame | ReadFailure]:
    index = 0
    try:
        while (pixels := video.read()[1]) is not None:
            yield Frame(name, pixels, index, round(video.get(cv2.CAP_PROP_POS_MSEC) / 1000, 3))
            index += 1
    finally:
        video.release()
    if not index or index + 1 < (1 - MAX_MISSING_FRACTION) * frame_count:
        yield ReadFailure(name, f"only {index:,} of its {frame_count:,} frames can be read")
