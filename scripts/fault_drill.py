"""Injects faults into a tiny sweep at random times, and checks that the same command then completes it.

    python scripts/fault_drill.py [--stops 40] [--in-a-row 1] [--full-disks 2] [--seed 0]

With --in-a-row, a sweep is stopped up to that many times before it completes, which takes less time.
Requires Linux. The full disk is a small tmpfs in a private mount namespace.
"""

import argparse
import contextlib
import csv
import hashlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]
SWEEP_DEFINITION = """
common: {dataset.train_images: 7, dataset.val_images: 3, dataset.test_images: 3, dataset.image_size: 64,
  recipe.image_size: 64, recipe.batch_size: 5, recipe.epochs: 3, recipe.augment.mosaic_off_epochs: 1,
  trainer.accelerator: cpu}
arms: {plain: {}, other loss: {loss: siou}, two ranks: {trainer.devices: 2}}
seeds: 1
"""
# (target, signal). Workers ignore SIGINT, which a terminal sends to the whole process group.
FAULTS = [*itertools.product(("supervisor", "group"), (SIGKILL, SIGTERM, SIGINT))]
FAULTS += itertools.product(("run", "rank"), (SIGKILL, SIGTERM))
TIMING_COLUMNS = ("time", "milliseconds", "fps")
RUN_COUNT, TOTAL_EPOCHS = 3, 9
STARTUP_SECONDS, MAX_DELAY_SECONDS, TIMEOUT_SECONDS = 12, 1, 300


