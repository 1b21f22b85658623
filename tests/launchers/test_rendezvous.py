import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pomona.errors import InputError, RunError
from pomona.launchers.rendezvous import RankInfo, detect_external_launch
from tests.launchers.support import build_trainer_config

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "TORCHELASTIC_USE_AGENT_STORE": "True"}
SRUN = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
SRUN |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SBATCH_SCRIPT = {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize("environment", [{}, SBATCH_SCRIPT, SRUN | {"SLURM_PTY_PORT": "1"}])
def test_command_started_once_is_no_external_launch(environment):
    assert detect_external_launch(environment) is None


def test_first_srun_task_hosts_the_store_on_loopback():
    launch = detect_external_launch(SRUN)
    assert (launch.hosts_store, launch.address[0], launch.get_rank_info(1).is_single_node) == (
        True,
        "127.0.0.1",
        True,
    )


def test_torchrun_inside_srun_determines_the_ranks():
    launch = detect_external_launch(SRUN | TORCHRUN)
    assert (launch.global_rank, launch.local_rank, launch.address) == (3, 1, ("node0", 29500))
    assert not launch.hosts_store and not launch.get_rank_info(1).is_single_node
    assert list(map(str, launch.derive_overrides([]))) == ["trainer.devices=2", "trainer.num_nodes=2"]
    with pytest.raises(InputError, match="4 were started"):
        launch.validate_trainer(build_trainer_config(devices=2))


def select_gpus(visible_by_rank):
    store, world_size = dist.HashStore(), len(visible_by_rank)
    return [
        RankInfo(rank, world_size, rank, "").select_gpu(store, uuids)
        for rank, uuids in enumerate(visible_by_rank)
    ]


def test_ranks_select_gpus_by_local_rank():
    assert select_gpus([["a", "b"], ["a", "b"]]) == [0, 1]
    assert "NCCL_P2P_DISABLE" not in os.environ


def test_ranks_bound_to_one_gpu_each_use_it_without_peer_access():
    assert select_gpus([["a"], ["b"]]) == [0, 0]
    assert os.environ["NCCL_P2P_DISABLE"] == "1"


@pytest.mark.parametrize(
    ("visible_by_rank", "message"),
    [
        ([["a"]] * 2, "same GPU: rank 1 has 1"),
        ([["a", "b"]] * 3, "same GPU: rank 2 has 2"),
        ([[]] * 2, "no visible GPU"),
    ],
)
def test_fewer_gpus_than_ranks_is_rejected(visible_by_rank, message):
    with pytest.raises(RunError, match=message):
        select_gpus(visible_by_rank)


def test_nccl_group_is_bound_to_the_selected_gpu(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, device_id, **_: calls.append((backend, device_id))
    )
    assert RankInfo(2, 3, 1, str(tmp_path / "store")).init_process_group("cuda") == 1
    assert calls == [1, ("nccl", torch.device("cuda", 1))]
