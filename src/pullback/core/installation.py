"""Tells one state of the package's own files from any other, for what is kept on disk between processes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SETTLED = time.time_ns() - 3 * 10**9  # some seconds before the import, as file systems round their times


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".so")):
            yield entry
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _files(entry.path)


def stamp() -> str | None:
    """None if the files may not be those that this process runs: one has changed since the import, or there are none.

    No program can set a file's time of change, so it gives away an edit that keeps the size and the date.
    """
    try:
        found = {entry.path: entry.stat() for entry in _files(_PACKAGE)}
    except OSError:
        return None
    if __file__ not in found or any(status.st_ctime_ns > _SETTLED for status in found.values()):
        return None
    return repr([(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found.items()])
