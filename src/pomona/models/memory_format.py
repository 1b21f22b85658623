"""Channels-last conversion that leaves users' modules with contiguous tensors.

Channels-last convolutions are faster, but `Tensor.view` fails on their outputs, and many published modules
call it. A module whose `forward` is user code therefore keeps contiguous weights, as do the torch.nn layers
in it, and forward hooks convert the tensors that pass between it and library modules. Hooks, unlike wrappers,
leave state-dict keys unchanged. A class opts out with the attribute `supports_channels_last = True`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

CHANNELS_LAST_PACKAGES = {"pomona", "timm", "torchvision"}


def apply_memory_format(module: nn.Module, parent_format: torch.memory_format = torch.channels_last) -> None:
    """Convert the weights of `module` in place, and add hooks where its format is not `parent_format`."""
    memory_format = _select_memory_format(module, parent_format)
    if memory_format != parent_format:
        module.register_forward_pre_hook(partial(_convert_inputs, memory_format), with_kwargs=True)
        if not hasattr(module, "compute_loss"):  # a head's or detector's output goes back to its own methods
            module.register_forward_hook(partial(_convert_output, parent_format))
    # `Module.to` would raise on a 5-D weight.
    module._apply(lambda x: x.to(memory_format=memory_format) if x.ndim == 4 else x, recurse=False)
    for child in module.children():
        apply_memory_format(child, memory_format)


def _select_memory_format(module: nn.Module, parent_format: torch.memory_format) -> torch.memory_format:
    if getattr(module, "supports_channels_last", False):
        return torch.channels_last
    forward = getattr(type(module), "forward", None)  # a TorchScript class has none
    if _get_package(forward) not in {"torch", *CHANNELS_LAST_PACKAGES}:
        return torch.contiguous_format
    is_torch_layer = CHANNELS_LAST_PACKAGES.isdisjoint(map(_get_package, type(module).__mro__))
    return parent_format if is_torch_layer else torch.channels_last


def _get_package(definition: Any) -> str:
    return getattr(definition, "__module__", "").partition(".")[0]


def _convert_inputs(memory_format: torch.memory_format, _module: nn.Module, *inputs: Any) -> Any:
    return tree_map_only(
        Tensor, lambda x: x.contiguous(memory_format=memory_format) if x.ndim == 4 else x, inputs
    )


def _convert_output(memory_format: torch.memory_format, module: nn.Module, _inputs: Any, output: Any) -> Any:
    return _convert_inputs(memory_format, module, output)[0]
