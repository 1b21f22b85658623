"""A sweep's overhead per run, the supervisor's memory, and the time to repeat a finished sweep.

python benchmarks/sweeps.py [--arms 40] [--seeds 5]

The runs are sequential, and each has one batch of two 64 px images in each split. Nothing is subtracted,
not even those batches, so the figures are upper bounds on a run's overhead.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]
TINY_OVERRIDES = """dataset.train_images=2 dataset.val_images=2 dataset.test_images=2 dataset.image_size=64
recipe.image_size=64 recipe.batch_size=2 recipe.epochs=1 trainer.accelerator=cpu"""
LOSSES = ("ciou", "siou", "giou", "diou", "eiou")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arms", type=int, default=40, help="a multiple of 5")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    learning_rates = ",".join(str((index + 1) / 10_000) for index in range(options.arms // len(LOSSES)))
    command = [sys.executable, "-m", "src.train", "-m", *TINY_OVERRIDES.split(), f"loss={','.join(LOSSES)}"]
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # limits the cores that pomona counts
    with tempfile.TemporaryDirectory() as output:
        command += [f"recipe.lr={learning_rates}", f"seed=range(0,{options.seeds})", f"output={output}"]
        _measure_sweep(command)
        start_time, start_cpu_time = time.monotonic(), _get_children_cpu_time(psutil.Process())
        subprocess.run(command, cwd=REPOSITORY_ROOT, check=True, capture_output=True)
        seconds = time.monotonic() - start_time
        cpu_time = _get_children_cpu_time(psutil.Process()) - start_cpu_time
        print(f"repeating the finished sweep: {seconds:.1f} s ({cpu_time:.1f} s of CPU time)")


def _measure_sweep(command: list[str]) -> None:
    start_time, run_starts, run_ends, cpu_times, usages = time.monotonic(), [], [], [], []
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with psutil.Popen(command, cwd=REPOSITORY_ROOT, text=True, **streams) as supervisor:
        for line in supervisor.stderr:
            if ": started on" in line:
                run_starts.append(time.monotonic() - start_time)
            elif ": finished in" in line:
                run_ends.append(time.monotonic() - start_time)
                # The fork server reaps the workers, so their CPU time is that of its children.
                worker_cpu_time = sum(map(_get_children_cpu_time, supervisor.children()))
                cpu_times.append(sum(supervisor.cpu_times()[:2]) + worker_cpu_time)
                usages.append(f"{supervisor.memory_info().rss / 1e6:.1f} MB, {supervisor.num_fds()} files")
    if supervisor.returncode:
        raise SystemExit(f"The sweep exited with status {supervisor.returncode}.")
    seconds, run_count = time.monotonic() - start_time, len(run_ends)
    intervals = [end - start for start, end in pairwise(run_ends)]
    print(f"{run_count} runs: {seconds:.0f} s for the whole command, or {seconds / run_count:.2f} s per run")
    print(f"before the first run (planning, imports, preflight): {run_starts[0]:.1f} s")
    print(
        f"between run ends: mean {statistics.mean(intervals):.2f} s, max {max(intervals):.2f} s "
        f"({(cpu_times[-1] - cpu_times[0]) / len(intervals):.2f} s of CPU time)"
    )
    print(f"after the last run (latency, report): {seconds - run_ends[-1]:.1f} s")
    for index in (run_count // 20, run_count // 2, run_count - 2):
        print(f"supervisor after run {index + 1}: {usages[index]}")


def _get_children_cpu_time(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
