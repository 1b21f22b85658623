"""The worker process that trains one rank of a run, and the supervisor's handle on a run's workers."""

import errno
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from pomona.config.instantiate import resolve_model_identity
from pomona.data.provenance import write_source_record
from pomona.errors import DivergenceError, RunError, format_error
from pomona.launchers.process import WorkerFactory, describe_exit, install_source_snapshot
from pomona.launchers.rendezvous import RankInfo
from pomona.launchers.scheduler import Allocation
from pomona.runs.dependencies import IMPORT_PATH_PREFIX, record_dependencies
from pomona.runtime import set_visible_gpus
from pomona.sweeps.planner import RunSpec
from pomona.sweeps.pretraining_leaks import find_pretraining_run

# PyTorch's messages on Linux, on Windows, and for a loader worker.
HOST_OOM_MESSAGES = ("can't allocate memory", "not enough memory", "is killed by signal: Killed")
GPU_OOM_MESSAGES = ("out of memory", "_ALLOC_FAILED")  # PyTorch, CUDA and NCCL; cuBLAS and cuDNN
PROGRESS_INTERVAL_SECONDS = 1  # rich estimates the time left from 1,000 updates, which must span whole epochs
PEER_EXIT_SECONDS = 0.5  # for the message of the rank that failed first
LOADER_EXIT_SECONDS = 2  # for loader workers to exit after their rank


@dataclass(frozen=True)
class Failure:
    """Why a worker failed."""

    cause: str
    exhausted_resource: str | None = None  # the memory that ran out: "host" or "gpu"
    timestamp: float = field(default_factory=time.time)  # the earliest failure causes those of other ranks
    is_divergence: bool = False

    def write_status(self, run: RunSpec) -> None:
        """Record this failure in the result.json of `run`."""
        run.write_status("failed", error=self.cause, diverged=self.is_divergence)


class RunLocked:
    """A worker's message that another command holds the run's lock."""


def train_rank(supervisor: Connection, run: RunSpec, allocation: Allocation, rank: RankInfo) -> None:
    """Train `rank` of `run` on `allocation`, and exit the process.

    Sends the `supervisor` tuples (fraction done, epoch line or None), warnings as strings, and RunLocked or
    a Failure.
    """
    if allocation.gpu_ids and allocation.accelerator == "cuda":
        set_visible_gpus(allocation.gpu_ids)
    install_source_snapshot(run.sources)
    with ExitStack() as stack:
        try:
            # The other ranks wait in init_process_group until rank 0 has the run.
            if rank.global_rank > 0 or (_lock_run(run, supervisor, stack) and _prepare_run_directory(run)):
                _train_with_log(supervisor, run, allocation, rank)
        except Exception as error:
            with suppress(OSError):  # the supervisor may have exited
                supervisor.send(classify_error(error))
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # destroying a process group can block forever on a rank that has failed


