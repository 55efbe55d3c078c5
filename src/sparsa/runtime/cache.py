"""The on-disk store: checksummed entries that any number of processes share without locks.

An entry is the file `<directory>/v1/<kind>/<key>`: a SHA-256 digest of the key and the payload, then the payload. Its
modification time is its last use. The store only ever saves time, so whatever goes wrong with it is a miss.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

_FORMAT = "v1"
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


def read(kind: str, key: str) -> bytes | None:
    """The stored payload, or None if the entry is absent, damaged or could have been written by another user."""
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
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def write(kind: str, key: str, payload: bytes) -> bool:
    """Store `payload`, replacing any earlier entry in one step. Returns whether the store accepted it."""
    root = directory()
    folder = root / _FORMAT / kind
    try:
        for level in (root, folder.parent, folder):  # mkdir gives its mode to the last level only.
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(draft, folder / key)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError:
        return False
    return True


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
