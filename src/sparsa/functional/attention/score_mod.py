"""A user's `score_mod` as the operator's arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.checks import Sizes
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.scores.mods.program import ScoreFunction
from sparsa.scores.mods.tracer import ScoreTrace
from sparsa.scores.recording import played, recorded

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def check_callable(score_mod: ScoreMod) -> None:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be callable, got {type(score_mod).__name__}")


def passable(score_mod: ScoreMod, q: Tensor) -> Any:
    """The function, or under Dynamo its record, which a graph can hold."""
    check_callable(score_mod)
    return recorded(score_mod, q.device, wide_dtype(q.dtype)) if torch.compiler.is_dynamo_compiling() else score_mod


def traced_function(score_mod: Any, q: Tensor, sizes: Sizes, offsets: list[Tensor] | None = None) -> ScoreFunction:
    """In a jagged batch with these `offsets`, `b` is the sequence, and `i` and `j` count from its start."""
    if not callable(score_mod):
        score_mod = functools.partial(played, *score_mod)
    trace = ScoreTrace(sizes, wide_dtype(q.dtype), q.device)
    if offsets is None:
        return trace.run(score_mod)
    (b, i), (_, j) = _within_sequences(offsets[0], sizes[2]), _within_sequences(offsets[1], sizes[3])
    return trace.run(score_mod, trace.position(b, 2), trace.indices[1], trace.position(i, 2), trace.position(j, 3))


def _within_sequences(offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
    tokens = torch.arange(length, dtype=offsets.dtype, device=offsets.device)
    sequences = torch.searchsorted(offsets, tokens, right=True) - 1
    return sequences.int(), (tokens - offsets[sequences]).int()
