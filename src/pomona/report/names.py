"""Readable names for overrides, arms and runs: "RepGFPN + Inner-SIoU" for two overrides of config groups."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from pomona.config.option_info import read_option_info
from pomona.config.overrides import remove_common_overrides
from pomona.config.paths import CONFIG_DIRECTORY
from pomona.data.paths import escape_unprintable
from pomona.runs.run_directory import RunDirectory
from pomona.runs.sweep_directory import ArmRecord

BASELINE_LABEL = "baseline"
# Other keys are named by their last component.
_KEY_NAMES = {
    "loss": "box loss",
    "model/conv": "convolution",
    "model.mirror": "flip TTA",
    "model.weights": "pretrained weights",
    "model.weights_parts": "pretrained modules",
    "dataset.root": "dataset",
    "dataset.seed": "dataset seed",
    "dataset.tile": "tile size",
    "dataset.where": "subset",
    "dataset.test_where": "test subset",
    "recipe.lr": "learning rate",
    "recipe.backbone_lr_factor": "backbone learning rate factor",
    "recipe.final_lr_fraction": "final learning rate fraction",
    "recipe.average_decay": "EMA decay",
    "recipe.augment.flip": "horizontal flip",
}
_KEYED_GROUPS = ("recipe", "experiment", "dataset", "trainer", "callbacks", "logger")  # "recipe apple"
_PATH_KEYS = ("dataset.root", "model.weights")
_OVERRIDE_START = re.compile(r"(?:^| )(?:\+{0,2}|~)([a-z_][\w./@]*)=")
_SCALED_FAMILY = re.compile("YOLO(v5|v8|11|26)")
_ROOT_KEYS = {"model", "loss", "class_loss", "assigner", "seed", *_KEYED_GROUPS}


class Composition(NamedTuple):
    """How Hydra composed a run's config."""

    choices: dict[str, str]  # the option of each group, such as {"model/neck": "pan"}
    config_directories: list[Path]  # the user's


def read_composition(run: RunDirectory) -> Composition:
    """Return the composition that Hydra recorded in `run`; empty if that record is missing or corrupt."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        runtime = yaml.load((run.path / ".hydra" / "hydra.yaml").read_bytes(), loader)["hydra"]["runtime"]
        choices = {group: str(option) for group, option in runtime["choices"].items() if option is not None}
        paths = [Path(item["path"]) for item in runtime["config_sources"] if item["provider"] == "user"]
        return Composition(choices, paths)
    return Composition({}, [])


def find_config_directories(arms: Sequence[ArmRecord]) -> list[Path]:
    """Return the user's config directories of the sweep that has `arms`."""
    return next((read_composition(run).config_directories for arm in arms for run in arm.runs), [])


def format_key(key: str) -> str:
    """Return the noun for the config `key`: "learning rate" for recipe.lr, "neck" for model/neck."""
    if key in _KEY_NAMES or key.partition("/")[0].partition(".")[0] not in _ROOT_KEYS:
        return _KEY_NAMES.get(key, key)
    names = re.split("[./]", key.partition("@")[0].removeprefix("recipe.augment.extra."))
    is_unambiguous = names[0] in ("recipe", "trainer", "dataset") or names[:-1] == ["model"]
    return " ".join(names[-1:] if is_unambiguous else names[names[0] == "model" :] or names).replace("_", " ")


def append_scale(model_name: str, scale: str) -> str:
    """Return "YOLOv8n" for `model_name` YOLOv8 and `scale` n. A model of one size keeps its name."""
    return _SCALED_FAMILY.sub(lambda family: family[0] + scale, model_name, count=1)


def format_change(change: str, arms: Sequence[ArmRecord] = ()) -> str:
    """Return the readable form of `change`, which is overrides separated by spaces, or a user's name.

    `arms` are those of the sweep, and locate the user's own options.
    """
    overrides = _split_overrides(change)
    return (
        _format_overrides(overrides, find_config_directories(arms))
        if overrides
        else escape_unprintable(change)
    )


def build_arm_labels(arms: Sequence[ArmRecord]) -> dict[str, str]:
    """Return a unique readable label for the name of each of `arms`.

    If the arms vary one key, each is named by its value. In a grid, each is named by its changes from its
    baseline, and by the options in which the baselines differ.
    """
    directories, labels = find_config_directories(arms), {}
    for arm in arms:
        if len(arm.options) > 1 and any(map(_split_overrides, arm.options.values())) and not arm.external:
            options = [option for option in _select_options(arm, arms) if option not in arm.dataset]
            label = _format_options(options, directories) or BASELINE_LABEL
            labels[arm.name] = f"{label} on {format_change(arm.dataset)}" if arm.dataset else label
        else:
            labels[arm.name] = _format_options([arm.name], directories) or "run"
    return _disambiguate(labels, {name: escape_unprintable(name) for name in labels})


