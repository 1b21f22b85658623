"""Error messages that name the override which made composition fail, and the nearest valid one."""

import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pomona.config.overrides import Override
from pomona.errors import suggest_choices

DERIVED_KEYS = {
    "hydra.launcher.nodes": "trainer.num_nodes",
    "hydra.launcher.tasks_per_node": "trainer.devices",
}


def describe_unknown_option(override: Override, options: Collection[str]) -> str:
    """Return the message for a group `override` whose value is none of `options`."""
    hint = describe_ultralytics_model(override.value) if override.key == "model" else None
    choices = suggest_choices(override.value, options)
    return hint or f"{override.group} has no option {override.value!r}. {choices}"


def describe_ultralytics_model(name: str) -> str | None:
    """Return what to write for a `model=name` that holds a scale or a file, as Ultralytics' does."""
    path = Path(name.lower())
    scaled = re.fullmatch(r"(yolov[58])([nsmlx])", path.stem)
    if path.suffix != ".pt":
        if not scaled or path.suffix not in ("", ".yaml"):
            return None
        weights = ", and model.weights=FILE.pt to start from a file" if scaled[1] == "yolov8" else ""
        return f"model={name}: the scale is a key. Write model={scaled[1]} model.scale={scaled[2]}{weights}."
    if path.stem.startswith("yolo") and not path.stem.startswith("yolov8"):
        return f"model={name}: a file goes in model.weights, which takes only the .pt files of YOLOv8."
    weights = shlex.quote(f"model.weights={name}")
    overrides = f"model.scale={scaled[2]} {weights}" if scaled else f"{weights}, with its model.scale"
    return f"model={name}: `model` takes an architecture, not a file. For a YOLOv8 file, write {overrides}"


def describe_unknown_key(override: Override, settings: Mapping[str, Any], groups: Collection[str]) -> str:
    """Return the message for an `override` whose key is not among the flattened `settings`."""
    key, (parent, _, name) = override.key, override.key.rpartition(".")
    if key in DERIVED_KEYS:
        return f"{key} is derived from {DERIVED_KEYS[key]}. Set that."
    is_hydra = key.startswith("hydra")
    known_keys = [item for item in settings if item.startswith("hydra") == is_hydra and item[-1] != "_"]
    if (group := parent.replace(".", "/")) in groups and parent not in ("model", "recipe"):
        siblings = [known for known in known_keys if known.startswith(f"{parent}.")]
        hint = suggest_choices(key, siblings, cutoff=0.8) if siblings else "It takes none."
        if siblings and not is_hydra:
            hint += f" To pass an argument that its YAML file lacks, write +{key}."
        return f"{key} is not a setting of {group}={settings.get(group)}. {hint}"
    same_name = [known for known in known_keys if known.rpartition(".")[2] in (name, f"{name}s")]
    return f"There is no setting {key}. {suggest_choices(key, same_name or known_keys, cutoff=0.3)}"
