import shutil
from types import SimpleNamespace

import pytest

from pomona.runs.sweep_directory import SweepDirectory
from tests.tiny import TINY_OVERRIDES
from tests.tracking.helpers import isolate_wandb, run_pomona

CRASHING_LOSS = """
import glob, os, signal, time, torch
from pomona.losses.iou import GIoU
from pomona.seeding import derive_seed

def crashing_loss(predicted, target, *arguments):
    if os.environ.get("CRASH_OUTPUT") and torch.initial_seed() == derive_seed(1, "epoch", 1):
        while not glob.glob(os.environ["CRASH_OUTPUT"] + "/arms/*/seed1/code/../metrics.csv"):
            time.sleep(0.01)  # until the first epoch is on disk
        os.kill(os.getpid(), signal.SIGKILL)
    return GIoU()(predicted, target, *arguments)
"""


@pytest.fixture(autouse=True)
def isolated_wandb(monkeypatch, tmp_path):
    isolate_wandb(monkeypatch, tmp_path)


@pytest.fixture(scope="session")
def tracked_sweep(tmp_path_factory):
    """Two arms and two seeds, logged offline. `loss=crashing seed=1` is killed in its second epoch."""
    root = tmp_path_factory.mktemp("tracked")
    output_directory = root / "runs"
    (root / "my" / "loss").mkdir(parents=True)
    (root / "my" / "crashing.py").write_text(CRASHING_LOSS)
    (root / "my" / "loss" / "crashing.yaml").write_text("_target_: crashing.crashing_loss\n")
    arguments = ["train", "-m", "loss=ciou,crashing", "seed=0,1", *TINY_OVERRIDES, "trainer.precision=32"]
    arguments += ["-cd", root / "my", "logger=wandb", "logger.project=orchard", "logger.pictures=2"]
    with pytest.MonkeyPatch.context() as patch:
        isolate_wandb(patch, root)
        process = run_pomona(*arguments, f"output={output_directory}", CRASH_OUTPUT=str(output_directory))
    assert process.returncode == 1, process.stderr
    return SimpleNamespace(output_directory=output_directory, arguments=arguments)


@pytest.fixture
def sweep_copy(tracked_sweep, tmp_path):
    """A copy of the tracked sweep in `tmp_path / "runs"`, with W&B's files."""
    shutil.copytree(tracked_sweep.output_directory, tmp_path / "runs")
    return SweepDirectory(next((tmp_path / "runs" / "sweeps").iterdir()))
