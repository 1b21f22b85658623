"""Any backbone works with any neck and head."""

from itertools import product

import pytest
import torch

from tests.models.helpers import (
    assert_finite_gradients,
    create_detector,
    create_noise,
    create_targets,
    list_options,
)

OPTIONS = {group: list_options(group) for group in ("model/backbone", "model/neck", "model/head")}
LEVELS = "[3,4,5]", "[2,3,4]"


def generate_combinations():
    """Yield every combination. Those not marked slow cover each option once, at the non-default levels."""
    option_lists = list(OPTIONS.values())
    covering_set = {
        ("[2,3,4]", *(names[(index + shift) % len(names)] for shift, names in enumerate(option_lists)))
        for index in range(max(map(len, option_lists)))
    }
    for levels, *names in product(LEVELS, *option_lists):
        overrides = [f"{group}={name}" for group, name in zip(OPTIONS, names, strict=True)]
        yield pytest.param(
            " ".join([f"model.levels={levels}", *overrides]),
            id="-".join([levels, *names]),
            marks=[pytest.mark.slow] * ((levels, *names) not in covering_set),
        )


@pytest.mark.parametrize("overrides", list(generate_combinations()))
def test_loss_gradient_reaches_every_pyramid_level_and_the_first_layer(overrides):
    torch.manual_seed(0)
    detector, features = create_detector(overrides, load_pretrained=False), []

    def retain_gradients(_module, _inputs, outputs):
        for x in outputs:
            x.retain_grad()
            features.append(x)

    detector.backbone.register_forward_hook(retain_gradients)
    detector.neck.register_forward_hook(retain_gradients)
    targets = create_targets((0, 0, 4, 6, 26, 28), (1, 0, 10, 2, 20, 12))
    assert_finite_gradients(detector, detector.compute_loss(create_noise(2, 3, 32, 64), targets))
    assert [bool(x.grad.any()) for x in features] == [True] * 6
    assert next(detector.backbone.parameters()).grad.any()
