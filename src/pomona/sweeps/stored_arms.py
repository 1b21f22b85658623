"""Forms a new sweep from stored runs of other sweeps, if they are comparable."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pomona.config.overrides import remove_common_overrides
from pomona.config.paths import compute_file_digest
from pomona.errors import InputError
from pomona.mappings import flatten_mapping
from pomona.report.effects import NAMED_ARMS_AXIS
from pomona.report.formatting import format_list
from pomona.runs.fingerprint import compute_fingerprint
from pomona.runs.inventory import RUNS_DIRECTORY_NAME, SweepEntry, read_inventory
from pomona.runs.run_directory import RunDirectory, read_json_record
from pomona.runs.sweep_directory import ArmRecord, RunKey, SweepDirectory
from pomona.sweeps.looks import find_earlier_looks
from pomona.sweeps.reuse import NEUTRAL_OVERRIDE

SELECTION_NOTE = (
    "These arms were chosen from stored runs. The intervals do not allow for other arms that were tried and "
    "left out, so confirm a gain with new seeds."
)


@dataclass
class StoredArm:
    """The selected runs of one configuration."""

    name: str = ""  # the user's, if any
    runs: dict[RunKey, RunDirectory] = field(default_factory=dict)

    @property
    def finished_runs(self) -> dict[RunKey, RunDirectory]:
        """Those of `runs` that have scores."""
        return {key: run for key, run in sorted(self.runs.items()) if run.is_finished}

    @property
    def reference_run(self) -> RunDirectory:
        """The first finished run."""
        return next(iter(self.finished_runs.values()))


class StoredRunReader:
    """Finds the runs that paths select, reading each output directory once."""

    def __init__(self) -> None:
        self.sweeps_by_output: dict[Path, list[SweepEntry]] = {}

    def select_arms(self, selections: Sequence[tuple[str, Path]]) -> list[StoredArm]:
        """Group the runs of `selections`, each a name (or "") and a sweep's, arm's or run's directory."""
        arms: dict[str, StoredArm] = {}
        for name, path in selections:
            runs = [run for run in self._list_runs(path.resolve()) if run.result_file.is_file()]
            if not any(run.is_finished for run in runs):
                raise InputError(f"{path} has no finished run. `pomona list` shows the paths to pass.")
            arm_ids = [min(self._list_arm_directories(run.path.parent)).name for run in runs]
            if name and len(set(arm_ids)) > 1:
                raise InputError(f"{path} has {len(set(arm_ids))} arms, so it cannot be named {name!r}.")
            for arm_id, run in zip(arm_ids, runs, strict=True):
                arm = arms.setdefault(arm_id, StoredArm())
                arm.name = name or arm.name
                arm.runs.setdefault(RunKey(run.seed, run.read_result().get("fold") or 0), run)
        return [arm for arm in arms.values() if arm.finished_runs]

    def _list_runs(self, path: Path) -> list[RunDirectory]:
        if (sweep := SweepDirectory(path)).record_file.is_file():
            arms = sorted(sweep.read_record().arms, key=lambda arm: arm.name != arm.baseline)
            return [RunDirectory(run.path.resolve()) for arm in arms if not arm.external for run in arm.runs]
        if path.parent.name == RUNS_DIRECTORY_NAME:
            paths = [run for arm in self._list_arm_directories(path) for run in sorted(arm.glob("seed*"))]
        else:
            paths = [path] * (path.parent.parent.name == RUNS_DIRECTORY_NAME)
        return [RunDirectory(path) for path in paths if re.fullmatch(r"seed\d+", path.name)]

    def _list_arm_directories(self, path: Path) -> list[Path]:
        """Return the arm directory `path` and those of its other folds, which only a sweep links to it."""
        if (output := path.parents[1]) not in self.sweeps_by_output:
            self.sweeps_by_output[output] = read_inventory(output).sweeps
        arms = (runs for sweep in self.sweeps_by_output[output] for runs in sweep.arm_runs.values())
        groups = ({run.directory.path.parent for run in runs} for runs in arms)
        return sorted({path}.union(*(group for group in groups if path in group)))


def write_comparison(selections: Sequence[tuple[str, Path]], name: str, primary_split: str) -> SweepDirectory:
    """Write a sweep called `name` whose arms are stored runs, and whose baseline is the first of them.

    Args:
        selections: Each is a name for an arm (or ""), and the directory of a sweep, an arm or a run.
        name: The start of the sweep's directory name.
        primary_split: The split on which the arms are compared.

    Raises:
        InputError: The runs were not scored on the same images, or cannot be paired by seed.
    """
    if not re.fullmatch(r"\w[\w .-]{0,79}", name):
        raise InputError(f"--name must be up to 80 letters, digits, spaces, dots and dashes, not {name!r}.")
    arms = (reader := StoredRunReader()).select_arms(selections)
    if len(arms) < 2:
        raise InputError("These are runs of one arm. Pass at least two arms; the first is the baseline.")
    differences = _list_differences(arms)
    _assign_names(arms, differences)
    baseline, notes = arms[0], [SELECTION_NOTE]
    for arm in arms[1:]:
        _validate_pairing(arm, baseline, primary_split)
        notes += _describe_confounders(arm, baseline)
    is_cross_validated = any(run.read_result().get("fold") is not None for run in baseline.runs.values())
    records = []
    for arm, overrides in zip(arms, differences, strict=True):
        keys = sorted(arm.runs)
        runs, folds = [arm.runs[key] for key in keys], [key.fold for key in keys if is_cross_validated]
        records.append(
            ArmRecord(arm.name, baseline.name, {NAMED_ARMS_AXIS: arm.name}, overrides, runs, folds=folds)
        )
    identity = [[arm.name, [run.path.parts[-2:] for run in arm.runs]] for arm in records]
    directory_name = f"{name}-{compute_fingerprint([identity, primary_split])[:8]}"
    # In every output directory that has some of the runs, so that `pomona clean` keeps them there.
    sweeps = [SweepDirectory(output / "sweeps" / directory_name) for output in reader.sweeps_by_output]
    sources = [entry.directory for entries in reader.sweeps_by_output.values() for entry in entries]
    earlier_looks = find_earlier_looks(sweeps[0], records)
    records = [replace(arm, earlier_looks=earlier_looks.get(arm.name, [])) for arm in records]
    for sweep in sweeps:
        sweep.write_record(name, "", primary_split, records, notes=notes)
        _copy_data_snapshots(sources, sweep, [run for arm in arms for run in arm.finished_runs.values()])
    return sweeps[0]


