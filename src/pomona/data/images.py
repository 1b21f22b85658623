"""Image decoding with EXIF orientation, resizing and letterboxing."""

import base64
import hashlib
import io
import json
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from pomona.boxes import clip_boxes
from pomona.data.bit_depth import SampleRange, WhiteLevels, convert_to_uint8, measure_sample_range
from pomona.data.index import ImageRecord, Window
from pomona.errors import InputError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1_000_000_000
FULL_SIZE = MAX_PIXELS  # a `long_side` that disables reduced decoding
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "AVIF")  # TIFF headers are parsed separately
PAD_VALUE = 114
_TIFF_HEADER_BYTES = {b"II*\0": 8, b"MM\0*": 8, b"II+\0": 16, b"MM\0+": 16}  # by signature
_TIFF_FLOAT_FORMAT = 3
_PNG_BIT_DEPTH_OFFSET = 24
_CORRUPT = "the image is corrupt or truncated"
_REDUCE_FLAGS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}

# MAX_PIXELS replaces Pillow's limit, and corrupt EXIF data counts as absent. These filters are global
# because `catch_warnings` is not thread-safe, and images are decoded in a thread pool.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


class ImageError(InputError):
    """An unusable image. The caller adds the file name to the message."""


@dataclass(frozen=True)
class DecodedImage:
    """An EXIF-oriented image, possibly decoded at a reduced scale."""

    pixels: np.ndarray  # (rows, columns, 3) uint8, BGR
    width: int  # at full scale
    height: int
    orientation: int  # the EXIF value, 1 to 8
    sample_range: SampleRange  # before the conversion to 8 bits


class ImageHeader(NamedTuple):
    """The properties of an image file that need no decoding. The size is before EXIF orientation."""

    format: str | None
    width: int
    height: int
    orientation: int
    is_high_depth: bool  # over 8 bits per sample
    needs_tifffile: bool = False  # OpenCV misreads planar TIFFs of over 8 bits, and rejects half floats


def read_image_bytes(path: Path) -> bytes:
    """Return the content of the image file at `path`, or the image embedded in a LabelMe file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ImageError(f"the file is larger than the limit of {MAX_FILE_BYTES // 10**6:,} MB")
        content, is_labelme = path.read_bytes(), path.suffix.lower() == ".json"
        return base64.b64decode(json.loads(content)["imageData"]) if is_labelme else content
    except OSError as error:
        raise ImageError(f"the file cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise ImageError("a file with an embedded image must be saved as UTF-8") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ImageError("its imageData is not an image in base64") from error


def compute_image_digest(content: bytes) -> str:
    """Return the `ImageRecord.digest` of an image file's `content`."""
    return hashlib.sha256(content).hexdigest()[:32]


def decode_image(content: bytes, long_side: int, white_levels: WhiteLevels | None = None) -> DecodedImage:
    """Decode `content`: a JPEG at the smallest scale that keeps `long_side` pixels, others at full scale.

    An image of over 8 bits per sample is scaled by its entry in `white_levels`, or else by its own range.
    """
    header = read_header(io.BytesIO(content))
    width, height, orientation = header.width, header.height, header.orientation
    is_jpeg = header.format in ("JPEG", "MPO")
    factor = next((step for step in _REDUCE_FLAGS if is_jpeg and max(width, height) >= step * long_side), 1)
    pixels, sample_range = convert_to_bgr8(_decode_pixels(content, header, factor), white_levels)
    if factor == 1:
        height, width = pixels.shape[:2]  # OpenCV applies a TIFF's orientation regardless of the flags
    if orientation >= 5:
        width, height, pixels = height, width, cv2.transpose(pixels)
    flip_x, flip_y = get_orientation_flips(orientation)
    if flip_x:
        pixels = cv2.flip(pixels, 1)
    if flip_y:
        pixels = cv2.flip(pixels, 0)
    return DecodedImage(pixels, width, height, orientation, sample_range)


def _decode_pixels(content: bytes, header: ImageHeader, factor: int) -> np.ndarray:
    if header.needs_tifffile:
        return _decode_with_tifffile(content)
    flags = _REDUCE_FLAGS.get(factor, cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    flags = cv2.IMREAD_UNCHANGED if header.is_high_depth else flags
    try:
        if header.format == "AVIF":  # not every build of OpenCV has this codec
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except (cv2.error, OSError, ValueError, RuntimeError, SyntaxError) as error:
        raise ImageError(_CORRUPT) from error
    if pixels is None:
        raise ImageError(_CORRUPT)
    return pixels


def _decode_with_tifffile(content: bytes) -> np.ndarray:
    import tifffile  # slow to import, and few images need it

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            pixels, is_planar = file.pages.first.asarray(), file.pages.first.axes.startswith("S")
    except Exception as error:  # each codec has exceptions of its own
        raise ImageError(f"the TIFF cannot be decoded ({error}): save it uncompressed") from error
    pixels = np.moveaxis(pixels, 0, 2) if is_planar else np.atleast_3d(pixels)
    return pixels[..., 2::-1] if pixels.shape[2] >= 3 else pixels


def convert_to_bgr8(pixels: np.ndarray, white_levels: WhiteLevels | None) -> tuple[np.ndarray, SampleRange]:
    """Return grayscale, BGR or BGRA `pixels` of any sample type as uint8 BGR, and their original range."""
    pixels, sample_range = np.atleast_3d(pixels), SampleRange()
    pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    if pixels.dtype != np.uint8:
        sample_range = measure_sample_range(pixels)
        pixels = convert_to_uint8(pixels, sample_range.select_white_level(white_levels or {}))
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels), sample_range


