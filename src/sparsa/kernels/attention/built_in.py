"""The soft cap, ALiBi and the dense bias, as a score function that comes before the user's. Back ends see only that."""

import functools
from typing import Any

import torch

from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.scores.mods.program import Program, ScoreFunction, chained
from sparsa.scores.mods.tracer import USUAL_LENGTH, ScoreTrace


@functools.cache
def _traced(dtype: torch.dtype, is_long: bool, terms: tuple[str, ...], bias: Any) -> tuple[Program, Any, list[str]]:
    """The program, its numbers and its tables. Those that come from the call are given by name."""
    trace = ScoreTrace((1, 1, 1, USUAL_LENGTH + is_long), dtype, torch.device("meta"))
    cap, shift, addend = trace.unknown("softcap", dtype), trace.unknown("shift", torch.int64), trace.addend
    shapes = {"alibi_slopes": ((1, 1), dtype), "bias": (trace.counts, bias[0] if bias else dtype)}
    tables = {name: torch.empty(shape, dtype=kind, device="meta") for name, (shape, kind) in shapes.items()}

    def built_in(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if "softcap" in terms:
            score = cap * torch.tanh(score / cap)
        if "addend" in terms:
            score = score + addend
        if "alibi_slopes" in terms:
            score = score - tables["alibi_slopes"][b, h] * (i + shift - j).abs()
        if bias:  # A lookup clamps `b` and `h`, so they broadcast.
            score = score + tables["bias"][b, h, i if bias[1] else 0, j if bias[2] else 0]
        return score

    program, numbers, used, _ = trace.run(built_in)
    return program, numbers, [name for x in used for name, table in tables.items() if table is x]


def as_function(problem: Problem, grads: Gradients | None = None, keep_bias: bool = False) -> tuple[Problem, Any]:
    """The same problem and gradients, in which a function stands for the terms, and reads what else is looked up."""
    scoring, q_len, kv_len = problem.scoring, problem.q.shape[2], problem.k.shape[2]
    dense = None if keep_bias or scoring.bias is None or scoring.bias.pattern else scoring.bias.values
    if problem.cache is not None:  # Queries come with their positions.
        q_len = kv_len = problem.lengths[1]
    terms = [name for name in ("softcap", "alibi_slopes") if getattr(scoring, name) is not None]
    if not terms and dense is None and scoring.function is None:
        return problem, grads
    if dense is not None:
        scoring = scoring._replace(bias=None)
    terms += ["addend"] * (scoring.bias is not None or scoring.relative is not None)
    dtype, is_long = wide_dtype(problem.q.dtype), "alibi_slopes" in terms and bool((q_len | kv_len) >= USUAL_LENGTH)
    bias = None if dense is None else (dense.dtype, bool(dense.shape[2] > 1), bool(dense.shape[3] > 1))
    program, numbers, names = _traced(dtype, is_long, tuple(terms), bias)
    cap = None if scoring.softcap is None else scoring.softcap * 1.0
    given: dict[Any, Any] = {
        "shift": kv_len - q_len,
        "softcap": cap,
        "alibi_slopes": scoring.alibi_slopes,
        "bias": dense,
    }
    function = ScoreFunction(program, tuple(given.get(x, x) for x in numbers), tuple(given[name] for name in names))
    user = scoring.function
    scoring = scoring._replace(softcap=None, alibi_slopes=None, function=chained(function, user) if user else function)
    if grads is not None:
        captured = *(getattr(grads, name) for name in names), *(grads.captured or ())
        captured = (*captured, *[None] * len(scoring.function.tables))[: len(scoring.function.tables)]  # type: ignore[union-attr]
        grads = grads._replace(
            bias=grads.bias if dense is None else None,
            alibi_slopes=None,
            captured=captured if any(x is not None for x in captured) else None,
        )
    return problem._replace(scoring=scoring), grads
