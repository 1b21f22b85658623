import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from pomona.data.cache import open_image_cache, read_image
from pomona.data.datasets import load_directory_dataset
from pomona.data.images import ImageError, decode_image, decode_resized
from pomona.errors import InputError
from pomona.inference.sources import Frame, open_source
from tests.data.builders import ROW, encode_image, encode_with_orientation, make_image, write_file


def make_pixels(key, size=(64, 48)):
    """Return 8-bit BGR pixels with one saturated row."""
    pixels = np.array(make_image(key, size))
    pixels[0] = 255
    return pixels


def write_frame(root, name, pixels):
    write_file((root / name).with_suffix(".txt"), ROW)
    return write_file(root / name, cv2.imencode(name[name.rindex(".") :], pixels)[1].tobytes())


def write_frames(root, prefix, gain, size=(64, 48)):
    for index in range(3):
        write_frame(root, f"{prefix}{index}.png", make_pixels((prefix, index), size).astype(np.uint16) * gain)


def read_means(root, **options):
    """Return the mean brightness of the frames of each prefix, as a fraction of their 8-bit source's."""
    dataset = load_directory_dataset(str(root), **options)
    cache = open_image_cache(dataset, 64)
    return {image.name[0]: round(cache[image][0].mean() / 255, 2) for image in dataset.images}


@pytest.mark.parametrize("is_grayscale", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "gain"),
    [
        *((suffix, np.uint16, gain) for suffix in (".png", ".tif") for gain in (1, 4, 16, 64, 257)),
        *((".tif", np.float32, gain) for gain in (1 / 255, 1, 257)),
        (".tif", np.float64, 1 / 255),
        (".tif", np.int16, 16),
    ],
)
def test_each_sample_range_decodes_to_the_8_bit_source(suffix, dtype, gain, is_grayscale):
    expected = make_pixels("a")[..., [0, 0, 0]] if is_grayscale else make_pixels("a")
    samples = (expected[..., 0] if is_grayscale else expected).astype(dtype) * gain
    content = cv2.imencode(suffix, samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tif"))[
        1
    ].tobytes()
    assert np.array_equal(decode_image(content, 64).pixels, expected)


@pytest.mark.parametrize(
    ("dtype", "gain", "outlier"), [(np.uint16, 16, 65535), (np.float32, 1, np.nan), (np.float32, 1, 1e9)]
)
def test_no_data_value_does_not_change_the_scale(dtype, gain, outlier):
    expected = make_pixels("a")[..., 0]
    samples = expected.astype(dtype) * gain
    samples[-1, -1] = outlier
    pixels = decode_image(encode_image(Image.fromarray(samples), "TIFF"), 64).pixels
    assert np.array_equal(pixels[:-1, :, 0], expected[:-1])


@pytest.mark.parametrize(("dtype", "gain", "planar"), [(np.uint16, 16, True), (np.float16, 1, False)])
def test_planar_and_half_float_tiff_are_decoded_with_their_orientation(dtype, gain, planar):
    rgb, stream = make_pixels("a"), io.BytesIO()
    samples = (np.moveaxis(rgb, 2, 0) if planar else rgb).astype(dtype) * gain
    orientation_tag = (274, "H", 1, 6, True)
    tifffile.imwrite(stream, samples, photometric="rgb", planarconfig=1 + planar, extratags=[orientation_tag])
    assert np.array_equal(decode_resized(stream.getvalue(), 64)[0], np.rot90(rgb, -1))


def test_dark_frames_stay_dark_in_training_check_and_prediction(tmp_path):
    write_frames(tmp_path, "a", 16)
    write_frames(tmp_path, "b", 2)
    assert read_means(tmp_path) == {"a": 1, "b": 0.12}
    dataset = load_directory_dataset(str(tmp_path))
    assert {image.name[0] for image in dataset.images if image.tags["brightness"] == "dark"} == {"b"}
    image = next(image for image in dataset.images if image.name == "b0.png")
    for levels in (dataset.white_levels, open_source(tmp_path).measure_white_levels()):
        pixels = Frame("", tmp_path / image.name, white_levels=levels).decode_image(64).pixels
        assert np.array_equal(pixels[..., ::-1], read_image(tmp_path, image, 64))


def test_cached_pixels_follow_a_changed_white_level(tmp_path):
    write_frames(tmp_path, "b", 4)
    assert read_means(tmp_path) == {"b": 1}
    digest = load_directory_dataset(str(tmp_path)).digest
    assert load_directory_dataset(str(tmp_path), bit_depth=12).digest != digest
    write_frames(tmp_path, "a", 16)
    assert read_means(tmp_path) == {"a": 1, "b": 0.25}


def test_cameras_of_different_sizes_have_separate_scales(tmp_path):
    write_frames(tmp_path, "a", 16)
    write_frames(tmp_path, "b", 257, (64, 40))
    write_frames(tmp_path, "c", 32, (64, 32))  # it fills half of 14 bits, so it is dark
    assert read_means(tmp_path) == {"a": 1, "b": 1, "c": 0.12}


def test_two_saturation_levels_at_one_size_require_a_setting(tmp_path):
    write_frames(tmp_path, "a", 16)
    write_frames(tmp_path, "b", 257)
    with pytest.raises(InputError, match=r"bit_depth=16.*bit_depth=per_image"):
        read_means(tmp_path)
    assert read_means(tmp_path, bit_depth=16) == {"a": 0.06, "b": 1}
    assert read_means(tmp_path, bit_depth="per_image") == {"a": 1, "b": 1}


@pytest.mark.parametrize("orientation", [1, 6])
def test_avif_is_decoded_with_its_orientation(tmp_path, orientation):
    path = write_file(tmp_path / "a.avif", encode_with_orientation(make_image("a"), orientation, "AVIF"))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    assert expected.shape[0] == (64 if orientation == 6 else 48)
    assert np.array_equal(decode_resized(path.read_bytes(), 64)[0], expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("image_format", ["AVIF", "TIFF"])
def test_truncated_file_raises_image_error(image_format):
    content = encode_image(make_image("a"), image_format)
    for length in (4, 9, 40, len(content) // 2):
        with pytest.raises(ImageError):
            decode_image(content[:length], 64)
