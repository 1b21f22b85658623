"""Prints a device's highest convolution throughput in GFLOP/s, in the precision that training uses."""

import sys
import time

import torch
from torch.nn import functional

from pomona.training.devices import resolve_accelerator, resolve_precision

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
SHAPES = [(64, 80), (128, 40), (256, 40)]  # channels and spatial size
BATCH_SIZE, CALL_COUNT = 16, 5


def measure_peak_gflops(device: str) -> float:
    accelerator, _ = resolve_accelerator(device)
    options = {"device": accelerator, "dtype": DTYPES[resolve_precision("auto", accelerator)]}
    peak_flops = 0.0
    for channels, size in SHAPES:
        x, weight = (
            torch.randn(shape, **options).to(memory_format=torch.channels_last)
            for shape in ((BATCH_SIZE, channels, size, size), (channels, channels, 3, 3))
        )
        for _ in range(3):
            start_time = time.perf_counter()
            outputs = [functional.conv2d(x, weight, padding=1) for _ in range(CALL_COUNT)]
            outputs[-1][0, 0, 0, 0].item()  # synchronizes with a GPU
            seconds = time.perf_counter() - start_time
            peak_flops = max(peak_flops, CALL_COUNT * 18 * channels * x.numel() / seconds)
    return peak_flops / 1e9


if __name__ == "__main__":
    print(measure_peak_gflops(sys.argv[1]))
