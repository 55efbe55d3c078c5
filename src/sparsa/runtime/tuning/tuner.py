"""`sparsa.tune`, and how it chooses for a kernel."""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sparsa.runtime.env import is_capturing, is_deterministic, thread_count, uses_tf32
from sparsa.runtime.plan import Planned, observed, step
from sparsa.runtime.specs import first_spec
from sparsa.runtime.symbols import fixed
from sparsa.runtime.tuning import choices
from sparsa.runtime.tuning.choices import RULE, Choice
from sparsa.runtime.tuning.trial import Candidate, compete, log

__all__ = ["tune"]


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


state = functools.cache(_State)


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


@observed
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


def tuned(
    operation: str,
    rule: Candidate,
    describe: Callable[..., str],
    candidates: Callable[..., Mapping[str, Candidate]],
    written: Sequence[int],
) -> Candidate:
    """A planner that follows a stored choice where there is one, and else `rule`.

    `describe`, `candidates` and each candidate take the rule's arguments, of which those at `written` hold its outputs.
    """
    name = f"{operation} ({rule.__module__.split('.')[:4][-1]})"

    def plan(*arguments: Any) -> None:
        if not _is_in_use():
            return rule(*arguments)
        device = first_spec(arguments[written[0]]).device
        modes = " deterministic" * is_deterministic() + " tf32" * uses_tf32(torch.float32, device)
        machine = _device_name(device, fixed(thread_count())), _kernel_version(rule.__module__)
        problem = Choice(name, describe(*arguments) + modes, *machine)
        winner = _winner(problem)
        if winner is None:
            step(_time_and_run, problem, {RULE: rule, **candidates(*arguments)}, written, arguments)
        else:
            (rule if winner == RULE else candidates(*arguments).get(winner, rule))(*arguments)

    return plan


@observed
def _is_in_use() -> bool:
    now = state()
    return now.memory.may_have_any or bool(now.sessions) or now.requires_hits or now.logs


def _time_and_run(
    problem: Choice, candidates: Mapping[str, Candidate], written: Sequence[int], arguments: tuple[Any, ...]
) -> None:
    now, planned = state(), {name: Planned(candidate) for name, candidate in candidates.items()}
    if _winner(problem) is None:
        session, label = now.sessions[-1], f"sparsa.tune: {problem.operation} {problem.problem}"
        with now.timing, torch.no_grad():
            choice = Choice(*problem[:4], *compete(label, planned, arguments, written, session.progress))
        session.timed.add(choice.key)
        now.memory.learn(choice)
        choices.write(choice)
    planned.get(_winner(problem) or RULE, planned[RULE])(*arguments)


@observed
def _winner(problem: Choice) -> str | None:
    """None for a problem that is to be timed first."""
    now = state()
    choice, session = now.memory.find(problem), next(reversed(now.sessions), None)
    if session and (choice is None or (session.force and choice.key not in session.timed)) and not is_capturing():
        return None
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
    return {f"{label} {config}": functools.partial(function, **{keyword: config}) for config in map(fixed, configs)}
