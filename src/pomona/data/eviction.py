"""Least-recently-used eviction of cache files, which spares those that any process has mapped.

A file's modification time is its last use. A mapping holds a shared lock until it is closed or its process
ends, so a killed run leaves no lock behind. Windows needs none, since it cannot delete a mapped file.
"""

import mmap
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


def mark_as_used(path: Path) -> None:
    """Move `path` to the end of the eviction order, unless it is missing or read-only."""
    with suppress(OSError):
        os.utime(path)


def map_file(path: Path) -> mmap.mmap:
    """Map `path` read-only. It is not evicted while the mapping exists."""
    with path.open("rb") as stream:
        if sys.platform != "win32":
            with suppress(OSError):  # without locks, an evicted file stays readable through the mapping
                fcntl.flock(stream, fcntl.LOCK_SH)
        mark_as_used(path)
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)  # duplicates the locked descriptor


def stat_files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    """Return the status of each of `paths` that another process has not removed."""
    statuses = {}
    for path in paths:
        with suppress(OSError):
            statuses[path] = path.stat()
    return statuses


def evict_files(paths: Iterable[Path], max_bytes: int) -> int:
    """Delete the least recently used `paths` until they fit in `max_bytes`. Return the bytes that remain."""
    statuses = stat_files(paths)
    total_bytes = sum(status.st_size for status in statuses.values())
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns):
        if total_bytes <= max_bytes:
            break
        with suppress(OSError):
            _delete_unmapped_file(path)
            total_bytes -= statuses[path].st_size
    return total_bytes


def _delete_unmapped_file(path: Path) -> None:
    """Raises OSError if `path` is mapped."""
    if sys.platform == "win32":
        path.unlink()
    else:
        with path.open("r+b") as stream:  # NFS grants an exclusive lock only to a writer
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
