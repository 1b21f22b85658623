"""The commands on sweeps: `pomona report`, `pomona compare`, `pomona import` and `pomona wandb`."""

import argparse
import logging
import math
from pathlib import Path

from pomona.cli.main import create_console, create_parser, create_run_parser, parse_path
from pomona.data.paths import escape_unprintable, normalize_text
from pomona.errors import InputError, log_errors
from pomona.fileio import write_bytes, write_json
from pomona.report.comparison import MAIN_METRIC, METRICS, SCORED_SPLITS, get_nested
from pomona.report.document import Report
from pomona.report.slices import DimensionPair
from pomona.report.terminal import print_best_run, print_comparison
from pomona.report.writer import is_report_current, rebuild_report
from pomona.runs.external import ExternalArm, import_arm, read_id_map
from pomona.runs.inventory import read_inventory
from pomona.runs.run_directory import read_json_record
from pomona.runs.sweep_directory import SweepDirectory, find_sweeps, parse_margin

logger = logging.getLogger(__name__)

MIN_PLAUSIBLE_MAP50 = 0.01  # imported predictions below this probably have wrong ids or coordinates
DIRECTORY_HELP = "an output directory, or one sweep's directory"
COMPARE_EXAMPLES = """examples:
  pomona compare runs/arms/1f0c9a7e5b3d2c48 runs/arms/77b2e01c94d3a6f5
  pomona compare YOLOv8n=runs/arms/1f0c9a7e5b3d2c48 ours=server/arms/77b2e01c94d3a6f5 --name final"""
WANDB_ACTIONS = {
    "upload": "send the finished and failed runs that W&B lacks, and each sweep's tables",
    "dashboard": "upload, then save a workspace that compares each sweep's arms",
}


def run_report(argv: list[str]) -> int:
    """Rebuild the stale reports of the sweeps under a directory, and return the exit status."""
    description = "Rebuild the reports whose runs have changed. It needs no dataset, and trains nothing."
    parser = create_run_parser("report", description, "example: pomona report runs --pair brightness,size")
    add_argument = parser.add_argument
    add_argument("directory", type=parse_path, metavar="DIR", help=DIRECTORY_HELP)
    add_argument("--metric", choices=METRICS, help=f"the new primary metric (initially {MAIN_METRIC})")
    pair_help = "also slice by two dimensions at once"
    add_argument("--pair", type=_parse_pair, action="append", default=[], metavar="A,B", help=pair_help)
    add_argument("--margin", type=float, metavar="POINTS", help="the new margin of non-inferiority")
    add_argument("--latency", action="store_true", help="measure the latency again, on this machine")
    add_argument("--force", action="store_true", help="also rebuild the reports that are up to date")
    args = parser.parse_args(argv)
    margin = None if args.margin is None else parse_margin(args.margin, "--margin")
    sweeps, errors = find_sweeps(args.directory), []
    for sweep in sweeps:
        try:
            if margin and sweep.read_record().margin != margin:
                write_json(sweep.record_file, read_json_record(sweep.record_file) | {"margin": margin})
            if args.latency:
                _update_latency(sweep, args, force=True)
            if args.force or not is_report_current(sweep, args.metric, args.pair):
                _print_report(rebuild_report(sweep, args.metric, args.pair))
            elif len(sweeps) == 1:
                metric = read_json_record(sweep.report_file)["lead"]["metric"]
                _print_report(Report(sweep, metric, args.pair), "The report is up to date")
            else:
                print(f"The report is up to date: {escape_unprintable(str(sweep.html_file))}")
        except InputError as error:  # the other sweeps still get their reports
            errors.append(str(error))
    if errors:
        raise InputError("\n".join(dict.fromkeys(errors)))
    return 0


