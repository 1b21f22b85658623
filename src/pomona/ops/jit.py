"""Numba utilities: compilation, PyTorch's thread count, bfloat16 access and array views.

Kernels take float32, or the bits of bfloat16 as uint16, and compute in float32.
"""

import hashlib
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import binding, ir
from numba.extending import overload
from numpy import float32, uint16, uint32
from torch import Tensor

from pomona.ops.dispatch import HAS_BF16_INSTRUCTIONS

Gradients = tuple[Tensor | None, ...]

# Untyped, because callers omit the first parameter of an intrinsic.
intrinsic: Callable[..., Any] = numba.extending.intrinsic

CHUNK_ELEMENT_COUNT = 450_000  # per thread, so that a chunk stays in the CPU cache
# Numba validates a cached kernel by its own file only, although it contains the kernels that it calls.
SOURCE_DIGEST = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
).digest()


def compile_serial(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` with `numba.njit(**options)`, cached on disk if possible."""
    # No reassociation: sums keep their order, so a result does not depend on the vector width.
    compiler = partial(numba.njit, **{"fastmath": {"contract"}, "error_model": "numpy"} | options)
    try:
        kernel: Any = compiler(cache=True)(function)
    except RuntimeError:  # neither the installation nor the home directory is writable
        return compiler()(function)
    kernel._cache._cache_file._source_stamp = SOURCE_DIGEST
    return kernel


def compile_entry_point(function: Callable[..., Any], **options: Any) -> Any:
    """Like `compile_serial`, for a function that Python calls. Processes compile it one at a time."""
    kernel = compile_serial(function, **options)
    kernel.targetctx.refresh()  # most of the first call's time, which need not hold the lock
    if cache_path := kernel.stats.cache_path:
        # Numba writes its index before the code, so another process could load the code of other types.
        kernel.compile = FileLock(Path(cache_path, "kernels.lock"), mode=0o666)(kernel.compile)
    return kernel


def compile_parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` to run on PyTorch's thread count.

    Its body should be a `prange` over one serial kernel; a longer body takes many times as long to compile.
    """
    kernel = compile_entry_point(function, parallel=True)

    def run_kernel(*arguments: Any) -> None:
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        kernel(*arguments)

    return run_kernel


def to_float32(value: Any) -> float32:
    """Convert `value`, an element of an array from `to_array`, to float32."""
    raise NotImplementedError("to_float32 is available only in compiled code.")


def to_storage_type(value: float32, array: np.ndarray) -> Any:
    """Convert `value` to the element type of `array`."""
    raise NotImplementedError("to_storage_type is available only in compiled code.")


@intrinsic
def clamp_value(_typing_context: Any, _value: Any, _low: Any, _high: Any) -> tuple[Any, Callable[..., Any]]:
    """Clamp a float32 value, NaN included, between two bounds. Python's `min` compiles to a slower blend."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value, low, high = arguments
        value = builder.select(builder.fcmp_ordered("<", value, high), value, high)
        return builder.select(builder.fcmp_ordered(">", value, low), value, low)

    return numba.float32(*[numba.float32] * 3), generate_code


@intrinsic
def _round_natively(_typing_context: Any, _value: Any) -> tuple[Any, Callable[..., Any]]:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], BFloat16Type()), ir.IntType(16))

    return numba.uint16(numba.float32), generate_code


class BFloat16Type(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


@overload(to_float32)
def _overload_to_float32(value):  # type: ignore[no-untyped-def]
    if value == numba.float32:
        return lambda value: value
    return lambda value: uint32(value << 16).view(float32)


@overload(to_storage_type)
def _overload_to_storage_type(value, array):  # type: ignore[no-untyped-def]
    if array.dtype == numba.float32:
        return lambda value, array: value
    if HAS_BF16_INSTRUCTIONS:
        return lambda value, array: _round_natively(value)

    def round_to_nearest_even(value, array):  # type: ignore[no-untyped-def]
        bits = float32(value).view(uint32)
        return uint16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    return round_to_nearest_even


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view of `tensor`; of its bits if it is bfloat16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def to_row_array(x: Tensor) -> np.ndarray:
    """Return `x` (N, C, H, W) as an array (N, H, W × C): a view if `x` is channels-last, else a copy."""
    return to_array(x.permute(0, 2, 3, 1).contiguous().flatten(2))


def split_rows(row_count: int, row_size: int, min_row_count: int = 1) -> Iterator[tuple[int, int]]:
    """Split `row_count` rows of `row_size` elements into cache-sized chunks of (first row, row count)."""
    step = max(CHUNK_ELEMENT_COUNT // row_size, min_row_count) * torch.get_num_threads()
    return ((start, min(step, row_count - start)) for start in range(0, row_count, step))


def _start_thread_pool() -> None:
    """Start Numba's threads, and restore the process state that this changes."""
    thread_count, start_method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)  # else Numba leaks a semaphore
    numba.get_num_threads()
    multiprocessing.set_start_method(start_method, force=True)
    torch.set_num_threads(thread_count)  # Numba has resized the OpenMP pool that it shares with PyTorch


_start_thread_pool()
# LLVM interleaves the iterations of short loops only. Without it, a sigmoid's latency costs a third more.
binding.set_option("", "--small-loop-cost=400")
