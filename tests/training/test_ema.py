import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pomona.training.ema import EMACallback


def update_average(average, model, decay, step, pending_batch_count=0):
    callback, trainer = EMACallback(decay, ramp_steps=500), SimpleNamespace(global_step=step)
    module = SimpleNamespace(detector=model, ema_detector=average, pending_batch_count=pending_batch_count)
    callback.on_train_start(trainer, module)
    callback.on_train_batch_end(trainer, module)


@pytest.mark.parametrize(
    ("decay", "step", "ramp"),
    [
        (0.9999, 10, 0.5),
        (0.9999, 190, 0.95),
        (0.9999, 900, 0.98),
        (0.9999, 2500, 1 - math.e**-5),
        (0, 900, 0),
    ],
)
def test_decay_ramps_and_counters_are_copied(decay, step, ramp):
    model, average = nn.BatchNorm2d(1), nn.BatchNorm2d(1)
    model.running_mean += 1
    model.num_batches_tracked += 7
    update_average(average, model, decay, step)
    assert average.running_mean.item() == pytest.approx(1 - decay * ramp)
    assert average.num_batches_tracked == 7


def test_average_is_unchanged_between_optimizer_steps():
    model, average = nn.BatchNorm2d(1), nn.BatchNorm2d(1)
    model.running_mean += 1
    update_average(average, model, 0.9, 1, pending_batch_count=1)
    assert average.running_mean == 0


def test_negative_infinity_mask_is_preserved():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    update_average(average := copy.deepcopy(model), model, 0.9, 1)
    assert average.mask.equal(model.mask)
