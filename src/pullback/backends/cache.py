"""Keeps object code on disk, so that a new process need not compile it again.

An entry is a checksum followed by the code, in a file named by a hash of all that the code depends on. Entries are
run, so only a folder that belongs to this user and that nobody else can write to is used. Any trouble with the
disk costs only the time to compile.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 256 << 20
_SHARDS = 16  # each has its share of the limit, so that a write lists few files
_BLOCK_BYTES = 4096  # the least that a file takes
_FORMAT = "objects-1"


def _shard(name: str) -> Path:
    folder = os.environ.get("PULLBACK_CACHE_DIR") or platformdirs.user_cache_dir("pullback")
    root = Path(os.path.expanduser(folder), _FORMAT)
    root.mkdir(0o700, parents=True, exist_ok=True)
    status = root.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} is not private")
    return root / name[0]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes:
    """Empty if the entry is damaged."""
    path = _shard(name) / name
    entry = path.read_bytes()
    with suppress(OSError):
        path.touch()
    return entry[32:] if entry[:32] == _checksum(name, entry[32:]) else b""


def _write(name: str, code: bytes) -> None:
    shard = _shard(name)
    shard.mkdir(0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=shard)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(name, code) + code)
        os.replace(draft, shard / name)
    finally:
        Path(draft).unlink(missing_ok=True)
    room = MAX_BYTES // _SHARDS
    for entry in sorted(os.scandir(shard), key=lambda entry: -entry.stat().st_mtime_ns):
        room -= max(entry.stat().st_size, _BLOCK_BYTES)
        if room < 0:
            os.unlink(entry)


def _name(context: str, source: str) -> str:
    return hashlib.sha256(f"{context} {source}".encode()).hexdigest()


def fetch(context: str, source: str) -> bytes:
    """What was kept for this source, or nothing."""
    try:
        return _read(_name(context, source))
    except OSError:
        return b""


def keep(context: str, source: str, code: bytes) -> None:
    """The entries used longest ago make room."""
    with suppress(OSError):
        _write(_name(context, source), code)


def cached(context: str, sources: Sequence[str], build: Callable[[list[str]], list[bytes]]) -> list[bytes]:
    """The code for each source: from before, or from one call of `build`."""
    found = {source: fetch(context, source) for source in sources}
    missing = [source for source, code in found.items() if not code]
    for source, code in zip(missing, build(missing) if missing else [], strict=True):
        found[source] = code
        keep(context, source, code)
    return [found[source] for source in sources]