def read_header(stream: BinaryIO) -> ImageHeader:
    """Parse the header of the image file `stream`, raising ImageError if it is invalid or too large."""
    too_large = f"the image is larger than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        prefix = stream.read(_PNG_BIT_DEPTH_OFFSET + 1)
        if length := _TIFF_HEADER_BYTES.get(prefix[:4]):
            header = _read_tiff_header(stream, prefix[:length])
        else:
            image = Image.open(stream, formats=FORMATS)
            is_high_depth = image.format == "PNG" and prefix[_PNG_BIT_DEPTH_OFFSET] > 8
            header = ImageHeader(image.format, *image.size, _read_orientation(image), is_high_depth)
    except Image.DecompressionBombError as error:
        raise ImageError(too_large) from error
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError, struct.error) as error:
        raise ImageError("the file is not a valid JPEG, PNG, BMP, TIFF, WebP or AVIF image") from error
    if header.width * header.height > MAX_PIXELS:
        raise ImageError(too_large)
    return header


def _read_tiff_header(stream: BinaryIO, prefix: bytes) -> ImageHeader:
    """`Image.open` rejects the sample types that Pillow cannot decode, such as float RGB."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix)
    stream.seek(tags.next)
    tags.load(stream)
    width, height = int(tags[ExifTags.Base.ImageWidth]), int(tags[ExifTags.Base.ImageLength])
    bit_depth = max(tags.get(ExifTags.Base.BitsPerSample, [1]))
    is_planar = (
        tags.get(ExifTags.Base.PlanarConfiguration) == 2 and tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1
    )
    is_half_float = bit_depth == 16 and _TIFF_FLOAT_FORMAT in tags.get(ExifTags.Base.SampleFormat, ())
    needs_tifffile = bit_depth > 8 and (is_planar or is_half_float)
    orientation = tags.get(ExifTags.Base.Orientation, 1) if needs_tifffile else 1  # OpenCV applies it itself
    orientation = orientation if orientation in range(1, 9) else 1
    return ImageHeader("TIFF", width, height, orientation, bit_depth > 8, needs_tifffile)


def _read_orientation(header: Image.Image) -> int:
    # `getexif` would decode a whole PNG, and would read XMP, which labeling tools ignore.
    exif = Image.Exif()
    try:
        exif.load(header.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def get_orientation_flips(orientation: int) -> tuple[bool, bool]:
    """Return whether the EXIF `orientation` flips x and y. Values 5 to 8 transpose the image first."""
    return orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def decode_resized(
    content: bytes, size: int, windows: Sequence[Window] = (), white_levels: WhiteLevels | None = None
) -> list[np.ndarray]:
    """Decode `content` once into RGB arrays of long side `size`: its `windows`, or else the whole image."""
    image = decode_image(content, FULL_SIZE if windows else size, white_levels)
    tiles = [resize_to_rgb(tile.crop_pixels(image.pixels), tile.width, tile.height, size) for tile in windows]
    return tiles or [resize_to_rgb(image.pixels, image.width, image.height, size)]


def encode_jpeg(bgr: np.ndarray, quality: int) -> bytes:
    """Return the (height, width, 3) pixels `bgr` as a JPEG file of `quality` 0 to 100."""
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def compute_resized_size(width: int, height: int, size: int) -> tuple[int, int]:
    """Return `width` and `height` scaled to a long side of `size`."""
    ratio = size / max(width, height)
    return max(1, round(width * ratio)), max(1, round(height * ratio))


def compute_resized_shape(record: ImageRecord, size: int) -> tuple[int, int, int]:
    """Return the (height, width, 3) shape of `record` at a long side of `size`."""
    width, height = compute_resized_size(record.width, record.height, size)
    return height, width, 3


def resize_to_rgb(pixels: np.ndarray, width: int, height: int, size: int) -> np.ndarray:
    """Convert the BGR `pixels` of a `width` × `height` image, at any scale, to RGB of long side `size`."""
    would_alias = max(pixels.shape[:2]) > 2 * size  # bilinear interpolation would skip pixels
    interpolation = cv2.INTER_AREA if would_alias else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, compute_resized_size(width, height, size), interpolation=interpolation)
    return cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)


def compute_padding(resized_shape: tuple[int, ...], size: int) -> tuple[int, int]:
    """Return the left and top padding, rounded down, that centers `resized_shape` in `size` × `size`."""
    return (size - resized_shape[1]) // 2, (size - resized_shape[0]) // 2


def letterbox_image(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pad `pixels` to (size, size, 3). The shape is fixed, so that no result depends on the batch."""
    left, top = compute_padding(pixels.shape, size)
    padded = np.full((size, size, 3), PAD_VALUE, np.uint8)
    padded[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return padded


def scale_boxes(boxes: np.ndarray, width: int, height: int, resized_shape: tuple[int, ...]) -> np.ndarray:
    """Scale (n, 4) `boxes` from a `width` × `height` image to its copy of `resized_shape`."""
    return boxes * np.tile((resized_shape[1] / width, resized_shape[0] / height), 2)


def unletterbox_boxes(
    boxes: np.ndarray, width: int, height: int, resized_shape: tuple[int, ...]
) -> np.ndarray:
    """Map (n, 4) `boxes` from the letterboxed copy of `resized_shape` to the `width` × `height` image."""
    unpadded = boxes - np.tile(compute_padding(resized_shape, max(resized_shape[:2])), 2)
    scale = np.tile((width / resized_shape[1], height / resized_shape[0]), 2)
    return clip_boxes(unpadded * scale, width, height)
