"""Parameter and FLOP counts of a detector and of its submodules."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

# Formulas, on the shapes of their arguments, for the operators that torch counts as zero.
FLOP_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *qkv, **_: sdpa_flop_count(*qkv[:3]),
    torch.ops.torchvision.deform_conv2d: (
        lambda _x, weight, *_, out_shape, **__: 2 * math.prod(out_shape) * math.prod(weight[1:])
    ),
}


@dataclass
class ModuleComplexity:
    """One row of `pomona describe`. The field names are JSON keys."""

    name: str  # "" for the detector itself
    kind: str  # the class name
    parameters: int  # the number of trainable parameters
    gflops: float = 0.0
    shapes: tuple[tuple[int, ...], ...] = ()  # of the outputs, without the batch dimension


@torch.no_grad()
def measure_complexity(detector: nn.Module, image_size: int, depth: int = 0) -> list[ModuleComplexity]:
    """Measure `detector`, then its submodules down to `depth`, on one square image of `image_size` pixels.

    GFLOPs are twice the multiply-adds of the convolutions and matrix products of the unfused model.
    """
    counter, rows = FlopCounterMode(display=False, custom_mapping=FLOP_FORMULAS), []

    def start_counting(row: ModuleComplexity, *_: Any) -> None:
        row.gflops -= counter.get_total_flops() / 1e9

    def stop_counting(row: ModuleComplexity, _module: nn.Module, _inputs: Any, output: Any) -> None:
        row.gflops += counter.get_total_flops() / 1e9
        row.shapes = tuple(tuple(x.shape[1:]) for x in tree_leaves(output) if isinstance(x, Tensor))

    image = torch.zeros(1, 3, image_size, image_size, device=next(detector.parameters()).device)
    with ExitStack() as cleanup, counter:
        for name, module in detector.named_modules():
            parameter_count = sum(tensor.numel() for tensor in module.parameters() if tensor.requires_grad)
            if not name or (parameter_count and name.count(".") < depth):
                rows.append(row := ModuleComplexity(name, type(module).__name__, parameter_count))
                for callee in module if isinstance(module, nn.ModuleList) else [module]:
                    cleanup.enter_context(callee.register_forward_pre_hook(partial(start_counting, row)))
                    cleanup.enter_context(callee.register_forward_hook(partial(stop_counting, row)))
        cleanup.callback(detector.train, detector.training)
        detector.eval()(image.to(memory_format=torch.channels_last))
    return rows
