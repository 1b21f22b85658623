"""Module names such as `backbone.stage1.block`, and timm's local weight files. Does not import torch."""

import json
from collections.abc import Iterable, Mapping
from itertools import accumulate, filterfalse
from pathlib import Path
from typing import Any

from pomona.errors import InputError

ALL_MODULES = "all"  # as an entry of model.weights_parts
TIMM_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


def list_name_prefixes(name: str) -> list[str]:
    """Return the names of the modules that contain the module `name`, outermost first, and then `name`."""
    return list(accumulate(name.split("."), "{}.{}".format))


def find_covering_modules(included: Iterable[str], excluded: Iterable[str]) -> list[str]:
    """Return the smallest set of module names that contains all of `included` and none of `excluded`."""
    mixed = {prefix for name in excluded for prefix in list_name_prefixes(name)}
    covers = (next(filterfalse(mixed.__contains__, list_name_prefixes(name)), name) for name in included)
    return list(dict.fromkeys(covers))


def format_pretrained_info(pretrained_info: Mapping[str, Any]) -> str:
    """Return the loaded and not loaded modules of `pretrained_info` as text; empty if it has no source."""
    if not pretrained_info["source"]:
        return ""
    loaded, not_loaded = (", ".join(pretrained_info[key]) for key in ("loaded", "not_loaded"))
    percentage = int(pretrained_info["share"] * 1000) / 10  # rounded down, so that 100% means all
    text = f"Loaded {percentage:g}% of the parameters from {pretrained_info['source']}: {loaded}."
    return f"{text} Not loaded: {not_loaded}." if not_loaded else text


def find_timm_weights_file(key: str, text: str) -> Path:
    """Return the file that the config `key` names with `text`: a file, or a Hugging Face model directory."""
    path = Path(text).expanduser()
    for file in (path, *(path / name for name in TIMM_FILE_NAMES)):
        if file.is_file():
            return file
    cause = f"the directory has no {' or '.join(TIMM_FILE_NAMES)}" if path.is_dir() else "no such file"
    raise InputError(f"{key}={text}: {cause}.")


def validate_timm_config(key: str, file: Path, model_config: dict[str, Any]) -> None:
    """Raise InputError if the config.json beside `file` has another architecture, mean or std.

    Weights trained with a normalization other than that of `model_config` would load, and perform badly.
    """
    path = file.with_name("config.json")
    if file.name not in TIMM_FILE_NAMES or not path.is_file():
        return
    try:
        content = json.loads(path.read_bytes())
        file_config = content["pretrained_cfg"] | {"architecture": content["architecture"]}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{key}: {path} does not describe a timm model.") from None
    for name in ("architecture", "mean", "std"):
        if name in file_config and json.dumps(file_config[name]) != json.dumps(model_config[name]):
            raise InputError(
                f"{key}: {path} describes {file_config['architecture']}.{file_config.get('tag', '')}, whose "
                f"{name} is {file_config[name]}, but the model's is {model_config[name]}."
            )