def build_run_labels(runs: Sequence[RunDirectory]) -> list[str]:
    """Return a readable label for each of `runs`, from the overrides in which they differ.

    A run without such an override is the baseline. Seeds, then paths, distinguish runs with equal labels.
    """
    results = [run.read_result() for run in runs]
    override_lists = [
        [text for text in result.get("overrides", []) if not text.startswith(("seed=", "output="))]
        for result in results
    ]
    labels = {}
    for index, (run, differences) in enumerate(
        zip(runs, remove_common_overrides(override_lists), strict=True)
    ):
        labels[index] = _format_options(differences, read_composition(run).config_directories)
    if any(labels.values()):
        labels = {index: label or BASELINE_LABEL for index, label in labels.items()}
    seeds = [f"seed {result.get('seed')}" for result in results]
    with_seeds = {index: ", ".join(filter(None, [label, seeds[index]])) for index, label in labels.items()}
    paths = {index: escape_unprintable(str(run.path)) for index, run in enumerate(runs)}
    return list(_disambiguate(_disambiguate(labels, with_seeds), paths).values())


def _select_options(arm: ArmRecord, arms: Sequence[ArmRecord]) -> list[str]:
    """Return the options of `arm` except those that every baseline among `arms` has too."""
    baselines = [other for other in arms if other.name == other.baseline]
    return [
        option
        for axis, option in arm.options.items()
        if any(option != baseline.options.get(axis) for baseline in baselines)
    ]


def _disambiguate[K](labels: Mapping[K, str], fallbacks: Mapping[K, str]) -> dict[K, str]:
    counts = Counter(labels.values())
    return {key: label if label and counts[label] == 1 else fallbacks[key] for key, label in labels.items()}


def _split_overrides(text: str) -> list[tuple[str, str]]:
    """Return the (key, value) pairs of `text`; none unless it begins with an override of a config key."""
    prefix, *tokens = _OVERRIDE_START.split(text)
    pairs = list(zip(tokens[::2], tokens[1::2], strict=True))
    return pairs if not prefix and all(re.split("[./@]", key)[0] in _ROOT_KEYS for key, _ in pairs) else []


def _format_options(options: Sequence[str], directories: Sequence[Path]) -> str:
    """Each of `options` is overrides or a user's name; the overrides come first."""
    overrides = [pair for option in options for pair in _split_overrides(option)]
    names = [escape_unprintable(option) for option in options if not _split_overrides(option)]
    return " + ".join(filter(None, [_format_overrides(overrides, directories), *names]))


def _format_overrides(overrides: Sequence[tuple[str, str]], directories: Sequence[Path]) -> str:
    """An `at` key, and the scale of a model, extend the name of the option that precedes them."""
    names: dict[str, str] = {}  # by the key's path in the config
    for key, value in overrides:
        path, value = key.rpartition("@")[2].replace("/", "."), value.strip("'\"")
        if (parent := path.removesuffix(".at")) != path:
            points = value.strip("[]").replace(",", ", ")
            names[parent] = f"{names.get(parent) or format_key(parent)} at {points}"
        elif path == "model.scale" and _SCALED_FAMILY.search(names.get("model", "")):
            names["model"] = append_scale(names["model"], value)
        else:
            names[path] = _format_override(key, value, directories)
    return escape_unprintable(" + ".join(names.values()))


def _format_override(key: str, value: str, directories: Sequence[Path]) -> str:
    group, noun = key.partition("@")[0], format_key(key)
    if value in ("none", "null", "false", "False", "{}", "[]", ""):
        return f"no {noun}"
    if value in ("true", "True"):
        return noun
    if group in _KEYED_GROUPS:
        return f"{noun} {value}"
    if "." not in group and (CONFIG_DIRECTORY / group).is_dir():
        return read_option_info(group, value, directories).name
    if key == "model.levels" and (levels := re.findall(r"\d+", value)):
        return f"P{levels[0]}–P{levels[-1]}"
    if key in _PATH_KEYS:
        value = Path(value).name or value
    return f"{noun} {value}"
