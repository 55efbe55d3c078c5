"""Attention over a cache: keys up to each item's own length, in one piece or in pages.

Items of one length share a call on just their filled keys, so no kernel ever reads an unused slot.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.checks import check_beside, check_dense, per_head
from sparsa.functional.attention.masks import AnyMask
from sparsa.functional.attention.score_mod import ScoreMod, check_callable
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.support.support import Support
from sparsa.tensor.tracing import untraced


def _check_integers(name: str, x: Tensor, q: Tensor, form: str, dimensions: int) -> None:
    check_dense(name, x)
    check_beside(name, x, q)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
    if x.dim() != dimensions or len(x) != len(q):
        raise ValueError(f"{name} must be {form}, with a batch of {len(q)}, got shape {tuple(x.shape)}")


def _checked_capacity(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, table: Tensor | None) -> int:
    for name, x in ("q", q), ("k", k), ("v", v):
        check_dense(name, x)
    if not q.dim() == k.dim() == v.dim() == 4 or k.shape[:3] != v.shape[:3] or (table is None and len(k) != len(q)):
        raise ValueError(
            "q must be (B, H, Lq, D), and k and v both (B, Hk, capacity, D), or with a page table both "
            f"(pages, Hk, page size, D), got shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if lengths is None:
        raise ValueError("page_table needs kv_lengths")
    _check_integers("kv_lengths", lengths, q, "(B,)", 1)
    if table is None:
        return k.shape[2]
    _check_integers("page_table", table, q, "(B, pages)", 2)
    if len(k) == 0 and table.numel():
        raise ValueError(f"page_table has shape {tuple(table.shape)}, but the cache has no pages")
    return table.shape[1] * k.shape[2]


def _check_form(name: str, x: Tensor, q: Tensor, capacity: int) -> None:
    batch, _, rows, columns = (1, 1, 1, 1, *x.shape)[-4:]
    is_whole = rows == columns == capacity
    if (
        x.dim() > 4
        or batch not in (1, len(q))
        or not (is_whole or (rows in (1, q.shape[2]) and columns in (1, capacity)))
    ):
        raise ValueError(
            f"with kv_lengths, {name} must be (..., {capacity}, {capacity}) or (..., {q.shape[2]}, {capacity}), "
            f"for a batch of {len(q)}, got shape {tuple(x.shape)}"
        )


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


def _filled(cache: Tensor, items: slice, length: int, table: Tensor | None) -> Tensor:
    if table is None:
        return cache[items, :, :length]
    pages = table[items, : ceil_div(length, max(1, cache.shape[2]))].clamp(0, len(cache) - 1)
    copies = cache.detach()[:, :, :length].transpose(0, 1).index_select(1, pages.flatten())
    return copies.unflatten(1, pages.shape).flatten(2, 3).transpose(0, 1)[:, :, :length]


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
def cached_attention(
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
    capacity, q_len = _checked_capacity(q, k, v, lengths, table), q.shape[2]
    if options["relative"]:
        raise NotImplementedError("relative terms do not take kv_lengths; use score_mod")
    if score_mod is not None:
        check_callable(score_mod)
    if isinstance(mask, Pattern):
        mask = Mask._of(Support.of(mask), mask.device)
    for name, x in ("the mask", mask), ("bias", bias):
        if isinstance(x, Tensor):
            _check_form(name, x, q, capacity)
    slopes = None if alibi_slopes is None else per_head("alibi_slopes", alibi_slopes, q, tuple(q.shape[:2]))

    def attend_to(items: slice, queries: slice, length: int) -> tuple[Tensor, ...]:
        terms = {}
        if length:
            terms = {name: _part(x, items, queries, length, capacity) for name, x in (("mask", mask), ("bias", bias))}
            terms["alibi_slopes"] = None if slopes is None else slopes[items]
            terms["score_mod"] = score_mod and _moved(score_mod, items.start, length - q_len + queries.start)
        keys, values = (_filled(x, items, length, table) for x in (k, v))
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
