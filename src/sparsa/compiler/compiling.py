"""`sparsa.compile` and `sparsa.explain`."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from sparsa.compiler.graph import Decision

__all__ = ["Explanation", "compile", "explain"]


@dataclass
class _Backend:
    """Equal back ends share their compiled code."""

    mode: str | None
    options: dict[str, Any]

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        from sparsa.compiler.passes import run_passes
        from sparsa.runtime.torch_private.compiler import inductor

        run_passes(graph)
        return inductor(graph, inputs, self.mode, self.options)


def compile(
    model_or_fn: Callable[..., Any],
    *,
    fullgraph: bool = False,
    dynamic: bool | None = True,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`torch.compile`, after fusing sparse operations. The keywords are PyTorch's, but sizes may vary by default."""
    if not callable(model_or_fn):
        raise TypeError(f"compile takes a module or a function, got {type(model_or_fn).__name__}")
    return torch.compile(model_or_fn, fullgraph=fullgraph, dynamic=dynamic, backend=_Backend(mode, options or {}))


@dataclass
class Explanation:
    """What `sparsa.compile` does with one call. Print it.

    Each decision has the pass's `name`, the `nodes` that it looked at, and the `reason` for leaving them, or None.
    """

    graphs: int = 0
    fused: list[Decision] = field(default_factory=list)
    left: list[Decision] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [str(decision) for decision in (*self.fused, *self.left)] or ["Nothing sparse to fuse."]
        if self.graphs > 1:
            lines.append(f"The call breaks into {self.graphs} graphs, and nothing fuses across a break.")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], *inputs: Any, **keywords: Any) -> Explanation:
    """Calls `fn` once, and says what `sparsa.compile` would fuse and why it would leave the rest."""
    from sparsa.compiler.passes import run_passes

    if not callable(fn):
        raise TypeError(f"explain takes a module or a function, got {type(fn).__name__}")
    explanation = Explanation()

    def record(graph: GraphModule, _: Sequence[Any]) -> Any:
        explanation.graphs += 1
        for decision in run_passes(graph):
            (explanation.fused if decision.fused else explanation.left).append(decision)
        return graph

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # With code of its own, this does not count against the times that Dynamo will compile one function.
    fresh = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    torch.compile(fresh, backend=record, dynamic=True)(*inputs, **keywords)
    return explanation
