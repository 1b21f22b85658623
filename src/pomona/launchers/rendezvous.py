"""Process groups, and the detection of a command that torchrun or srun has started once per rank."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil

from pomona.config.overrides import Override
from pomona.config.schema import TrainerConfig
from pomona.errors import InputError, RunError
from pomona.launchers.slurm_client import query_first_node_address
from pomona.runtime import count_usable_cores, disable_nccl_p2p, set_network_interface

LOOPBACK_ADDRESS = "127.0.0.1"
RENDEZVOUS_TIMEOUT = timedelta(minutes=30)  # one task may be indexing a large dataset


@dataclass(frozen=True)
class RankInfo:
    """The position of one worker in a run's process group."""

    global_rank: int
    world_size: int
    local_rank: int
    rendezvous_id: str  # unique to an attempt: a new file's path, or a key prefix in the store at `address`
    address: tuple[str, int] | None = None
    is_single_node: bool = True

    def init_process_group(self, accelerator: str) -> int:
        """Initialize the default process group, if the run has several ranks. Return the device index."""
        import torch
        import torch.distributed as dist

        if self.world_size == 1:
            return 0
        if self.is_single_node:
            set_network_interface(_find_loopback_interface())
        store: dist.Store
        if self.address is None:
            store = dist.FileStore(self.rendezvous_id, self.world_size)
        else:
            store = dist.PrefixStore(self.rendezvous_id, dist.TCPStore(*self.address))
        options: dict[str, Any] = {"store": store, "rank": self.global_rank, "world_size": self.world_size}
        if accelerator != "cuda":
            dist.init_process_group("gloo", **options)
            return 0
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        index = self.select_gpu(store, [str(device.uuid) for device in devices])
        torch.cuda.set_device(index)
        # Without device_id, NCCL guesses the device from LOCAL_RANK or the global rank.
        dist.init_process_group("nccl", device_id=torch.device("cuda", index), **options)
        return index

    def select_gpu(self, store: Any, gpu_uuids: Sequence[str]) -> int:
        """Return this rank's index into the visible `gpu_uuids`, and reserve that GPU in the `store`.

        Raises:
            RunError: Another rank has reserved the same GPU.
        """
        if not gpu_uuids:
            raise RunError(f"Rank {self.global_rank} has no visible GPU. Request one GPU for each rank.")
        if len(gpu_uuids) == 1:  # as with `srun --gpus-per-task=1`, whose cgroups block peer access
            disable_nccl_p2p()
        index = self.local_rank % len(gpu_uuids)
        if store.add(f"gpu/{gpu_uuids[index]}", 1) > 1:
            raise RunError(
                f"Two ranks would use the same GPU: rank {self.global_rank} has {len(gpu_uuids)} visible. "
                "Request one GPU for each rank, or lower trainer.devices."
            )
        return index


def _find_loopback_interface() -> str:
    names = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    return names[LOOPBACK_ADDRESS]


@dataclass(frozen=True)
class ExternalLaunchInfo:
    """One of the tasks that torchrun or srun has started, each of which is one rank of every run."""

    global_rank: int
    world_size: int
    local_rank: int
    node_count: int
    address: tuple[str, int]  # of the TCPStore
    hosts_store: bool  # otherwise torchrun's agent or task 0 does
    key_prefix: str  # differs after each restart by torchrun
    core_count: int

    @property
    def uses_loopback(self) -> bool:
        return self.address[0] in (LOOPBACK_ADDRESS, "localhost")

    def get_rank_info(self, attempt: int) -> RankInfo:
        """Return this task's rank in the process group of the command's run number `attempt`."""
        position = self.global_rank, self.world_size, self.local_rank
        is_single_node = self.node_count == 1 or self.uses_loopback
        return RankInfo(*position, f"{self.key_prefix}/{attempt}/group", self.address, is_single_node)

    def derive_overrides(self, provided: Sequence[Override]) -> list[Override]:
        """Return overrides for `trainer.devices` and `trainer.num_nodes`, unless `provided` sets them."""
        if Override("trainer.devices", str(self.world_size)) in provided:  # only the product matters
            return []
        values = {"trainer.devices": self.world_size // self.node_count, "trainer.num_nodes": self.node_count}
        provided_keys = {override.key for override in provided}
        return [Override(key, str(value)) for key, value in values.items() if key not in provided_keys]

    def validate_trainer(self, trainer: TrainerConfig) -> None:
        """Raise InputError if `trainer` does not match the tasks that were started."""
        if trainer.world_size != self.world_size:
            raise InputError(
                f"trainer.devices={trainer.devices} and trainer.num_nodes={trainer.num_nodes} need "
                f"{trainer.world_size} tasks, but {self.world_size} were started. Omit both settings."
            )
        if trainer.runs_per_gpu:
            raise InputError("trainer.runs_per_gpu would have no effect: tasks train one run at a time.")

    @contextmanager
    def open_store(self) -> Iterator[Any]:
        """Connect to the tasks' key-value store, or host it. A lost connection raises RunError."""
        import torch.distributed as dist

        try:
            options: dict[str, Any] = {"timeout": RENDEZVOUS_TIMEOUT, "wait_for_workers": False}
            if self.hosts_store:  # by default, the store listens on every interface
                address = self.address if self.uses_loopback else ("", self.address[1])
                options["master_listen_fd"] = socket.create_server(address).detach()
            store = dist.TCPStore(*self.address, is_master=self.hosts_store, **options)
            yield dist.PrefixStore(self.key_prefix, store)
        except dist.DistError as error:
            raise RunError(f"The tasks lost their connection: {str(error).splitlines()[0]}") from None


def detect_external_launch(environment: Mapping[str, str] = os.environ) -> ExternalLaunchInfo | None:
    """Return this task as the `environment` describes it; None for a command that was started only once.

    That includes a command in an sbatch script or in an interactive job.
    """
    get = environment.get
    if (world_size := int(get("WORLD_SIZE", 1))) > 1 and {"LOCAL_RANK", "MASTER_ADDR"} <= environment.keys():
        rank, local_rank = int(environment["RANK"]), int(environment["LOCAL_RANK"])
        local_size = int(get("LOCAL_WORLD_SIZE", world_size))
        node_count = int(get("GROUP_WORLD_SIZE", world_size // local_size))
        host, port = environment["MASTER_ADDR"], environment["MASTER_PORT"]
        core_count = max(count_usable_cores() // local_size, 1)
    elif (world_size := int(get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in environment:
        rank, local_rank = int(environment["SLURM_PROCID"]), int(environment["SLURM_LOCALID"])
        node_count = int(environment["SLURM_STEP_NUM_NODES"])
        host = get("MASTER_ADDR", LOOPBACK_ADDRESS if node_count == 1 else "")
        host = host or query_first_node_address(environment["SLURM_STEP_NODELIST"])
        # Other job steps on that node are unlikely to derive the same port.
        step_number = int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])
        port = get("MASTER_PORT", str(15000 + step_number % 15000))
        core_count = min(count_usable_cores(), int(get("SLURM_CPUS_PER_TASK", 1)))
    else:
        return None
    hosts_store = rank == 0 and get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    key_prefix = f"pomona/{get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return ExternalLaunchInfo(
        rank, world_size, local_rank, node_count, (host, int(port)), hosts_store, key_prefix, core_count
    )
