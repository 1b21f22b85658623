"""A training batch as CUDA graphs, because a small model on a GPU is limited by kernel launches.

The network's forward and backward passes are captured, and the loss between them if its shapes are static.
A replay runs no Python code, so a graph is used only after it has reproduced the eager gradients.
"""

import gc
import logging
import operator
import pickle
import random
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from pomona.data.batching import Batch, Targets
from pomona.losses.base import LossOutput
from pomona.models.detector import ComposedDetector, Detector

logger = logging.getLogger(__name__)

# The modules of the callbacks that are known not to modify the detector.
READ_ONLY_CALLBACKS = re.compile(
    r"pomona\.|lightning\.pytorch\.callbacks\.(model_|early_stopping|lr_monitor|timer|device_stats|progress)"
)

type LossTerms = dict[str, Tensor]
type BackwardPass = Callable[[LossOutput], LossTerms]  # runs the backward pass; returns the terms to log


def create_graph_runner(
    detector: Detector, backward: BackwardPass, trainer: Trainer
) -> "CUDAGraphRunner | None":
    """Return a runner for `detector`, or log why the run must train eagerly and return None."""
    unknown_callbacks = [type(item).__name__ for item in trainer.callbacks if not _is_graph_safe(item)]  # type: ignore[attr-defined]
    if not (isinstance(detector, ComposedDetector) and detector.head.supports_cuda_graphs):
        reason = "the detector does not support them"
    elif trainer.world_size > 1:
        reason = "a replay would skip DistributedDataParallel's gradient hooks"
    elif torch.is_anomaly_enabled() or torch.are_deterministic_algorithms_enabled():
        reason = "trainer.detect_anomaly and trainer.deterministic can synchronize with the host"
    elif (
        unknown_callbacks
    ):  # a replay would ignore its freezing a layer, adding a hook or replacing a gradient
        reason = f"the callback {unknown_callbacks[0]} does not set `supports_cuda_graphs = True`"
    else:
        return CUDAGraphRunner(detector, backward)
    logger.info("Training without CUDA graphs: %s.", reason)
    return None


def _is_graph_safe(callback: Callback) -> bool:
    return getattr(
        callback, "supports_cuda_graphs", bool(READ_ONLY_CALLBACKS.match(type(callback).__module__))
    )


class CUDAGraphRunner:
    """Captures `detector` for each batch shape, and replays it while its Python attributes are unchanged.

    It accumulates into the parameters' gradients, which must be zeroed in place and never replaced.
    """

    def __init__(self, detector: ComposedDetector, backward: BackwardPass) -> None:
        self.detector, self.backward = detector, backward
        self.attributes = AttributeTracker(detector)
        self.captured_steps: dict[torch.Size, CapturedStep] = {}  # by the shape of the batch's pixels
        self.stable_batch_count, self.capture_backoff = 0, 1

    def pad_targets(self, targets: Targets) -> Targets:
        """Return the host's `targets` in pinned memory, padded to a static size if the loss allows it."""
        return tree_map_only(Tensor, Tensor.pin_memory, self.detector.pad_targets(targets))

    def __call__(self, batch: Batch) -> LossTerms | None:
        """Replay `batch` and return its loss terms. Without a graph, return None and add no gradients."""
        # With autocast's cache, a weight that was cast before the capture would never be cast again.
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            if self.attributes.poll_changes():
                self.stable_batch_count, self.captured_steps = 0, {}
            if self.stable_batch_count == self.capture_backoff:
                self.capture_backoff *= 2  # or a module that changes periodically is captured repeatedly
                self.stable_batch_count = self.capture_backoff
                self.pool = torch.cuda.graph_pool_handle()
                self._add_batch_shape(batch)
            elif self.captured_steps and batch.pixels.shape not in self.captured_steps:
                self._add_batch_shape(batch)
            self.stable_batch_count += 1
            return self.captured_steps[batch.pixels.shape](batch) if self.captured_steps else None

    def _add_batch_shape(self, batch: Batch) -> None:
        if failure_reason := self._capture_step(batch):
            self.captured_steps = {}
        outcome = f"not captured: {failure_reason}" if failure_reason else "captured as CUDA graphs"
        logger.info("Batches of %d are %s.", len(batch.pixels), outcome)

    def _capture_step(self, batch: Batch) -> str | None:
        """Capture and verify a step for the shape of `batch`; return the reason if that fails."""
        with isolate_training_state(self.detector) as eager_gradients, CaptureSafetyCheck() as safety_check:
            self._run_eager_probe(batch)
        if self.attributes.poll_changes():
            return "a module changes its attributes in its forward pass"
        if safety_check.failure_reason:
            return safety_check.failure_reason
        with isolate_training_state(self.detector) as replayed_gradients:
            captured_step = CapturedStep(self.detector, self.backward, batch, self.pool)
            captured_step.replay_probe()
        if not are_gradients_close(replayed_gradients, eager_gradients):
            return "the replayed gradients differ, as they do if a kernel ignores the current stream"
        self.captured_steps[batch.pixels.shape] = captured_step
        return None

    def _run_eager_probe(self, batch: Batch) -> None:
        """A separate method, so that the autograd graph is freed before the capture."""
        outputs = _list_differentiable_outputs(self.detector(batch.to_network_input()))
        with torch.autocast("cuda", enabled=False):
            torch.autograd.backward(outputs, list(map(_create_probe_gradient, outputs)))


