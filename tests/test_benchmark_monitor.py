"""`measure_commands` leaves no process that would slow the next command."""

import contextlib
import sys

import psutil
import pytest

from benchmarks import monitor

PARENT_SCRIPT = """
import pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(20)"])
pathlib.Path(f"{child.pid}.child").touch()
time.sleep(20)
"""


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_early_stop_terminates_process_tree(tmp_path, monkeypatch, is_interrupted):
    monkeypatch.setattr(monitor, "TERMINATION_TIMEOUT", 0.5)
    processes = []

    def has_started():
        for pid_file in tmp_path.glob("*.child"):
            child = psutil.Process(int(pid_file.stem))
            processes.extend([child, child.parent()])
            if is_interrupted:
                raise InterruptedError
        return bool(processes)

    with contextlib.suppress(InterruptedError):
        monitor.measure_commands([[sys.executable, "-c", PARENT_SCRIPT]], tmp_path, until=has_started)
    assert processes
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in processes if process.is_running())
