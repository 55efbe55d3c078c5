"""Attention in plain PyTorch, a strip of queries at a time, over the keys that the strip may see."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention import weighting
from sparsa.kernels.attention.problem import Gradients, Problem, Results
from sparsa.kernels.attention.routes.tiled import write_empty_rows
from sparsa.kernels.attention.weighting import Index, stored_blocks
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.autocast import without_autocast
from sparsa.support.banded import banded

STRIP_HEIGHT = 128
BLOCK_SIZE = 32


class Strip(NamedTuple):
    """Some queries of the batch items and heads that share a leading entry of the mask."""

    queries: tuple[slice, slice, slice]
    key_heads: tuple[slice, slice]
    keys: Tensor
    grid: Index  # the batch, head, query and key indices, shaped to broadcast together
    allowed: Tensor  # (queries, keys)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """Write the output and the log-sum-exp of every row."""
    write_empty_rows(out, lse, problem.scoring.sinks)
    with without_autocast(out.device):
        for strip in _strips(problem):
            _attend(problem, strip, out, lse)


def _attend(problem: Problem, strip: Strip, out: Tensor, lse: Tensor) -> None:
    q, k, v = _operands(problem, strip, lse.dtype)
    scores = weighting.scores_of(problem, strip.grid, q @ k.mT)
    if problem.scoring.activation == "softmax":
        of_rows, remainders = (plane[strip.queries] for plane in lse)
        with_sinks = torch.cat([scores.masked_fill(~strip.allowed, -math.inf), of_rows[..., None]], -1)
        of_rows.copy_(with_sinks.logsumexp(-1))
        remainders.copy_((with_sinks - of_rows[..., None]).logsumexp(-1).masked_fill_(of_rows == -math.inf, 0))
    out[strip.queries] = (_weights(problem, strip, scores, lse) * weighting.factors(problem, strip.grid, lse.dtype)) @ v


def filled(cache: Tensor, items: slice, length: int, pages: Tensor | None) -> Tensor:
    """The first `length` keys or values of some items, in one piece."""
    if pages is None:
        return cache[items, :, :length]
    pages = pages[items, : ceil_div(length, max(1, cache.shape[2]))].clamp(0, len(cache) - 1)
    copies = cache.detach()[:, :, :length].transpose(0, 1).index_select(1, pages.flatten())
    return copies.unflatten(1, pages.shape).flatten(2, 3).transpose(0, 1)[:, :, :length]


def cached_forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    assert problem.cache is not None
    (lengths, pages, is_whole), (batch, heads, q_len, _), device = problem.cache, out.shape, out.device
    (lo, hi, predicate), (mask_items, mask_heads) = banded(problem.support, device), problem.mask_lead
    h = torch.arange(heads, device=device).view(-1, 1, 1)
    write_empty_rows(out, lse, problem.scoring.sinks)
    for b, length in enumerate(min(max(n, 0), problem.lengths[1]) for n in lengths.tolist()):
        item, j = slice(b, b + 1), torch.arange(length, device=device)
        k, v = (filled(x, item, length, pages).expand(batch, -1, -1, -1) for x in (problem.k, problem.v))
        for row in range(max(0, q_len - length), q_len, STRIP_HEIGHT):
            queries = torch.arange(row, min(row + STRIP_HEIGHT, q_len), device=device)[:, None]
            positions = queries + (length - q_len)
            i = positions if is_whole else queries
            allowed = (lo <= j - i) & (j - i <= hi)
            if predicate is not None:
                allowed = allowed & predicate.keeps(b % mask_items * mask_heads + h // (heads // mask_heads), i, j)
            grid, rows = (h.new_full((1, 1, 1, 1), b), h, positions, j), slice(row, row + STRIP_HEIGHT)
            strip = Strip((item, slice(None), rows), (item, slice(None)), j, grid, allowed)
            with without_autocast(device):
                _attend(problem._replace(k=k, v=v), strip, out, lse)


def backward(problem: Problem, results: Results, grads: Gradients) -> None:
    """Write the gradients, recomputing each strip's scores."""
    scoring, (out, lse, grad_out, grad_lse) = problem.scoring, results
    grads.q.zero_()
    key_sums, value_sums = lse.new_zeros(problem.k.shape), lse.new_zeros(problem.v.shape)
    with without_autocast(out.device):
        for strip in _strips(problem):
            q, k, v = _operands(problem, strip, lse.dtype)
            products = q @ k.mT
            scores = weighting.scores_of(problem, strip.grid, products)
            weights, factors = _weights(problem, strip, scores, lse), weighting.factors(problem, strip.grid, lse.dtype)
            incoming = grad_out[strip.queries].to(lse.dtype)
            grad_weights = incoming @ v.mT * factors
            if scoring.activation == "softmax":
                grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
                if grad_lse is not None:
                    grad_weights += grad_lse[strip.queries][..., None]
            grad_scores = torch.where(strip.allowed, grad_weights * weighting.derivative(scoring, scores, weights), 0)
            grad_products = weighting.gradient_of_products(problem, strip.grid, products, grad_scores, grads)
            grads.q[strip.queries] = grad_products @ k
            _add_to_keys(key_sums, strip, grad_products.mT @ q)
            _add_to_keys(value_sums, strip, (weights * factors).mT @ incoming)
    grads.k.copy_(key_sums)
    grads.v.copy_(value_sums)


