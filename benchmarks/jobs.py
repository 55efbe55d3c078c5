"""Whole jobs by the wall clock, in an eager loop, with a new pattern at every step and its building included.

"ready" is sparsa's time with masks that it has seen. A "planning" row is what a new mask adds to a step of one head,
forward and backward. On a CPU only the planning of functions runs, unless the sizes are `--toy`.
"""

import contextlib
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.nn.attention import sdpa_kernel

import sparsa
from benchmarks.attention_checks import make_checker, refusal
from benchmarks.attention_peers import Attend
from benchmarks.harness import Call, Options, Row
from benchmarks.workloads import jobs, products
from benchmarks.workloads.jobs import Setting, Step
from benchmarks.workloads.weights import check_product

Job = Callable[[Setting], Iterator[Step]]
_ROUNDS = 3
_TOY_SHRINK = 128
_SOURCES = {"list": "a list", "tensor": "check=False", "segments": "segments"}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _loop_ms(calls: Sequence[Call], device: torch.device, waits: bool = True) -> float:
    """The mean time of a call. Without `waits`, only until the last one returns."""
    _wait(device)
    start = time.perf_counter()
    for call in calls:
        call()
    if waits:
        _wait(device)
    return (time.perf_counter() - start) * 1e3 / len(calls)


def _with_new_mask(step: Step) -> Attend:
    return lambda q, k, v: sparsa.attention(q, k, v, step.build(), **step.keywords)


def _new(steps: Sequence[Step]) -> list[Call]:
    return [step.tensors.call(_with_new_mask(step)) for step in steps]


def _ready(steps: Sequence[Step]) -> list[Call]:
    calls = [step.tensors.call(partial(sparsa.attention, mask=step.build(), **step.keywords)) for step in steps]
    for call in calls:
        call()
    return calls


def _backend(peer: jobs.Peer) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if peer.backend is None else sdpa_kernel(peer.backend)


def _whole(case: str, setting: Setting, job: Job, count: int, target: float) -> Row:
    """The median over a few rounds of `count` steps. One more round comes first, to warm up."""
    series, device, count = job(setting), setting.device, setting.scaled(count)
    times: dict[str, list[float]] = {}
    refused: dict[str, str] = {}
    for _ in range(1 + _ROUNDS):
        steps = list(itertools.islice(series, count))
        times.setdefault("sparsa", []).append(_loop_ms(_new(steps), device))
        times.setdefault("ready", []).append(_loop_ms(_ready(steps), device))
        for name, peer in steps[0].peers.items():
            calls = [step.tensors.call(step.peers[name].attend) for step in steps]
            with _backend(peer):
                if name not in times and name not in refused and (reason := refusal(calls[0])):
                    refused[name] = reason
                if name not in refused:
                    times.setdefault(name, []).append(_loop_ms(calls, device))

    # The check comes last and has a new pattern too, so that it takes the warm path that was timed.
    step = next(series)
    check = make_checker(step.tensors, step.keeps())
    check(_with_new_mask(step))
    for name, peer in step.peers.items():
        with _backend(peer):
            if peer.exact and name in times and (reason := refusal(partial(check, peer.attend))):
                refused[name] = reason
    medians = {name: statistics.median(rounds[1:]) for name, rounds in times.items() if name not in refused}
    ours, ready = medians.pop("sparsa"), medians.pop("ready")
    return Row(case, ours, medians, target, extra={"ready": ready, **refused})


def _products(case: str, setting: Setting, job: Callable[[Setting], Iterator[products.Step]], target: float) -> Row:
    series, times = job(setting), dict[str, list[float]]()
    for _ in range(1 + _ROUNDS):
        steps = list(itertools.islice(series, setting.scaled(10)))
        for name in steps[0]:
            times.setdefault(name, []).append(_loop_ms([step[name] for step in steps], setting.device))
    for pair in zip(*(call() for call in next(series).values()), strict=True):
        check_product(*pair)
    medians = {name: statistics.median(rounds[1:]) for name, rounds in times.items()}
    return Row(case, medians.pop("sparsa"), medians, target)


def _launches(calls: Sequence[Call], device: torch.device) -> dict[str, list[float]]:
    """The microseconds of each kernel and copy on the GPU, by name."""
    _wait(device)
    with torch.profiler.profile() as profile:
        _loop_ms(calls, device)
    launches: dict[str, list[float]] = {}
    for event in profile.events():
        if event.device_type == (DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU):
            launches.setdefault(event.name, []).append(event.time_range.elapsed_us())
    return launches