class TrainCommand:
    """A running `pomona train` of `sweep_file` into `output`, in a new session."""

    def __init__(self, sweep_file: Path, output: Path) -> None:
        self.output, self.log_file = output, sweep_file.with_suffix(".log")
        argv = [sys.executable, "-m", "src.train", f"sweep={sweep_file}", f"output={output}"]
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                argv, cwd=REPOSITORY_ROOT, stdout=log, stderr=log, start_new_session=True
            )

    def find_processes(self) -> Iterator[psutil.Process]:
        """Yield the live processes of the command's session, including orphans."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    def list_worker_pids(self) -> list[list[int]]:
        """Return the process IDs of each active run, identified by the log that they write to."""
        by_log: dict[Path, list[int]] = {}
        for process in self.find_processes():
            with contextlib.suppress(OSError):
                if (log := Path(f"/proc/{process.pid}/fd/1").readlink()).name == "train.log":
                    by_log.setdefault(log, []).append(process.pid)
        return list(by_log.values())

    def wait_until(self, condition: Callable[[], object]) -> bool:
        """Poll `condition` until it holds. Return False if the command exits first."""
        while self.process.poll() is None:
            if condition():
                return True
            time.sleep(0.05)
        return False

    def wait_seconds(self, seconds: float) -> bool:
        """Sleep for `seconds`. Return False if the command exits first."""
        deadline = time.monotonic() + seconds
        return self.wait_until(lambda: time.monotonic() > deadline)

    def wait_for_exit(self, *expected_statuses: int) -> int:
        """Return the exit status, after checking that it is expected and that no process is left."""
        try:
            status = self.process.wait(TIMEOUT_SECONDS)
            deadline = time.monotonic() + 60  # the fork server exits only after its imports
            while (orphans := list(self.find_processes())) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for process in self.find_processes():
                process.kill()
        assert not orphans, f"orphaned processes: {orphans}"
        assert status in expected_statuses, f"status {status}:\n{self.log_file.read_text()}"
        return status


def inject_signal(
    command: TrainCommand, target: str, signum: int, epoch: int, rng: random.Random
) -> int | None:
    """Send `signum` to `target`, at a random delay after `epoch` epochs are saved, whatever the load.

    Returns the exit status of `command`, or None if it completed before the signal.
    """

    def list_target_runs() -> list[list[int]]:
        return [pids for pids in command.list_worker_pids() if target == "run" or len(pids) > 1]

    def has_saved(epoch_count: int) -> bool:
        return count_saved_epochs(command.output) >= epoch_count

    if target in ("supervisor", "group"):
        delay = rng.uniform(0, STARTUP_SECONDS if has_saved(epoch) else MAX_DELAY_SECONDS)
        if command.wait_until(lambda: has_saved(epoch)) and command.wait_seconds(delay):
            (os.kill if target == "supervisor" else os.killpg)(command.process.pid, signum)
            return command.wait_for_exit(0, -signum, 128 + signum) or None
    elif (
        command.wait_until(lambda: has_saved(min(epoch, TOTAL_EPOCHS - 2)) and list_target_runs())
        and command.wait_seconds(rng.uniform(0, MAX_DELAY_SECONDS))
        and (runs := list_target_runs())
    ):
        pids = rng.choice(runs)
        for pid in [rng.choice(pids)] if target == "rank" else pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)
        return command.wait_for_exit(0, 1)  # 0 if the run was retried as out of memory
    command.wait_for_exit(0)
    return None


def count_saved_epochs(output: Path) -> int:
    """Return the number of rows in all metrics.csv files under `output`."""
    return sum(path.read_bytes().count(b"\n") - 1 for path in output.glob("arms/*/*/metrics.csv"))


def fill_disk(command: TrainCommand, mount_point: Path, rng: random.Random) -> int:
    """Keep `mount_point` full from a random epoch until `command` exits. Return its exit status."""
    epoch = rng.randrange(TOTAL_EPOCHS - 3)
    assert command.wait_until(
        lambda: command.list_worker_pids() and count_saved_epochs(command.output) >= epoch
    )
    with (mount_point / "padding").open("wb", buffering=0) as padding:
        while command.process.poll() is None:  # repeatedly, because a failed write frees its blocks
            with contextlib.suppress(OSError):
                while True:
                    padding.write(bytes(2**22))
            time.sleep(0.05)
    status, log = command.wait_for_exit(1), command.log_file.read_text()
    (mount_point / "padding").unlink()
    assert "No space left on device" in log and "Traceback" not in log, log
    return status


def read_finished_results(output: Path) -> dict[Path, tuple[int, bytes]]:
    """Return the mtime and content of each finished result.json under `output`. A corrupt one raises."""
    results = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in output.rglob("result.json")}
    return {path: entry for path, entry in results.items() if json.loads(entry[1])["status"] == "finished"}


def read_artifacts(output: Path) -> dict[str, object]:
    """Return the table under `output` and, as its scores are near 0, all weights, detections and metrics."""
    artifacts: dict[str, object] = {}
    for path in output.rglob("*"):
        name = str(path.relative_to(output))
        if path.name in ("weights.safetensors", "predictions.json"):
            artifacts[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        elif path.name in ("table.csv", "metrics.csv"):
            rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
            artifacts[name] = [{key: row[key] for key in row if key not in TIMING_COLUMNS} for row in rows]
    return artifacts


def run_drill(directory: Path, options: argparse.Namespace) -> None:
    """Inject the faults that `options` specify, with all files in `directory`."""
    sweep_file, rng = directory / "drill.yaml", random.Random(options.seed)
    sweep_file.write_text(SWEEP_DEFINITION)
    TrainCommand(sweep_file, directory / "reference").wait_for_exit(0)
    expected = read_artifacts(directory / "reference")
    assert any(name.endswith("table.csv") for name in expected)

    finished: dict[Path, tuple[int, bytes]] = {}

    def assert_results_unchanged(output: Path, event: str) -> None:
        results = read_finished_results(output)
        assert finished.items() <= results.items(), "a finished run was trained again"
        finished.update(results)
        print(f"{event}, with {len(results)} of {RUN_COUNT} runs finished", flush=True)

    def assert_matches_reference(output: Path) -> None:
        assert_results_unchanged(output, "    the same command: status 0")
        actual = read_artifacts(output)
        assert actual == expected, [
            name for name in expected | actual if actual.get(name) != expected.get(name)
        ]
        finished.clear()
        shutil.rmtree(output)

    output = directory / "interrupted"
    for number in range(1, options.full_disks + 1):
        output.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=500m", "drill", output], check=True)
        try:
            status = fill_disk(TrainCommand(sweep_file, output / "runs"), output, rng)
            assert_results_unchanged(output / "runs", f"full disk {number}: status {status}")
            TrainCommand(sweep_file, output / "runs").wait_for_exit(0)
            assert_matches_reference(output / "runs")
        finally:
            subprocess.run(["umount", output], check=True)
        output.rmdir()

    def stop_new_command(target: str, signum: int) -> int | None:
        saved_count = count_saved_epochs(output)
        epoch = rng.randint(
            saved_count, min(saved_count + 2 * TOTAL_EPOCHS // options.in_a_row, TOTAL_EPOCHS)
        )
        return inject_signal(TrainCommand(sweep_file, output), target, signum, epoch, rng)

    faults, consecutive_count = [], 0
    while len(faults) < options.stops:
        faults += rng.sample(FAULTS, len(FAULTS))
    for number, (target, signum) in enumerate(faults[: options.stops], 1):
        while (status := stop_new_command(target, signum)) is None:
            assert_matches_reference(output)
            consecutive_count = 0
        assert_results_unchanged(output, f"stop {number}: {signum.name} to the {target}, status {status}")
        consecutive_count += 1
        if consecutive_count == options.in_a_row or number == options.stops or len(finished) == RUN_COUNT:
            TrainCommand(sweep_file, output).wait_for_exit(0)
            assert_matches_reference(output)
            consecutive_count = 0
    print(f"{options.stops} stops and {options.full_disks} full disks: all matched the uninterrupted sweep.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("--stops", 40), ("--in-a-row", 1), ("--full-disks", 2), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    if options.full_disks and not os.environ.get("DRILL_HAS_MOUNTS"):
        argv = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
        os.execvpe(argv[0], argv, os.environ | {"DRILL_HAS_MOUNTS": "1"})
    with tempfile.TemporaryDirectory() as directory:
        run_drill(Path(directory), options)


if __name__ == "__main__":
    main()
