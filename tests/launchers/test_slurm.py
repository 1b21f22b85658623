"""The SLURM launcher's config and job requests. tests/slow/test_clusters.py runs real jobs."""

import os
import sys

import pytest

from pomona.cli.main import main
from pomona.config.compose import ConfigComposer
from pomona.config.launchers import LocalLauncherConfig, SlurmLauncherConfig, validate_launcher_config
from pomona.config.overrides import Override
from pomona.errors import InputError
from pomona.launchers.preflight import ResourceEstimate
from pomona.launchers.slurm import JobSubmitter, build_job_parameters, validate_job_resources
from pomona.launchers.slurm_client import NodeLimits
from pomona.sweeps.sweeper import SweepRequest
from tests.launchers.support import build_trainer_config, plan_tiny_runs
from tests.tiny import TINY_OVERRIDES

SLURM = "hydra/launcher=submitit_slurm"
GPU_NODE = NodeLimits(64, 10**6, has_gpus=True)


def compose_launcher_config(option, *overrides, config_directories=()):
    request = SweepRequest(ConfigComposer(config_directories), list(map(Override.parse, overrides)), True)
    return validate_launcher_config(option, request.master_config.hydra.launcher)


def test_overrides_reach_the_launcher_config():
    assert compose_launcher_config("local") == LocalLauncherConfig()
    values = "partition=a,b", "constraint=a100|h100", "timeout_min=30", "additional_parameters.mail_type=END"
    config = compose_launcher_config(
        "submitit_slurm", SLURM, *(f"hydra.launcher.{value}" for value in values)
    )
    assert config == SlurmLauncherConfig(
        partition="a,b", constraint="a100|h100", timeout_min=30, additional_parameters={"mail_type": "END"}
    )


def test_launcher_option_can_extend_submitit_slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "hydra/launcher").mkdir(parents=True)
    (tmp_path / "hydra/launcher/site.yaml").write_text("defaults: [submitit_slurm]\naccount: lab\n")
    overrides = "hydra/launcher=site", "hydra.launcher.qos=low"
    config = compose_launcher_config("submitit_slurm", *overrides, config_directories=[tmp_path])
    assert config == SlurmLauncherConfig(account="lab", qos="low")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hydra/launcher=submitit_slum", "Did you mean submitit_slurm"),
        ("hydra.launcher=submitit_slurm", SLURM),
        ("hydra.launcher.partition=gpu", SLURM),
        (f"{SLURM} +hydra.launcher.partiton=gpu", "Did you mean partition"),
        (f"{SLURM} hydra.launcher.timeout_min=long", "hydra.launcher.timeout_min"),
        (f"{SLURM} hydra.launcher.timeout_min=0", "hydra.launcher.timeout_min"),
        (f"{SLURM} hydra.launcher.timeout_min=1", "leaves no time to train"),
        (f"{SLURM} hydra.launcher.nodes=2", "trainer.num_nodes"),
    ],
)
def test_invalid_launcher_override_names_the_fix(tmp_path, capsys, monkeypatch, overrides, message):
    monkeypatch.setenv("PATH", str(tmp_path))  # so that a regression cannot submit to a real cluster
    assert main(["train", *TINY_OVERRIDES, f"output={tmp_path}", *overrides.split()]) == 2
    assert message in capsys.readouterr().err


def test_job_parameters_follow_from_the_run():
    def list_resources(trainer, accelerator="cuda", limits=GPU_NODE, **config):
        estimates = [ResourceEstimate(accelerator, 2**30)]
        parameters = build_job_parameters(SlurmLauncherConfig(**config), limits, trainer, estimates)
        return [
            parameters[key] for key in ("nodes", "ntasks_per_node", "gpus_per_node", "cpus_per_task", "mem")
        ]

    assert list_resources(build_trainer_config(devices=2), mem_gb=1.5) == [1, 1, 2, 8, "1536M"]
    assert list_resources(build_trainer_config(devices=2, num_nodes=3))[:4] == [3, 2, 2, 4]
    assert list_resources(build_trainer_config(), "cpu", NodeLimits(2, 1000, False)) == [
        1,
        1,
        None,
        2,
        "1000M",
    ]
    options = {"gres": "gpu:a100:1", "additional_parameters": {"mem_per_cpu": "2G"}}
    assert list_resources(build_trainer_config(), **options) == [1, 1, None, 4, None]


@pytest.mark.parametrize(
    ("gres", "options", "node_count", "is_valid"),
    [
        ("gpu:1", {}, 1, False),
        ("gpu", {}, 1, False),
        ("gpu:a100", {}, 1, False),
        ("tmpfs:10,gpu:a100:1", {}, 2, False),
        ("gpu:a100:2", {}, 1, True),
        ("gpu:a100:1,gpu:v100:1", {}, 1, True),
        (None, {"gpus-per-task": 1}, 1, False),  # one task starts both ranks
        (None, {"gpus_per_task": 1}, 2, True),
        (None, {"gpus": "a100:2"}, 2, False),
        (None, {"gpus": 4, "mail_type": "END"}, 2, True),
    ],
)
def test_request_for_fewer_gpus_than_devices_is_rejected(gres, options, node_count, is_valid):
    config = SlurmLauncherConfig(gres=gres, additional_parameters=options)
    trainers = [build_trainer_config(devices=2, num_nodes=node_count)]
    if is_valid:
        assert validate_job_resources(config, trainers) is None
    else:
        with pytest.raises(InputError, match=r"provides 1 GPU per node, but trainer\.devices=2"):
            validate_job_resources(config, trainers)


def test_gpus_per_node_must_equal_devices():
    with pytest.raises(InputError, match=r"trainer\.devices=1"):
        validate_job_resources(SlurmLauncherConfig(gpus_per_node=4), [build_trainer_config()])


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_sbatch_does_not_inherit_the_enclosing_job(tmp_path, monkeypatch):
    for name, body in (("sbatch", f"env > {tmp_path}/environment; echo Submitted batch job 9"), ("srun", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job_variables = {"SLURM_JOB_ID", "SLURM_PTY_PORT", "SLURM_MEM_PER_CPU", "SLURMD_NODENAME"}
    client_variables = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    for name in job_variables | client_variables:
        monkeypatch.setenv(name, "1")
    [run], job_ids = plan_tiny_runs(tmp_path), {}
    estimates = {run.arm_name: ResourceEstimate("cpu", 1)}
    JobSubmitter(SlurmLauncherConfig(), GPU_NODE, estimates, tmp_path, job_ids).submit_runs([run])
    inherited = {line.partition("=")[0] for line in (tmp_path / "environment").read_text().splitlines()}
    assert inherited & (job_variables | client_variables) == client_variables
    assert job_ids == {run.key: "9"} and job_variables <= os.environ.keys()
