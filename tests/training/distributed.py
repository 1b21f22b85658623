"""Runs a function on every rank of a new process group."""

import os
import pickle

import torch
from torch import distributed, multiprocessing


def run_on_ranks(world_size, directory, function, *arguments, backend="gloo"):
    """Return each rank's `function(*arguments)`. `directory` is created for the store and the results."""
    directory.mkdir(parents=True)
    multiprocessing.set_forkserver_preload(["pomona.launchers.preload"])
    settings = (world_size, directory, backend, function, arguments)
    multiprocessing.start_processes(_run_rank, settings, world_size, start_method="forkserver")
    return [pickle.loads((directory / str(rank)).read_bytes()) for rank in range(world_size)]


def _run_rank(rank, world_size, directory, backend, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = distributed.FileStore(str(directory / "store"), world_size)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    (directory / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    distributed.destroy_process_group()
