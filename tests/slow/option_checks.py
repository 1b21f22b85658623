"""Callbacks and the pair of ranks with which test_options.py trains each option."""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
from lightning import Callback
from torch import distributed
from torch.nn import functional

from pomona.config.compose import compose_config
from pomona.config.instantiate import build_dataset_index
from pomona.runs.run_directory import RunDirectory
from pomona.training.task import run_training
from tests.training.helpers import format_callback_override

SAMPLES_PER_PARAMETER = 256
# Two batches of three images: the ranks get two and one. The weights stay as they are.
GRADIENT_OVERRIDES = [
    "dataset.train_images=6",
    "dataset.val_images=2",
    "dataset.test_images=2",
    "recipe.batch_size=3",
    "recipe.lr=0",
    "trainer.precision=32",
    "trainer.cpu_kernels=false",
]


def train_run(directory, overrides):
    """Train in this process into the RunDirectory `directory`, or resume there, and return it."""
    config = compose_config(overrides)
    run_training(config, build_dataset_index(config), directory)
    return directory


class ScoreThresholdStop(Callback):
    """Stops at the first epoch, from the second on, whose val mAP50 reaches `threshold`."""

    def __init__(self, threshold):
        self.threshold = threshold

    def on_validation_end(self, trainer, pl_module):
        trainer.should_stop |= trainer.current_epoch > 0 and pl_module.val_scores["map50"] >= self.threshold


class SnapshotRunDirectory(RunDirectory):
    """Keeps, for each of the last two epochs, the files that a kill after its checkpoint would have left."""

    def get_snapshot(self, epoch):
        return RunDirectory(self.path.with_name(f"epoch{epoch}"))

    def write_metrics(self, rows):  # called after each checkpoint, and once more at the end
        super().write_metrics(rows)
        if not (path := self.get_snapshot(len(rows)).path).exists():
            path.mkdir()
            for file in (self.checkpoint_file, self.metrics_file, self.result_file, self.config_file):
                (path / file.name).hardlink_to(file)  # a run replaces its files, and never rewrites them
            shutil.rmtree(self.get_snapshot(len(rows) - 2).path, ignore_errors=True)


class GradientRecorder(Callback):
    """Ends the run with a sample of the gradients of its two steps, and whether they drew random numbers.

    In the second batch only the even images keep their boxes, so that rank 1 has none.
    """

    def __init__(self, is_training):
        self.is_training, self.gradients, self.is_stochastic = is_training, [], False

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        pl_module.detector.train(self.is_training)
        if batch_idx == 1:
            is_kept = (batch.targets.image_indices * trainer.world_size + trainer.global_rank) % 2 == 0
            for tensor in batch.targets[:3]:
                tensor.set_(tensor[is_kept])
        self.rng_state = torch.get_rng_state()

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.is_stochastic |= not torch.equal(self.rng_state, torch.get_rng_state())
        gradients = (
            torch.zeros(parameter.numel()) if parameter.grad is None else parameter.grad.flatten()
            for parameter in pl_module.detector.parameters()
        )
        samples = [gradient[:: max(len(gradient) // SAMPLES_PER_PARAMETER, 1)] for gradient in gradients]
        self.gradients.append(torch.cat(samples).numpy())
        if len(self.gradients) == 2:
            raise InterruptedError(self.gradients, self.is_stochastic)


def record_gradients(path, overrides, is_training):
    """Return the results of a GradientRecorder, in a run where no image depends on the rest of its batch."""

    def normalize_each_image(x, running_mean, running_var, weight, bias, *_, **__):
        return torch.group_norm(x, 1, weight, bias, 1e-3)

    def create_identity_permutation(count, **options):  # region samplers draw one for each image
        return torch.arange(count, device=options.get("device"))

    callback = format_callback_override("recorder", f"{__name__}.GradientRecorder", is_training=is_training)
    with (
        patch.object(functional, "batch_norm", normalize_each_image),
        patch.object(torch, "randperm", create_identity_permutation),
    ):
        try:
            train_run(RunDirectory(path), [*overrides, *GRADIENT_OVERRIDES, callback])
        except InterruptedError as interruption:
            return interruption.args
    raise AssertionError("The run ended before its second optimizer step.")


class RankPair:
    """Two processes in one process group, started on first use and again after a failure."""

    def __init__(self, directory):
        self.directory, self.executors = directory, []

    def call(self, function, *arguments):
        """Return each rank's `function(*arguments)`."""
        if not self.executors:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["pomona.launchers.preload"])
            store_path = Path(tempfile.mkdtemp(dir=self.directory), "store")
            self.executors = [
                ProcessPoolExecutor(1, context, _join_process_group, (store_path, rank)) for rank in range(2)
            ]
        futures = [executor.submit(function, *arguments) for executor in self.executors]
        if errors := [error for future in futures if (error := future.exception())]:
            self.close()
            raise ExceptionGroup("A rank failed.", errors)
        return [future.result() for future in futures]

    def close(self):
        while self.executors:
            self.executors.pop().shutdown()


def _join_process_group(store_path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(store_path), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=1))
