"""`pomona train`: one run, or a sweep."""

import argparse
import logging
import re
import sys
from itertools import pairwise
from typing import TYPE_CHECKING

from pomona.cli.main import create_config_parser, create_console
from pomona.config.overrides import Override
from pomona.errors import InputError

if TYPE_CHECKING:
    from pomona.config.compose import ConfigComposer
    from pomona.sweeps.plan import SweepPlan
    from pomona.sweeps.sweeper import SweepRequest

logger = logging.getLogger(__name__)

EXAMPLES = """examples:
  pomona train -m model/neck=repgfpn,pan loss=inner_siou,ciou seed=0,1,2
  pomona train dataset=folder dataset.root=photos recipe.epochs=100
  pomona train -m sweep=apple_ablation dataset=folder dataset.root=photos
  pomona train -m sweep=apple_ablation hydra/launcher=submitit_slurm hydra.launcher.partition=gpu"""
OPTIONAL_VALUES = {"-c": "--cfg=run", "--cfg": "--cfg=run", "-i": "--info=all", "--info": "--info=all"}
INFO_CHOICES = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def run_train(argv: list[str]) -> int:
    """Run `pomona train` with the arguments `argv`, and return the exit status."""
    options = _parse_arguments(argv)
    if options.options:
        return _print_options(_create_composer(options))
    if options.cfg or options.info:
        return _print_configs(_create_request(options), options)
    if options.dry_run:
        return _print_dry_run(_create_request(options))
    return int(any(plan.list_failed_runs() for plan in run_sweeps(argv)))


def run_sweeps(argv: list[str]) -> list["SweepPlan"]:
    """Train the runs of the arguments `argv`, print the scores, and return the plans that were launched."""
    from pomona.launchers.process import start_fork_server

    options = _parse_arguments(argv)
    start_fork_server(argv)
    from pomona.launchers.dispatch import launch_request

    plans = launch_request(_create_request(options), argv)
    for plan in plans:
        _print_summary(plan)
    return plans


def _create_composer(options: argparse.Namespace) -> "ConfigComposer":
    from pomona.config.compose import ConfigComposer

    return ConfigComposer(options.config_dir, options.config_name)


def _create_request(options: argparse.Namespace) -> "SweepRequest":
    from pomona.sweeps.sweeper import SweepRequest

    overrides = list(map(Override.parse, options.overrides))
    return SweepRequest(_create_composer(options), overrides, options.multirun)


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = create_config_parser("train", "Trains the unfinished runs, then prints the scores.", EXAMPLES)
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="sweep over every value of key=a,b")
    add("--dry-run", action="store_true", help="list the runs and their status, and exit")
    add("--options", action="store_true", help="list the options of every config group, and exit")
    add(
        "-c",
        "--cfg",
        nargs="?",
        const="run",
        choices=("run", "job", "hydra", "all"),
        help="print each arm's config, and exit; the default, run, is as a run stores it",
    )
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("-p", "--package", help="with --cfg, print only this node")
    add(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=INFO_CHOICES,
        help="print Hydra's information, and exit",
    )
    add(
        "-cn", "--config-name", default="train", help="the primary config, from --config-dir (default: train)"
    )
    arguments = list(argv)
    for index, (flag, following) in enumerate(pairwise(argv)):
        if flag in OPTIONAL_VALUES and re.search(r"^~|=", following):  # an override is not the flag's value
            arguments[index] = OPTIONAL_VALUES[flag]
    options = parser.parse_intermixed_args(arguments)
    if (options.resolve or options.package) and not options.cfg:
        raise InputError("--resolve and --package require --cfg.")
    return options


def _print_options(composer: "ConfigComposer") -> int:
    from pomona.sweeps.definition import list_sweep_files

    for group in composer.groups:
        print(f"{group}: {', '.join(composer.get_options(group))}")
    print(f"sweep: {', '.join(file.stem for file in list_sweep_files(composer.config_directories))}")
    return 0


def _print_configs(request: "SweepRequest", options: argparse.Namespace) -> int:
    import yaml

    composer, jobs = request.composer, [request.task_overrides]
    is_stored_form = options.cfg == "run" and not options.package
    if request.multirun or is_stored_form:
        plan = request.create_plan(list(map(str, request.task_overrides)))
        jobs = [[*arm.overrides, Override("seed", str(plan.seeds[0]))] for arm in plan.arms]
    if is_stored_form:
        configs = [arm.config.model_dump() | {"seed": plan.seeds[0]} for arm in plan.arms]
        yaml.safe_dump_all(configs, sys.stdout, sort_keys=False, allow_unicode=True)
        return 0
    for index, overrides in enumerate(jobs):
        arguments = [*composer.format_overrides(overrides), *request.hydra_arguments]
        composer.compose_job_config(overrides)  # explains an invalid override
        if index:
            print("---")
        if options.info:
            logging.getLogger().handlers = []  # Hydra logs the information to stdout
            composer.hydra.show_info(options.info, composer.config_name, arguments)
        else:
            section = options.cfg.replace("run", "job")
            composer.hydra.show_cfg(
                composer.config_name, arguments, section, options.package, options.resolve
            )
    return 0


def _print_summary(plan: "SweepPlan") -> None:
    from pomona.cli.tuning import print_tuning_summary
    from pomona.report.terminal import print_sweep_summary
    from pomona.runs.tuning_directory import TuningDirectory

    runs, sweep = plan.runs, plan.sweep_directory
    if isinstance(sweep, TuningDirectory):
        print_tuning_summary(sweep)
    elif sweep and any(run.directory.is_finished for run in runs):
        print_sweep_summary(sweep.read_record(), create_console())
        print(f"Saved in {runs[0].directory.path if len(runs) == 1 else sweep.path}")
    if (failed_names := [run.name for run in plan.list_failed_runs()]) and len(runs) > 1:
        logger.error("%d of %d runs failed: %s", len(failed_names), len(runs), "; ".join(failed_names))


def _print_dry_run(request: "SweepRequest") -> int:
    from pomona.launchers.dispatch import log_plan_notes, plan_request
    from pomona.launchers.rendezvous import detect_external_launch
    from pomona.sweeps.reuse import count_saved_epochs, find_copied_runs

    plan, launch = plan_request(request), detect_external_launch()
    if launch and launch.global_rank > 0:
        return 0
    log_plan_notes(plan)
    pending, rows = dict.fromkeys(plan.list_pending_runs()), []
    copies = find_copied_runs(list(pending))
    for run in plan.runs:
        directory = copies.get(run, run.directory)
        status = "failed, to retry" if directory.read_result().get("status") == "failed" else "to do"
        if directory.is_diverged:
            status = "diverged"
        elif run not in pending or (run in copies and directory.is_finished):
            status = "finished"
        elif epoch_count := count_saved_epochs(directory):
            status += f" from epoch {epoch_count + 1}"
        rows.append((run.name, status, str(directory.path)))
    name_width, status_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, status, path in rows:
        print(f"{name:{name_width}}  {status:{status_width}}  {path}")
    pending_count = sum(status not in ("finished", "diverged") for _, status, _ in rows)
    print(f"{pending_count} of {len(rows)} runs would be trained.")
    if pending_count and (later_count := plan.count_later_runs()):
        source = "trials" if request.tuning_config else "looks of seed=auto"
        print(f"Later {source} may add up to {later_count}.")
    return 0
