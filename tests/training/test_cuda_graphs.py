"""The properties of a captured step that a CPU can check. tests/gpu has the rest."""

import logging
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils._pytree import tree_map_only

from pomona.losses.iou import InnerIoU
from pomona.training.cuda_graphs import AttributeTracker, are_gradients_close, create_graph_runner
from tests.models.helpers import create_detector, create_targets

TARGETS = create_targets((0, 0, 4, 6, 30, 28), (1, 0, 20, 20, 60, 50))


@pytest.mark.parametrize("model", ["model=yolov8", "model=apple", "model=citrus", "model=pear"])
def test_padded_step_never_reads_tensor_values(model):
    """Meta tensors have no values, so an operation that would synchronize with a GPU raises on them."""
    detector = create_detector(model).to("meta")
    targets = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), detector.pad_targets(TARGETS))
    logits = detector(torch.empty(2, 3, 64, 64, device="meta"))
    detector.head.compute_loss(logits, targets, detector.box_loss).total.backward()
    assert all(parameter.grad is not None for parameter in detector.parameters())


def test_custom_box_loss_gets_unpadded_targets():
    def compute_relative_loss(predicted, target, size):
        return (errors := (predicted - target).abs().sum(1)) / errors.mean()

    detector = create_detector("")
    assert detector.pad_targets(TARGETS).pair_capacity
    for detector.box_loss in (compute_relative_loss, InnerIoU(compute_relative_loss)):
        assert detector.pad_targets(TARGETS) is TARGETS


def test_attribute_tracker_reports_only_changes_that_a_replay_misses():
    network = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(2))
    tracker = AttributeTracker(network)
    network(torch.rand(3, 2))
    network[0].p = 1 / len(network)
    assert not tracker.poll_changes()
    network[0].p = 0.25
    assert tracker.poll_changes()
    network[1].running_mean = network[1].running_mean + 1
    assert tracker.poll_changes()
    assert not tracker.poll_changes()


def test_gradient_comparison_detects_one_small_wrong_tensor():
    expected = [torch.full((size,), 0.1) for size in (9, 9, 9, 10_000)]
    assert are_gradients_close([gradient * 1.02 for gradient in expected], expected)
    assert not are_gradients_close([torch.zeros(9), *expected[1:]], expected)
    assert not are_gradients_close([torch.full((9,), torch.nan), *expected[1:]], expected)


@pytest.mark.parametrize(
    ("world_size", "callback", "detect_anomaly", "reason"),
    [
        (1, ModelCheckpoint(), False, None),
        (1, SimpleNamespace(supports_cuda_graphs=True), False, None),
        (2, Callback(), False, "DistributedDataParallel"),
        (1, Callback(), True, "detect_anomaly"),
        (1, LambdaCallback(), False, "LambdaCallback does not set"),
    ],
)
def test_eager_fallback_logs_its_reason(caplog, world_size, callback, detect_anomaly, reason):
    trainer = SimpleNamespace(world_size=world_size, callbacks=[callback])
    with caplog.at_level(logging.INFO, "pomona"), torch.autograd.set_detect_anomaly(detect_anomaly):
        runner = create_graph_runner(create_detector(""), None, trainer)
    assert (runner is None and reason in caplog.text) if reason else runner is not None
