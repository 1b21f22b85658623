"""The Trainer's strategy and plugins, for ranks that pomona's launchers have started."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO, TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed, nn

from pomona.errors import InputError
from pomona.fileio import write_bytes

# The value of `find_unused_parameters` for each name. It is on by default, because a rank whose images have
# no boxes may not use every parameter, and because it fixes the order of reduction for an exact resume.
DDP_STRATEGIES = {
    "auto": True,
    "ddp": True,
    "ddp_find_unused_parameters_true": True,
    "ddp_find_unused_parameters_false": False,
}


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the size of the default process group, or (0, 1) without a group."""
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if is_initialized else (0, 1)


def broadcast_object(value: Any) -> Any:
    """Return rank 0's `value` on every rank. Unlike `Strategy.broadcast`, it needs no Trainer."""
    values = [value]
    if get_rank_and_world_size()[1] > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def resolve_strategy(requested: object, world_size: int) -> DDPStrategy | str:
    """Return the Trainer's `strategy` for `requested`, a name or an object, or raise InputError."""
    if isinstance(requested, str) and requested in DDP_STRATEGIES:
        return DDPStrategy(find_unused_parameters=DDP_STRATEGIES[requested]) if world_size > 1 else "auto"
    if isinstance(requested, DDPStrategy) and requested._start_method == "popen" and world_size > 1:
        return requested
    raise InputError(
        f"trainer.strategy={requested if isinstance(requested, str) else type(requested).__name__} is not "
        "supported: pomona starts the ranks itself, and each holds the whole model. "
        f"Expected {', '.join(DDP_STRATEGIES)}, or with trainer.devices > 1 a DDPStrategy as `_target_`."
    )


class WorkerEnvironment(LightningEnvironment):
    """Reports the rank in the existing process group, whatever SLURM's or torchrun's variables hold.

    Each rank counts as a node with one device, so the launcher alone maps ranks to GPUs.
    """

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return get_rank_and_world_size()[0]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and loads rank 0's file on every rank, without running code.

    `TorchCheckpointIO` moves a file from the temporary directory, which is not atomic across file systems.
    With `storage_options={"on_saved": function}`, a background thread writes the file and then calls
    `function`: on a GPU, the write can take as long as the epoch.
    """

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        def write_checkpoint() -> None:
            write_bytes(Path(path), content.getvalue())
            if storage_options:
                storage_options["on_saved"]()

        torch.save(checkpoint, content := io.BytesIO())
        self.teardown()
        self.pending_write = self.executor.submit(write_checkpoint)
        if not storage_options:
            self.teardown()

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        content = broadcast_object(Path(path).read_bytes() if get_rank_and_world_size()[0] == 0 else None)
        return torch.load(io.BytesIO(content), "cpu", weights_only=True)

    def teardown(self) -> None:
        """Wait for the pending write, and raise its exception."""
        pending_write, self.pending_write = self.pending_write, None
        if pending_write:
            pending_write.result()


class DetectorSyncBatchNorm(TorchSyncBatchNorm):
    """Converts the trained detector's plain and timm BatchNorm2d layers to SyncBatchNorm.

    Lightning's plugin would drop the behaviour of subclasses, such as the activation in timm's layer, and
    would convert the EMA, whose norms could then not be fused.
    """

    def apply(self, model: Any) -> nn.Module:
        from timm.layers import BatchNormAct2d, convert_sync_batchnorm

        for name, module in list(model.detector.named_modules(remove_duplicate=False)):
            if type(module) in (nn.BatchNorm2d, BatchNormAct2d):
                model.detector.set_submodule(name, convert_sync_batchnorm(module).train(module.training))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # only the EMA is used after training
