"""The diagnosis of CUDA installations, with a simulated driver and simulated errors of PyTorch."""

import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from pomona.training import cuda_support
from pomona.training.cuda_support import find_cuda_problem

NO_KERNEL_IMAGE = "CUDA error: no kernel image is available for execution on the device"
CUDA12_BUILD, CUDA13_BUILD = '/cu126 "torch<2.15" torchvision', "/cu132 torch torchvision"


@pytest.fixture
def simulate_machine(monkeypatch):
    def configure_machine(build, driver, capability, init_error=None, kernel_error=None):
        """Patch PyTorch and NVML. Return the list that receives the device of each kernel launch."""

        def initialize_cuda():
            if init_error:
                raise init_error

        def launch_kernel(size, device):
            launches.append(device)
            if kernel_error:
                raise RuntimeError(kernel_error)
            return torch.zeros(size)

        def get_properties(index):
            return SimpleNamespace(name="Card", uuid=f"uuid{index}", major=capability[0], minor=capability[1])

        launches = []
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(cuda_support, "find_spec", lambda _: True)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch, "ones", launch_kernel)
        monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: init_error is None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)
        results = {"Init": None, "Shutdown": None, "SystemGetDriverVersion": driver, "DeviceGetCount": 2}
        results |= {
            "DeviceGetHandleByIndex": 1,
            "DeviceGetName": "Card",
            "DeviceGetCudaComputeCapability": capability,
        }
        for name, result in results.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, result=result: result)
        return launches

    return configure_machine


def test_this_machine_has_no_problem():
    assert find_cuda_problem() is None


@pytest.mark.parametrize(
    ("build", "driver", "capability", "kernel_error", "expected"),
    [
        (None, "591.44", (8, 9), None, ["no CUDA support", "Run:", CUDA13_BUILD]),
        (None, "560.94", (8, 6), None, ["no CUDA support", "Run:", CUDA12_BUILD]),
        (None, "581.15", (6, 1), None, ["no CUDA support", "Run:", CUDA12_BUILD]),
        ("13.2", "535.54.03", (8, 0), None, ["needs NVIDIA driver 580", "has 535", "Run:", CUDA12_BUILD]),
        ("13.2", "470.82", (7, 0), None, ["Update the driver to 525", CUDA12_BUILD]),
        ("13.2", "570.86", (12, 0), None, ["Update the driver to 580", CUDA13_BUILD]),
        (
            "13.2",
            "580.65",
            (6, 1),
            NO_KERNEL_IMAGE,
            ["no kernels for the Card (compute capability 6.1)", CUDA12_BUILD],
        ),
        ("12.6", "580.65", (12, 0), NO_KERNEL_IMAGE, ["no kernels", "Run:", CUDA13_BUILD]),
        ("13.2", "470.82", (3, 7), None, ["No current build supports this GPU."]),
    ],
)
def test_problem_names_cause_and_matching_build(
    simulate_machine, build, driver, capability, kernel_error, expected
):
    init_error = RuntimeError("The NVIDIA driver on your system is too old") if build else AssertionError()
    simulate_machine(build, driver, capability, None if kernel_error else init_error, kernel_error)
    problem = find_cuda_problem()
    assert [text for text in expected if text not in problem] == []


def test_environment_without_pip_gets_a_uv_command(simulate_machine, monkeypatch):
    simulate_machine(None, "560.94", (8, 6), AssertionError())
    monkeypatch.setattr(cuda_support, "find_spec", lambda _: None)
    monkeypatch.setattr(sys, "executable", r"C:\My Tools\python.exe")
    assert r'uv pip install --python "C:\My Tools\python.exe" --torch-backend cu126 ' in find_cuda_problem()


def test_kernel_runs_once_per_gpu_model_and_not_on_skipped_gpus(simulate_machine):
    launches = simulate_machine("13.2", "580.65", (9, 0))
    for skipped_ids in ([], ["GPU-uuid1"], ["GPU-uuid0", "GPU-uuid1"]):
        assert find_cuda_problem(skipped_ids) is None
    assert launches == ["cuda:1", "cuda:0"]


def test_full_gpu_is_no_installation_problem(simulate_machine):
    simulate_machine(
        "13.2", "535.54.03", (9, 0), kernel_error="CUDA error: out of memory"
    )  # with cuda-compat
    assert find_cuda_problem() is None


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_are_no_problem(simulate_machine, monkeypatch, value):
    simulate_machine(None, "591.44", (8, 9), AssertionError())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert find_cuda_problem() is None


def test_driver_update_without_reboot_is_named(simulate_machine, monkeypatch):
    def initialize_nvml():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    simulate_machine("13.2", "580.65", (9, 0), RuntimeError("Error 803: unsupported display driver"))
    monkeypatch.setattr(pynvml, "nvmlInit", initialize_nvml)
    assert "Reboot" in find_cuda_problem()
