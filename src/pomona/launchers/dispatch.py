"""From a request to trained runs: the task function that Hydra's plugins receive, for any Hydra launcher."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from pomona.config.compose import create_hydra_callbacks, resolve_job_config
from pomona.config.overrides import Override
from pomona.config.schema import TrainConfig
from pomona.errors import InputError, RunError
from pomona.launchers.finalize import finalize_sweep
from pomona.launchers.preflight import run_preflight
from pomona.launchers.rendezvous import detect_external_launch
from pomona.launchers.worker import train_in_process
from pomona.runtime import StderrHandler
from pomona.sweeps.arms import Arm, group_jobs_into_arms
from pomona.sweeps.definition import SweepDefinition
from pomona.sweeps.plan import SweepPlan
from pomona.sweeps.planner import RunSpec, plan_arms
from pomona.sweeps.reuse import (
    explain_new_arms,
    find_copied_runs,
    import_run_directory,
    set_aside_incomplete_runs,
)
from pomona.sweeps.sweeper import SweepRequest

logger = logging.getLogger(__name__)


def launch_request(request: SweepRequest, command: Sequence[str]) -> list[SweepPlan]:
    """Train `request` through the sweeper and the launcher that it selects, and write the reports.

    Args:
        request: The composed command.
        command: The arguments after `pomona train`, which sweep.json records.

    Returns:
        The launched plans: one, except that another sweeper may launch several batches, and that the
        other tasks of torchrun or srun get none. A failed run raises nothing: see `list_failed_runs`.
    """
    config, composer, task = request.master_config, request.composer, TrainTask(request, command)
    arguments = _list_task_arguments(request)
    event: dict[str, Any] = {"config": config, "config_name": composer.config_name}
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    try:
        callbacks = create_hydra_callbacks(config)
        context = HydraContext(composer.loader, callbacks)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=task, config=config
        )
        if config.hydra.runtime.choices["hydra/sweeper"] != "ablation" and not request.tuning_config:
            arguments = [composer.format_sweep_override(Override.parse(text)) for text in arguments]
        (callbacks.on_multirun_start if request.multirun else callbacks.on_run_start)(**event)
        jobs = sweeper.sweep(arguments)
    except HydraException as error:
        raise InputError(str(error).strip()) from None
    if request.multirun:
        callbacks.on_multirun_end(**event)
    else:
        callbacks.on_run_end(**event, job_return=jobs[0] if jobs else None)
    return task.plans


def plan_request(request: SweepRequest) -> SweepPlan:
    """Return the plan of `request` at the look that training would resume from. Trains nothing."""
    plan = request.create_plan(_list_task_arguments(request))
    plan.advance_looks()
    return plan


def _list_task_arguments(request: SweepRequest) -> list[str]:
    """Under torchrun or srun, the device counts that the command omits follow from how it was started."""
    launch, overrides = detect_external_launch(), request.task_overrides
    derived = launch.derive_overrides([*request.definition.common, *overrides]) if launch else []
    return [str(override) for override in (*overrides, *derived)]


@dataclass
class TrainTask:
    """Hydra's task function for the `request` of one `command`. pomona's plugins launch through it."""

    request: SweepRequest
    command: Sequence[str]
    plans: list[SweepPlan] = field(default_factory=list)  # those launched so far
    planned_runs: dict[str, RunSpec] = field(default_factory=dict)  # by `hydra.sweep.subdir`

    def __call__(self, config: DictConfig) -> float | None:
        """Train the job of `config` in this process, for another launcher. Return its val mAP50-95."""
        logging.getLogger().addHandler(StderrHandler())  # `hydra.job_logging` has replaced the handlers
        planned_run = self.planned_runs.get(HydraConfig.get().sweep.subdir)
        runs = [planned_run] if planned_run else _plan_job(config)
        for run in runs:
            train_in_process(run)
        return create_job_return(*runs).return_value

    def __getstate__(self) -> dict[str, Any]:
        return {"planned_runs": self.planned_runs}  # a launcher that pickles the task function only calls it

    def launch_sweep(self, arguments: Sequence[str], launcher: Any) -> list[JobReturn]:
        """Plan the task overrides `arguments` and train them through `launcher`. Return a job per run."""
        plan = self.request.create_plan(arguments, self.command)
        self.launch_plan(plan, launcher)
        return list(map(create_job_return, plan.runs))

    def launch_jobs(self, jobs: Sequence[Sequence[str]], launcher: Any) -> list[JobReturn]:
        """Train `jobs`, each a list of overrides from another sweeper. A job includes all of its folds."""
        plan = SweepPlan(SweepDefinition(), *group_jobs_into_arms(self.request.composer, jobs), self.command)
        self.launch_plan(plan, launcher)
        runs_by_job: dict[tuple[str, int], list[RunSpec]] = {}
        for run in plan.runs:
            runs_by_job.setdefault((run.arm_name, run.config.seed), []).append(run)

        def find_runs(job: Sequence[str]) -> list[RunSpec]:
            texts = {str(Override.parse(text)) for text in job}
            return max(runs_by_job.values(), key=lambda runs: len(texts.intersection(runs[0].job_overrides)))

        return [create_job_return(*find_runs(job)) for job in jobs]

    def launch_plan(self, plan: SweepPlan, launcher: Any) -> None:
        """Reuse the stored runs of `plan`, train the others through `launcher`, and write the report."""
        external_launch = detect_external_launch()
        if not external_launch or external_launch.global_rank == 0:  # it prints, and has the exit status
            self.plans.append(plan)
            _reuse_stored_runs(plan)
        if hasattr(launcher, "launch_plan"):
            launcher.launch_plan(plan)
        else:
            for runs in plan.iterate_looks():
                self._launch_with_plugin(plan, runs, launcher)

    def _launch_with_plugin(self, plan: SweepPlan, runs: Sequence[RunSpec], launcher: Any) -> None:
        """For a launcher such as `basic` or `joblib`, which calls this object once for each of `runs`."""
        self.planned_runs = {run.hydra_sweep_config["subdir"]: run for run in runs}
        jobs = []
        for subdirectory, run in self.planned_runs.items():
            _require_single_device(run.config)
            overrides = self.request.composer.format_overrides(list(map(Override.parse, run.job_overrides)))
            jobs.append([*overrides, f"hydra.sweep.subdir='{subdirectory}'"])
        if runs:
            run_preflight(runs)
        launcher.config.hydra.sweep.dir = plan.runs[0].hydra_sweep_config["dir"]
        root_logger = logging.getLogger()
        with finalize_sweep(plan.write_sweep_directory(), plan.runs):
            handlers = list(root_logger.handlers)
            job_returns = launcher.launch(jobs, initial_job_idx=0) if jobs else []
            root_logger.handlers = handlers  # a job in this process has replaced them
            for run, job in zip(runs, job_returns, strict=True):
                if job.status is JobStatus.FAILED:
                    logger.error("%s failed. %s See %s", run.name, job._return_value, run.directory.log_file)


def _plan_job(config: DictConfig) -> list[RunSpec]:
    """Return the run of each fold of a job whose sweeper and launcher are not pomona's."""
    job_config = OmegaConf.create({"hydra": HydraConfig.get()} | dict(config.items_ex(resolve=False)))
    OmegaConf.set_readonly(job_config.hydra, False)
    OmegaConf.copy_cache(config, job_config)
    train_config = _require_single_device(resolve_job_config(job_config))
    overrides = [Override.parse(text, is_verbatim=True) for text in job_config.hydra.overrides.task]
    overrides = [override for override in overrides if override.key != "seed"]
    [runs] = plan_arms([Arm("", {}, [], overrides, job_config, train_config)])
    set_aside_incomplete_runs(runs)
    for line in explain_new_arms(runs):
        logger.info("%s", line)
    return runs


