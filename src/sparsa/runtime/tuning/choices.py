"""Tuned choices: their format, and where they are kept.

A choice is only ever a name, looked up among a kernel's own candidates, so no stored file can make it run other code.
"""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sparsa.runtime.build import cache

KIND = "tuning"
RULE = "rule"
_FORMAT_VERSION = 1


class Choice(NamedTuple):
    operation: str
    problem: str
    device: str
    kernel_version: str
    winner: str = RULE
    speedup: float = 1.0  # over the rule

    @property
    def key(self) -> str:
        return cache.make_key("choice", *self[:4])


def encode(choices: Iterable[Choice]) -> bytes:
    listed = [choice._asdict() for choice in choices]
    return json.dumps({"format": "sparsa tuning", "version": _FORMAT_VERSION, "choices": listed}, indent=1).encode()


def decode(data: bytes) -> list[Choice]:
    """Raises `ValueError` for anything but what `encode` writes."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != "sparsa tuning":
        raise ValueError("it is not a sparsa tuning file")
    if document.get("version") != _FORMAT_VERSION:
        raise ValueError(f"this sparsa reads tuning format {_FORMAT_VERSION}, got {document.get('version')!r}")
    if not isinstance(document.get("choices"), list):
        raise ValueError("it has no list of choices")
    return [_checked(fields) for fields in document["choices"]]


def _checked(fields: Any) -> Choice:
    kinds = dict.fromkeys(Choice._fields, str) | {"speedup": float}
    if not isinstance(fields, dict) or {name: type(x) for name, x in fields.items()} != kinds:
        raise ValueError(f"a choice needs the fields {', '.join(kinds)}, got {str(fields)[:200]}")
    if not all(text.isprintable() for text in fields.values() if isinstance(text, str)):
        raise ValueError(f"a choice holds only printable text, got {fields!a:.200}")
    return Choice(**fields)


def read(key: str, touch: bool = True) -> Choice | None:
    with contextlib.suppress(ValueError):
        return next((choice for choice in decode(cache.read(KIND, key, touch) or b"") if choice.key == key), None)
    return None


def write(choice: Choice) -> bool:
    return cache.write(KIND, choice.key, encode([choice]))


def stored() -> list[Choice]:
    return [choice for entry in cache.entries() if entry.kind == KIND and (choice := read(entry.key, touch=False))]


class Memory:
    """What this process knows, so that a call reads the store at most once for each problem."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], Choice | None] = {}
        self._recorders: list[dict[str, Choice]] = []
        self._lock = threading.Lock()
        self.may_have_any = any(entry.kind == KIND for entry in cache.entries())

    def find(self, problem: Choice) -> Choice | None:
        if problem[:4] not in self._known:
            self._known[problem[:4]] = read(problem.key)
        if (choice := self._known[problem[:4]]) is not None:
            for recorder in self._recorders:
                recorder[choice.key] = choice
        return choice

    def learn(self, choice: Choice) -> None:
        self._known[choice[:4]], self.may_have_any = choice, True

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, Choice]]:
        """Collects the choices that calls use meanwhile."""
        recorder: dict[str, Choice] = {}
        with self._lock:
            self._recorders = [*self._recorders, recorder]
        try:
            yield recorder
        finally:
            with self._lock:
                self._recorders = [other for other in self._recorders if other is not recorder]
