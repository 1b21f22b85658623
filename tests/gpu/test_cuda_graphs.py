import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from pomona.data.batching import Batch
from pomona.training.cuda_graphs import CUDAGraphRunner
from tests.models.helpers import create_detector, create_targets


def run_backward(output):
    with torch.autocast("cuda", enabled=False):
        output.total.backward()
    return {name: term.detach() for name, term in output.terms.items()}


def run_step(runner, batch):
    return runner(batch) or run_backward(
        runner.detector.compute_loss(batch.to_network_input(), batch.targets)
    )


def create_batch(seed, image_count=4, box_count=6, detector=None):
    """With a `detector`, the targets are padded as in training."""
    generator = torch.Generator().manual_seed(seed)
    corners = (torch.rand(box_count, 2, generator=generator) * 80).tolist()
    rows = [
        (i * image_count // box_count, 0, x, y, x + 20 + i % 20, y + 30) for i, (x, y) in enumerate(corners)
    ]
    targets = detector.pad_targets(create_targets(*rows)) if detector else create_targets(*rows)
    pixels = torch.randint(256, (image_count, 128, 128, 3), generator=generator, dtype=torch.uint8)
    return Batch(
        pixels.cuda(), tree_map_only(torch.Tensor, torch.Tensor.cuda, targets), list(range(image_count))
    )


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors if tensor is not None])


@pytest.mark.parametrize(
    "model",
    [
        "",
        "model=apple",
        "model=citrus",
        "model=pear",
        "model=green_apple",
        "model=yolov5",
        "model/head=dyhead",
    ],
)
def test_replay_matches_eager_gradients(model, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager = create_detector(model).cuda()
    captured = copy.deepcopy(eager)
    runner = CUDAGraphRunner(captured, run_backward)
    # Includes a smaller batch, one without boxes, and one that needs more padding.
    for seed, counts in enumerate([(4, 6)] * 4 + [(3, 5), (4, 0), (4, 300), (4, 6), (3, 9)]):
        for detector in (eager, captured):
            detector.zero_grad(set_to_none=False)
            detector.call_module_hooks("anneal", seed / 10, 10)
        batch = create_batch(seed, *counts)
        expected_terms = run_backward(eager.compute_loss(batch.to_network_input(), batch.targets))
        terms = run_step(runner, create_batch(seed, *counts, detector=captured))
        torch.testing.assert_close(terms, expected_terms, rtol=1e-2, atol=1e-4)
        expected, actual = (
            flatten_tensors(parameter.grad for parameter in detector.parameters())
            for detector in (eager, captured)
        )
        assert (actual - expected).norm() < 0.02 * expected.norm()
    expected, actual = flatten_tensors(eager.buffers()), flatten_tensors(captured.buffers())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert len(runner.captured_steps) == 2


def test_replay_never_synchronizes_with_the_host():
    detector = create_detector("").cuda()
    runner = CUDAGraphRunner(detector, run_backward)
    batches = [create_batch(seed, detector=detector) for seed in range(5)]
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        for batch in batches[:4]:
            run_step(runner, batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            terms = runner(batches[4])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(term.isfinite() for term in terms.values())


class LambdaModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.call_count, self.gain = function, 0, 1.0
        self.scratch = torch.zeros(4, 1, 1, 1, device="cuda")

    def forward(self, x):
        return self.function(self, x * self.gain)


def count_calls(module, x):
    module.call_count += 1
    return x


def synchronize_in_backward(module, x):
    x.register_hook(lambda gradient: gradient * (gradient.abs().max().item() >= 0))
    return x


def use_default_stream(module, x):
    with torch.no_grad(), torch.cuda.stream(torch.cuda.default_stream()):
        torch.mul(x[:, :1, :1, :1], 0.5, out=module.scratch)
    return x * module.scratch


@pytest.mark.parametrize(
    "function",
    [
        use_default_stream,
        count_calls,
        synchronize_in_backward,
        lambda module, x: x * random.random(),
        lambda module, x: x * float(torch.rand(())),
        lambda module, x: x if x.mean() > 0 else -x,
    ],
)
def test_module_that_needs_the_host_is_never_captured(function):
    detector = create_detector("").cuda()
    detector.neck_attention[0] = LambdaModule(function)
    runner = CUDAGraphRunner(detector, run_backward)
    for seed in range(6):
        run_step(runner, create_batch(seed, detector=detector))
        assert not runner.captured_steps


def test_changed_attribute_invalidates_the_graphs():
    detector = create_detector("").cuda()
    module = detector.neck_attention[0] = LambdaModule(lambda module, x: x)
    runner, batch = CUDAGraphRunner(detector, run_backward), create_batch(0, detector=detector)
    losses_before = [float(run_step(runner, batch)["class"]) for _ in range(4)]
    assert runner.captured_steps
    module.gain = 0.0
    losses_after = [float(run_step(runner, batch)["class"]) for _ in range(5)]
    assert runner.captured_steps
    assert losses_after == pytest.approx([losses_after[0]] * 5, rel=1e-3)
    assert losses_after[0] != pytest.approx(losses_before[0], rel=1e-3)
