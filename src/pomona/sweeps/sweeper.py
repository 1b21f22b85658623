"""The body of the Hydra sweeper: from a command's overrides to the master config and the plan."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pomona.config.compose import ConfigComposer
from pomona.config.overrides import OUTPUT_ALIASES, Override
from pomona.config.tuning import read_tuning_config, reject_ablation_overrides
from pomona.errors import InputError
from pomona.mappings import flatten_mapping
from pomona.runs.sweep_directory import parse_margin
from pomona.sweeps.arms import expand_arms
from pomona.sweeps.definition import (
    AUTO_SEEDS,
    SweepDefinition,
    find_sweep_file,
    read_sweep_definition,
)
from pomona.sweeps.plan import SweepPlan


class SweepRequest:
    """A command's `overrides`, split between Hydra's master config and the task.

    It sets `composer.master_config`, so that the `hydra.*` overrides reach every job.
    """

    def __init__(self, composer: ConfigComposer, overrides: Sequence[Override], multirun: bool) -> None:
        self.composer, self.definition = composer, SweepDefinition()
        self.task_overrides = [override for override in overrides if override.key_path[0] != "hydra"]
        reject_ablation_overrides(overrides)
        master = self._compose_master_config(overrides)
        sweeper = master.hydra.sweeper
        self.tuning_config = read_tuning_config(sweeper)
        if file := sweeper.get("file"):
            definition = read_sweep_definition(find_sweep_file(str(file), composer.config_directories))
            common = [override for override in definition.common if override.key_path[0] != "hydra"]
            if len(common) < len(definition.common):
                master = self._compose_master_config([*definition.common, *overrides])
            self.definition = replace(definition, common=common)
        if baseline := sweeper.get("baseline"):
            self.definition = replace(self.definition, baseline=str(baseline))
        if (margin := sweeper.get("margin")) is not None:
            self.definition = replace(self.definition, margin=parse_margin(margin))
        self.multirun = any([multirun, file, sweeper.get("params"), master.hydra.mode is RunMode.MULTIRUN])
        self.multirun |= self.tuning_config is not None
        master.hydra.mode = RunMode.MULTIRUN if self.multirun else RunMode.RUN
        for key in OUTPUT_ALIASES:  # caches `${now:...}`, so that all jobs get the same time
            OmegaConf.select(master, key, throw_on_resolution_failure=False)
        self.master_config = composer.master_config = master
        self.hydra_arguments: Any = OmegaConf.to_container(master.hydra.overrides.hydra)

    def _compose_master_config(self, overrides: Sequence[Override]) -> DictConfig:
        """Other task overrides stay out: Hydra would reject `loss=inner_siou,inner_ciou loss.ratio=0.7`."""
        selected = [override for override in overrides if override.key_path[0] == "hydra"]
        for override in overrides:
            if override.key in ("output", "experiment") and len(self.composer.expand_values(override)) == 1:
                selected.append(override)
        return self.composer.compose_job_config(selected)

    def create_plan(self, arguments: Sequence[str], command: Sequence[str] = ()) -> SweepPlan:
        """Plan the task overrides `arguments`, which take precedence over `hydra.sweeper.params`."""
        overrides = list(map(Override.parse, arguments))
        node = self.master_config.hydra.sweeper.get("params")
        params = flatten_mapping(OmegaConf.to_container(node, resolve=True)) if node else {}
        swept = [Override.parse(f"{key}={value}") for key, value in params.items()]
        keys = {override.key for override in overrides}
        overrides = [override for override in swept if override.key not in keys] + overrides
        if self.tuning_config:
            if not find_spec("optuna"):
                raise InputError("hydra/sweeper=optuna requires another package: pip install optuna")
            from pomona.sweeps.tuning import TuningPlan

            return TuningPlan(self.composer, self.tuning_config, overrides, command)
        seed_values = {override.value for override in overrides if override.key == "seed"}
        if not (seed_values == {AUTO_SEEDS} if seed_values else self.definition.has_auto_seeds):
            arms, seeds = expand_arms(self.composer, self.definition, overrides, self.multirun)
            return SweepPlan(self.definition, arms, seeds, command)

        from pomona.report.statistics import AUTO_SEED_COUNTS  # it imports SciPy

        overrides = [override for override in overrides if override.key != "seed"]
        arms, _ = expand_arms(self.composer, self.definition, overrides, self.multirun)
        if len(arms) == 1:
            raise InputError("seed=auto needs arms to compare, such as -m loss=ciou,siou.")
        return SweepPlan(self.definition, arms, range(AUTO_SEED_COUNTS[-1]), command, AUTO_SEED_COUNTS)


def plan_sweep(overrides: Sequence[str], config_directories: Sequence[Path] = ()) -> SweepPlan:
    """Plan the runs of `pomona train -m` with these `overrides` and `config_directories`."""
    request = SweepRequest(ConfigComposer(config_directories), list(map(Override.parse, overrides)), True)
    return request.create_plan(list(map(str, request.task_overrides)))