def run_compare(argv: list[str]) -> int:
    """Write a report on stored runs of different sweeps, and return the exit status."""
    description = "Compare stored runs of different sweeps in a new report. It trains nothing."
    parser = create_run_parser("compare", description, COMPARE_EXAMPLES)
    add_argument = parser.add_argument
    paths_help = "the directory of an arm, a run or a sweep, as `pomona list` shows; the baseline comes first"
    add_argument("selections", type=_parse_selection, nargs="+", metavar="[NAME=]PATH", help=paths_help)
    add_argument("--name", default="comparison", help="the name of the new sweep (default: comparison)")
    add_argument("--split", choices=SCORED_SPLITS, default="test", help="val, to choose a hyperparameter")
    args = parser.parse_intermixed_args(argv)

    from pomona.sweeps.stored_arms import write_comparison

    sweep = write_comparison(args.selections, args.name, args.split)
    _update_latency(sweep, args)
    _print_report(rebuild_report(sweep))
    return 0


def run_import(argv: list[str]) -> int:
    """Add another tool's predictions to a sweep as an external arm, and return the exit status."""
    args = _create_import_parser().parse_args(argv)
    arm, sweeps = _build_external_arm(args), _find_latest_sweeps(args.sweep)
    if len(sweeps) > 1:
        paths = "".join(f"\n  {sweep.path}" for sweep in sweeps[:20])
        raise InputError(f"{args.sweep} has {len(sweeps)} sweeps; expected one of them:{paths}")
    model = _read_onnx_file(args.onnx, sweeps[0]) if args.onnx else None
    results = import_arm(sweeps[0], arm, args.baseline, args.replace)
    if model:
        from pomona.launchers.latency import get_imported_model_file

        write_bytes(get_imported_model_file(sweeps[0], arm.name), model)
    if model or (args.replace and sweeps[0].latency_file.exists()):  # the old model's latency is dropped
        _update_latency(sweeps[0], args)
    _print_report(rebuild_report(sweeps[0]))
    for file, result in zip(arm.test_files, results, strict=True):
        if result["test"]["map50"] < MIN_PLAUSIBLE_MAP50:
            logger.warning("%s has an mAP50 below 1%%. Check its ids and its pixel coordinates.", file)
    return 0


def run_wandb(argv: list[str]) -> int:
    """Upload the sweeps under a directory to W&B, and return the exit status."""
    parser = create_parser("wandb", "Show sweeps in Weights & Biases.", "example: pomona wandb upload runs")
    subparsers = parser.add_subparsers(dest="action", required=True)
    for name, summary in WANDB_ACTIONS.items():
        description, default = f"{summary[0].upper()}{summary[1:]}.", "default: the previous value, else"
        add_argument = subparsers.add_parser(name, help=summary, description=description).add_argument
        add_argument("directory", type=parse_path, metavar="DIR", help=DIRECTORY_HELP)
        add_argument("--project", help=f"{default} WANDB_PROJECT or pomona")
        add_argument("--entity", help=f"the user or team; {default} WANDB_ENTITY or your default entity")
        add_argument("--pictures", type=int, metavar="N", help=f"example images per run; {default} 4")
        add_argument("--again", action="store_true", help="upload everything again, after deleting it in W&B")
    options = vars(parser.parse_args(argv))

    from pomona.tracking.upload import upload_sweeps

    with_dashboard = options.pop("action") == "dashboard"
    for line in upload_sweeps(**options, dashboard=with_dashboard):
        print(line)
    return 0


def _find_latest_sweeps(directory: Path) -> list[SweepDirectory]:
    """Return the sweeps at or below `directory`, but not those that have since gained arms or seeds."""
    sweeps = find_sweeps(directory)
    superseded = {sweep.directory for sweep in read_inventory(directory).sweeps if sweep.successor}
    return [sweep for sweep in sweeps if sweep not in superseded]


def _print_report(report: Report, prefix: str = "The report") -> None:
    console = create_console()
    print_comparison(report.comparison, report.conclusion, report.caveats, console)
    print_best_run(report.comparison, console)
    console.print(f"{prefix}: {report.sweep.html_file}", soft_wrap=True)


