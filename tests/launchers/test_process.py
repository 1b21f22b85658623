import importlib.resources
import multiprocessing.util
import pkgutil
import sys
import time
from pathlib import Path

from pomona.launchers import process
from pomona.runs.fingerprint import find_sources
from pomona.runs.sweep_directory import SweepDirectory


def test_fork_server_starts_early_only_for_a_new_command(tmp_path, monkeypatch):
    started_seeds = []
    monkeypatch.setattr(process, "WorkerFactory", lambda: started_seeds.append(seed))
    for index, seed in enumerate([1, 1, 2]):
        process.start_fork_server(command := [f"seed={seed}", f"output={tmp_path}"])
        SweepDirectory(tmp_path / f"sweeps/{index}").write_record("a", "", "test", [], command)
    process.start_fork_server(["hydra.launcher.start_method=spawn", f"output={tmp_path}"])
    assert started_seeds == [1, 2]


def register_slow_finalizer(marker_file):
    multiprocessing.util.Finalize(None, lambda: (time.sleep(0.1), Path(marker_file).touch()), exitpriority=0)


def test_called_worker_runs_its_finalizers(tmp_path):
    process.WorkerFactory().call_in_worker("The test", register_slow_finalizer, tmp_path / "finalized")
    assert (tmp_path / "finalized").exists()


def test_snapshot_is_imported_instead_of_edited_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "edited_module.py").write_text("VERSION = 1")
    process.install_source_snapshot(find_sources({"_target_": "edited_module.Block"}))
    (tmp_path / "edited_module.py").write_text("VERSION = 2")
    assert importlib.import_module("edited_module").VERSION == 1


def test_snapshot_package_can_read_its_resources(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "resource_package").mkdir()
    (tmp_path / "resource_package/__init__.py").touch()
    (tmp_path / "resource_package/gain.txt").write_text("2")
    process.install_source_snapshot(find_sources({"_target_": "resource_package.Block"}))
    assert importlib.resources.files("resource_package").joinpath("gain.txt").read_text() == "2"
    assert pkgutil.get_data("resource_package", "gain.txt") == b"2"