def train_in_process(run: RunSpec) -> None:
    """Train `run` on one device in this process, unless it has an outcome. For Hydra's other launchers.

    The caller is already inside a Hydra job. An exception is recorded in result.json, and re-raised.
    """
    import torch

    from pomona.training.devices import resolve_accelerator

    trainer = run.config.trainer
    with run.directory.acquire_lock(on_wait=lambda: None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        importer = install_source_snapshot(run.sources)
        try:
            if _prepare_run_directory(run):
                accelerator = resolve_accelerator(trainer.accelerator)[0]
                thread_count = trainer.threads or torch.get_num_threads()
                _run_training(run, accelerator, thread_count)
        except Exception as error:
            with suppress(OSError):  # the disk may be full
                classify_error(error).write_status(run)
            raise
        finally:
            sys.meta_path.remove(importer)


def classify_error(error: BaseException) -> Failure:
    """Return the Failure for `error`, which names a full disk or exhausted memory anywhere in its chain."""
    if isinstance(error, DivergenceError):
        return Failure(format_error(error), is_divergence=True)
    cause: BaseException | None = error
    while cause is not None:
        text = str(cause).strip()
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failure(f"The disk is full: {cause.strerror}.")
        if isinstance(cause, MemoryError) or any(message in text for message in HOST_OOM_MESSAGES):
            return Failure("Out of host memory.", "host")
        if isinstance(cause, RuntimeError) and any(message in text for message in GPU_OOM_MESSAGES):
            return Failure(f"Out of GPU memory: {'. '.join(text.splitlines()[0].split('. ')[:2])}.", "gpu")
        cause = cause.__context__
    return Failure(format_error(error))


def _lock_run(run: RunSpec, supervisor: Connection, stack: ExitStack) -> bool:
    try:
        stack.enter_context(run.directory.acquire_lock())
    except TimeoutError:
        supervisor.send(RunLocked())
        return False
    return True


def _prepare_run_directory(run: RunSpec) -> bool:
    """Validate the locked `run` and record its start. Return False if it already has an outcome."""
    if run.directory.has_outcome:
        return False
    if (checkpoint := run.directory.checkpoint_file).exists() and not is_zipfile(checkpoint):
        raise RunError(f"{checkpoint} is truncated. Copy it again, or delete it to restart the run.")
    if resolve_model_identity(run.config) != run.model_identity:
        raise RunError("The pretrained weights changed after this command started. Repeat the command.")
    # An inferred file may be an output that a concurrent seed has not written yet.
    if changed_files := run.find_changed_dependencies(include_inferred=False):
        name = min(changed_files).removeprefix(IMPORT_PATH_PREFIX)
        raise RunError(f"{name} changed after this command started. Repeat the command.")
    run.write_status("interrupted")
    run.directory.write_identity(run.identity)
    run.directory.write_code(run.sources)
    pretraining_run = find_pretraining_run(run.config)
    inherited = [pretraining_run.seen_images_file] if pretraining_run else []
    write_source_record(run.directory.seen_images_file, run.dataset, list(filter(Path.exists, inherited)))
    return True


def _run_training(run: RunSpec, *arguments: Any) -> None:
    """Call `run_training` for `run` with the further `arguments`, and record the files that it depends on."""
    from pomona.training.task import run_training

    with record_dependencies(run.directory, run.sources, run.identity):
        run_training(run.config, run.dataset, run.directory, *arguments)


def _train_with_log(supervisor: Connection, run: RunSpec, allocation: Allocation, rank: RankInfo) -> None:
    _redirect_output(run, supervisor if rank.global_rank == 0 else None)
    import torch.distributed as dist

    from pomona.training.cuda_support import find_cuda_problem

    def train() -> None:
        device_index = rank.init_process_group(allocation.accelerator)
        hardware = allocation.accelerator, allocation.thread_count, device_index
        _run_training(run, *hardware, create_progress_reporter(supervisor))
        if dist.is_initialized():
            dist.barrier()  # the other ranks may still be reading this rank's last message

    try:
        run.run_in_hydra_job(train, rank.global_rank)
    except Exception as error:
        with suppress(OSError):  # the disk may be full
            traceback.print_exc()
        # Preflight has not checked a cluster's nodes, or GPUs that were busy.
        is_crash = not isinstance(error, DivergenceError)
        if is_crash and allocation.accelerator == "cuda" and (problem := find_cuda_problem()):
            raise RunError(problem) from error
        raise


def create_progress_reporter(supervisor: Connection) -> Callable[[float, str | None], None]:
    """Return a callback that sends the `supervisor` every epoch line, and throttles per-batch updates."""
    next_send_time = 0.0

    def report_progress(fraction: float, line: str | None) -> None:
        nonlocal next_send_time
        if line or time.monotonic() >= next_send_time:
            next_send_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            supervisor.send((fraction, line))

    return report_progress


def _redirect_output(run: RunSpec, supervisor: Connection | None) -> None:
    """Append all output to the log of `run`. Warnings from its modules also go to the `supervisor`."""
    run.directory.path.mkdir(parents=True, exist_ok=True)
    log = run.directory.log_file.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    sys.stdout = sys.stderr = log  # the streams of a Windows console cannot write to a file
    warnings.filterwarnings("ignore", module="lightning")  # advice on settings that pomona controls
    log_warning, source_files = warnings.showwarning, {str(source.path) for source in run.sources.values()}

    def show_warning(message: Any, category: Any, filename: str, *arguments: Any) -> None:
        log_warning(message, category, filename, *arguments)
        if supervisor and filename in source_files:
            supervisor.send(str(message))

    warnings.showwarning = show_warning  # type: ignore[assignment]


class WorkerGroup:
    """The workers on this machine of one attempt at `run`: one for each of `ranks`."""

    def __init__(
        self, run: RunSpec, allocation: Allocation, ranks: Sequence[RankInfo], factory: WorkerFactory
    ) -> None:
        self.run, self.allocation = run, allocation
        self.connections = dict(factory.start_worker(train_rank, run, allocation, rank) for rank in ranks)
        self.failures: list[Failure] = []
        self.was_locked = False
        self.shared_resources: set[str] = set()  # the memory that concurrent runs used: "host", "gpu"

    @property
    def wait_handles(self) -> list[Any]:
        """The pipes, and the sentinels too, because a dead rank's loader workers keep its pipe open."""
        alive = [process for process in self.connections if process.is_alive()]
        return [handle for process in alive for handle in (self.connections[process], process.sentinel)]

    @property
    def is_finished(self) -> bool:
        """Whether the first worker has exited, or any has failed."""
        exit_codes = [process.exitcode for process in self.connections]
        return bool(self.failures) or exit_codes[0] is not None or any(exit_codes)

    def receive_messages(self) -> Iterator[Any]:
        """Yield the pending progress tuples and warnings, and record the other messages."""
        for connection in self.connections.values():
            with suppress(EOFError, OSError):
                while connection.poll():
                    if isinstance(message := connection.recv(), Failure):
                        self.failures.append(message)
                    elif isinstance(message, RunLocked):
                        self.was_locked = True
                    else:
                        yield message

    def kill_processes(self) -> None:
        """Kill the workers. All writes are atomic, so a graceful shutdown would gain nothing."""
        for process in self.connections:
            process.kill()
        for process in self.connections:
            process.join()

    def close(self) -> Failure | None:
        """Kill the remaining workers and release their handles. Return the earliest failure."""
        if self.failures:
            deadline = time.monotonic() + PEER_EXIT_SECONDS
            for process in self.connections:
                process.join(max(deadline - time.monotonic(), 0))
        list(self.receive_messages())
        for process in self.connections:
            if exit_code := process.exitcode:
                self.failures.append(Failure(describe_exit(process), "host" if exit_code == -9 else None, 0))
        self.kill_processes()
        while self.connections:
            process, connection = self.connections.popitem()
            wait([connection], LOADER_EXIT_SECONDS)  # loader workers hold the run's lock and its GPU
            connection.close()
            process.close()
        return min(self.failures, key=lambda failure: failure.timestamp, default=None)