def _reuse_stored_runs(plan: SweepPlan) -> None:
    """Import copied runs, skip the looks that are complete, and log what is not trained again."""
    pending = plan.list_pending_runs(include_later_looks=True)
    set_aside_incomplete_runs(pending)
    for run, source in find_copied_runs(pending).items():
        if import_run_directory(run, source):
            logger.info("%s: imported from %s", run.name, source.path)
    log_plan_notes(plan)
    plan.advance_looks()
    runs = plan.runs
    diverged = [run for run in runs if run.directory.is_diverged]
    if finished_count := len(runs) - len(plan.list_pending_runs()) - len(diverged):
        logger.info("Already finished, and skipped: %d of %d runs.", finished_count, len(runs))
    for run in diverged:
        logger.warning(f"{run.name} diverged, and is not retried unless you delete {run.directory.path}")


def log_plan_notes(plan: SweepPlan) -> None:
    """Log what was used, sanitized and excluded in each dataset of `plan`, and why an arm trains anew."""
    datasets = dict.fromkeys(run.dataset for run in plan.runs)
    notes = [*(note for dataset in datasets for note in dataset.notes), *explain_new_arms(plan.runs)]
    if counts := sorted(set().union(*plan.earlier_looks.values())):
        notes.append(
            f"Already reported with {' and '.join(map(str, counts))} seeds, so this is a further look, "
            "and its intervals allow for that."
        )
    for note in dict.fromkeys(notes):  # folds repeat most of them
        logger.info("%s", note)


def create_job_return(*runs: RunSpec) -> JobReturn:
    """Return the outcome of a job that consists of `runs`, with their mean val mAP50-95 as the value."""
    failed_run = next((run for run in runs if not run.has_succeeded), None)
    run = failed_run or runs[0]
    job = JobReturn(overrides=run.job_overrides, working_dir=str(run.directory.path), task_name=run.name)
    if failed_run:
        cause = run.directory.read_result().get("error", "It is unfinished.")
        job.status, job.return_value = JobStatus.FAILED, RunError(cause)
    else:
        scores = [run.directory.read_result().get("val", {}).get("map50_95") for run in runs]
        job.status, job.return_value = JobStatus.COMPLETED, None if None in scores else fmean(scores)
    return job


def _require_single_device(config: TrainConfig) -> TrainConfig:
    if (world_size := config.trainer.world_size) > 1:
        raise InputError(f"A run on {world_size} devices requires hydra/launcher=local or submitit_slurm.")
    return config
