"""Starts a run's ranks: all from this command, or one from each task of torchrun or srun."""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from pomona.errors import InputError, RunError
from pomona.launchers.process import WorkerFactory
from pomona.launchers.rendezvous import ExternalLaunchInfo, RankInfo
from pomona.launchers.scheduler import Allocation
from pomona.launchers.worker import Failure, WorkerGroup
from pomona.sweeps.planner import RunSpec

POLL_SECONDS = 0.1
ACK_TIMEOUT_SECONDS = 60  # after which a task counts as dead


@dataclass
class LocalCoordinator:
    """Starts all ranks on this machine. They rendezvous through a file in `directory`."""

    directory: Path
    attempt: int = 0

    def start_attempt(self, run: RunSpec, allocation: Allocation) -> list[RankInfo]:
        """Return the ranks of `run` that this process has to start."""
        self.attempt += 1
        world_size, store_file = run.config.trainer.devices, str(self.directory / str(self.attempt))
        return [RankInfo(rank, world_size, rank, store_file) for rank in range(world_size)]

    def has_remote_failure(self) -> bool:
        return False

    def end_attempt(self, failure: Failure | None) -> Failure | None:
        return failure


@dataclass
class StoreCoordinator:
    """Task 0 of an external launch. It announces each run's start and end to the agents, through `store`."""

    launch: ExternalLaunchInfo
    store: Any
    attempt: int = 0

    def start_attempt(self, run: RunSpec, allocation: Allocation) -> list[RankInfo]:
        """Have every agent start its rank of `run` with `allocation`'s settings. Return this task's rank."""
        self._publish_order([run.key, allocation.accelerator, allocation.thread_count])
        return [self.launch.get_rank_info(self.attempt)]

    def has_remote_failure(self) -> bool:
        """Return whether the rank of another task has failed."""
        return self.store.check([f"{self.attempt}/failed"])

    def end_attempt(self, failure: Failure | None) -> Failure | None:
        """Stop the other ranks. Return the earliest among their failures and this task's `failure`."""
        self.store.set(f"{self.attempt}/end", "")
        if not self._wait_for_acks():
            raise RunError("Another task of this command has died. Repeat the command to resume.")
        keys = (f"{self.attempt}/failure/{rank}" for rank in range(1, self.launch.world_size))
        failures = [Failure(**json.loads(self.store.get(key))) for key in keys if self.store.check([key])]
        return min(filter(None, [failure, *failures]), key=lambda failure: failure.timestamp, default=None)

    def stop_agents(self) -> None:
        """Have the agents exit, and wait for them, since the store may end with this process."""
        self.store.set(f"{self.attempt}/end", "")
        self._publish_order(None)
        self._wait_for_acks()

    def _publish_order(self, order: list[Any] | None) -> None:
        self.attempt += 1
        self.store.set(f"{self.attempt}/start", json.dumps(order))

    def _wait_for_acks(self) -> bool:
        deadline = time.monotonic() + ACK_TIMEOUT_SECONDS
        while self.store.add(f"{self.attempt}/acks", 0) < self.launch.world_size - 1:
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True


type RankCoordinator = LocalCoordinator | StoreCoordinator


@contextmanager
def open_coordinator(launch: ExternalLaunchInfo | None) -> Iterator[RankCoordinator]:
    """Yield the coordinator for task 0 of `launch`, or with None for a command that runs once."""
    if launch is None:
        with tempfile.TemporaryDirectory(prefix="pomona-", ignore_cleanup_errors=True) as directory:
            yield LocalCoordinator(Path(directory))
        return
    with launch.open_store() as store:
        coordinator = StoreCoordinator(launch, store)
        try:
            yield coordinator
        except InputError:  # raised before any run, so the agents are still listening
            coordinator.stop_agents()
            raise
        coordinator.stop_agents()


def run_agent(launch: ExternalLaunchInfo, runs: Sequence[RunSpec], factory: WorkerFactory) -> None:
    """In every task of `launch` but task 0, train one rank of each of the `runs` that task 0 announces."""
    runs_by_key = {run.key: run for run in runs}
    with launch.open_store() as store:
        for attempt in itertools.count(1):
            while not store.check([f"{attempt}/start"]):
                time.sleep(POLL_SECONDS)
            if (order := json.loads(store.get(f"{attempt}/start"))) is None:
                with suppress(RuntimeError):  # task 0 closes the store as soon as it has this
                    store.add(f"{attempt}/acks", 1)
                return
            if run := runs_by_key.get(order[0]):
                workers = WorkerGroup(run, Allocation(*order[1:]), [launch.get_rank_info(attempt)], factory)
                failure = _wait_for_workers(workers, store, attempt)
            else:
                failure = Failure(f"Task {launch.global_rank} differs in config, data or code.", None, 0)
            if failure:
                store.set(f"{attempt}/failure/{launch.global_rank}", json.dumps(asdict(failure)))
                store.set(f"{attempt}/failed", "")
            store.add(f"{attempt}/acks", 1)


def _wait_for_workers(workers: WorkerGroup, store: Any, attempt: int) -> Failure | None:
    try:
        while not (workers.is_finished or store.check([f"{attempt}/end"])):
            wait(workers.wait_handles, POLL_SECONDS)
            list(workers.receive_messages())
        return workers.close()
    finally:
        workers.kill_processes()
