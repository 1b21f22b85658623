"""Selection of the accelerator, the precision and the number of loader workers."""

import platform
import shutil
import sys
from dataclasses import dataclass

import psutil
import torch

from pomona.errors import InputError

MAX_WORKERS = 8


@dataclass(frozen=True)
class HardwareInfo:
    """What a run computes on. The fields are the keys of `hardware` in result.json."""

    accelerator: str
    precision: str
    threads: int
    devices: int = 1
    device: str = ""


def resolve_accelerator(requested: str) -> tuple[str, int]:
    """Return Lightning's name for the `requested` accelerator, and the number of GPUs of that type."""
    if requested in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "cuda", torch.cuda.device_count()
    if requested in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps", 1
    if requested in ("auto", "cpu"):
        return "cpu", 0
    raise InputError(f"trainer.accelerator={requested}: PyTorch detects no such device. Use auto or cpu.")


def get_device_name(accelerator: str, device_index: int = 0) -> str:
    """Return the model of the CUDA GPU at `device_index`, or else the machine's architecture."""
    if accelerator == "cuda":
        return torch.cuda.get_device_name(device_index)
    return f"{platform.machine()} {'CPU' if accelerator == 'cpu' else 'GPU'}"


def get_device_memory(accelerator: str, device_index: int = 0) -> int:
    """Return the total memory, in bytes, of the CUDA GPU at `device_index`, or else of the host."""
    if accelerator == "cuda":
        return torch.cuda.get_device_properties(device_index).total_memory
    return psutil.virtual_memory().total


def resolve_precision(requested: str, accelerator: str, device_index: int = 0) -> str:
    """Return the `requested` Lightning precision, or for `auto` the fastest that the device supports."""
    if requested == "16-mixed" and accelerator == "cpu":
        raise InputError("trainer.precision=16-mixed needs a GPU. On a CPU use bf16-mixed or 32-true.")
    if requested != "auto":
        return requested
    if accelerator == "cuda":
        return "bf16-mixed" if torch.cuda.get_device_capability(device_index) >= (8, 0) else "16-mixed"
    # Without these instructions bf16 is emulated, and far slower than fp32.
    has_native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16-mixed" if accelerator == "cpu" and has_native_bf16 else "32-true"


def compute_worker_count(hardware: HardwareInfo, batch_bytes: int) -> int:
    """Return the default number of loader workers for batches of `batch_bytes`."""
    if hardware.accelerator == "cpu":
        return 0
    # A worker holds up to three batches in shared memory, of which a container may have only 64 MB.
    available_bytes = shutil.disk_usage("/dev/shm").free // 2 if sys.platform == "linux" else sys.maxsize
    return min(hardware.threads, MAX_WORKERS, available_bytes // (3 * batch_bytes))
