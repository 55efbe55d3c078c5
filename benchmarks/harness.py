"""Timing and reporting, shared by every suite."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

Call = Callable[[], object]
_GRAPH_BELOW_MS, _NEVER_GRAPH_ABOVE_MS = 0.2, 3.0


@dataclass(frozen=True)
class Options:
    device: torch.device
    only: tuple[str, ...] = ()
    data: Path | None = None
    toy: bool = False

    def wants(self, case: str) -> bool:
        """Whether a case's whole name matches one of the `--only` expressions."""
        return not self.only or any(re.fullmatch(expression, case) for expression in self.only)


@dataclass
class Row:
    """One measurement. `ours` and `peers` are in `unit`; `target` is the wanted ratio of the best peer to ours."""

    case: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    target: float | None = None
    unit: str = "ms"
    extra: dict[str, float | str] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None

    def __str__(self) -> str:
        peers = ", ".join(f"{name} {value:.4g}" for name, value in self.peers.items())
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        missed = self.ratio is not None and self.target is not None and self.ratio < self.target
        target = "" if self.target is None else f"{self.target:g}x" + (" missed" if missed else "")
        extra = ", ".join(f"{k} {v}" if isinstance(v, str) else f"{k} {v:.4g}" for k, v in self.extra.items())
        return f"| {self.case:<34} | {self.ours:>8.4g} {self.unit} | {peers} | {ratio} | {target} | {extra} |"


def host_time_us(call: Call, repeats: int = 50) -> float:
    """Median time for a call to return, without waiting for the GPU."""
    call()
    torch.cuda.synchronize()
    with _backward_on_this_thread():
        samples = [_wall_ms(call) for _ in range(repeats)]
    torch.cuda.synchronize()
    return statistics.median(samples) * 1e3


def _backward_on_this_thread() -> torch.autograd.set_multithreading_enabled:
    """Waking autograd's thread is paid once for a whole model, and can take longer than one operation does."""
    return torch.autograd.set_multithreading_enabled(False)


def _wall_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _event_ms(call: Call, repeats: int) -> float:
    """Median device time with a cold L2. Clearing the cache also lets the host run ahead of the device."""
    evictor = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, stop in events:
        evictor.zero_()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in events)


def replay_of(call: Call) -> Call | None:
    """The call as a CUDA graph, or None if it waits for the GPU and so cannot be captured."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        try:
            graph.capture_begin()
            try:
                call()
            finally:
                graph.capture_end()
        except RuntimeError:
            return None
    return lambda kept=call: graph.replay()  # The graph reads memory that only the call may hold.


def gpu_time_ms(call: Call, budget_ms: float = 25.0) -> float:
    """Median time of a warm call. A short or host-bound one is timed by CUDA-graph replay, where it can be captured."""
    with _backward_on_this_thread():
        call()
        torch.cuda.synchronize()
        host, estimate = _wall_ms(call), _event_ms(call, 2)
        repeats = max(3, min(50, round(budget_ms / (estimate + 0.1))))
        if estimate < _GRAPH_BELOW_MS or (estimate < _NEVER_GRAPH_ABOVE_MS and host > estimate / 2):
            call = replay_of(call) or call
        return _event_ms(call, repeats)


def time_calls(calls: Mapping[str, Call], device: torch.device, cpu_budget_s: float = 1.5) -> dict[str, float]:
    """Median milliseconds of each call, after a warm-up. On a CPU the calls take turns, to share any noise."""
    if device.type == "cuda":
        return {name: gpu_time_ms(call) for name, call in calls.items()}
    for call in calls.values():
        call()
    samples = {name: [_wall_ms(call)] for name, call in calls.items()}
    rounds = max(2, min(100, round(cpu_budget_s * 1e3 / sum(first for (first,) in samples.values()))))
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_wall_ms(call))
    return {name: statistics.median(times) for name, times in samples.items()}


def compare(case: str, ours: Call, peers: Mapping[str, Call], device: torch.device, target: float | None = None) -> Row:
    """Times sparsa's call beside its peers. Check the result first."""
    times = time_calls({"sparsa": ours, **peers}, device)
    row = Row(case, times.pop("sparsa"), times, target)
    if device.type == "cuda" and row.ours < _NEVER_GRAPH_ABOVE_MS:
        row.extra["host us"] = host_time_us(ours)
    return row


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that a first call allocates, derived tables included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
