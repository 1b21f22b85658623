import json
import shutil
import sys
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pytest
from safetensors.numpy import save_file

from pomona.cli.main import main
from pomona.runs import fingerprint
from pomona.sweeps import reuse
from pomona.sweeps.sweeper import plan_sweep
from tests.sweeps.helpers import write_empty_test_results
from tests.tiny import TINY_OVERRIDES, read_results

GATE = """
import json
from torch import nn
class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        with open("gain" + "s.json") as stream:
            self.gain = json.load(stream)
    def forward(self, x):
        return x * self.gain
"""


@pytest.fixture
def plan_runs(tmp_path):
    return lambda *overrides: plan_sweep([*TINY_OVERRIDES, f"output={tmp_path}", *overrides]).runs


def write_progress(run, epoch_count=2, status="finished"):
    directory = run.directory
    run.write_status(status, epochs=epoch_count)
    directory.write_identity(run.identity)
    directory.write_config(run.config.model_dump())
    directory.write_metrics([{"epoch": epoch + 1} for epoch in range(epoch_count)])
    with ZipFile(directory.checkpoint_file, "w") as archive:
        archive.writestr("data", "weights")
    if status == "finished":
        save_file({"weight": np.zeros(9)}, directory.weights_file)
        write_empty_test_results(run)


@pytest.mark.parametrize(
    ("status", "name"),
    [("interrupted", "checkpoint.pt"), ("finished", "weights.safetensors"), ("finished", "predictions.json")],
)
def test_copied_run_is_imported_only_when_complete(tmp_path, plan_runs, status, name):
    (run,) = plan_runs()
    write_progress(run, 2, status)
    file = shutil.move(run.directory.path, tmp_path / "from the server") / name
    write_progress(run, 1, "interrupted")
    content = file.read_bytes()
    file.write_bytes(content[:-1])
    assert not reuse.find_copied_runs([run])
    file.unlink()
    assert not reuse.find_copied_runs([run])
    file.write_bytes(content)
    assert reuse.import_run_directory(run, reuse.find_copied_runs([run])[run])
    assert run.directory.is_finished if status == "finished" else reuse.count_saved_epochs(run.directory) == 2


def test_incomplete_run_is_kept_under_another_name_and_retrained(plan_runs):
    (run,) = plan_runs()
    write_progress(run)
    reuse.set_aside_incomplete_runs([run])
    assert run.directory.is_finished
    for name in ("weights.safetensors", "truth.json", "predictions.json", "metrics.csv", "config.yaml"):
        for kept_byte_count in (-1, 0, None):
            write_progress(run)
            path = run.directory.path / name
            path.unlink() if kept_byte_count is None else path.write_bytes(
                path.read_bytes()[:kept_byte_count]
            )
            reuse.set_aside_incomplete_runs([run])
            assert not run.directory.path.exists(), (name, kept_byte_count)
    assert len(list(run.directory.path.parent.glob("incomplete-seed0-*/result.json"))) == 15


def test_new_arm_is_explained_by_its_differences_from_a_similar_run(plan_runs, monkeypatch):
    (run,) = plan_runs()
    assert reuse.explain_new_arms([run]) == []
    write_progress(run)
    assert reuse.explain_new_arms(plan_runs("loss=ciou,siou", "seed=0,1")) == []
    (line,) = reuse.explain_new_arms(plan_runs("recipe.lr=0.5", "dataset.seed=1"))
    assert line.endswith(": recipe.lr 0.003 -> 0.5; the dataset's images, labels or splits.")

    get_versions = fingerprint.get_versions
    monkeypatch.setattr(fingerprint, "get_versions", lambda names: get_versions(names) | {"numpy": "9.0"})
    (upgraded,) = plan_runs()
    assert f"numpy version {np.__version__} -> 9.0" in reuse.explain_new_arms([upgraded])[0]
    run.directory.identity_file.unlink()
    assert "since version 0.1" in reuse.explain_new_arms([upgraded])[0]
    assert reuse.explain_new_arms([replace(upgraded, overrides=["model=ssd"])]) == []
    assert reuse.explain_new_arms([replace(upgraded, overrides=[*run.overrides, "trainer.threads=1"])])
    assert "0.1; the override loss=siou." in reuse.explain_new_arms(plan_runs("loss=siou"))[0]
    run.directory.config_file.unlink()  # as in a run that failed before it started
    assert reuse.explain_new_arms([upgraded]) == []


def test_run_is_reused_only_while_a_file_that_it_read_is_unchanged(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("pomona.launchers.finalize.measure_latency", lambda *_, **__: None)
    (tmp_path / "model/attention").mkdir(parents=True)
    (tmp_path / "model/attention/gain.yaml").write_text("_target_: gain_gate.Gate\nat: [end]")
    (tmp_path / "gain_gate.py").write_text(GATE)

    def train_with_gain(gain, *flags):
        (tmp_path / "gains.json").write_text(json.dumps(gain))
        assert main(["train", *TINY_OVERRIDES, "-cd", ".", "model/attention=gain", *flags]) == 0
        return "".join(capsys.readouterr())

    train_with_gain(1.0)
    (result,) = read_results(tmp_path).values()
    assert {"torch", "numpy", "torchvision", "pillow"} < result["versions"].keys()
    output = train_with_gain(0.5, "--dry-run")
    assert "stored run: the file gains.json." in output
    assert "1 of 1 runs would be trained" in output
    (tmp_path / "gain_gate.py").write_text(GATE + "class Unused(nn.Module): pass")
    assert "0 of 1 runs would be trained" in train_with_gain(1.0, "--dry-run")
