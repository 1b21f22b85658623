import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from pomona.data.images import (
    compute_padding,
    compute_resized_size,
    decode_resized,
    scale_boxes,
    unletterbox_boxes,
)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_applies_exif_orientation_like_pillow(orientation):
    stream, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(stream, "PNG", exif=exif)
    assert np.array_equal(
        decode_resized(stream.getvalue(), 9)[0], ImageOps.exif_transpose(Image.open(stream))
    )


@given(st.integers(20, 5000), st.integers(20, 5000))
def test_unletterbox_inverts_scaling_and_padding(width, height):
    shape = compute_resized_size(width, height, 320)[::-1]
    boxes = np.array([[1, 2, width - 3, height - 4.5]])
    letterboxed = scale_boxes(boxes, width, height, shape) + np.tile(compute_padding(shape, 320), 2)
    np.testing.assert_allclose(unletterbox_boxes(letterboxed, width, height, shape), boxes)
