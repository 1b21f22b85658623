"""What each CPU kernel saves of a training step, on one thread, in a model that uses it.

A kernel for one instruction set is measured only on a CPU that has it.
"""

import argparse
import statistics
from typing import NamedTuple
from unittest.mock import patch

import torch
from models import create_workload, measure_seconds, restart_with_worker_environment

from pomona.ops import dispatch


class Kernel(NamedTuple):
    name: str
    overrides: str
    predicate: str  # the function of `dispatch` that selects it
    is_available: bool = True


KERNELS = [
    Kernel("bf16 convolution", "model=yolo11", "supports_bf16_conv", dispatch.IS_AVX512_BF16),
    Kernel("BatchNorm and activation", "model=yolov8", "_supports_norm_layers"),
    Kernel("Depthwise convolution", "model=orchard", "supports_depthwise_conv"),
    Kernel("Bilinear sampling", "model/block=c2f_dcn", "supports_channelwise_op"),
    Kernel("Winograd", "model=yolov8", "supports_conv3x3", dispatch.IS_AVX2),
]


def measure_saving(kernel: Kernel, options: argparse.Namespace) -> float:
    """Return the median fraction of the step's time without `kernel` that it saves."""
    run_step = create_workload(kernel.overrides, options.batch_size, options.image_size).run_training_step
    disable_kernel = patch.object(dispatch, kernel.predicate, lambda *_: False)
    times = measure_seconds([disable_kernel(run_step), run_step], options.seconds)
    return statistics.median(1 - enabled / disabled for disabled, enabled in zip(*times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-size", type=int, default=320)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=5, help="duration of the steps with each kernel")
    options = parser.parse_args()
    restart_with_worker_environment()
    torch.set_num_threads(1)
    print("| Kernel | Model | Time saved |\n|---|---|---:|")
    for kernel in (kernel for kernel in KERNELS if kernel.is_available):
        print(f"| {kernel.name} | `{kernel.overrides}` | {measure_saving(kernel, options):.0%} |", flush=True)


if __name__ == "__main__":
    main()