def _strips(problem: Problem) -> Iterator[Strip]:
    batch, heads, q_len, _ = problem.q.shape
    kv_len, device = problem.k.shape[2], problem.q.device
    group = heads // problem.k.shape[1]
    support = problem.support
    pattern = support.pattern(support.block_size or BLOCK_SIZE).to(device)
    size = pattern.block_size
    block_rows = ceil_div(q_len, size)
    offsets = pattern.row_offsets.tolist()
    items, head_count = batch // problem.mask_lead[0], heads // problem.mask_lead[1]
    for lead in range(math.prod(problem.mask_lead)):
        item, head = lead // problem.mask_lead[1] * items, lead % problem.mask_lead[1] * head_count
        for row in range(0, q_len, STRIP_HEIGHT):
            stop = min(row + STRIP_HEIGHT, q_len)
            first, last = offsets[lead * block_rows + row // size], offsets[lead * block_rows + ceil_div(stop, size)]
            if first == last:
                continue
            columns = pattern.column_indices[first:last].unique().long()
            keys = (columns[:, None] * size + torch.arange(size, device=device)).flatten()
            keys = keys[keys < kv_len]
            queries = (slice(item, item + items), slice(head, head + head_count), slice(row, stop))
            b, h, i = (torch.arange(part.start, part.stop, device=device) for part in queries)
            grid = (b.view(-1, 1, 1, 1), h.view(-1, 1, 1), i.view(-1, 1), keys)
            key_heads = (queries[0], slice(head // group, (head + head_count - 1) // group + 1))
            yield Strip(queries, key_heads, keys, grid, _allowed(pattern, lead, grid[2], keys))


def _allowed(pattern: Pattern, lead: int, i: Tensor, j: Tensor) -> Tensor:
    blocks, stored = stored_blocks(pattern, lead, i, j)
    if not pattern._bitmap_ids.numel():
        return stored
    bitmap, column = pattern._bitmap_ids[blocks], j % pattern.block_size
    words = pattern._bitmaps[bitmap.clamp(min=0), i % pattern.block_size, column // 32]
    return stored & ((bitmap < 0) | ((words >> column % 32) & 1).bool())


def _operands(problem: Problem, strip: Strip, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    q = problem.q[strip.queries].to(dtype)
    k, v = (x[strip.key_heads].index_select(2, strip.keys).to(dtype) for x in (problem.k, problem.v))
    group = q.shape[1] // k.shape[1]
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def _add_to_keys(sums: Tensor, strip: Strip, per_query_head: Tensor) -> None:
    sums = sums[strip.key_heads]
    sums.index_add_(2, strip.keys, per_query_head.unflatten(1, (sums.shape[1], -1)).sum(2))


def _weights(problem: Problem, strip: Strip, scores: Tensor, lse: Tensor) -> Tensor:
    weights = weighting.weights(problem.scoring, scores, lse[0][strip.queries], lambda of_rows: of_rows[..., None])
    if problem.scoring.activation == "softmax":
        weights /= lse[1][strip.queries].exp()[..., None]
    return torch.where(strip.allowed, weights, 0)