def _planning(case: str, setting: Setting, job: Job, long: bool) -> Row:
    """A `long` mask is timed until the GPU is done, and any other on the host alone."""
    series, device = job(setting), setting.device
    added = []
    for step in itertools.islice(series, 1 + setting.scaled(5 if long else 40)):
        new = _loop_ms(_new([step]), device, waits=long)
        added.append(new - _loop_ms(_ready([step]), device, waits=long))
    milliseconds = statistics.median(added[1:])
    if long:
        row = Row(case, milliseconds, extra={"target ms": 20 if device.type == "cuda" else 50})
    else:
        row = Row(case, milliseconds * 1e3, unit="us", extra={"target us": 100, "target GPU us": 30})
    if device.type == "cuda" or not long:
        steps = list(itertools.islice(series, setting.scaled(2 if long else 10)))
        launches = _launches(_new(steps), device)
        attention = _launches(_ready(steps), device)
        counts = {name: max(0, len(times) - len(attention.get(name, ()))) for name, times in launches.items()}
        row.extra["GPU us"] = sum(n * statistics.mean(launches[name]) for name, n in counts.items()) / len(steps)
        row.extra["launches"] = sum(counts.values()) / len(steps)
    step = next(series)
    make_checker(step.tensors, step.keeps())(_with_new_mask(step))
    return row


def _cases() -> dict[str, Callable[[str, Setting], Row]]:
    whole: dict[str, tuple[Job, int, float]] = {}
    for (tokens, mean, target), source in itertools.product(((8192, 90, 1.35), (16384, 700, 1.5)), _SOURCES):
        job = partial(jobs.documents, source=source, tokens=tokens, mean=mean)
        whole[f"documents of {mean}, {_SOURCES[source]}"] = job, 30, target
    for source in "list", "tensor":
        whole[f"padding, {_SOURCES[source]}"] = partial(jobs.padding, source=source), 50, 1.1
    whole |= {
        "a user's function": (jobs.users_function, 10, 2),
        "top_blocks": (jobs.top_blocks, 20, 7),
        "vertical_slash": (jobs.vertical_slash, 20, 2.2),
        "decoding": (partial(jobs.decoding, batch=1, keys=4096, window=None), 200, 1),
        "decoding, window": (partial(jobs.decoding, batch=1, keys=4096, window=1024), 200, 0.6),
        "decoding, window, batch 16": (partial(jobs.decoding, batch=16, keys=16384, window=1024), 100, 3),
        "decoding, kv_lengths": (partial(jobs.cached_decoding, batch=1, keys=4096), 200, 1.3),
        "decoding, kv_lengths, batch 16": (partial(jobs.cached_decoding, batch=16, keys=16384), 100, 6),
        "own keys": (partial(jobs.own_keys, tokens=8192), 10, 1.3),
        "own keys, long": (partial(jobs.own_keys, tokens=65536), 3, 8),
    }
    cases = {case: partial(_whole, job=job, count=n, target=target) for case, (job, n, target) in whole.items()}
    cases["experts"] = partial(_products, job=products.experts, target=1)
    cases["a new graph"] = partial(_products, job=products.graphs, target=1.5)
    for source, name in _SOURCES.items():
        job = partial(jobs.documents, source=source, tokens=32768, mean=700, heads=1, kv_heads=1)
        cases[f"planning documents, {name}"] = partial(_planning, job=job, long=False)
    for source in "list", "tensor":
        job = partial(jobs.padding, source=source, batch=64, heads=1)
        cases[f"planning padding, {_SOURCES[source]}"] = partial(_planning, job=job, long=False)
    for family in "window", "documents", "sliding tiles":
        job = partial(jobs.long_function, family=family)
        cases[f"planning a function, {family}"] = partial(_planning, job=job, long=True)
    return dict(cases)


def run(options: Options) -> Iterator[Row]:
    setting = Setting(options.device, _TOY_SHRINK if options.toy else 1)
    for case, measure in _cases().items():
        if options.wants(case) and (options.device.type == "cuda" or options.toy or "planning a function" in case):
            try:
                # Waking autograd's thread is paid once for a whole model, not for each attention call.
                with torch.autograd.set_multithreading_enabled(False):
                    row = measure(case, setting)
            except Exception as error:
                traceback.print_exc()
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:120].replace("|", "/")
                row = Row(case, math.nan, extra={"failed": reason})
            yield row