def _get_digests(run: RunDirectory) -> dict[str, str]:
    return run.read_result()["data"].get("digests", {})


def _list_differences(arms: Sequence[StoredArm]) -> list[list[str]]:
    """Return the overrides of each arm that affect results, and that not all `arms` have."""
    results = [arm.reference_run.read_result() for arm in arms]
    has_same_data = len({str(_get_digests(arm.reference_run)) for arm in arms}) == 1
    # Such arms may still name their data in different ways, as after a move to another machine.
    ignored = re.compile(r"[+~]*dataset(?!\.tile)\b" if has_same_data else r"[+~]*dataset\.fold=")
    override_lists = [
        [text for text in result["overrides"] if not (NEUTRAL_OVERRIDE.match(text) or ignored.match(text))]
        for result in results
    ]
    return remove_common_overrides(override_lists)


def _assign_names(arms: Sequence[StoredArm], differences: Sequence[list[str]]) -> None:
    if duplicates := [
        name for name, count in Counter(arm.name for arm in arms).items() if name and count > 1
    ]:
        raise InputError(f"Two different arms are named {duplicates[0]!r}.")
    names = [
        arm.name or " ".join(overrides) or ("baseline" if arm is arms[0] else "defaults")
        for arm, overrides in zip(arms, differences, strict=True)
    ]
    for arm, name in zip(arms, names, strict=True):
        fingerprint = arm.reference_run.path.parent.name
        arm.name = arm.name or (name if names.count(name) == 1 else f"{name} ({fingerprint[:8]})")


def _validate_pairing(arm: StoredArm, baseline: StoredArm, split: str) -> None:
    runs, baseline_runs = arm.finished_runs, baseline.finished_runs
    by_fold, baseline_by_fold = (
        {key.fold: run for key, run in item.items()} for item in (runs, baseline_runs)
    )
    if not (folds := by_fold.keys() & baseline_by_fold.keys()) or any(
        _has_different_images(by_fold[fold], baseline_by_fold[fold], split) for fold in folds
    ):
        raise InputError(
            f"{arm.name} and {baseline.name} were scored on different {split} images or labels, so their "
            "scores cannot be compared. `pomona eval` scores runs on the same dataset."
        )
    if not runs.keys() & baseline_runs.keys():
        seeds, baseline_seeds = (sorted({key.seed for key in item}) for item in (runs, baseline_runs))
        raise InputError(
            f"{arm.name} has the seeds {seeds} and {baseline.name} has {baseline_seeds}, but runs are "
            "compared seed by seed. Train one of them with the other's seeds."
        )


def _has_different_images(first: RunDirectory, second: RunDirectory, split: str) -> bool:
    digests = {_get_digests(run).get(split) for run in (first, second)}
    if None in digests:  # it was not recorded
        digests = {compute_file_digest(run.truth_file) for run in (first, second)}
    return len(digests) > 1


def _describe_confounders(arm: StoredArm, baseline: StoredArm) -> Iterator[str]:
    """The report itself notes different hardware, library versions, training data and seeds."""
    runs = arm.reference_run, baseline.reference_run
    recipes = (flatten_mapping({"recipe": run.read_config().get("recipe", {})}) for run in runs)
    if changes := [f"{key} ({new}, against {old})" for key, new, old in _list_changed_values(*recipes)]:
        settings = format_list(changes, max_items=6)
        yield f"{arm.name} was not trained as {baseline.name} was. It differs in {settings}."
    identities = (read_json_record(run.identity_file).get("identity", {}) for run in runs)
    keys = [key for key, _, _ in _list_changed_values(*identities)]
    if code := [key for key in keys if key.startswith(("the code of ", "the file ", "training version"))]:
        yield f"{arm.name} and {baseline.name} also differ in {format_list(code, max_items=6)}."


def _list_changed_values(new: dict[str, Any], old: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    return [(key, value, old[key]) for key, value in new.items() if old.get(key, value) != value]


def _copy_data_snapshots(
    sources: Sequence[SweepDirectory], sweep: SweepDirectory, runs: Sequence[RunDirectory]
) -> None:
    """Copy the tags and thumbnails of the splits of `runs`; those of later `sources` take precedence."""
    for digest in {digest for run in runs for digest in _get_digests(run).values()}:
        destination = sweep.get_truth_file(digest).parent
        for directory in (source.get_truth_file(digest).parent for source in sources):
            if directory.is_dir() and not (destination.exists() and directory.samefile(destination)):
                shutil.copytree(directory, destination, dirs_exist_ok=True)
