"""Worker processes, which are forked from a preloaded server and import a snapshot of the sources."""

import atexit
import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, SourceFileLoader
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from pomona.errors import InputError, RunError
from pomona.runs.fingerprint import SourceFile
from pomona.runs.sweep_directory import find_sweeps
from pomona.runtime import configure_worker_environment

EXIT_TIMEOUT_SECONDS = 2


class WorkerFactory:
    """Starts worker processes. Only they import torch; the supervisor does not.

    On Linux the constructor starts a fork server, which imports in the background. Elsewhere, or with
    `spawn`, every worker starts a new interpreter.
    """

    def __init__(self, spawn: bool = False) -> None:
        configure_worker_environment()
        use_fork_server = sys.platform == "linux" and not spawn
        self.context: Any = multiprocessing.get_context("forkserver" if use_fork_server else "spawn")
        if use_fork_server:
            from multiprocessing import forkserver

            forkserver.set_forkserver_preload(["pomona.launchers.preload"])
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server inherits this disposition
            forkserver.ensure_running()
            signal.signal(signal.SIGINT, handler)

    def start_worker(self, function: Callable[..., None], *arguments: Any) -> tuple[BaseProcess, Connection]:
        """Run `function(sender, *arguments)` in a new process. Return the process and the pipe's receiver."""
        receiver, sender = self.context.Pipe(duplex=False)
        process = self.context.Process(target=_run_worker, args=(function, sender, *arguments))
        process.start()
        sender.close()
        return process, receiver

    def call_in_worker[T](self, task_name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, evaluated in a new process; its InputError or RunError is re-raised.

        Raises:
            RunError: The process died. The message begins with `task_name`.
        """
        process, receiver = self.start_worker(_send_result, function, *arguments)
        try:
            result = receiver.recv()
            process.join(EXIT_TIMEOUT_SECONDS)  # a killed worker would leak its libraries' semaphores
        except EOFError:
            process.join()
            raise RunError(f"{task_name} failed. {describe_exit(process)}") from None
        finally:
            process.kill()
            process.join()
            receiver.close()
        if isinstance(result, Exception):
            raise result
        return result


def start_fork_server(command: Sequence[str]) -> None:
    """Start the fork server early, so that its imports overlap with composition and dataset indexing.

    Skipped if a sweep records the arguments `command`, since all of its runs may be finished.
    """
    if any(text.endswith("launcher.start_method=spawn") for text in command):
        return
    outputs = [text.removeprefix("output=") for text in command if text.startswith("output=")]
    with suppress(InputError, OSError):
        sweeps = find_sweeps(Path(outputs[-1] if outputs else "runs", "sweeps"))
        if any(sweep.read_record().command == list(command) for sweep in sweeps):
            return
    WorkerFactory()
    atexit.register(_kill_fork_server)


def _kill_fork_server() -> None:
    """A server that is still importing would keep the command's output pipes open."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "multiprocessing.forkserver" in " ".join(child.cmdline()):
                child.kill()


def describe_exit(process: BaseProcess) -> str:
    """Return a sentence with the exit status of `process`, or the signal that terminated it."""
    exit_code = process.exitcode or 0
    if exit_code >= 0:
        return f"The worker exited with status {exit_code}."
    name = signal.Signals(-exit_code).name
    return f"The worker was terminated by {name}{', possibly for lack of memory' * (name == 'SIGKILL')}."


def _send_result(sender: Connection, function: Callable[..., Any], *arguments: Any) -> None:
    try:
        sender.send(function(*arguments))
    except (InputError, RunError) as error:
        sender.send(error)


def _run_worker(function: Callable[..., None], *arguments: Any) -> None:
    """Call `function` in a process that ignores Ctrl-C and exits with its parent, even a killed one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    _exit_after(parent.join)
    if sys.platform == "linux":  # forked loader workers would detect this process's exit only seconds later
        read_fd, write_fd = os.pipe()

        def exit_with_worker() -> None:
            with suppress(OSError):
                os.close(write_fd)
                _exit_after(lambda: os.read(read_fd, 1))

        os.register_at_fork(after_in_child=exit_with_worker)
    function(*arguments)


def _exit_after(blocking_call: Callable[[], object]) -> None:
    def wait_and_exit() -> None:
        blocking_call()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


class SnapshotImporter(SourceLoader):
    """A finder and loader that imports the modules in `sources` from memory, ignoring later edits."""

    def __init__(self, sources: Mapping[str, SourceFile]) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        return importlib.util.spec_from_file_location(name, self.get_filename(name), loader=self)

    def get_filename(self, name: str) -> str:
        return str(self.sources[name].path)

    def get_data(self, path: str) -> bytes:
        snapshots = {str(source.path): source.code for source in self.sources.values()}
        return snapshots[path] if path in snapshots else Path(path).read_bytes()  # package data

    def get_resource_reader(self, name: str) -> Any:
        return SourceFileLoader(name, self.get_filename(name)).get_resource_reader(name)


def install_source_snapshot(*sources: dict[str, SourceFile]) -> SnapshotImporter:
    """Make this process import the fingerprinted code in `sources`. Return the new `sys.meta_path` entry."""
    sys.meta_path.insert(0, importer := SnapshotImporter(dict(ChainMap(*sources))))
    return importer
