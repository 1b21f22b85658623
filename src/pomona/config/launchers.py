"""The config of pomona's two options of `hydra/launcher`."""

from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, NonNegativeInt, PositiveInt

from pomona.config.schema import StrictConfig, validate_config


class LocalLauncherConfig(StrictConfig):
    """`hydra/launcher=local`."""

    use_busy_gpus: bool = False
    start_method: Literal["auto", "spawn"] = "auto"


class SlurmLauncherConfig(StrictConfig):
    """`hydra/launcher=submitit_slurm`, with the keys of Hydra's submitit launcher.

    A resource that is None is derived from the run.
    """

    name: str = "pomona"
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    timeout_min: PositiveInt = 120
    max_num_timeout: NonNegativeInt = 50
    signal_delay_s: PositiveInt = 90
    array_parallelism: PositiveInt = 256
    cpus_per_task: PositiveInt | None = None
    mem_gb: float | None = Field(default=None, ge=1)
    gpus_per_node: PositiveInt | None = None
    gres: str | None = None
    setup: list[str] = Field(default_factory=list)
    srun_args: list[str] = Field(default_factory=list)
    additional_parameters: dict[str, Any] = Field(default_factory=dict)


LAUNCHER_OPTIONS: dict[str, tuple[str, type[StrictConfig]]] = {
    "local": ("hydra_plugins.pomona_plugins.LocalLauncher", LocalLauncherConfig),
    "submitit_slurm": ("hydra_plugins.pomona_plugins.SlurmLauncher", SlurmLauncherConfig),
}


def validate_launcher_config(option: str, node: DictConfig) -> StrictConfig:
    """Resolve and validate `node`, the `hydra.launcher` of the launcher `option`."""
    values: Any = OmegaConf.to_container(node, resolve=True)
    del values["_target_"]
    return validate_config(LAUNCHER_OPTIONS[option][1], values, "hydra.launcher.")