def _update_latency(sweep: SweepDirectory, args: argparse.Namespace, force: bool = False) -> None:
    from pomona.inference.trust import TrustPolicy
    from pomona.launchers.latency import LatencyOptions, update_latency

    with log_errors("Latency is not measured."):
        update_latency(sweep, LatencyOptions(TrustPolicy(args.config_dir, args.trust_code)), force)


def _read_onnx_file(path: Path, sweep: SweepDirectory) -> bytes:
    """Runs the model once, so that an invalid file leaves the sweep unchanged."""
    import numpy as np

    from pomona.inference.imported_onnx import ImportedOnnxModel

    results = (run.read_result() for arm in sweep.read_record().arms for run in arm.runs)
    size = next(filter(None, (get_nested(result, "model", "image_size") for result in results)), 640)
    return ImportedOnnxModel(path, np.zeros((size, size, 3), np.uint8)).content


def _parse_selection(text: str) -> tuple[str, Path]:
    """An existing path may contain `=`, and so may a name."""
    for index in (-1, *(index for index, char in enumerate(text) if char == "=")):
        if text[index + 1 :] and (path := parse_path(text[index + 1 :])).is_dir():
            return normalize_text(text[: max(index, 0)]), path
    return "", parse_path(text)


def _parse_pair(text: str) -> DimensionPair:
    first, _, second = (token.strip() for token in text.partition(","))
    if not first or not second or first == second:
        raise argparse.ArgumentTypeError(f"expected two different names, as in brightness,size; got {text!r}")
    return first, second


def _create_import_parser() -> argparse.ArgumentParser:
    description = "Score another tool's COCO predictions, and add them to a sweep's report."
    example = "example: pomona import runs/sweeps/sweep-1a2b3c4d seed0.json seed1.json --name RT-DETR"
    parser = create_run_parser("import", description, example)
    add_argument, add_exclusive = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_argument("sweep", type=parse_path, metavar="SWEEP", help="a sweep's directory")
    add_argument("files", type=Path, nargs="+", metavar="FILE", help="COCO results on test, a file per seed")
    add_argument("--name", required=True, help="the name of the new arm")
    add_exclusive("--val", type=Path, nargs="+", default=[], metavar="FILE", help="the same models on val")
    add_exclusive("--threshold", type=float, help="the confidence threshold for P, R and F1, without --val")
    annotations_help = "the COCO file whose ids the results use; then that of --val, if it differs"
    add_argument("--annotations", type=Path, nargs="+", default=[], metavar="FILE", help=annotations_help)
    add_argument("--parameters", type=int, help="the model's parameter count")
    add_argument("--gflops", type=float, help="the model's GFLOPs")
    add_argument("--onnx", type=parse_path, metavar="FILE", help="the model as ONNX, to measure its latency")
    add_argument("--baseline", metavar="ARM", help="the baseline to compare with, if the sweep has several")
    add_argument("--replace", action="store_true", help="replace the external arm of this name")
    return parser


def _build_external_arm(args: argparse.Namespace) -> ExternalArm:
    if not (name := normalize_text(args.name)):
        raise InputError("--name is empty.")
    if args.val and len(args.val) != len(args.files):
        raise InputError(f"--val has {len(args.val)} files; expected {len(args.files)}, one per test file.")
    if args.threshold is not None and not 0 <= args.threshold <= 1:
        raise InputError(f"--threshold must be from 0 to 1, not {args.threshold}.")
    for flag, value in (("--parameters", args.parameters), ("--gflops", args.gflops)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} must be positive and finite, not {value}.")
    if len(args.annotations) > 1 + bool(args.val):
        raise InputError("--annotations takes one file, and a second only for --val.")
    id_maps = [read_id_map(file) for file in args.annotations]
    by_split = {"test": id_maps[0], "val": id_maps[-1]} if id_maps else {}
    return ExternalArm(name, args.files, args.val, args.threshold, by_split, args.parameters, args.gflops)
