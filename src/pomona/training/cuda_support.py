"""Checks that the installed PyTorch can use this machine's NVIDIA GPUs, and names the build that can."""

import os
import subprocess
import sys
import warnings
from collections.abc import Collection
from importlib.util import find_spec

import pynvml
import torch

MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by major CUDA version
MIN_CUDA13_CAPABILITY = (7, 5)
CUDA12_CAPABILITIES = ((5, 0), (9, 0))  # the lowest and the highest of the cu126 build

Capability = tuple[int, int]


def find_cuda_problem(skipped_gpu_ids: Collection[str] = ()) -> str | None:
    """Run a kernel on each type of visible GPU. If that fails, return the cause and the install command.

    Initializes CUDA in this process. Returns None without a visible NVIDIA GPU, and for an error that the
    installation does not explain, such as a full GPU. No context is created on `skipped_gpu_ids` (UUIDs).
    """
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().startswith((*"0123456789", "GPU-", "MIG-")):
        return None
    failed_gpu, skipped_uuids = None, {gpu_id[4:] for gpu_id in skipped_gpu_ids}
    try:
        with warnings.catch_warnings(action="ignore"):  # their advice may name a build that does not exist
            torch.cuda.init()
            devices = enumerate(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
            by_name = {gpu.name: (index, gpu) for index, gpu in devices if str(gpu.uuid) not in skipped_uuids}
            for index, gpu in by_name.values():
                failed_gpu = (gpu.major, gpu.minor), gpu.name
                torch.ones(1, device=f"cuda:{index}").add(1).item()
        return None
    except Exception as error:  # a CPU-only build raises AssertionError
        error_text = str(error)
    try:
        driver_version, gpus = _query_driver()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return "The NVIDIA driver was updated, but the old kernel module is still loaded. Reboot."
        return None
    return _explain_failure(error_text, driver_version, *(failed_gpu or max(gpus))) if gpus else None


def _query_driver() -> tuple[int, list[tuple[Capability, str]]]:
    """Return the driver's major version, and the compute capability and name of each GPU."""
    pynvml.nvmlInit()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        capabilities = map(pynvml.nvmlDeviceGetCudaComputeCapability, handles)
        gpus = list(zip(capabilities, map(pynvml.nvmlDeviceGetName, handles), strict=True))
        return int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]), gpus
    finally:
        pynvml.nvmlShutdown()


def _explain_failure(error_text: str, driver_version: int, capability: Capability, name: str) -> str | None:
    build, gpu = f"torch {torch.__version__}", f"{name} (compute capability {capability[0]}.{capability[1]})"
    minimum = MIN_DRIVER_VERSIONS.get(int((torch.version.cuda or "0").partition(".")[0]), 0)
    if torch.version.cuda is None:
        cause = f"{build} has no CUDA support, so it cannot use the {gpu}."
    elif "no kernel image" in error_text:
        cause = f"{build} has no kernels for the {gpu}; CUDA_VISIBLE_DEVICES can hide it."
    elif driver_version < minimum and not torch.cuda.is_initialized():  # cuda-compat can lift the minimum
        cause = f"{build} needs NVIDIA driver {minimum} or newer, but the {gpu} has {driver_version}."
    else:
        return None
    if capability < CUDA12_CAPABILITIES[0]:
        return f"{cause} No current build supports this GPU."
    is_legacy = capability < MIN_CUDA13_CAPABILITY or driver_version < MIN_DRIVER_VERSIONS[13]
    cuda_version = 12 if is_legacy and capability <= CUDA12_CAPABILITIES[1] else 13
    minimum = MIN_DRIVER_VERSIONS[cuda_version]
    action = f"Update the driver to {minimum} or newer, and run" if driver_version < minimum else "Run"
    return f"{cause} {action}:\n  {_format_install_command(cuda_version)}"


def _format_install_command(cuda_version: int) -> str:
    # PyTorch 2.14 is the last release with a CUDA 12 build.
    backend, requirement = ("cu126", '"torch<2.15"') if cuda_version == 12 else ("cu132", "torch")
    python = subprocess.list2cmdline([sys.executable])
    if find_spec("pip"):  # --force-reinstall would also replace NumPy with the version in PyTorch's index
        pip, source = f"{python} -m pip", f"--index-url https://download.pytorch.org/whl/{backend}"
        return f"{pip} uninstall -y torch torchvision\n  {pip} install {source} {requirement} torchvision"
    reinstall = "--reinstall-package torch --reinstall-package torchvision"
    return f"uv pip install --python {python} --torch-backend {backend} {reinstall} {requirement} torchvision"
