"""Sweep files: named arms or a grid, as overrides of common settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from pomona.config.compose import SWEEPS_DIRECTORY
from pomona.config.overrides import Override
from pomona.errors import InputError, suggest_choices
from pomona.runs.sweep_directory import DEFAULT_MARGIN, parse_margin

AUTO_SEEDS = "auto"
MAPPING_KEYS = ("common", "arms", "grid", "screen")
SCALAR_KEYS = ("description", "baseline", "baseline_for_each", "seeds", "lead", "margin")


@dataclass(frozen=True)
class Axis:
    """One factor of a sweep, whose arms are all the combinations of its axes' options."""

    name: str
    options: dict[str, list[Override]]  # by the label that the option adds to an arm's name, which may be ""

    @classmethod
    def from_values(cls, overrides: Sequence[Override]) -> Self:
        """Create an axis with an option for each of `overrides`, which set one key."""
        if not overrides:
            raise InputError("a list of values to sweep is empty.")
        return cls(
            overrides[0].key, {f"{override.key}={override.value}": [override] for override in overrides}
        )


@dataclass(frozen=True)
class SweepDefinition:
    """The content of a sweep file. The default is that of a command without one."""

    name: str = "sweep"
    description: str = ""
    common: list[Override] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)
    baseline: str | None = None
    baseline_for_each: str | None = None  # an axis: arms are compared within each of its options
    seed_count: int | None = None
    primary_split: str | None = None  # val, for a sweep that selects a hyperparameter
    has_auto_seeds: bool = False  # in place of `seed_count`
    margin: float = DEFAULT_MARGIN  # as a fraction
    screened: list[Override] = field(default_factory=list)  # each has values that are tried one at a time


def list_sweep_files(config_directories: Sequence[Path]) -> list[Path]:
    """Return the built-in sweep files, then those under `sweeps/` in each of `config_directories`."""
    directories = (SWEEPS_DIRECTORY, *(directory.expanduser() / "sweeps" for directory in config_directories))
    return [file for directory in directories for file in sorted(directory.glob("*.yaml"))]


def find_sweep_file(name: str, config_directories: Sequence[Path]) -> Path:
    """Return the sweep file that `name` is the path of, or the stem of among `list_sweep_files`."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if path.suffix in (".yaml", ".yml"):
        raise InputError(f"sweep={name}: there is no such file.")
    files = list_sweep_files(config_directories)
    matches = sorted({file.resolve() for file in files if file.stem == name})
    if len(matches) > 1:
        raise InputError(f"sweep={name} could be {matches[0]} or {matches[1]}. Give its path.")
    if not matches:
        raise InputError(
            f"There is no sweep {name!r}. {suggest_choices(name, (file.stem for file in files))}"
        )
    return matches[0]


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_sweep_definition(path: Path) -> SweepDefinition:
    """Read and validate the sweep file at `path`."""
    try:
        with path.open("rb") as stream:
            return _parse_definition(
                path.stem, _require_mapping(yaml.load(stream, _StringLoader), "the file")
            )
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


def _parse_definition(name: str, content: dict[str, Any]) -> SweepDefinition:
    for key, value in content.items():
        if key not in MAPPING_KEYS + SCALAR_KEYS:
            raise InputError(
                f"a sweep file has no key {key!r}. {suggest_choices(key, MAPPING_KEYS + SCALAR_KEYS)}"
            )
        if key in SCALAR_KEYS and not isinstance(value, str):
            raise InputError(f"{key} must be a single value, not {value!r}.")
    axes = [_parse_axis(*entry) for entry in _require_mapping(content.get("grid"), "grid").items()]
    if arms := _require_mapping(content.get("arms"), "arms"):
        axes.append(Axis("arm", {arm: _parse_overrides(node, f"arm {arm}") for arm, node in arms.items()}))
    screened = [
        Override.parse(f"{key}={','.join(map(_format_value, node)) if isinstance(node, list) else node}")
        for key, node in _require_mapping(content.get("screen"), "screen").items()
    ]
    if arms and screened:
        raise InputError("`arms` and `screen` cannot be combined: each of them lists the arms.")
    if not (axes or screened):
        raise InputError("a sweep file requires `arms`, a `grid` or a `screen`.")
    seeds = content.get("seeds", "5")
    if seeds != AUTO_SEEDS and not (seeds.isdecimal() and int(seeds) >= 1):
        raise InputError(f"seeds is the number of seeds, 1 or more, or auto, not {seeds!r}.")
    if (split := content.get("lead")) not in (None, "test", "val"):
        raise InputError(f"lead must be test or val, not {split!r}.")
    group_axis, axis_names = content.get("baseline_for_each"), [axis.name for axis in axes]
    if group_axis not in (None, *axis_names):
        hint = suggest_choices(str(group_axis), axis_names)
        raise InputError(f"baseline_for_each: the grid has no {group_axis!r}. {hint}")
    common, description = _parse_overrides(content.get("common"), "common"), content.get("description", "")
    return SweepDefinition(
        name,
        description,
        common,
        axes,
        baseline=content.get("baseline"),
        baseline_for_each=group_axis,
        seed_count=None if seeds == AUTO_SEEDS else int(seeds),
        primary_split=split,
        has_auto_seeds=seeds == AUTO_SEEDS,
        margin=parse_margin(content["margin"]) if "margin" in content else DEFAULT_MARGIN,
        screened=screened,
    )


def _parse_axis(name: str, node: Any) -> Axis:
    """`node` is a list of values for the key `name`, or the overrides of a change that is off or on."""
    if isinstance(node, list):
        return Axis.from_values([Override.parse(f"{name}={_format_value(value)}") for value in node])
    return Axis(name, {"": [], name: _parse_overrides(node, f"grid entry {name}")})


def _parse_overrides(node: Any, location: str) -> list[Override]:
    entries = _require_mapping(node, location).items()
    return [Override.parse(f"{key}={_format_value(value)}") for key, value in entries]


def _require_mapping(node: Any, location: str) -> dict[str, Any]:
    if isinstance(node, dict):
        return node
    if node in (None, "", "null", "~", []):
        return {}
    raise InputError(f"{location} must hold `key: value` lines, not {node!r}.")


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(child)}" for key, child in value.items()) + "}"
    return f"[{','.join(map(_format_value, value))}]" if isinstance(value, list) else value
