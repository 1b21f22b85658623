"""Atomic writes, which leave either the old file or the complete new one."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

WINDOWS_RETRY_SECONDS = (0.01, 0.1, 0.5, 2)


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a binary stream whose content replaces `path` only if the block exits without an exception.

    Unless `durable`, `fsync` is skipped, so a power failure may truncate the file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        _replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, destination: Path) -> None:
    """Retries on Windows, where the rename fails while another process reads `destination`."""
    for delay in WINDOWS_RETRY_SECONDS if os.name == "nt" else ():
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay)
    source.replace(destination)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as stream:
        stream.write(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically, as strict JSON; `indent=None` writes one line."""
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")
