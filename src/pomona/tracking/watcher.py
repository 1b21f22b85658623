"""Live upload: a separate process polls the run directories, so that training never waits for W&B."""

import logging
import multiprocessing
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection

from pomona.data.index import DatasetIndex
from pomona.errors import RunError, format_error, log_errors
from pomona.runs.sweep_directory import SweepDirectory
from pomona.tracking.client import TIMEOUT_SECONDS, SyncState, WandbConfig, WandbConnectionError, WandbSession
from pomona.tracking.payloads import ImageSampler
from pomona.tracking.run_sync import RunSync, create_run_syncs
from pomona.tracking.sweep_sync import is_summary_outdated, upload_summary

logger = logging.getLogger(__name__)

FINISH = "finish"  # the command to upload all that remains
STOP = "stop"  # the command to close only the runs that were in progress
HEARTBEAT_TIMEOUT_SECONDS = {FINISH: 2.5 * TIMEOUT_SECONDS, STOP: 8}
NOTICE_DELAY_SECONDS = 3
POLL_SECONDS = 1
INCOMPLETE_NOTICE = "The upload to W&B may be incomplete."


@contextmanager
def track_sweep(sweep: SweepDirectory, config: WandbConfig, datasets: list[DatasetIndex]) -> Iterator[None]:
    """Upload the runs of `sweep` while the block trains them and, on a normal exit, the report.

    Errors of the upload are logged, not raised. No process starts if W&B already has everything.
    `datasets` provide the test images.
    """
    process = _WatcherProcess(watcher := _Watcher(sweep, config, datasets))
    with log_errors(INCOMPLETE_NOTICE):
        SyncState(sweep.path).write_fields(settings=asdict(config))  # the defaults of `pomona wandb`
        watcher.syncs = create_run_syncs(sweep, config)
        for sync in watcher.syncs:
            sync.start_watching()
        if any(sync.is_watched for sync in watcher.syncs):
            process.start_process()
    try:
        yield
        with log_errors(INCOMPLETE_NOTICE):
            process.finish_upload()
    finally:
        process.stop_process()


@dataclass
class _Watcher:
    """The child's side. It receives FINISH or STOP, and sends its log records as (level, message)."""

    sweep: SweepDirectory
    config: WandbConfig
    datasets: Sequence[DatasetIndex]
    syncs: list[RunSync] = field(default_factory=list)
    command: str | None = None
    has_gaps: bool = False

    @property
    def upload_hint(self) -> str:
        return f"`{shlex.join(['pomona', 'wandb', 'upload', str(self.sweep.path)])}` sends what is missing."

    def run_process(self, connection: Connection) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # sent to the process group; runs must be closed first
            signal.signal(number, signal.SIG_IGN)
        self.connection, self.sampler = connection, ImageSampler(self.datasets)
        logging.getLogger("pomona").addHandler(_PipeHandler(connection))
        logger.setLevel(logging.DEBUG)
        with log_errors(INCOMPLETE_NOTICE), WandbSession(self.sweep.path.parents[1]) as session:
            self._watch_runs(session)

    def _watch_runs(self, session: WandbSession) -> None:
        try:
            session.log_in()
        except WandbConnectionError as error:
            session.is_offline = True
            self._report_gap(f"{error} The runs are kept offline.")
        try:
            while not self._poll_command(0):
                self._sync_runs(session, is_final=False)
                self._poll_command(POLL_SECONDS)
            self._sync_runs(session, is_final=True)
            if self.command == FINISH:
                upload_summary(session, self.sweep, self.config)
                logger.info("%s", session.describe_location(self.config))
                if self.has_gaps:
                    logger.warning("%s", self.upload_hint)
        except WandbConnectionError as error:
            logger.warning("%s %s", error, self.upload_hint)

    def _poll_command(self, timeout: float) -> str | None:
        try:
            if self.command != STOP and self.connection.poll(timeout):
                self.command = self.connection.recv()
        except (EOFError, OSError):
            self.command = STOP
        return self.command

    def _sync_runs(self, session: WandbSession, is_final: bool) -> None:
        """One run's failure affects no other run. Once the parent is waiting, a connection error is fatal."""
        for sync in list(self.syncs):
            if self._poll_command(0) == STOP and not sync.is_watched:
                continue
            if self.command and not is_final:
                return
            try:
                if sync.upload_changes(session, self.sampler, is_final):
                    logger.debug("Uploaded %s", sync.run.path)  # the parent counts it as a heartbeat
            except Exception as error:
                sync.release_run()
                self.syncs.remove(sync)  # wandb cannot reopen its id in this process
                if not isinstance(error, WandbConnectionError):
                    logger.warning("%s is not uploaded to W&B. %s", sync.run.path, format_error(error))
                elif self._poll_command(0):
                    raise
                else:
                    self._report_gap(f"{error} Training continues.")

    def _report_gap(self, message: str) -> None:
        if not self.has_gaps:
            logger.warning("%s", message)
        self.has_gaps = True


class _PipeHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the parent may have been killed
            self.connection.send((record.levelno, record.getMessage()))


class _WatcherProcess:
    """The parent's side: starts `watcher` in a process, relays its log records, and terminates it."""

    def __init__(self, watcher: _Watcher) -> None:
        self.watcher = watcher
        self.process: multiprocessing.process.BaseProcess | None = None

    def start_process(self) -> None:
        context = multiprocessing.get_context("spawn")  # the fork server would first import torch
        self.connection, child_connection = context.Pipe()
        process = context.Process(target=self.watcher.run_process, args=[child_connection])
        process.start()
        child_connection.close()
        self.process, self.relay_thread = process, threading.Thread(target=self._relay_records, daemon=True)
        self.relay_thread.start()

    def finish_upload(self) -> None:
        if not self.process:
            destination, syncs = self.watcher.config.get_destination(), self.watcher.syncs
            has_all_runs = all(sync.is_uploaded(destination, sync.run.read_result()) for sync in syncs)
            if has_all_runs and not is_summary_outdated(self.watcher.sweep, destination):
                return
            self.start_process()
        if not self._request_exit(FINISH):
            raise RunError(f"The server does not respond. {self.watcher.upload_hint}")

    def stop_process(self) -> None:
        if self.process:
            try:
                self._request_exit(STOP)
            finally:
                self.process.kill()
                self.process.join()

    def _relay_records(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                logger.log(*self.connection.recv())
                self.heartbeat_time = time.monotonic()

    def _request_exit(self, command: str) -> bool:
        """Sends `command`, and returns whether the process exited before its heartbeat timed out."""
        assert self.process
        self.heartbeat_time, timeout = time.monotonic(), HEARTBEAT_TIMEOUT_SECONDS[command]
        with suppress(OSError):
            self.connection.send(command)
        self.process.join(NOTICE_DELAY_SECONDS)
        if self.process.is_alive() and command == FINISH:
            logger.info("Waiting for the upload to W&B to finish.")
        while self.process.is_alive() and time.monotonic() - self.heartbeat_time < timeout:
            self.process.join(0.2)
        self.relay_thread.join(0.2)
        return not self.process.is_alive()
