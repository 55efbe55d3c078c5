"""The on-disk store: checksummed entries that any number of processes share without locks.

An entry is the file `<directory>/v1/<kind>/<key>`: a SHA-256 digest of the key and the payload, then the payload. Its
modification time is its last use. The store only ever saves time, so whatever goes wrong with it is a miss.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_FORMAT = "v1"
_KEY = re.compile(r"[^.].*-[0-9a-f]{32}")
_DRAFT, _DRAFT_SECONDS = ".draft-", 3600
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """The root of the store. It is created when the first entry is written."""
    if chosen := os.environ.get("SPARSA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sparsa"


def make_key(label: str, *parts: str | bytes) -> str:
    """A file name that starts with `label`, for people, and changes whenever any of `parts` does."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return f"{label}-{digest.hexdigest()[:32]}"


def read(kind: str, key: str, touch: bool = True) -> bytes | None:
    """The stored payload, or None if the entry is absent, damaged or could have been written by another user."""
    if _is_disabled():
        return None
    path = directory() / _FORMAT / kind / key
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, payload):
        return None
    if touch:
        with contextlib.suppress(OSError):
            os.utime(path)
    return payload


def write(kind: str, key: str, payload: bytes) -> bool:
    """Store `payload`, replacing any earlier entry in one step. Returns whether the store accepted it."""
    if _is_disabled():
        return False
    root, limit = directory(), _size_limit()
    folder = root / _FORMAT / kind
    try:
        for level in (root, folder.parent, folder):  # mkdir gives its mode to the last level only.
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(draft, folder / key)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError:
        return False
    _expire(limit)
    return True


class Entry(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def key(self) -> str:
        return self.path.name


def entries() -> list[Entry]:
    """Every entry, the least recently used first. Files that the store did not name are not its own."""
    return sorted(entry for entry in _files() if _KEY.fullmatch(entry.key))


def _files() -> Iterator[Entry]:
    with contextlib.suppress(OSError):
        for path in (directory() / _FORMAT).glob("*/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                yield Entry(status.st_mtime, status.st_size, path)


def _expire(limit: float) -> None:
    """Removes the least recently used entries beyond the limit, and the drafts of writers that were killed."""
    doomed = [x for x in _files() if x.key.startswith(_DRAFT) and x.used < time.time() - _DRAFT_SECONDS]
    kept = 0
    for entry in reversed(entries()):
        kept += entry.size
        if kept > limit:
            doomed.append(entry)
    for entry in doomed:
        with contextlib.suppress(OSError):
            entry.path.unlink()


def _is_disabled() -> bool:
    return os.environ.get("SPARSA_CACHE_DISABLE", "0") not in ("", "0")


def _size_limit() -> float:
    text = os.environ.get("SPARSA_CACHE_MAX_MB") or "1000"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise ValueError(f"SPARSA_CACHE_MAX_MB must be a number that is not negative, got {text!r}")


def read_or_build(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The stored payload, or else what `build` returns, which is then stored. A failed build stores nothing."""
    payload = read(kind, key)
    if payload is None:
        payload = build()
        write(kind, key, payload)
    return payload


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_trusted(status: os.stat_result) -> bool:
    # Entries are run as code. Root's are accepted so that an image can ship a warm cache.
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
