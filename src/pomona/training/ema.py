"""The exponential moving average (EMA) of a detector's weights, which is what is validated and saved."""

import math
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

# With the exponential ramp alone a short run averages almost nothing, and its scores fluctuate with
# BatchNorm's lagging statistics. So the average spans at least this fraction of the steps, up to a limit.
MIN_WINDOW_FRACTION, MIN_WINDOW_LIMIT = 0.1, 50


class EMACallback(Callback):
    """Updates `pl_module.ema_detector` after each optimizer step; `decay` ramps up over `ramp_steps`."""

    def __init__(self, decay: float, ramp_steps: int) -> None:
        self.decay, self.ramp_steps = decay, ramp_steps

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # On a GPU, traversing the modules at every step would take longer than the arithmetic. The entries
        # hold each module's dictionaries, not its tensors, because a module may rebind a buffer.
        self.entries: list[tuple[Any, Any, str, bool]] = []
        for module_name, average in pl_module.ema_detector.named_modules():
            source = pl_module.detector.get_submodule(module_name)
            for registry in ("_parameters", "_buffers"):
                averages, sources = getattr(average, registry), getattr(source, registry)
                names = [name for name, tensor in averages.items() if tensor is not None]
                self.entries += [(averages, sources, name, _can_average(averages[name])) for name in names]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if pl_module.pending_batch_count:
            return
        averaged, copied = dict[Tensor, Tensor](), dict[Tensor, Tensor]()  # a tied weight counts once
        for averages, sources, name, can_average in self.entries:
            (averaged if can_average else copied)[averages[name]] = sources[name]
        step = trainer.global_step
        min_window = min(1 + MIN_WINDOW_FRACTION * step, MIN_WINDOW_LIMIT)
        weight = 1 - self.decay * (1 - min(math.exp(-step / self.ramp_steps), 1 / min_window))
        torch._foreach_lerp_(list(averaged), list(averaged.values()), weight)
        if copied:
            torch._foreach_copy_(list(copied), list(copied.values()))


def _can_average(tensor: Tensor) -> bool:
    """False for counters, and for a mask of -inf, which interpolation would turn into NaN."""
    return tensor.is_floating_point() and bool(tensor.isfinite().all())
