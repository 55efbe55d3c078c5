"""Attention over a cache where its own kernels do not serve: with gradients, dropout or another activation.

The host reads the lengths. Items of one length share a usual call on just their filled keys.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.cache import check_types
from sparsa.functional.attention.checks import cached_sizes, is_whole_mask, per_head
from sparsa.functional.attention.masks import AnyMask
from sparsa.functional.attention.score_mod import ScoreMod, check_callable
from sparsa.kernels.attention.reference import filled
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.support.support import Support
from sparsa.tensor.tracing import untraced


def _part(x: Any, items: slice, queries: slice, length: int, capacity: int) -> Any:
    """What a mask or a bias has for these items, which are the last `queries` before `length`."""
    if not isinstance(x, Tensor):
        return x
    x = x[(None,) * (2 - x.dim())] if x.dim() < 2 else x
    if x.dim() == 4 and x.shape[0] > 1:
        x = x[items]
    if x.shape[-2] == x.shape[-1] == capacity:
        queries = slice(length - (queries.stop - queries.start), length)
    elif x.shape[-2] == 1:
        queries = slice(None)
    return x[..., queries, :length]


def _moved(score_mod: ScoreMod, item: int, position: int) -> ScoreMod:
    return lambda score, b, h, i, j: score_mod(score, b + item, h, i + position, j)


def _joined(results: list[tuple[Tensor, ...]], dim: int) -> tuple[Tensor, ...]:
    return results[0] if len(results) == 1 else tuple(torch.cat(parts, dim) for parts in zip(*results, strict=True))


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("attention with a page_table has no gradients; pass the keys in one piece")


@untraced
def attention_by_length(
    attend: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask,
    lengths: Any,
    table: Tensor | None,
    *,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    score_mod: ScoreMod | None,
    **options: Any,
) -> Any:
    """`attend` is `sparsa.attention`, and the keywords are its own."""
    check_types(q, k, v, lengths, table)
    q, k, v = autocast(q, k, v)
    *_, q_len, capacity = sizes = cached_sizes(q, k, v, lengths, table)[0]
    if options["relative"]:
        raise NotImplementedError("relative terms do not take kv_lengths; use score_mod")
    if score_mod is not None:
        check_callable(score_mod)
    if isinstance(mask, Pattern):
        mask = Mask._of(Support.of(mask), mask.device)
    for name, x in ("the mask", mask), ("bias", bias):
        if isinstance(x, Tensor):
            is_whole_mask(name, x.shape, sizes)
    slopes = None if alibi_slopes is None else per_head("alibi_slopes", alibi_slopes, q, tuple(q.shape[:2]))

    def attend_to(items: slice, queries: slice, length: int) -> tuple[Tensor, ...]:
        terms = {}
        if length:
            terms = {name: _part(x, items, queries, length, capacity) for name, x in (("mask", mask), ("bias", bias))}
            terms["alibi_slopes"] = None if slopes is None else slopes[items]
            terms["score_mod"] = score_mod and _moved(score_mod, items.start, length - q_len + queries.start)
        keys, values = (filled(x, items, length, table) for x in (k, v))
        result = attend(q[items, :, queries], keys, values, **terms, **options)
        return result if isinstance(result, tuple) else (result,)

    found, first = [], 0
    for length, run in itertools.groupby(min(max(n, 0), capacity) for n in lengths.tolist()):
        items, early = slice(first, first := first + len(list(run))), max(0, q_len - length) if length else 0
        parts = [attend_to(items, slice(0, early), 0)] if early else []  # Their positions are negative.
        found.append(_joined([*parts, attend_to(items, slice(early, q_len), length)], 2))
    results = _joined(found or [attend_to(slice(0, 0), slice(0, q_len), 0)], 0)
    if table is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (results[0], k, v)):
        results = tuple(_WithoutGradient.apply(x, k, v) for x in results)
    return results if options["return_lse"] else results[0]
