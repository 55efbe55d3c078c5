"""The ``sparsa::stacked_matmul`` op: several sparse linear layers on one input, as one product. It has no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import check_values
from sparsa.kernels.matmul.plan import Matmul, plan_matmul
from sparsa.pattern import Pattern
from sparsa.pattern.relocation import concatenate
from sparsa.runtime.env import is_capturing
from sparsa.runtime.ops import Operator
from sparsa.runtime.plan import Planned, observed, step

# With fewer tokens, copying the weights side by side costs more than the launches that it saves.
_FEWEST_TOKENS = 128


class _Stacked(NamedTuple):
    values: list[Tensor]
    indices: list[Tensor]  # four for each pattern
    heights: list[int]
    x: Tensor
    bias: Tensor | None
    backend: str | None


def stacked_matmul(
    values: list[Tensor], patterns: list[Pattern], x: Tensor, bias: Tensor | None, backend: str | None
) -> Tensor:
    """``x @ cat(weights).T + bias``. The block size divides every weight's height but the last."""
    indices = [tensor for pattern in patterns for tensor in pattern._tensors]
    return _stacked(_Stacked(values, indices, [pattern.shape[0] for pattern in patterns], x, bias, backend))


@observed
def _joined(first: Pattern, *others: Pattern) -> Pattern | None:
    """None if that would wait for the GPU while a graph is captured."""
    return first._cached_with(
        others, "stacked", lambda: None if is_capturing() else concatenate([first, *others], -2).pattern
    )


def _concatenate(values: tuple[Tensor, ...], out: Tensor) -> None:
    torch.cat([blocks.detach() for blocks in values], out=out)


def _plan(values: list[Tensor], patterns: list[Pattern], x: Tensor, bias: Tensor | None, backend: str | None) -> Tensor:
    out, top = x.new_empty((x.shape[0], sum(pattern.shape[0] for pattern in patterns))), 0
    if x.shape[0] >= _FEWEST_TOKENS and (joint := _joined(*patterns)) is not None:
        for blocks, pattern in zip(values, patterns, strict=True):
            check_values(blocks, pattern)
        step(_concatenate, values, blocks := values[0].new_empty((joint.nnz, *values[0].shape[1:])))
        values, patterns = [blocks], [joint]
    for blocks, pattern in zip(values, patterns, strict=True):
        rows = slice(top, top := top + pattern.shape[0])
        plan_matmul(Matmul(blocks, pattern, x.mT, False, True, bias and bias[rows], None, None, backend), out.mT[rows])
    return out


_planned = Planned(_plan, lambda values, patterns, x, *_: (id(patterns[0]), x.shape))


def _run(call: _Stacked) -> Tensor:
    depth, size = call.x.shape[1], call.values[0].shape[-1]
    patterns = [
        Pattern._from_tensors(call.indices[4 * n : 4 * n + 4], (height, depth), size)
        for n, height in enumerate(call.heights)
    ]
    return _planned(call.values, patterns, call.x, call.bias, call.backend)


_stacked = Operator(
    "stacked_matmul(Tensor[] values, Tensor[] patterns, SymInt[] heights, Tensor x, Tensor? bias, str? backend) "
    "-> Tensor",
    _Stacked,
    _run,
    lambda call: call.x.new_empty((call.x.shape[0], sum(call.heights))),
)
