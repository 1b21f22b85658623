"""The W&B settings, the session with the wandb library, and the record of what has been uploaded."""

import configparser
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock

from pomona.errors import InputError, RunError, format_error
from pomona.fileio import write_json
from pomona.runs.run_directory import FORMAT_VERSION, read_json_record
from pomona.runtime import configure_wandb_environment

MAX_IMAGES = 100  # W&B keeps 108 under one key
MAX_NAME_LENGTH, FORBIDDEN_CHARACTERS = 128, "/\\#?%:"
OFFLINE_MODES = ("offline", "dryrun")
TIMEOUT_SECONDS = 30  # to open a run, and to close one
TEARDOWN_SECONDS = 3
RUN_SETTINGS: dict[str, Any] = {
    "host": "pomona",  # replaces the local hostname, which would be sent with every run
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "save_code": False,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "init_timeout": TIMEOUT_SECONDS,
    "finish_timeout": TIMEOUT_SECONDS,
    "finish_timeout_raises": True,
}


class WandbConnectionError(RunError):
    """There is no API key, or the server rejects a request or does not respond."""


@dataclass
class WandbConfig:
    """The settings of `logger=wandb`. `pictures` is the number of test images that each run uploads."""

    project: str | None = None
    entity: str | None = None
    pictures: int = 4

    def __post_init__(self) -> None:
        self.project = _resolve_name("project", self.project) or "pomona"
        self.entity = _resolve_name("entity", self.entity)
        if not 0 <= self.pictures <= MAX_IMAGES:
            raise InputError(f"W&B: pictures must be from 0 to {MAX_IMAGES}, got {self.pictures}.")

    def get_destination(self, offline: bool | None = None) -> str:
        """Return the server, entity and project as a key of wandb.json. `offline` defaults to the mode."""
        if offline is None:
            offline = read_wandb_setting("mode") in OFFLINE_MODES
        server = "offline" if offline else (read_wandb_setting("base_url") or "online").rstrip("/")
        return f"{server} {self.entity or ''}/{self.project}"


class WandbSession:
    """The wandb library, configured to send only what pomona logs, and never to prompt or block forever.

    Its files go to `wandb/` in `output_directory`.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.project_urls: dict[str, str] = {}  # by destination
        configure_wandb_environment(output_directory / "wandb")
        import wandb

        self.wandb: Any = wandb
        try:
            mode = wandb.setup().settings.mode
        except (ValueError, self.wandb.UsageError) as error:
            raise InputError(f"The W&B settings are invalid: {format_error(error)}") from None
        if mode == "disabled":
            raise InputError("W&B is disabled, by WANDB_MODE or `wandb disabled`.")
        self.is_offline = mode in OFFLINE_MODES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Marks open runs as failed. Has a timeout, since the server may be unreachable."""
        thread = threading.Thread(target=self.wandb.teardown, args=[1], daemon=True)
        thread.start()
        thread.join(TEARDOWN_SECONDS)

    def log_in(self) -> None:
        """Verify the stored API key, unless offline. Raises WandbConnectionError."""
        with self.translate_errors():
            if not self.is_offline and not self.wandb.login(prompt=False):
                raise WandbConnectionError("There is no W&B API key: `wandb login` stores one.")

    def open_run(self, config: WandbConfig, run_id: str, /, **init_arguments: Any) -> Any:
        """Return the W&B run `run_id` in the project of `config`. An existing run is resumed."""
        with self.translate_errors():
            run = self.wandb.init(
                project=config.project,
                entity=config.entity,
                id=run_id,
                dir=self.output_directory.absolute(),
                mode="offline" if self.is_offline else "online",
                resume="allow",
                reinit="create_new",
                allow_val_change=True,
                settings=self.wandb.Settings(**RUN_SETTINGS),
                **init_arguments,
            )
        if not self.is_offline:
            self.project_urls[config.get_destination(offline=False)] = run.project_url
        return run

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """While online, convert wandb's exceptions and timeouts to WandbConnectionError."""
        try:
            yield
        except (self.wandb.Error, TimeoutError) as error:
            if self.is_offline:
                raise
            raise WandbConnectionError(f"A W&B request failed: {format_error(error).rstrip('.')}.") from None

    def describe_location(self, config: WandbConfig) -> str:
        """Return a line with the URL of the project in `config`, or the directory of the offline files."""
        if self.is_offline:
            return f"W&B's offline files are in {self.output_directory / 'wandb'}"
        return f"In W&B: {self.project_urls.get(config.get_destination(offline=False), config.project)}"


@dataclass(frozen=True)
class SyncState:
    """wandb.json in a run or sweep `directory`: what each destination has received."""

    directory: Path

    def read_fields(self) -> dict[str, Any]:
        """Return the file's content, which is empty if there is no file."""
        return read_json_record(self.directory / "wandb.json")

    def write_fields(self, **fields: Any) -> None:
        """Merge `fields` into the file."""
        write_json(self.directory / "wandb.json", {"format": FORMAT_VERSION} | self.read_fields() | fields)

    def get_or_create_run_id(self) -> str:
        """Return the W&B run id. It is random, since a run that is deleted and retrained is a new run."""
        if not self.read_fields().get("id"):
            self.write_fields(id=uuid.uuid4().hex[:16])
        return self.read_fields()["id"]

    def read_uploaded(self, destination: str) -> dict[str, Any]:
        """Return the record of what `destination` has received."""
        return (self.read_fields().get("places") or {}).get(destination, {})

    def record_uploaded(self, destination: str, **fields: Any) -> None:
        """Merge `fields` into the record for `destination`."""
        records = self.read_fields().get("places") or {}
        self.write_fields(places=records | {destination: records.get(destination, {}) | fields})

    def reset_uploads(self) -> None:
        """Clear the records and the run id, since W&B never accepts the id of a deleted run."""
        if self.read_fields().get("id"):
            self.write_fields(id=None, places={})

    def try_acquire_lock(self) -> BaseFileLock | None:
        """Return the acquired upload lock, or None if another process holds it."""
        with suppress(TimeoutError):
            return FileLock(self.directory / ".wandb.lock").acquire(blocking=False).lock
        return None


def read_wandb_setting(name: str) -> str | None:
    """Return the setting `name` as wandb resolves it, without importing wandb.

    The environment overrides the workspace's settings file, which overrides the user's. `wandb login --host`
    writes `base_url` to the latter, and `wandb offline` writes `mode` to the former.
    """
    user_directory = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    workspace = Path(".wandb" if Path(".wandb").exists() else "wandb")
    parser = configparser.ConfigParser(interpolation=None)
    for directory in (user_directory, workspace):
        with suppress(configparser.Error, UnicodeError):
            parser.read(directory / "settings")
    return os.environ.get(f"WANDB_{name.upper()}") or parser.get("default", name, fallback=None)


def _resolve_name(key: str, value: object) -> str | None:
    name = os.environ.get(f"WANDB_{key.upper()}", "") if value is None else str(value)
    if len(name) > MAX_NAME_LENGTH or set(name) & set(FORBIDDEN_CHARACTERS):
        raise InputError(
            f"The W&B {key} cannot be {name!r}: expected at most {MAX_NAME_LENGTH} characters, "
            f"and none of {' '.join(FORBIDDEN_CHARACTERS)}"
        )
    return name or None
