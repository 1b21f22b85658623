"""Command-line overrides, before Hydra parses them. Importing this module does not import Hydra."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pomona.errors import InputError

# Hydra's grammar rejects `pear (1)` and reads `2024_10` as a number, so these keys' values are quoted for it.
PATH_KEYS = {"output", "dataset.root", "dataset.tags", "dataset.labels", "model.weights"}
TEXT_KEYS = {
    *PATH_KEYS,
    *(f"dataset.{name}" for name in ("group", "where", "test_where")),
    *(f"logger.{name}" for name in ("project", "entity")),
    *(f"hydra.sweeper.{name}" for name in ("file", "baseline")),
    *(f"hydra.launcher.{name}" for name in ("name", "partition", "account", "qos", "constraint")),
    *(f"hydra.launcher.{name}" for name in ("exclude", "comment", "gres")),
}
NON_NULLABLE_KEYS = {"output", "dataset.root"}
# Keys with these prefixes are set with or without a leading `+`.
OPEN_KEY_PREFIXES = ("recipe.augment.extra", "trainer.", "hydra.launcher.additional_parameters")
OUTPUT_ALIASES = ("hydra.run.dir", "hydra.sweep.dir")
KEY_ALIASES = {
    "trainer.max_epochs": "recipe.epochs",
    "sweep": "hydra.sweeper.file",
    "baseline": "hydra.sweeper.baseline",
    "margin": "hydra.sweeper.margin",
}


@dataclass(frozen=True)
class Override:
    """One `key=value` argument."""

    key: str
    value: str
    prefix: str = ""  # Hydra's +, ++ or ~
    is_verbatim: bool = False  # the value is in Hydra's grammar already

    @classmethod
    def parse(cls, argument: str, is_verbatim: bool = False) -> Self:
        """Split `argument` into prefix, key and value, and replace an alias by its key."""
        name, separator, value = argument.partition("=")
        key = name.lstrip("+~")
        if not key or not (separator or name.startswith("~")):
            raise InputError(f"{argument!r} is not an override. Write key=value, without spaces around =.")
        if name in ("~output", "~seed"):
            raise InputError(f"{key} is required, and cannot be deleted.")
        if key == "hydra.sweep.subdir":
            raise InputError(f"{key} cannot be set: a run's directory is named by its fingerprint and seed.")
        if key in OUTPUT_ALIASES and "${" not in value:  # an interpolation is resolved after composition
            return cls("output", value, "", is_verbatim)
        prefix = name.removesuffix(key)
        if key in KEY_ALIASES:
            key, prefix = KEY_ALIASES[key], prefix.strip("+")
        return cls(key, value, prefix, is_verbatim)

    def __str__(self) -> str:
        is_bare_deletion = self.prefix == "~" and not self.value
        return f"~{self.key}" if is_bare_deletion else f"{self.prefix}{self.key}={self.value}"

    @property
    def key_path(self) -> list[str]:
        """The path of the node that it sets: `model/neck` and `model.neck` have the same one."""
        return self.key.rpartition("@")[2].replace("/", ".").split(".")

    @property
    def group(self) -> str:
        """The key without its `@package`."""
        return self.key.partition("@")[0]

    @property
    def is_text(self) -> bool:
        """Whether the value is taken literally, bypassing Hydra's grammar and interpolation."""
        is_null = self.value == "null" and self.key not in NON_NULLABLE_KEYS
        return self.key in TEXT_KEYS and not (is_null or self.is_verbatim or self.prefix == "~")

    @property
    def text(self) -> str:
        """The value without the quotes that were meant for Hydra."""
        is_quoted = re.fullmatch(r"(['\"]).*\1", self.value, re.S)
        return self.value[1:-1] if is_quoted and not os.path.lexists(self.value) else self.value

    def format_for_hydra(self) -> str:
        """Return the override in Hydra's grammar."""
        from hydra.core.override_parser.types import Quote, QuotedString

        if self.is_text:
            if not self.text:
                raise InputError(f"{self.key} is empty.")
            quoted = QuotedString(escape_interpolations(self.text), Quote.single).with_quotes()
            return str(replace(self, value=quoted))
        is_open = self.key.startswith(OPEN_KEY_PREFIXES) and self.prefix != "~"
        return str(replace(self, prefix="++") if is_open else self)

    def parse_with_hydra(self) -> Any:
        """Return Hydra's parsed `Override`."""
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        try:
            return OverridesParser.create().parse_override(self.format_for_hydra())
        except HydraException as error:
            raise InputError(f"{self} cannot be parsed: {str(error).splitlines()[0]}") from None

    def parse_value(self) -> Any:
        """Return the single value that a run gets: a number, a list, None or a string."""
        if self.is_text:
            return self.text
        if (parsed := self.parse_with_hydra()).is_sweep_override():
            raise InputError(f"{self} has several values. Add -m to sweep them, or write a list as [a,b].")
        return parsed.value()

    def split_text_values(self) -> list[str]:
        """Split a text value at commas, unless it is quoted, a pattern or an existing path."""
        is_single = self.key in ("output", "dataset.group") or self.text != self.value
        if is_single or (self.key in PATH_KEYS and os.path.lexists(Path(self.value).expanduser())):
            return [self.value]
        return self.value.split(",")


def deduplicate_overrides(overrides: Iterable[Override]) -> list[Override]:
    """Keep the last of `overrides` for each key, at the index of the first."""
    return list({override.key: override for override in overrides}.values())


def escape_interpolations(text: str) -> str:
    """Return the OmegaConf string that resolves to `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def remove_common_overrides(override_lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return each of `override_lists` without the overrides that all of them have."""
    common = set(override_lists[0]).intersection(*override_lists)
    return [[text for text in overrides if text not in common] for overrides in override_lists]
