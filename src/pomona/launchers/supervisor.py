"""The run queue and its progress display. Each run has separate processes, so a crash fails one run."""

import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from pomona.launchers.coordinator import RankCoordinator
from pomona.launchers.preflight import ResourceEstimate
from pomona.launchers.process import WorkerFactory
from pomona.launchers.scheduler import Allocation, ResourceRequest, Scheduler, StaticScheduler
from pomona.launchers.worker import Failure, WorkerGroup
from pomona.runs.run_directory import has_diverged
from pomona.sweeps.planner import RunSpec

WAIT_TIMEOUT_SECONDS = 0.5  # Windows delivers Ctrl-C only between waits
RESCHEDULE_SECONDS = 2  # between checks of busy GPUs and locked runs
MAX_WAIT_HANDLES = 60  # Windows' limit; the other handles are polled after each timeout
PLAIN_LINE_SECONDS = 15


class ProgressDisplay:
    """Shows the progress of `runs` on stderr: as bars on a terminal, and as plain lines elsewhere."""

    def __init__(self, runs: Sequence[RunSpec]) -> None:
        width = None if sys.stderr.isatty() else 10_000
        self.console = Console(stderr=True, width=width, markup=False, highlight=False, emoji=False)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, overflow="fold")),
            BarColumn(10),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[line]}", markup=False),
            expand=True,
            console=self.console,
            refresh_per_second=2,
            speed_estimate_period=1800,  # long enough to span validation
            transient=True,
            disable=not self.console.is_terminal,
        )
        self.run_count, self.ended_count, self.failed_count = len(runs), 0, 0
        self.bars.add_task(f"all {len(runs)} runs", total=len(runs), line="", visible=len(runs) > 1)
        self.sweep_bar = self.bars.tasks[0]
        self.bar_ids: dict[RunSpec, TaskID] = {}
        self.states: dict[RunSpec, str] = {}
        self.fractions: dict[RunSpec, float] = {}  # of the runs that have reported progress
        self.last_line_times: dict[RunSpec, float] = {}
        self._update_counts()

    def print_message(self, run: RunSpec, text: str) -> None:
        """Print `text` after the name of `run`."""
        self.console.print(f"{run.name}: {text}")

    def set_state(self, run: RunSpec, state: str) -> None:
        """Show `state` beside the bar of `run`, which is added if necessary."""
        if run not in self.bar_ids:
            self.bar_ids[run] = self.bars.add_task(run.name, total=1, line="")
            self._update_counts()
        if self.states.get(run) != state:
            self.states[run], self.last_line_times[run] = state, time.monotonic()
            self.bars.update(self.bar_ids[run], line=state)
            if not self.console.is_terminal:
                self.print_message(run, state)

    def update_progress(self, run: RunSpec, fraction: float, line: str | None) -> None:
        """Advance `run` to `fraction` (0 to 1), with the `line` of an epoch that has just ended."""
        if run not in self.fractions:  # a resumed run's earlier epochs must not count towards the speed
            self.bars.reset(self.bar_ids[run], completed=fraction)  # type: ignore[arg-type]
            self._skip_work(run, fraction)
        fields: dict[str, Any] = {"line": line} if line else {}
        self.bars.update(self.bar_ids[run], completed=fraction, **fields)
        self.bars.advance(self.sweep_bar.id, fraction - self.fractions[run])
        self.fractions[run], now = fraction, time.monotonic()
        if line and not self.console.is_terminal and now - self.last_line_times[run] > PLAIN_LINE_SECONDS:
            self.last_line_times[run], seconds = now, self.sweep_bar.time_remaining
            self.print_message(run, f"{line}; {timedelta(seconds=seconds)} left in all" if seconds else line)

    def remove_bar(self, run: RunSpec) -> None:
        """Remove the bar of `run`, which has ended or is queued again."""
        if run in self.bar_ids:
            self.bars.remove_task(self.bar_ids.pop(run))
            del self.states[run]
        self._update_counts()

    def report_outcome(self, run: RunSpec) -> None:
        """Print the duration and the score of `run`, or why it diverged; a fast_dev_run has none of them."""
        summary, result = "fast_dev_run passed", run.directory.read_result()
        if has_diverged(result):
            self.report_failure(run, f"{result['error']} See {run.directory.log_file}")
            return
        if result.get("status") == "finished":
            duration = timedelta(seconds=round(result["timing"]["seconds"]))
            summary = f"finished in {duration}, val mAP50-95 {100 * result['val']['map50_95']:.1f}"
        self.console.print(f"{self._end_run(run)}: {summary}")

    def report_failure(self, run: RunSpec, cause: str) -> None:
        """Print the `cause` for which `run` has failed."""
        self.failed_count += 1
        self.console.print(f"{self._end_run(run)} failed. {cause}", style="red")

    def _end_run(self, run: RunSpec) -> str:
        """Count `run` as ended, and return the prefix of its last line."""
        self.ended_count += 1
        self._skip_work(run, 1 - self.fractions.get(run, 0))
        self.remove_bar(run)
        return f"[{self.ended_count}/{self.run_count}] {run.name}"

    def _skip_work(self, run: RunSpec, fraction: float) -> None:
        """Subtract `fraction` of `run` from the remaining work, without affecting the speed estimate."""
        self.fractions[run] = self.fractions.get(run, 0) + fraction
        self.sweep_bar.total = (self.sweep_bar.total or 0) - fraction  # Progress.update would reset the speed

    def _update_counts(self) -> None:
        counts = {"finished": self.ended_count - self.failed_count, "failed": self.failed_count}
        counts["waiting"] = self.run_count - self.ended_count - len(self.bar_ids)
        line = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        self.bars.update(self.sweep_bar.id, line=line)


