"""GPU visibility and occupancy, queried through NVML, which does not initialize CUDA."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pynvml

IDLE_BYTES = 200e6  # less than any CUDA context, more than an idle MPS server
DESKTOP_MEMORY_FRACTION = 1 / 3  # allowed for a desktop whose processes are not listed

ProcessMemory = dict[int, int | None]  # bytes by process ID; Windows reports None


@dataclass(frozen=True)
class GpuInfo:
    """The state of one GPU or MIG instance."""

    id: str  # a value for CUDA_VISIBLE_DEVICES
    index: int  # as in nvidia-smi; the MIG instances of a GPU have the same index
    name: str = ""
    total_bytes: int = 0  # 0 if unknown
    used_bytes: int = 0
    compute_processes: ProcessMemory = field(default_factory=dict)
    graphics_processes: ProcessMemory = field(default_factory=dict)
    has_display: bool = False
    is_exclusive: bool = False  # the compute mode allows one process at a time

    @property
    def is_mig(self) -> bool:
        return self.id.startswith("MIG-")

    def is_busy(self, worker_count: int = 0) -> bool:
        """Return whether another program uses the GPU, on which this command has `worker_count` workers.

        Processes are counted rather than identified, because NVML's process IDs are not a container's.
        """
        graphics = self.graphics_processes
        compute_count = sum(
            pid not in graphics and (used_bytes is None or used_bytes > IDLE_BYTES)
            for pid, used_bytes in self.compute_processes.items()
        )
        if compute_count or worker_count:
            return compute_count > worker_count
        # Other containers' processes are not listed, but their memory counts as used.
        unlisted_bytes = self.used_bytes - sum(filter(None, (self.compute_processes | graphics).values()))
        if None in graphics.values() or (self.has_display and not graphics):
            return unlisted_bytes > DESKTOP_MEMORY_FRACTION * self.total_bytes
        return unlisted_bytes > IDLE_BYTES * (4 if graphics else 1)


def query_gpus() -> list[GpuInfo]:
    """Return all GPUs in PCI order, or their MIG instances; an empty list without a working driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        indices = range(pynvml.nvmlDeviceGetCount())
        return [_query_gpu(handle, index) for index in indices for handle in _list_handles(index) if handle]
    finally:
        pynvml.nvmlShutdown()


def query_visible_gpus() -> list[GpuInfo]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES selects."""
    return filter_visible_gpus(query_gpus(), os.environ, _query_cuda_order)


def filter_visible_gpus(
    gpus: Sequence[GpuInfo], environment: Mapping[str, str], query_cuda_order: Callable[[], list[str]]
) -> list[GpuInfo]:
    """Apply the `environment`'s CUDA_VISIBLE_DEVICES to `gpus`, up to its first invalid entry, as CUDA does.

    `query_cuda_order` returns the IDs by CUDA ordinal. It is called only if that can differ from PCI order.
    """
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return list(gpus)
    # The ordinal of a GPU in MIG mode refers to its first instance.
    devices = sorted({gpu.index: gpu for gpu in reversed(gpus)}.values(), key=lambda gpu: gpu.index)
    has_mixed_models = len({gpu.name for gpu in devices if not gpu.is_mig}) > 1
    visible: list[GpuInfo] = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            if has_mixed_models and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
                devices = [gpu for gpu_id in query_cuda_order() for gpu in devices if gpu.id == gpu_id]
            matches = devices[int(entry) :][:1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith(("GPU-", "MIG-")) and gpu.id.startswith(entry)]
        if len(matches) != 1 or matches[0] in visible:
            break
        visible += matches
    return visible


@cache
def _query_cuda_order() -> list[str]:
    """Return the GPU IDs by CUDA ordinal (fastest first). A subprocess keeps CUDA out of this process."""
    code = "import torch.cuda as c\nfor i in range(c.device_count()): print(c.get_device_properties(i).uuid)"
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    return [f"GPU-{uuid}" for uuid in output.split()]


def _list_handles(index: int) -> list[Any]:
    """Return the NVML handle of GPU `index`, or those of its MIG slots; None for an unavailable one."""
    handle = _call_nvml(pynvml.nvmlDeviceGetHandleByIndex, index)
    mig_mode = handle and _call_nvml(pynvml.nvmlDeviceGetMigMode, handle)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [handle]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    return [_call_nvml(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]


def _query_gpu(handle: Any, index: int) -> GpuInfo:
    def query_processes(function: Callable[..., Any]) -> ProcessMemory:
        return {process.pid: process.usedGpuMemory for process in _call_nvml(function, handle) or ()}

    # Version 1 of this call counts the driver's reserved memory, about 0.5 GB, as used.
    memory = _call_nvml(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return GpuInfo(
        pynvml.nvmlDeviceGetUUID(handle),
        index,
        _call_nvml(pynvml.nvmlDeviceGetName, handle) or "",
        memory.total if memory else 0,
        memory.used if memory else 0,
        query_processes(pynvml.nvmlDeviceGetComputeRunningProcesses),
        query_processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses),
        bool(_call_nvml(pynvml.nvmlDeviceGetDisplayActive, handle)),
        _call_nvml(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _call_nvml(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or None if this GPU, driver or container does not support the query."""
    try:
        return function(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second is no subclass of the first
        return None
