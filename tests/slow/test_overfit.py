"""Each kind of model overfits a few small images, as scored on its fused copy."""

import numpy as np
import pytest
import torch
from torch import nn

from pomona.boxes import compute_box_sizes
from pomona.data.batching import to_network_input
from pomona.data.index import ImageRecord
from pomona.data.synthetic import draw_orchard
from pomona.evaluation.matching import Detections, match_detections
from pomona.evaluation.scores import compute_scores
from pomona.models.cpu_kernels import enable_cpu_kernels
from tests.models.helpers import create_detector, create_targets

pytestmark = pytest.mark.slow

IMAGE_COUNT, FRUIT_COUNT, MAX_STEPS, MIN_MAP50 = 3, 3, 100, 0.9
# Image size and learning rate. Task-aligned targets start near 0 for a box that is only two strides wide.
SETTINGS = {
    "experiment=apple": (128, 3e-3),
    "experiment=citrus": (128, 3e-3),
    "experiment=pear": (64, 3e-3),
    "experiment=green_apple": (64, 1e-3),  # ShapeIoUAssigner, sum-reduced loss
    "model/head=anchor_v4": (64, 3e-3),  # ShapeIoUAssigner with extra anchors, mean-reduced loss
    "model=yolov5": (64, 3e-3),  # RatioAssigner
    "model=yolov7_tiny": (64, 3e-3),  # SimOTAAssigner
    "model=faster_rcnn model.detector.regions=32": (64, 3e-4),
    "model=ssd": (64, 1e-4),
}


@torch.no_grad()
def recalibrate_norms(detector, images, targets):
    """Set each BatchNorm's running statistics, which lag in so short a run, to those of `images`."""

    def store_statistics(norm, inputs, _output):
        variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1, correction=0)
        norm.running_var.copy_(variance)
        norm.running_mean.copy_(mean)

    norms = [norm for norm in detector.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)]
    hooks = [norm.register_forward_hook(store_statistics) for norm in norms]
    if norms:
        detector.compute_loss(images, targets)
    for hook in hooks:
        hook.remove()


def compute_map50(detector, images, targets, boxes_by_image):
    recalibrate_norms(detector, images, targets)
    detections = [
        Detections(rows[:, :4].double().numpy(), rows[:, 4].numpy(), rows[:, 5].long().numpy())
        for rows in detector.create_fused_copy().detect(images, 300)
    ]
    size = images.shape[-1]
    records = [
        ImageRecord("", size, size, "", boxes, np.zeros(len(boxes), int), np.zeros(len(boxes), bool))
        for boxes in boxes_by_image
    ]
    return compute_scores(match_detections(detections, records))["map50"]


@pytest.mark.parametrize("overrides", SETTINGS)
def test_model_overfits_three_images(overrides):
    image_size, learning_rate = SETTINGS[overrides]
    rng = np.random.default_rng(0)
    samples = [draw_orchard(image_size, FRUIT_COUNT, rng) for _ in range(IMAGE_COUNT)]
    pixels, boxes_by_image = zip(*samples, strict=True)
    targets = create_targets(
        *((index, 0, *box) for index, boxes in enumerate(boxes_by_image) for box in boxes)
    )
    images = to_network_input(torch.from_numpy(np.stack(pixels)))

    torch.manual_seed(0)
    detector = create_detector(overrides)
    enable_cpu_kernels(detector)
    detector.call_module_hooks("fit_to", compute_box_sizes(targets.boxes))
    optimizer = torch.optim.Adam(detector.parameters(), fused=True)
    for step in range(MAX_STEPS):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 10, 1) * (1 - step / MAX_STEPS)
        detector.call_module_hooks("anneal", step, MAX_STEPS)
        optimizer.zero_grad()
        detector.compute_loss(images, targets).total.backward()
        optimizer.step()
        if step % 10 == 9 and step > 20:
            map50 = compute_map50(detector, images, targets, boxes_by_image)
            if map50 > MIN_MAP50:
                break
    print(f"{overrides}: mAP50 {map50:.3f} after {step + 1} steps")
    assert map50 > MIN_MAP50
