"""`sparsa.profile`."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsa.runtime.tuning.pool import last_level_cache_bytes

__all__ = ["Profile", "profile"]


@dataclass(frozen=True)
class ModuleCost:
    """One module's own work over all its calls, without its children's."""

    name: str
    kind: str
    calls: int
    seconds: float
    share: float
    flops: int
    bytes: int


@dataclass(frozen=True)
class Profile:
    """Print it for a table. Each row has a `name`, `kind`, `calls`, `seconds`, `share`, `flops` and `bytes`."""

    rows: tuple[ModuleCost, ...]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def __str__(self) -> str:
        names = [f"{row.name or '(model)'} ({row.kind})" for row in self.rows]
        width = max(map(len, names))
        lines = [f"{'Module':<{width}}  {'Calls':>5}  {'ms':>9}  {'Share':>6}  {'GFLOP/s':>9}  {'GB/s':>8}"]
        for name, row in zip(names, self.rows, strict=True):
            rate = 1e-9 / max(row.seconds, 1e-12)
            lines.append(
                f"{name:<{width}}  {row.calls:>5}  {row.seconds * 1e3:>9.3f}  {row.share:>6.1%}  "
                f"{row.flops * rate:>9.1f}  {row.bytes * rate:>8.1f}"
            )
        return "\n".join([*lines, f"{'Total':<{width}}  {'':>5}  {self.seconds * 1e3:>9.3f}"])


@contextlib.contextmanager
def _following(model: nn.Module, switch: Callable[[str | None], None]) -> Iterator[Counter[str]]:
    """Calls `switch` whenever another module becomes the innermost, and counts each one's calls."""
    stack: list[str] = []
    calls: Counter[str] = Counter()

    def enter(name: str) -> None:
        calls[name] += 1
        stack.append(name)
        switch(name)

    def leave() -> None:
        stack.pop()
        switch(stack[-1] if stack else None)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name)))  # type: ignore[misc]
            hooks.enter_context(module.register_forward_hook(lambda *_: leave()))
        yield calls


class _Clock:
    """Times stretches of work, and empties the last-level cache before each."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._marks = device.type == "cuda", list[tuple[str, Any, Any]]()
        # On a GPU, writing this also lets the host run ahead, so that its own time is left out.
        size = last_level_cache_bytes(device) * (16 if self._on_gpu else 2)
        self._evictor, self._running = torch.zeros(size // 8, dtype=torch.int64, device=device), None

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._evictor.device))
        return event

    def switch(self, name: str | None) -> None:
        if self._running is not None:
            self._marks.append((*self._running, self._now()))
        self._evictor.add_(1)
        self._running = None if name is None else (name, self._now())  # type: ignore[assignment]

    def collect(self) -> Counter[str]:
        seconds: Any = Counter()
        if self._on_gpu:
            torch.cuda.synchronize(self._evictor.device)
        for name, start, stop in self._marks:
            seconds[name] += start.elapsed_time(stop) / 1e3 if self._on_gpu else stop - start
        self._marks.clear()
        return seconds


def profile(model: nn.Module, *inputs: Any, repeats: int = 5, **keywords: Any) -> Profile:
    """The time, arithmetic and memory traffic of each module in a forward pass, each starting with a cold cache.

    The model runs eagerly and without gradients, `repeats + 2` times. Its buffers are put back afterwards.
    """
    from sparsa.compiler.counting import WorkCounter

    if not isinstance(model, nn.Module):
        raise TypeError(f"profile takes a torch.nn.Module, got {type(model).__name__}")
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    tensors = [x for x in (*inputs, *keywords.values(), *model.parameters()) if isinstance(x, Tensor)]
    device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
    clock, counter, samples = _Clock(device), WorkCounter(), []
    buffers = [(x, x.clone()) for x in model.buffers() if type(x) is Tensor]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            model(*inputs, **keywords)
            with _following(model, counter.switch) as calls, counter:
                model(*inputs, **keywords)
            for _ in range(repeats):
                with _following(model, clock.switch):
                    model(*inputs, **keywords)
                samples.append(clock.collect())
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
    seconds = {name: statistics.median(sample[name] for sample in samples) for name in calls}
    total, modules = sum(seconds.values()), dict(model.named_modules())
    return Profile(
        tuple(
            ModuleCost(
                name, type(modules[name]).__name__, count, seconds[name], seconds[name] / total, *counter.work(name)
            )
            for name, count in calls.items()
        )
    )