class CapturedStep:
    """The graphs for the shape of `batch`. All shapes share `pool`, since their replays never overlap."""

    def __init__(self, detector: ComposedDetector, backward: BackwardPass, batch: Batch, pool: Any) -> None:
        self.detector, self.backward, self.pixels = detector, backward, batch.pixels.clone()
        gc.collect()  # the autograd nodes of an earlier pass would tie this one to their stream
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _capture_graph(self.forward_graph, pool):
            logits = detector(batch._replace(pixels=self.pixels).to_network_input())
        self.logits = tree_map_only(Tensor, _detach_as_leaf, logits)
        leaves = _list_differentiable_outputs(self.logits)
        self.logit_gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        with _capture_graph(self.backward_graph, pool), torch.autocast("cuda", enabled=False):
            torch.autograd.backward(_list_differentiable_outputs(logits), self.logit_gradients)
        self.loss_graphs: dict[int, tuple[torch.cuda.CUDAGraph, Targets, LossTerms]] = {}  # by box count
        self.loss_pool = torch.cuda.graph_pool_handle()  # separate: the activations are live during a loss

    def __call__(self, batch: Batch) -> LossTerms:
        """Accumulate the gradients of `batch`, and return its loss terms, valid until the next call."""
        self.pixels.copy_(batch.pixels)
        self.forward_graph.replay()
        is_padded = batch.targets.pair_capacity is not None
        terms = self._replay_loss(batch.targets) if is_padded else self._run_loss(batch.targets)
        self.backward_graph.replay()
        return terms

    def replay_probe(self) -> None:
        """Replay both passes on the captured batch, with the probe gradient instead of a loss."""
        self.forward_graph.replay()
        outputs = _list_differentiable_outputs(self.logits)
        torch._foreach_copy_(self.logit_gradients, list(map(_create_probe_gradient, outputs)))
        self.backward_graph.replay()

    def _run_loss(self, targets: Targets) -> LossTerms:
        torch._foreach_zero_(self.logit_gradients)
        return self.backward(self.detector.compute_loss_from_logits(self.logits, targets))

    def _replay_loss(self, targets: Targets) -> LossTerms:
        if (box_count := len(targets.boxes)) not in self.loss_graphs:
            graph, static_targets = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, targets)
            with _capture_graph(graph, self.loss_pool):
                self.loss_graphs[box_count] = graph, static_targets, self._run_loss(static_targets)
        graph, static_targets, terms = self.loss_graphs[box_count]
        for static_tensor, tensor in zip(static_targets[:3], targets[:3], strict=True):
            static_tensor.copy_(tensor)
        graph.replay()
        return terms


class AttributeTracker:
    """Tracks the Python attributes of the modules in `network`, such as a dropout rate or a counter."""

    def __init__(self, network: nn.Module) -> None:
        self.namespaces = [names for module in network.modules() for names in (vars(module), module._buffers)]
        self.values: list[Any] = []
        self.poll_changes()

    def poll_changes(self) -> bool:
        """Return whether an attribute has changed since the last call, ignoring in-place updates."""
        previous, current = self.values, list(chain.from_iterable(map(dict.values, self.namespaces)))
        self.values = current
        if len(previous) != len(current):
            return True
        return not (all(map(operator.is_, previous, current)) or all(map(_is_equal, previous, current)))


class CaptureSafetyCheck(ExitStack):
    """A context that sets `failure_reason` if its block does something that a replay would omit."""

    failure_reason: str | None = None

    def __enter__(self) -> Self:
        self.rng_state = _serialize_host_rng_state()
        self.callback(self._set_failure_reason)
        self.warnings = self.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("always", "called a synchronizing CUDA")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        self.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        return self

    def _set_failure_reason(self) -> None:
        unrelated = [warning for warning in self.warnings if "synchronizing CUDA" not in str(warning.message)]
        if len(unrelated) < len(self.warnings):
            self.failure_reason = "a module synchronizes with the host"
        elif self.rng_state != _serialize_host_rng_state():
            self.failure_reason = "a module draws random numbers on the host"
        for warning in unrelated:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


@contextmanager
def isolate_training_state(network: nn.Module) -> Iterator[list[Tensor]]:
    """Restore the buffers, gradients and RNG state of `network` after the block.

    Yields a list that receives the block's gradients on exit.
    """
    for parameter in network.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    state, block_gradients = [*gradients, *network.buffers()], list[Tensor]()
    saved_state = [tensor.clone() for tensor in state]
    torch._foreach_zero_(gradients)
    with torch.random.fork_rng([torch.cuda.current_device()]):
        yield block_gradients
    block_gradients += [gradient.clone() for gradient in gradients]
    for tensor, saved_tensor in zip(state, saved_state, strict=True):
        tensor.copy_(saved_tensor)


def are_gradients_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    """Return whether each tensor of `actual` matches `expected`, within 16-bit non-deterministic rounding."""
    errors = torch.stack(torch._foreach_norm(torch._foreach_sub(actual, expected)))
    norms = torch.stack(torch._foreach_norm(expected))
    return bool((errors <= 0.1 * (norms + norms.median())).all())


def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any) -> AbstractContextManager[None]:
    """The error mode is thread-local, because the loader's pinning thread keeps running."""
    return torch.cuda.graph(graph, pool, capture_error_mode="thread_local")


def _list_differentiable_outputs(logits: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(logits) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _detach_as_leaf(output: Tensor) -> Tensor:
    """Return a leaf on the memory of `output`, at which the loss's backward pass ends."""
    leaf = output.detach().requires_grad_(output.requires_grad)
    leaf.grad = torch.zeros_like(leaf) if leaf.requires_grad else None
    return leaf


def _create_probe_gradient(output: Tensor) -> Tensor:
    """Return a dense gradient for `output` that needs no targets."""
    return output.detach().cos() / 1000


def _is_equal(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in (int, float, str) and first == second)


def _serialize_host_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
