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


def cached(context: str, sources: Sequence[str], build: Callable[[list[str]], list[bytes]]) -> list[bytes]:
    """The code for each source: from before, or from one call of `build`. The entries used longest ago make room."""
    names = [hashlib.sha256(f"{context} {source}".encode()).hexdigest() for source in sources]
    found = {}
    for name in names:
        with suppress(OSError):
            found[name] = _read(name)
    missing = {name: source for name, source in zip(names, sources, strict=True) if not found.get(name)}
    for name, code in zip(missing, build(list(missing.values())) if missing else [], strict=True):
        found[name] = code
        with suppress(OSError):
            _write(name, code)
    return [found[name] for name in names]
