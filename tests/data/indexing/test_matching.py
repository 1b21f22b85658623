from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from pomona.data.indexing.features import MIRROR_MASK, compute_features, pack_features, unpack_features
from pomona.data.indexing.matching import measure_overlap, propose_pairs
from pomona.data.synthetic import draw_orchard
from tests.data.footage import ALTERATIONS, FRAME_SIZE, add_overlays, make_pan, make_texture


def describe_image(image):
    return compute_features(np.array(image))


def draw_shapes(seed, count=8):
    draw, rng = ImageDraw.Draw(image := Image.new("RGB", (160, 160), "green")), np.random.default_rng(seed)
    for index, (x, y) in enumerate(rng.integers(0, 140, (count, 2)).tolist()):
        (draw.ellipse if index % 2 else draw.rectangle)((x, y, x + 20, y + 20), "white")
    return image


def draw_texture_above_checkerboard(seed):
    cells = (np.indices((160, 160)) // 10).sum(axis=0) % 2
    pixels = np.array(make_texture(seed))
    pixels[110:] = (60 + 120 * cells[110:])[..., None]
    return Image.fromarray(pixels)


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_copies_are_proposed_first_and_verified(alteration):
    images = [make_texture(seed) for seed in range(4)]
    features = list(map(describe_image, images + list(map(ALTERATIONS[alteration], images))))
    assert sorted(propose_pairs(features)[:4].tolist()) == [[index, index + 4] for index in range(4)]
    assert min(measure_overlap(features[index], features[index + 4]) for index in range(4)) > 0.75


@pytest.mark.parametrize("step", [4, 40, 80, 100])
def test_overlap_is_the_shared_fraction_in_either_order(step):
    first, second = map(describe_image, make_pan(step, 2, step))
    expected = pytest.approx(1 - step / FRAME_SIZE, abs=0.04)
    assert (measure_overlap(first, second), measure_overlap(second, first)) == (expected, expected)


@pytest.mark.parametrize(
    "create_image",
    [
        make_texture,
        lambda seed: add_overlays(make_texture(seed)),
        lambda seed: add_overlays(make_texture(seed)).rotate(7 * seed),
        lambda seed: ImageOps.expand(make_texture(seed), 40, "black"),
        draw_shapes,
        lambda seed: draw_shapes(seed, 2).resize((128, 128)),
        draw_texture_above_checkerboard,
        lambda seed: draw_orchard(128, 5, np.random.default_rng(seed))[0],
    ],
)
def test_unrelated_images_have_no_overlap(create_image):
    features = [describe_image(create_image(seed)) for seed in range(24)]
    assert not any(measure_overlap(*pair) for pair in combinations(features, 2))


@pytest.mark.parametrize("seed", range(4))
def test_pan_is_found_behind_bars_and_a_timestamp(seed):
    first, second = (describe_image(add_overlays(frame, watermark="")) for frame in make_pan(seed, 2, 24))
    assert measure_overlap(first, second) == pytest.approx(0.85, abs=0.04)


def test_mirroring_inverts_only_the_mirror_mask():
    image = make_texture(0).resize((192, 192))
    original, mirrored = (describe_image(i).keypoints["descriptor"] for i in (image, ImageOps.mirror(image)))
    assert np.median(np.bitwise_count(original[:, None] ^ mirrored ^ MIRROR_MASK).min(axis=1)) <= 2


def test_query_pairs_join_a_query_with_a_reference():
    features = list(map(describe_image, make_pan(0, 6)))
    assert {(a < 2, b < 2) for a, b in propose_pairs(features, 2).tolist()} == {(True, False)}


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2), (23, 23), (30, 4000)])
def test_degenerate_images_are_described_and_packed(shape):
    pixels = np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)
    features = [compute_features(pixels), compute_features(pixels * 0), describe_image(make_texture(0))]
    np.testing.assert_equal(unpack_features(pack_features(features)), features)
    assert not any(measure_overlap(*pair) for pair in combinations(features, 2))
    assert propose_pairs(features[:2]).shape == propose_pairs([]).shape == (0, 2)
