import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from pomona.models.builder import ModelBuilder
from pomona.models.features import FeatureSpec
from pomona.models.heads.anchor import AnchorHead, ImplicitConv
from tests.models.helpers import create_noise

SIZES = np.random.default_rng(0).uniform(4, 60, (50, 2))


def create_head(strides=(8, 16, 32), class_count=1, **options):
    return AnchorHead(ModelBuilder(), [FeatureSpec(4, stride) for stride in strides], class_count, **options)


@pytest.mark.parametrize(("reach", "exponential"), [((1.2, 1.1, 1.05), True), ((2, 2, 2), False)])
def test_decode_matches_the_formula(reach, exponential):
    head = create_head(class_count=2, reach=reach, exponential=exponential)
    features = [5 * create_noise(1, 4, 2 * k, 3 * k) for k in (4, 2, 1)]
    boxes, scores = head.decode(head(features))

    row, column, anchor = 3, 4, 2  # on the middle level, of 4 rows, 6 columns and stride 16
    logits = head.towers[1](features[1])[0, 7 * anchor : 7 * anchor + 7, row, column]
    center = (torch.tensor([column, row]) + reach[1] * logits[:2].sigmoid() - (reach[1] - 1) / 2) * 16
    size = torch.tensor([59, 119]) * (logits[2:4].exp() if exponential else (2 * logits[2:4].sigmoid()) ** 2)
    prior_index = 3 * (8 * 12 + row * 6 + column) + anchor
    torch.testing.assert_close(boxes[0, prior_index], torch.cat([center - size / 2, center + size / 2]))
    torch.testing.assert_close(scores[0, prior_index], logits[4].sigmoid() * logits[5:].sigmoid())


def test_single_class_score_is_the_objectness_with_a_prior_of_eight_objects():
    head = create_head()
    for tower in head.towers:
        torch.nn.init.zeros_(tower[0].weight)
    logits = head([create_noise(1, 4, k, k) for k in (4, 2, 1)])
    assert torch.equal(head.decode(logits)[1][..., 0], logits.values[..., 4].sigmoid())
    assert logits.values[0, 0, 4].item() == pytest.approx(math.log(8 / 80**2), abs=0.5)


def test_fitted_anchors_are_deterministic_and_in_the_state_dict():
    first, second, loaded = create_head(), create_head(), create_head()
    first.fit_to(SIZES)
    second.fit_to(torch.from_numpy(SIZES))
    assert first.anchors.max() <= 60 and torch.equal(first.anchors, second.anchors)
    loaded.load_state_dict(first.state_dict())
    assert torch.equal(loaded.anchors, first.anchors)


def test_too_few_box_sizes_keep_the_published_anchors_with_a_warning(caplog):
    head = create_head(strides=(4, 8, 16))
    head.fit_to(SIZES[:8].repeat(5, 0))
    assert "using the published anchors" in caplog.text
    assert head.anchors[:2].tolist() == [[5, 6.5], [8, 15]]


@pytest.mark.parametrize(("anchors", "first_anchor"), [("published", [12, 16]), ([[3, 4]] * 9, [3, 4])])
def test_configured_anchors_are_not_refitted(anchors, first_anchor):
    head = create_head(anchors=anchors, published="yolov4")
    head.fit_to(SIZES)
    assert head.anchors[0].tolist() == first_anchor


def test_implicit_conv_shifts_its_input_and_scales_its_output():
    conv, x = ImplicitConv(4, 6), create_noise(2, 4, 3, 5)
    unscaled = functional.conv2d(x + conv.shift[:, None, None], conv.weight, conv.bias)
    torch.testing.assert_close(conv(x), conv.gain[:, None, None] * unscaled)
