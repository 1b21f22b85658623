"""Decides which runs train concurrently, and on which cores and GPUs."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import psutil

from pomona.config.schema import TrainerConfig
from pomona.data.cache import compute_resident_bytes, validate_resident_bytes
from pomona.errors import InputError
from pomona.launchers.gpus import GpuInfo, query_visible_gpus
from pomona.launchers.preflight import ResourceEstimate
from pomona.runtime import count_usable_cores
from pomona.sweeps.planner import RunSpec

logger = logging.getLogger(__name__)

MAX_RUNS_PER_GPU = 4  # unless trainer.runs_per_gpu is set
CORES_PER_GPU_WORKER = 2
USABLE_MEMORY_FRACTION = 0.9


@dataclass(frozen=True)
class ResourceRequest:
    """What a queued run asks of a scheduler."""

    estimate: ResourceEstimate
    trainer: TrainerConfig
    thread_count: int = 1  # of each worker
    exclusive: str | None = None  # the memory that no other run may use: "host" or "gpu"


@dataclass(frozen=True)
class Allocation:
    """The resources that a run holds while it trains."""

    accelerator: str
    thread_count: int  # of each worker
    description: str = ""
    core_count: int = 0
    host_bytes: float = 0
    gpu_ids: tuple[str, ...] = ()  # empty if SLURM or torchrun has assigned the GPUs
    gpu_bytes: float = 0  # on each GPU
    exclusive: str | None = None


@dataclass
class StaticScheduler:
    """Gives the devices that SLURM or torchrun has assigned to one run at a time."""

    cores_per_worker: int

    def create_request(self, run: RunSpec, estimate: ResourceEstimate, *_: int) -> ResourceRequest:
        """Return the request of `run`. The worker itself checks that resident images fit the device."""
        trainer = run.config.trainer
        return ResourceRequest(estimate, trainer, trainer.threads or self.cores_per_worker)

    def allocate_resources(self, request: ResourceRequest, active: Sequence[Allocation]) -> Allocation | None:
        """Return all the devices, unless another allocation is `active`."""
        accelerator = request.estimate.accelerator
        description = f"{request.trainer.world_size} × {accelerator}"
        return None if active else Allocation(accelerator, request.thread_count, description)


@dataclass
class Scheduler:
    """Packs runs onto this machine's cores, memory and GPUs."""

    core_count: int
    total_bytes: float  # the usable host memory, which determines thread counts
    available_bytes: float  # the host memory that is free at the start, which limits concurrent runs
    query_gpus: Callable[[], list[GpuInfo]] = list  # returns the current state of the visible GPUs
    use_busy_gpus: bool = False

    def __post_init__(self) -> None:
        self.gpus, self.is_waiting = self.query_gpus(), False
        self.reported_busy_ids: set[str] = set()
        self.recently_used_ids: set[str] = set()  # NVML may still list their last worker

    def create_request(
        self, run: RunSpec, estimate: ResourceEstimate, run_index: int, run_count: int
    ) -> ResourceRequest:
        """Return the request of `run`, at `run_index` of `run_count` planned runs, with resident images."""
        trainer = run.config.trainer
        if trainer.augment_on_device:
            resident_bytes = compute_resident_bytes(run.dataset, run.config.recipe.image_size)
            if estimate.accelerator == "cuda":
                validate_resident_bytes(resident_bytes, min(gpu.total_bytes or math.inf for gpu in self.gpus))
                estimate = replace(estimate, gpu_bytes=estimate.gpu_bytes + resident_bytes)
            else:
                validate_resident_bytes(resident_bytes, self.total_bytes)
                estimate = replace(estimate, host_bytes=estimate.host_bytes + resident_bytes)
        thread_count = trainer.threads or self.count_threads(estimate, trainer, run_index, run_count)
        return ResourceRequest(estimate, trainer, thread_count)

    def count_threads(
        self, estimate: ResourceEstimate, trainer: TrainerConfig, run_index: int, run_count: int
    ) -> int:
        """Return the threads per worker of the run at `run_index` of `run_count` planned runs.

        Results depend on this count, so it ignores the machine's current load. Concurrent runs are faster
        than one run on all cores; the runs of the last, partial wave divide the cores among themselves.
        """
        if estimate.accelerator == "cpu":
            slot_count = min(self.core_count, int(self.total_bytes // estimate.host_bytes))
        else:
            slot_count = len(self.gpus) * self._count_runs_per_gpu(estimate, trainer)
        wave_size = max(slot_count // trainer.devices, 1)
        if run_index >= run_count - run_count % wave_size:
            wave_size = run_count % wave_size
        return max(self.core_count // wave_size // trainer.devices, 1)

    def allocate_resources(self, request: ResourceRequest, active: Sequence[Allocation]) -> Allocation | None:
        """Return resources for `request` beside the `active` allocations, or None if it has to wait."""
        estimate, trainer, exclusive = request.estimate, request.trainer, request.exclusive
        if active and "host" in (exclusive, *(other.exclusive for other in active)):
            return None
        core_count, host_bytes = request.thread_count * trainer.devices, estimate.host_bytes * trainer.devices
        free_bytes = self.available_bytes - sum(other.host_bytes for other in active)
        free_cores = self.core_count - sum(other.core_count for other in active)
        gpus: list[GpuInfo] = []
        if estimate.accelerator == "cpu":
            if active and (host_bytes > free_bytes or core_count > free_cores):
                return None
            description = "1 core" if core_count == 1 else f"{core_count} cores"
        else:
            lacks_memory = active and host_bytes > free_bytes and not trainer.runs_per_gpu
            if lacks_memory or not (gpus := self._select_gpus(request, active)):
                return None
            if trainer.devices > 1 and not trainer.runs_per_gpu:
                exclusive = exclusive or "gpu"
            description = "GPU " + ",".join(map(str, sorted(gpu.index for gpu in gpus)))
        resources = core_count, host_bytes, tuple(gpu.id for gpu in gpus), estimate.gpu_bytes
        return Allocation(estimate.accelerator, request.thread_count, description, *resources, exclusive)

    def validate_device_count(self, estimate: ResourceEstimate, trainer: TrainerConfig) -> None:
        """Raise InputError if `trainer.devices` exceeds the usable GPUs, so the run would wait forever."""
        gpu_count = sum(trainer.devices == 1 or not gpu.is_mig for gpu in self.gpus)
        if estimate.accelerator != "cpu" and trainer.devices > gpu_count:
            mig_note = " MIG instances cannot train one run together." if gpu_count < len(self.gpus) else ""
            raise InputError(
                f"trainer.devices={trainer.devices} needs that many GPUs, and {gpu_count} can be used here."
                f"{mig_note} For processes on the CPU, add trainer.accelerator=cpu."
            )

    def _count_runs_per_gpu(self, estimate: ResourceEstimate, trainer: TrainerConfig) -> int:
        if trainer.runs_per_gpu or trainer.devices > 1:  # a time-sliced rank would stall its peers
            return trainer.runs_per_gpu or 1
        gpu_limit = USABLE_MEMORY_FRACTION * max(gpu.total_bytes for gpu in self.gpus) // estimate.gpu_bytes
        host_limit = min(self.core_count // CORES_PER_GPU_WORKER, self.total_bytes // estimate.host_bytes)
        return max(int(min(MAX_RUNS_PER_GPU, gpu_limit, host_limit // len(self.gpus))), 1)

    def _select_gpus(self, request: ResourceRequest, active: Sequence[Allocation]) -> list[GpuInfo]:
        """Return the `trainer.devices` least loaded GPUs that can take `request`, or an empty list."""
        estimate, trainer = request.estimate, request.trainer
        runs_by_gpu = {gpu.id: [other for other in active if gpu.id in other.gpu_ids] for gpu in self.gpus}
        max_runs = 1 if request.exclusive else self._count_runs_per_gpu(estimate, trainer)

        def has_capacity(gpu: GpuInfo) -> bool:
            if not (others := runs_by_gpu[gpu.id]):
                return trainer.devices == 1 or not gpu.is_mig
            if len(others) >= max_runs or gpu.is_exclusive or any(other.exclusive for other in others):
                return False
            used_bytes = max(sum(other.gpu_bytes for other in others), gpu.used_bytes)
            has_memory = used_bytes + estimate.gpu_bytes <= USABLE_MEMORY_FRACTION * gpu.total_bytes
            return has_memory or bool(trainer.runs_per_gpu)

        if all(len(others) >= max_runs for others in runs_by_gpu.values()):
            return []
        gpus = [gpu for gpu in self.query_gpus() if gpu.id in runs_by_gpu]
        busy = [gpu for gpu in gpus if gpu.is_busy(len(runs_by_gpu[gpu.id]))]
        candidates = [gpu for gpu in gpus if has_capacity(gpu) and (self.use_busy_gpus or gpu not in busy)]
        candidates.sort(key=lambda gpu: (len(runs_by_gpu[gpu.id]), gpu in busy))
        selected = candidates[: trainer.devices] if len(candidates) >= trainer.devices else []
        if not self.use_busy_gpus:
            busy = [gpu for gpu in busy if gpu.id not in self.recently_used_ids]
            self._log_busy_gpus(busy, is_waiting=bool(busy) and not selected and not active)
        self.recently_used_ids = {gpu.id for gpu in gpus if runs_by_gpu[gpu.id] or gpu in selected}
        return selected

    def _log_busy_gpus(self, busy: Sequence[GpuInfo], is_waiting: bool) -> None:
        """Logs only what has changed since the last call."""
        for gpu in busy:
            if gpu.id not in self.reported_busy_ids:
                logger.info(f"Skipping GPU {gpu.index}: other programs use {gpu.used_bytes / 1e9:.1f} GB.")
        if is_waiting and not self.is_waiting:
            logger.info("Waiting for a free GPU. To share one, add hydra.launcher.use_busy_gpus=true.")
        self.reported_busy_ids, self.is_waiting = {gpu.id for gpu in busy}, is_waiting


def create_scheduler(gpu_count: int, use_busy_gpus: bool) -> Scheduler:
    """Return the scheduler of this machine, on which PyTorch detects `gpu_count` GPUs."""

    def query_gpus() -> list[GpuInfo]:
        """GPUs that NVML does not list are identified by their ordinals."""
        gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
        return query_visible_gpus() or list(map(GpuInfo, gpu_ids, range(gpu_count)))

    host, limit = psutil.virtual_memory(), read_cgroup_memory_limit()
    memory = USABLE_MEMORY_FRACTION * min(host.total, limit), min(host.available, limit)
    return Scheduler(count_usable_cores(), *memory, query_gpus if gpu_count else list, use_busy_gpus)


def read_cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Return the lowest memory limit in bytes of this process's cgroup and its ancestors, or infinity.

    psutil reports the whole host, also in a container or SLURM job. `root` contains proc/ and sys/.
    """
    limits, membership_file = [math.inf], root / "proc/self/cgroup"
    for line in membership_file.read_text().splitlines() if membership_file.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # v1, v2
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # not mounted in this container, or "max"
                limits.append(int((root / "sys/fs/cgroup" / mount / ancestor / name).read_text()))
    return min(limits)
