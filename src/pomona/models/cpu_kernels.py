"""Switches a detector's layers to the Numba kernels of `pomona.ops`, for training on a CPU."""

from torch import nn


def enable_cpu_kernels(detector: nn.Module) -> None:
    """Let the layers of `detector` call a CPU kernel on the inputs that `pomona.ops.dispatch` supports.

    Parameter objects, state-dict keys and the random state are unchanged. A second call has no effect.
    """
    for module in list(detector.modules()):
        if getattr(module, "wraps_timm", False):
            from pomona.models.timm_kernels import replace_timm_layers  # imports timm, which is slow

            replace_timm_layers(module.get_submodule("features"))
    for module in detector.modules():
        if hasattr(module, "use_cpu_kernels"):
            module.use_cpu_kernels = True  # type: ignore[assignment]