class Supervisor:
    """Trains `runs` in order, as the `scheduler` admits them, and records their failures."""

    def __init__(
        self,
        runs: Sequence[RunSpec],
        scheduler: Scheduler | StaticScheduler,
        factory: WorkerFactory,
        coordinator: RankCoordinator,
    ) -> None:
        self.scheduler, self.factory, self.coordinator = scheduler, factory, coordinator
        self.queue, self.display = deque(runs), ProgressDisplay(runs)
        self.requests: dict[RunSpec, ResourceRequest] = {}
        self.locked_runs: list[RunSpec] = []  # locked by another command
        self.groups: list[WorkerGroup] = []

    def train_runs(self, planned: Sequence[RunSpec], estimates: Mapping[str, ResourceEstimate]) -> int:
        """Train until the queue is empty, and return the number of failed runs.

        Args:
            planned: All runs of the sweep, finished or not. A run's index determines its thread count.
            estimates: The preflight estimates by arm name.
        """
        indices = {run: index for index, run in enumerate(planned)}
        for run in self.queue:
            estimate = estimates[run.arm_name]
            self.requests[run] = self.scheduler.create_request(run, estimate, indices[run], len(planned))
        next_schedule_time = 0.0
        try:
            with self.display.bars:
                while self.queue or self.locked_runs or self.groups:
                    if time.monotonic() >= next_schedule_time:
                        self._schedule_runs()
                        next_schedule_time = time.monotonic() + RESCHEDULE_SECONDS
                    elif self._poll_workers():
                        next_schedule_time = 0
        finally:
            for group in self.groups:
                group.kill_processes()
        return self.display.failed_count

    def _schedule_runs(self) -> None:
        """Start queued runs until one has to wait, skipping those that another command has locked."""
        self.queue.extendleft(reversed(self.locked_runs))
        self.locked_runs = []
        while self.queue:
            run, active = self.queue[0], [group.allocation for group in self.groups]
            if run.directory.has_outcome:  # from another command
                self.display.report_outcome(run)
            elif _is_locked(run):
                self.locked_runs.append(run)
                self.display.set_state(run, "locked by another command")
            elif allocation := self.scheduler.allocate_resources(self.requests[run], active):
                self._start_run(run, allocation)
            else:
                return
            self.queue.popleft()

    def _start_run(self, run: RunSpec, allocation: Allocation) -> None:
        group = WorkerGroup(run, allocation, self.coordinator.start_attempt(run, allocation), self.factory)
        for other in self.groups:
            shared = {"host", "gpu"} if set(allocation.gpu_ids) & set(other.allocation.gpu_ids) else {"host"}
            group.shared_resources |= shared
            other.shared_resources |= shared
        self.groups.append(group)
        self.display.set_state(run, f"started on {allocation.description}")

    def _poll_workers(self) -> bool:
        """Wait for messages and handle them. Return whether an attempt has ended."""
        if not any(group.is_finished for group in self.groups):
            handles = [handle for group in self.groups for handle in group.wait_handles][:MAX_WAIT_HANDLES]
            wait(handles, WAIT_TIMEOUT_SECONDS) if handles else time.sleep(WAIT_TIMEOUT_SECONDS)
        group_count = len(self.groups)
        for group in list(self.groups):
            has_ended = group.is_finished or self.coordinator.has_remote_failure()
            for message in group.receive_messages():
                if isinstance(message, str):
                    self.display.print_message(group.run, message)
                else:
                    self.display.update_progress(group.run, *message)
            if has_ended:
                failure = self.coordinator.end_attempt(group.close())
                self.groups.remove(group)
                self._handle_outcome(group, failure)
        return len(self.groups) < group_count

    def _handle_outcome(self, group: WorkerGroup, failure: Failure | None) -> None:
        run, request = group.run, self.requests[group.run]
        if group.was_locked:
            self.locked_runs.append(run)
        elif run.directory.has_outcome or (run.config.trainer.fast_dev_run and not failure):
            self.display.report_outcome(run)
        elif failure and failure.exhausted_resource in group.shared_resources and not request.exclusive:
            self.display.print_message(run, f"{failure.cause} Retrying with exclusive use of that memory.")
            self.display.remove_bar(run)
            self.requests[run] = replace(request, exclusive=failure.exhausted_resource)
            self.queue.appendleft(run)
        else:
            failure = failure or Failure("The worker exited without a result.")
            self.display.report_failure(run, f"{failure.cause} See {run.directory.log_file}")
            # Another command may have locked the run, or the disk may be full; the cause has been shown.
            with suppress(OSError), run.directory.acquire_lock():
                if not run.directory.has_outcome:
                    failure.write_status(run)


def _is_locked(run: RunSpec) -> bool:
    try:
        with run.directory.acquire_lock():
            return False
    except OSError as error:  # the worker will report any other error
        return isinstance(error, TimeoutError)
