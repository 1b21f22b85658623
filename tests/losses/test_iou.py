import json

import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from pomona.config.compose import compose_config
from pomona.errors import InputError
from pomona.losses.iou import CIoU, DIoU, EIoU, GIoU, InnerIoU, IoU, MPDIoU, SIoU

IMAGE_SIZE = (640, 480)
BASE_LOSSES = [IoU(), GIoU(), DIoU(), CIoU(), EIoU(), SIoU(), MPDIoU()]
ALL_LOSSES = BASE_LOSSES + [InnerIoU(loss, 0.7) for loss in BASE_LOSSES]
BOXES = st.tuples(*[st.integers(0, 200)] * 2, *[st.integers(1, 150)] * 2).map(
    lambda box: torch.tensor([[box[0], box[1], box[0] + box[2], box[1] + box[3]]], dtype=torch.float64)
)


@pytest.mark.parametrize("name", ["iou", "giou", "diou", "ciou", "eiou", "siou", "siou_halved", "mpdiou"])
def test_loss_matches_reference_values(real_data, name):
    cases = json.loads((real_data.parent / "box_losses.json").read_bytes())["cases"]
    base_config, inner_config = (
        compose_config([f"loss={option}"]).loss for option in (name, f"inner_{name}")
    )
    for case in cases:
        expectations = [(instantiate(base_config), case["loss"][name])]
        for ratio, values in case["inner"].items():
            expectations.append((instantiate(inner_config, ratio=float(ratio)), values[name]))
        for loss, expected in expectations:
            for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 5e-5)):
                predicted = torch.tensor([case["pred"]], dtype=dtype, requires_grad=True)
                actual = loss(predicted, torch.tensor([case["target"]], dtype=dtype), case["image_wh"])
                assert actual.item() == pytest.approx(expected, abs=tolerance), (case["name"], loss, dtype)
                assert torch.autograd.grad(actual, predicted)[0].isfinite().all()


@given(BOXES, BOXES)
def test_losses_match_torchvision(predicted, target):
    for loss, reference_loss in (
        (GIoU(), ops.generalized_box_iou_loss),
        (DIoU(), ops.distance_box_iou_loss),
        (CIoU(), ops.complete_box_iou_loss),
    ):
        expected = reference_loss(predicted, target)
        torch.testing.assert_close(loss(predicted, target, IMAGE_SIZE), expected, atol=1e-6, rtol=0)


@given(BOXES, BOXES)
def test_losses_are_symmetric_and_invariant_to_translation_and_scale(predicted, target):
    for loss in ALL_LOSSES:
        expected = pytest.approx(loss(predicted, target, IMAGE_SIZE).item(), abs=1e-5)
        assert loss(target, predicted, IMAGE_SIZE).item() == expected
        assert loss(predicted + 37, target + 37, IMAGE_SIZE).item() == expected
        assert loss(3 * predicted, 3 * target, (3 * IMAGE_SIZE[0], 3 * IMAGE_SIZE[1])).item() == expected
        assert loss(target, target, IMAGE_SIZE).item() == pytest.approx(0, abs=1e-6)


@given(BOXES, BOXES)
def test_inner_iou_with_ratio_one_equals_base_loss(predicted, target):
    for loss in BASE_LOSSES:
        expected = loss(predicted, target, IMAGE_SIZE)
        torch.testing.assert_close(InnerIoU(loss, 1)(predicted, target, IMAGE_SIZE), expected)


@pytest.mark.parametrize("loss", ALL_LOSSES, ids=repr)
def test_degenerate_pairs_have_finite_gradients(loss):
    assert loss(torch.empty(0, 4), torch.empty(0, 4), IMAGE_SIZE).shape == (0,)
    predicted = torch.tensor([[1.0, 1, 5, 5], [2, 2, 4, 4], [3, 3, 3, 3], [3, 3, 3, 3]], requires_grad=True)
    loss(predicted, torch.tensor([[1.0, 1, 5, 5]] * 3 + [[3, 3, 3, 3]]), IMAGE_SIZE).sum().backward()
    assert predicted.grad.isfinite().all()


def test_inner_iou_rejects_non_positive_ratio():
    with pytest.raises(InputError, match="above 0"):
        InnerIoU(IoU(), 0)
