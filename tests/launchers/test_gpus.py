"""GPU visibility and occupancy, on simulated NVML data."""

from dataclasses import replace

import pynvml
import pytest

from pomona.launchers.gpus import GpuInfo, filter_visible_gpus, query_gpus
from tests.launchers.support import GB

A, B, C = (GpuInfo(f"GPU-{name}", index, "H100", 80 * GB) for index, name in enumerate(("aa1", "aa2", "c")))
MIG_INSTANCES = [GpuInfo(f"MIG-{name}", 1, "A100 MIG", 10 * GB) for name in "xy"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [A, B, C]),
        ("", []),
        ("-1", []),
        ("2, 0", [C, A]),
        ("0,7,1", [A]),
        ("GPU-c,GPU-aa2", [C, B]),
        ("GPU-aa", []),
    ],
)
def test_cuda_visible_devices_is_parsed_as_by_cuda(value, expected):
    environment = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
    assert filter_visible_gpus([A, B, C], environment, None) == expected


def test_ordinals_follow_cuda_order_for_mixed_models():
    gpus, environment = [replace(A, name="T400"), B], {"CUDA_VISIBLE_DEVICES": "0"}
    assert filter_visible_gpus(gpus, environment, lambda: [B.id, A.id]) == [B]
    assert filter_visible_gpus(gpus, environment | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, None) == gpus[:1]


def test_ordinal_of_mig_gpu_selects_first_instance():
    assert (
        filter_visible_gpus([A, *MIG_INSTANCES], {"CUDA_VISIBLE_DEVICES": "1,MIG-y"}, None) == MIG_INSTANCES
    )


@pytest.mark.parametrize(
    ("used_bytes", "compute", "graphics", "has_display", "worker_count", "expected"),
    [
        (4e6, {}, {}, False, 0, False),
        (GB, {7: GB}, {}, False, 0, True),
        (GB, {}, {}, False, 0, True),  # another container's process
        (3e7, {7: 3e7}, {}, False, 0, False),  # an idle MPS server
        (2.3 * GB, {}, {7: 2 * GB}, True, 0, False),
        (9 * GB, {}, {7: 2 * GB}, True, 0, True),
        (2 * GB, {}, {}, True, 0, False),  # a desktop, queried from a container
        (2 * GB, {7: None}, {7: None}, False, 0, False),  # a Windows desktop
        (2 * GB, {7: None, 8: None}, {7: None}, False, 0, True),
        (9 * GB, {7: 4 * GB, 8: 4 * GB}, {}, False, 2, False),
        (9 * GB, {7: 4 * GB, 8: 4 * GB}, {}, False, 1, True),
        (9 * GB, {}, {}, False, 1, False),
    ],
)
def test_is_busy_detects_other_programs(used_bytes, compute, graphics, has_display, worker_count, expected):
    gpu = GpuInfo("GPU-a", 0, "H100", 80 * GB, used_bytes, compute, graphics, has_display)
    assert gpu.is_busy(worker_count) == expected


def test_driver_without_process_queries_still_lists_gpus(monkeypatch):
    """pynvml turns a missing function into NVMLLibraryMismatchError, which is not an NVMLError."""

    def find_function(name):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", find_function)
    results = {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": "handle"}
    for name, result in (results | {"DeviceGetUUID": "GPU-a"}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, result=result: result)
    with pytest.raises(pynvml.NVMLLibraryMismatchError):
        pynvml.nvmlDeviceGetComputeRunningProcesses("handle")
    assert query_gpus() == [GpuInfo("GPU-a", 0)]
