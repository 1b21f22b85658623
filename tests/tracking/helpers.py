"""An environment that reaches no real W&B server, and a reader of offline files through W&B's own binary."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass, field

from tests.tiny import REPOSITORY_ROOT


def isolate_wandb(patch, config_directory):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        patch.delenv(name)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
    patch.setenv("WANDB_MODE", "offline")
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    patch.setenv("WANDB_CONFIG_DIR", str(config_directory))
    patch.setenv("NETRC", str(config_directory / "netrc"))


def run_pomona(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "pomona", *map(str, arguments)],
        cwd=REPOSITORY_ROOT / "src",
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


@dataclass
class OfflineRun:
    """A W&B run: the records of all offline files with one run id, merged in order."""

    info: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_codes: list = field(default_factory=list)
    records: list = field(default_factory=list)
    directories: list = field(default_factory=list)

    def get_series(self, key):
        return [row[key] for row in self.history if key in row]

    def find_file(self, name):
        return next(path for directory in self.directories if (path := directory / "files" / name).exists())

    def read_table(self, key):
        table = json.loads(self.find_file(self.get_series(key)[-1]["path"]).read_bytes())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def list_offline_files(output_directory):
    paths = output_directory.glob("wandb/offline-run-*/*.wandb")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)


def read_offline_runs(output_directory):
    """Return the runs by display name, and assert that the names are unique."""
    from wandb.util import get_core_path

    runs = {}
    for path in list_offline_files(output_directory.absolute()):
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", "--run-file", path]
        run = runs.setdefault(path.stem, OfflineRun())
        run.directories.append(path.parent)
        for record in map(json.loads, subprocess.check_output([*command, path.parents[1]]).splitlines()):
            run.records.append(record)
            run.info |= record.get("run", {})
            run.config |= record.get("run", record).get("config", {}).get("update", {})
            run.summary |= record.get("summary", {}).get("update", {})
            run.history += [_unflatten_keys(record["history"]["item"])] if "history" in record else []
            run.exit_codes += [record["exit"].get("exit_code", 0)] if "exit" in record else []
    runs_by_name = {run.info["display_name"]: run for run in runs.values()}
    assert len(runs_by_name) == len(runs)
    return runs_by_name


def _unflatten_keys(item):
    """The inspector joins nested keys with dots."""
    tree = {}
    for key, value in item.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree
