"""torchrun, and a real SLURM: `scripts/one_node_slurm.sh pytest -m slow tests/slow/test_clusters.py`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launchers.support import wait_until
from tests.tiny import (
    DATASET_OVERRIDES,
    REPOSITORY_ROOT,
    TRAIN_COMMAND,
    read_losses,
    read_metrics,
    read_results,
    run_train_command,
)

pytestmark = pytest.mark.slow
OVERRIDES = [*DATASET_OVERRIDES, "recipe.image_size=64", "recipe.batch_size=5"]
OVERRIDES += ["trainer.threads=1", "trainer.accelerator=cpu"]
SLURM = "hydra/launcher=submitit_slurm"


@pytest.fixture
def slurm():
    """Requires the script's private SLURM, never a cluster that the machine belongs to."""
    if "pomona-test" not in Path(os.environ.get("SLURM_CONF", os.devnull)).read_text():
        pytest.skip("is not run by scripts/one_node_slurm.sh")


@pytest.fixture(scope="module")
def two_rank_weights(tmp_path_factory):
    output = tmp_path_factory.mktemp("two_ranks")
    assert (
        run_train_command(*OVERRIDES, "recipe.epochs=2", "trainer.devices=2", f"output={output}").returncode
        == 0
    )
    return read_weights(output)


def read_weights(output):
    return {path.relative_to(output): path.read_bytes() for path in output.rglob("weights.safetensors")}


def start_process(*argv):
    return subprocess.Popen(
        argv, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_output(process, expected_status=0):
    text = process.communicate(timeout=900)[0]
    assert process.returncode == expected_status, text
    return text


def test_two_torchrun_nodes_match_two_local_ranks(tmp_path, two_rank_weights):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    arguments = [
        f"--master-port={port}",
        "-m",
        "src.train",
        *OVERRIDES,
        "recipe.epochs=2",
        f"output={tmp_path}",
    ]
    for _ in range(2):  # the second command has nothing to train
        nodes = [start_process(*torchrun, f"--node-rank={rank}", *arguments) for rank in (0, 1)]
        assert [wait_for_output(node).count("The report:") for node in nodes] == [1, 0]
        assert read_weights(tmp_path) == two_rank_weights


def test_srun_continues_after_a_rank_fails(slurm, tmp_path, two_rank_weights):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/faulty.yaml").write_text("_target_: faulty.exit_rank_one")
    (tmp_path / "faulty.py").write_text(
        "import os, torch.distributed as dist\n"
        "def exit_rank_one(predicted, target, size):\n"
        "    return os._exit(7) if dist.is_initialized() and dist.get_rank() else (predicted - target).sum(1)"
    )
    arguments = [
        "-m",
        "loss=faulty,ciou",
        *OVERRIDES,
        "recipe.epochs=2",
        f"output={tmp_path}",
        "-cd",
        tmp_path,
    ]
    process = start_process("srun", "--partition=pair", "--nodes=2", "--ntasks=2", *TRAIN_COMMAND, *arguments)
    assert "loss=faulty seed=0 failed. The worker exited with status 7" in wait_for_output(process, 1)
    assert read_weights(tmp_path) == two_rank_weights


def test_run_submitted_from_an_interactive_job_spans_two_nodes(
    slurm, tmp_path, monkeypatch, two_rank_weights
):
    monkeypatch.setenv("SLURM_PTY_PORT", "1")  # if inherited, the job's tasks would not form a process group
    overrides = [SLURM, "hydra.launcher.partition=pair", "trainer.num_nodes=2", "recipe.epochs=2"]
    wait_for_output(start_process(*TRAIN_COMMAND, *OVERRIDES, *overrides, f"output={tmp_path}"))
    assert read_weights(tmp_path) == two_rank_weights


def test_submitted_sweep_survives_its_command_and_requeues(slurm, tmp_path):
    def read_all_metrics():
        return {path.parent: read_metrics(path.parent) for path in tmp_path.rglob("metrics.csv")}

    def wait_for_new_epochs(previous):
        wait_until(lambda: sum(rows != previous.get(run) for run, rows in read_all_metrics().items()) == 2)

    def list_job_states():
        squeue = ["squeue", "--noheader", "--array", "--jobs", array_id, "--format=%t"]
        return subprocess.check_output(squeue, text=True).split()

    arguments = ["-m", "loss=siou,ciou", *OVERRIDES, "recipe.epochs=16"]
    argv = [*TRAIN_COMMAND, *arguments, SLURM, f"output={tmp_path}/slurm"]
    submitter = start_process(*argv)
    array_id = next(match[1] for line in submitter.stdout if (match := re.search(r"scancel (\d+)", line)))
    submitter.terminate()
    wait_for_output(submitter, 143)
    monitor = start_process(*argv)

    # An administrator's requeue, the signal before the time limit, and the signal of a preemption.
    for action in ("scontrol requeue", "scancel --signal=USR2", "scancel --signal=TERM"):
        wait_for_new_epochs(read_all_metrics())
        subprocess.run([*action.split(), array_id], check=True)
        wait_until(lambda: list_job_states() == ["PD", "PD"])
    partial_metrics, text = read_all_metrics(), wait_for_output(monitor)
    assert "Runs submitted: 0; already in the queue: 2." in text
    assert text.count("The report:") == len(list(tmp_path.rglob("report.html"))) == 1

    assert run_train_command(*arguments, f"output={tmp_path}/local").returncode == 0
    assert read_weights(tmp_path / "slurm") == read_weights(tmp_path / "local")
    for run, reference in zip(
        read_results(tmp_path / "slurm"), read_results(tmp_path / "local"), strict=True
    ):
        rows = partial_metrics[run]
        assert 3 <= len(rows) < 16
        assert read_metrics(run)[: len(rows)] == rows  # including their times, so no epoch was repeated
        assert read_losses(run) == read_losses(reference)
