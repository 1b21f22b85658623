import logging
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pomona.errors import InputError
from pomona.launchers.gpus import GpuInfo
from pomona.launchers.preflight import ResourceEstimate
from pomona.launchers.scheduler import ResourceRequest, Scheduler, read_cgroup_memory_limit
from tests.launchers.support import GB, build_trainer_config, plan_tiny_runs

A, B, C = (GpuInfo(f"GPU-{name}", index, "H100", 80 * GB) for index, name in enumerate("abc"))
SMALL_RUN = ResourceEstimate("cuda", 3 * GB, 4 * GB)


def build_scheduler(*gpus, core_count=64, host_bytes=500 * GB, use_busy_gpus=False):
    return Scheduler(core_count, host_bytes, host_bytes, lambda: list(gpus), use_busy_gpus)


def allocate_until_full(scheduler, estimate=SMALL_RUN, **trainer):
    active = []
    while allocation := scheduler.allocate_resources(
        ResourceRequest(estimate, build_trainer_config(**trainer)), active
    ):
        active.append(allocation)
    return active


def list_assigned_gpus(scheduler, estimate=SMALL_RUN, **trainer):
    allocations = allocate_until_full(scheduler, estimate, **trainer)
    return [allocation.description.removeprefix("GPU ") for allocation in allocations]


def test_runs_are_spread_over_gpus_and_then_packed():
    assert list_assigned_gpus(build_scheduler(A, B)) == ["0", "1"] * 4
    assert list_assigned_gpus(build_scheduler(A, B, core_count=8)) == ["0", "1"] * 2
    assert list_assigned_gpus(build_scheduler(A, B, host_bytes=7 * GB)) == ["0", "1"]
    assert list_assigned_gpus(build_scheduler(A, core_count=2), runs_per_gpu=6) == ["0"] * 6


@pytest.mark.parametrize(("gigabytes", "run_count"), [(20, 3), (30, 2), (200, 1)])
def test_gpu_memory_limits_packing(gigabytes, run_count):
    assert (
        list_assigned_gpus(build_scheduler(A), replace(SMALL_RUN, gpu_bytes=gigabytes * GB))
        == ["0"] * run_count
    )


@pytest.mark.parametrize("gpu", [replace(A, is_exclusive=True), GpuInfo("0", 0)])
def test_exclusive_or_unlisted_gpu_takes_one_run(gpu):
    assert list_assigned_gpus(build_scheduler(gpu)) == ["0"]


def test_multi_rank_run_does_not_share_gpus():
    assert list_assigned_gpus(build_scheduler(A, B, C), devices=2) == ["0,1"]
    active = allocate_until_full(build_scheduler(A, B), devices=2)
    assert (
        build_scheduler(A, B).allocate_resources(ResourceRequest(SMALL_RUN, build_trainer_config()), active)
        is None
    )


def test_mig_instances_take_runs_but_not_ranks():
    instances = [GpuInfo(f"MIG-{name}", 1, "A100 MIG", 10 * GB) for name in "xy"]
    allocations = allocate_until_full(build_scheduler(*instances), runs_per_gpu=1)
    assert [allocation.gpu_ids for allocation in allocations] == [("MIG-x",), ("MIG-y",)]
    with pytest.raises(InputError, match="MIG"):
        build_scheduler(A, *instances).validate_device_count(SMALL_RUN, build_trainer_config(devices=2))


def test_busy_gpu_is_skipped_until_free(caplog):
    caplog.set_level(logging.INFO, "pomona")
    gpus = [replace(A, used_bytes=9 * GB), B]
    scheduler = Scheduler(2, 99 * GB, 99 * GB, lambda: gpus)
    assert list_assigned_gpus(scheduler) == ["1"]
    assert caplog.messages == ["Skipping GPU 0: other programs use 9.0 GB."]
    assert list_assigned_gpus(scheduler, devices=2) == list_assigned_gpus(scheduler, devices=2) == []
    assert len(caplog.messages) == 2
    assert "use_busy_gpus=true" in caplog.messages[1]
    assert list_assigned_gpus(build_scheduler(*gpus, use_busy_gpus=True, core_count=2)) == ["1", "0"]
    gpus[0] = A
    assert list_assigned_gpus(scheduler, devices=2) == ["0,1"]


def test_retry_has_exclusive_use_of_its_gpu():
    scheduler, request = build_scheduler(A), ResourceRequest(SMALL_RUN, build_trainer_config())
    retry = replace(request, exclusive="gpu")
    assert scheduler.allocate_resources(retry, [scheduler.allocate_resources(request, [])]) is None
    assert scheduler.allocate_resources(request, [scheduler.allocate_resources(retry, [])]) is None


@pytest.mark.parametrize(
    ("run_count", "host_bytes", "devices", "expected"),
    [(1, 1, 1, [8]), (3, 1, 1, [2] * 3), (9, 1, 1, [1] * 8 + [8]), (4, 40, 1, [4] * 4), (2, 1, 2, [2, 2])],
)
@pytest.mark.parametrize("available_bytes", [100, 30])
def test_thread_counts_do_not_depend_on_free_memory(
    run_count, host_bytes, devices, expected, available_bytes
):
    scheduler, trainer = Scheduler(8, 100, available_bytes), build_trainer_config(devices)
    estimate = ResourceEstimate("cpu", host_bytes)
    assert [
        scheduler.count_threads(estimate, trainer, index, run_count) for index in range(run_count)
    ] == expected


@given(st.integers(1, 32), st.integers(1, 200), st.integers(1, 4))
def test_cpu_runs_fit_the_machine_and_one_always_starts(core_count, host_bytes, devices):
    active = allocate_until_full(
        Scheduler(core_count, 100, 100), ResourceEstimate("cpu", host_bytes), devices=devices
    )
    assert len(active) == max(min(core_count // devices, 100 // (host_bytes * devices)), 1)


def test_resident_images_count_towards_gpu_memory(tmp_path):
    def create_request(gpu_bytes):
        scheduler = build_scheduler(replace(A, total_bytes=gpu_bytes))
        return scheduler.create_request(run, ResourceEstimate("cuda", 1, 5), 0, 1)

    [run], image_bytes = plan_tiny_runs(tmp_path, "trainer.augment_on_device=true"), 10 * 64 * 64 * 3
    assert create_request(4 * image_bytes).estimate == ResourceEstimate("cuda", 1, 5 + image_bytes)
    with pytest.raises(InputError, match="third"):
        create_request(2 * image_bytes)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (None, {}, math.inf),
        ("0::/", {"memory.max": "max"}, math.inf),
        ("0::/", {"memory.max": 8}, 8),  # a container with a cgroup namespace
        ("0::/slurm/job_7/task_0", {"slurm/job_7/task_0/memory.max": "max", "slurm/job_7/memory.max": 4}, 4),
        ("0::/a/b", {"a/b/memory.max": 9, "a/memory.max": 5, "c/memory.max": 1}, 5),
        ("5:cpu:/a\n4:memory:/job_7/step_0\n0::/", {"memory/job_7/memory.limit_in_bytes": 3}, 3),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 6}, 6),  # mounted at the container's cgroup
    ],
)
def test_cgroup_memory_limit_is_the_lowest_of_all_ancestors(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert read_cgroup_memory_limit(tmp_path) == expected
