"""The names and formats of a sweep's files, which map each arm to its runs."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pomona.errors import InputError
from pomona.fileio import write_json
from pomona.runs.run_directory import FORMAT_VERSION, ChildPath, RunDirectory, read_json_record

RECORD_FILE_NAME = "sweep.json"
DEFAULT_MARGIN = 0.01
_OPTIONAL_KEYS = ("command", "planned_looks", "margin", "notes")  # of sweep.json


class RunKey(NamedTuple):
    """What pairs a run with a run of another arm."""

    seed: int
    fold: int = 0  # also without cross-validation


@dataclass(frozen=True)
class ArmRecord:
    """An entry of `arms` in sweep.json. The field names are the JSON keys."""

    name: str
    baseline: str  # equal to `name` for a baseline
    options: dict[str, str]  # by axis
    differences: list[str]  # overrides relative to the baseline
    runs: list[RunDirectory]
    external: bool = False  # imported from another tool's predictions
    folds: list[int] = field(default_factory=list)  # of each of `runs`; empty without cross-validation
    dataset: str = ""  # the overrides that select its test set, if the sweep has several
    variant: str = ""  # its other differences, which are equal for the same arm on each dataset
    # The seed counts at which other sweeps have already reported it against its baseline.
    earlier_looks: list[int] = field(default_factory=list)

    @property
    def runs_by_key(self) -> dict[RunKey, RunDirectory]:
        """All its runs, finished or not."""
        folds = self.folds or [0] * len(self.runs)
        return {RunKey(run.seed, fold): run for run, fold in zip(self.runs, folds, strict=True)}

    @property
    def seeds(self) -> list[int]:
        """The distinct seeds of its runs, in their order."""
        return list(dict.fromkeys(run.seed for run in self.runs))


@dataclass(frozen=True)
class SweepRecord:
    """The content of sweep.json and latency.json, with the external arms appended to `arms`."""

    name: str
    description: str
    primary_split: str  # the split on which arms are compared
    arms: list[ArmRecord]
    command: list[str] = field(default_factory=list)  # the arguments of `pomona train`
    latency: dict[str, Any] = field(default_factory=dict)
    planned_looks: list[int] = field(default_factory=list)  # the cumulative seed counts of seed=auto
    margin: float = DEFAULT_MARGIN  # of non-inferiority and equivalence, as a fraction
    notes: list[str] = field(default_factory=list)  # caveats that the runs' results do not show
    directory: "SweepDirectory | None" = None  # that it was read from, or will be written to


@dataclass(frozen=True)
class SweepDirectory:
    """Reads and writes the files of the sweep at `path`."""

    path: Path

    record_file = ChildPath(RECORD_FILE_NAME)
    latency_file = ChildPath("latency.json")
    report_file = ChildPath("report.json")
    html_file = ChildPath("report.html")

    def get_truth_file(self, digest: str) -> Path:
        """Return the COCO file of the split with `digest`. Its tags are from the last `pomona train`."""
        return self.path / "data" / digest[:16] / "truth.json"

    def get_example_file(self, digest: str, index: int) -> Path:
        """Return the path of the thumbnail of image `index` in the split with `digest`."""
        return self.get_truth_file(digest).with_name(f"{index + 1}.jpg")

    def list_data_files(self) -> list[Path]:
        """Return the COCO files and thumbnails of all splits."""
        return sorted(self.path.glob("data/*/[!.]*"))

    def get_external_directory(self, arm_name: str) -> Path:
        """Return the directory of the external arm `arm_name`, which rewriting sweep.json leaves intact."""
        return self.path / "external" / hashlib.sha256(json.dumps(arm_name).encode()).hexdigest()[:8]

    def get_relative_path(self, run: RunDirectory) -> str:
        """Return the path of `run` relative to the sweep, which survives moving the output directory."""
        return Path(os.path.relpath(run.path, self.path)).as_posix()

    def write_record(
        self,
        name: str,
        description: str,
        primary_split: str,
        arms: Sequence[ArmRecord],
        command: Sequence[str] = (),
        planned_looks: Sequence[int] = (),
        margin: float = DEFAULT_MARGIN,
        notes: Sequence[str] = (),
    ) -> None:
        """Write sweep.json. The parameters are the fields of `SweepRecord`."""
        if not self.record_file.exists():  # only once, so that an arm that the user deletes stays deleted
            self._inherit_external_arms(arms)
        header = {"format": FORMAT_VERSION, "name": name, "description": description, "lead": primary_split}
        header |= {"command": list(command), "planned_looks": list(planned_looks), "margin": margin}
        rows = [self._encode_arm(arm) for arm in arms]
        write_json(self.record_file, header | {"notes": list(notes), "arms": rows})

    def write_external_arm(self, arm: ArmRecord) -> None:
        """Write the arm.json of the external `arm`."""
        content = {"format": FORMAT_VERSION, "arm": self._encode_arm(arm)}
        write_json(self.get_external_directory(arm.name) / "arm.json", content)

    def read_record(self) -> SweepRecord:
        """Return the sweep's record. Raises InputError if sweep.json is missing or invalid."""
        content = read_json_record(self.record_file)
        try:
            external_rows = [read_json_record(file)["arm"] for file in self.path.glob("external/*/arm.json")]
            arms = [
                ArmRecord(**row | {"runs": [RunDirectory(self.path / run) for run in row["runs"]]})
                for row in [*content["arms"], *sorted(external_rows, key=lambda row: row["name"])]
            ]
            header = content["name"], content["description"], content["lead"]
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.record_file} is not a sweep that pomona wrote.") from error
        optional = {key: content[key] for key in _OPTIONAL_KEYS if key in content}
        return SweepRecord(
            *header, arms, latency=read_json_record(self.latency_file), directory=self, **optional
        )

    def _inherit_external_arms(self, arms: Sequence[ArmRecord]) -> None:
        """Copy the external arms of each sibling sweep whose runs are all in `arms` (added seeds or arms)."""
        baseline_by_run = {run.path.resolve(): arm.baseline for arm in arms for run in arm.runs}
        used_names = {arm.name for arm in arms}
        files = self.path.parent.glob("*/external/*/arm.json")
        for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
            try:
                siblings = {arm.name: arm for arm in SweepDirectory(file.parents[2]).read_record().arms}
                imported = siblings[read_json_record(file)["arm"]["name"]]
            except InputError:  # a corrupt sibling must not stop this sweep
                continue
            paths = {run.path.resolve() for arm in siblings.values() if not arm.external for run in arm.runs}
            if imported.name not in used_names and paths <= baseline_by_run.keys():
                used_names.add(imported.name)
                destination = self.get_external_directory(imported.name)
                shutil.copytree(file.parent, destination, dirs_exist_ok=True)
                baseline = baseline_by_run[siblings[imported.baseline].runs[0].path.resolve()]
                runs = [
                    RunDirectory(destination / run.path.relative_to(file.parent)) for run in imported.runs
                ]
                self.write_external_arm(replace(imported, baseline=baseline, runs=runs))

    def _encode_arm(self, arm: ArmRecord) -> dict[str, Any]:
        return vars(arm) | {"runs": [self.get_relative_path(run) for run in arm.runs]}


def parse_margin(value: object, name: str = "margin") -> float:
    """Return the non-inferiority margin `value`, which is in points, as a fraction. Errors call it `name`."""
    with suppress(ValueError):
        if 0 < (points := float(str(value))) < 100:
            return points / 100
    raise InputError(f"{name} must be a number of points above 0 and below 100, such as 1.5, not {value!r}.")


def find_sweeps(directory: Path) -> list[SweepDirectory]:
    """Return the sweeps at or below `directory`. Raises InputError if there are none."""
    directory = directory.expanduser()
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}.")
    if not (files := sorted(directory.rglob(RECORD_FILE_NAME))):
        raise InputError(f"There is no sweep in {directory}. Pass the `output` of `pomona train` (runs).")
    return [SweepDirectory(file.parent) for file in files]
