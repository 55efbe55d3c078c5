"""`sparsa.tune`, and the decorator that lets it choose for a kernel."""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import math
import os
import platform
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from sparsa.runtime.lifetime import is_capturing
from sparsa.runtime.tuning import choices
from sparsa.runtime.tuning.choices import RULE, Choice
from sparsa.runtime.tuning.pool import tensors_in
from sparsa.runtime.tuning.trial import Candidate, compete, log

__all__ = ["tune"]

Kernel = TypeVar("Kernel", bound=Callable[..., None])


def _is_set(name: str) -> bool:
    return os.environ.get(name, "0") not in ("", "0")


@dataclass
class _Session:
    force: bool
    progress: bool
    timed: set[str] = field(default_factory=set)


class _State:
    """Shared by all threads, because backward passes run on threads of their own."""

    def __init__(self) -> None:
        self.memory, self.requires_hits = choices.Memory(), _is_set("SPARSA_REQUIRE_TUNED")
        self.logs, self.logged = _is_set("SPARSA_LOG_TUNING"), set[Choice]()
        self.sessions: list[_Session] = []
        self.timing = threading.RLock()
        if self.logs and not log.handlers:
            log.addHandler(logging.StreamHandler(sys.stderr))
            log.setLevel(logging.INFO)

    @property
    def sees_every_call(self) -> bool:
        return bool(self.sessions) or self.requires_hits or self.logs


state = functools.cache(_State)


class _Thread(threading.local):
    is_choosing = False  # A kernel that another one calls follows its rule.


_thread = _Thread()


@contextlib.contextmanager
def tune(*, force: bool = False, progress: bool = True) -> Iterator[None]:
    """Inside this context, each new problem times its candidates once, and the winner is stored for later processes.

    Args:
        force: Time problems that have a stored winner too.
        progress: Show a bar on standard error for each problem.
    """
    session = _Session(force, progress)
    state().sessions.append(session)
    try:
        yield
    finally:
        state().sessions[:] = [other for other in state().sessions if other is not session]


def standing_choices() -> Hashable | None:
    """Changes whenever a choice may have. None while the tuner must see every call."""
    now = state()
    if now.sees_every_call or now.memory.is_recording:
        return None
    return now.memory, now.memory.revision


def bucket(size: float) -> str:
    """Sizes within about a fifth of one another share a choice."""
    return f"{2 ** (round(2 * math.log2(size)) / 2):.3g}" if size > 0 else "0"


@functools.cache
def _kernel_version(package: str) -> str:
    folder = Path(__file__).parents[2].joinpath(*package.split(".")[1:3])
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cpp", ".cu")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def _device_name(device: torch.device, threads: int) -> str:
    if device.type == "cuda":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return f"{torch.cuda.get_device_name(device)}, Triton {importlib.metadata.version('triton')}"
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name}, {threads} threads"


def tunable(
    operation: str,
    describe: Callable[..., str],
    candidates: Callable[..., Mapping[str, Candidate]],
    written: Sequence[int],
) -> Callable[[Kernel], Kernel]:
    """Marks a back end's entry point, which by itself follows the rules. A call with keywords is left alone.

    `describe`, `candidates` and each candidate take its arguments, of which those at `written` hold its outputs.
    """

    def decorate(rule: Kernel) -> Kernel:
        name = f"{operation} ({rule.__module__.rpartition('.')[2]})"

        def choose(*arguments: Any) -> Candidate:
            device = tensors_in(arguments[written[0]])[0].device
            modes = " deterministic" * torch.are_deterministic_algorithms_enabled()
            modes += " tf32" * (device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
            machine = _device_name(device, torch.get_num_threads()), _kernel_version(rule.__module__)
            problem = Choice(name, describe(*arguments) + modes, *machine)

            def time_candidates(progress: bool) -> tuple[str, float]:
                label = f"sparsa.tune: {name} {problem.problem}"
                with torch.no_grad():
                    return compete(label, {RULE: rule, **candidates(*arguments)}, arguments, written, progress)

            winner = _winner(problem, time_candidates)
            return rule if winner == RULE else candidates(*arguments).get(winner, rule)

        @functools.wraps(rule)
        def call(*arguments: Any, **keywords: Any) -> None:
            now = state()
            if keywords or not (now.memory.may_have_any or now.sees_every_call) or _thread.is_choosing:
                return rule(*arguments, **keywords)
            _thread.is_choosing = True
            try:
                return choose(*arguments)(*arguments)
            finally:
                _thread.is_choosing = False

        return cast(Kernel, call)

    return decorate


def _winner(problem: Choice, time_candidates: Callable[[bool], tuple[str, float]]) -> str:
    now = state()
    choice, session = now.memory.find(problem), next(reversed(now.sessions), None)
    if session and (choice is None or (session.force and choice.key not in session.timed)) and not is_capturing():
        with now.timing:
            choice = Choice(*problem[:4], *time_candidates(session.progress))
        session.timed.add(choice.key)
        now.memory.learn(choice)
        choices.write(choice)
        now.memory.find(choice)
    if choice is None and now.requires_hits:
        raise RuntimeError(
            f"SPARSA_REQUIRE_TUNED is set, but {problem.operation} has no tuned choice for {problem.problem} on "
            f"{problem.device}; run it once inside sparsa.tune()"
        )
    if now.logs and (choice or problem) not in now.logged:
        now.logged.add(choice or problem)
        log.info(
            "sparsa: %s %s: %s", problem.operation, problem.problem, f"{choice.winner} (tuned)" if choice else RULE
        )
    return choice.winner if choice else RULE


def named(function: Candidate, label: str, configs: Sequence[Any], keyword: str = "config") -> dict[str, Candidate]:
    """A candidate for each configuration of a kernel."""
    return {f"{label} {config}": functools.partial(function, **{keyword: config}) for config in configs}
