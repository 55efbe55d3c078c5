"""Attention in plain PyTorch, a strip of queries at a time, over the keys that the strip may see."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention.dropout import kept
from sparsa.kernels.attention.problem import INVALID_COORDINATE, Bias, Gradients, Problem, RelativeTerms
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import without_autocast

STRIP_HEIGHT = 128
BLOCK_SIZE = 32

Index = tuple[Tensor, ...]


class Strip(NamedTuple):
    """Some queries of the batch items and heads that share a leading entry of the mask."""

    queries: tuple[slice, slice, slice]
    key_heads: tuple[slice, slice]
    keys: Tensor
    grid: Index  # the batch, head, query and key indices, shaped to broadcast together
    allowed: Tensor  # (queries, keys)


def obstacle(problem: Problem) -> str | None:
    """The reference serves every call."""
    return None


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """Write the output and the log-sum-exp of every row."""
    scoring = problem.scoring
    out.zero_()
    lse.fill_(-math.inf)
    if scoring.sinks is not None:
        lse.copy_(scoring.sinks[:, None])
    with without_autocast(out.device):
        for strip in _strips(problem):
            q, k, v = _operands(problem, strip, lse.dtype)
            scores = _capped_products(problem, q, k) + _addends(problem, strip)
            if scoring.activation == "softmax":
                of_keys = scores.masked_fill(~strip.allowed, -math.inf).logsumexp(-1)
                lse[strip.queries] = torch.logaddexp(lse[strip.queries], of_keys)
            weights = _weights(problem, strip, scores, lse) * _weight_factors(problem, strip, lse.dtype)
            out[strip.queries] = weights @ v


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, grads: Gradients
) -> None:
    """Write the gradients, recomputing each strip's scores."""
    scoring = problem.scoring
    grads.q.zero_()
    key_sums, value_sums = lse.new_zeros(problem.k.shape), lse.new_zeros(problem.v.shape)
    with without_autocast(out.device):
        for strip in _strips(problem):
            q, k, v = _operands(problem, strip, lse.dtype)
            products = _capped_products(problem, q, k)
            scores = products + _addends(problem, strip)
            weights, factors = _weights(problem, strip, scores, lse), _weight_factors(problem, strip, lse.dtype)
            incoming = grad_out[strip.queries].to(lse.dtype)
            grad_weights = incoming @ v.mT * factors
            if scoring.activation == "softmax":
                grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
                if grad_lse is not None:
                    grad_weights += grad_lse[strip.queries][..., None]
            grad_scores = torch.where(strip.allowed, grad_weights * _slope(scoring.activation, scores, weights), 0)
            _add_addend_gradients(problem, strip, grad_scores, grads)
            if scoring.softcap is not None:
                grad_scores = torch.where(strip.allowed, grad_scores * (1 - (products / scoring.softcap) ** 2), 0)
            grads.q[strip.queries] = grad_scores @ k * scoring.scale
            _add_to_keys(key_sums, strip, grad_scores.mT @ q * scoring.scale)
            _add_to_keys(value_sums, strip, (weights * factors).mT @ incoming)
    grads.k.copy_(key_sums)
    grads.v.copy_(value_sums)


def _strips(problem: Problem) -> Iterator[Strip]:
    batch, heads, q_len, _ = problem.q.shape
    kv_len, device = problem.k.shape[2], problem.q.device
    group = heads // problem.k.shape[1]
    pattern = problem.support.pattern(problem.support.block_size or BLOCK_SIZE).to(device)
    size = pattern.block_size
    block_rows = -(-q_len // size)
    offsets = pattern.row_offsets.tolist()
    items, head_count = batch // problem.mask_lead[0], heads // problem.mask_lead[1]
    for lead in range(math.prod(problem.mask_lead)):
        item, head = lead // problem.mask_lead[1] * items, lead % problem.mask_lead[1] * head_count
        for row in range(0, q_len, STRIP_HEIGHT):
            stop = min(row + STRIP_HEIGHT, q_len)
            first, last = offsets[lead * block_rows + row // size], offsets[lead * block_rows - (-stop // size)]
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


def _stored_blocks(pattern: Pattern, lead: Tensor | int, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """The number of the stored block under each position (any valid one if there is none), and whether there is one."""
    (rows, columns), stored = pattern._grid, pattern._cached("keys", pattern._keys)
    wanted = (lead * rows + i // pattern.block_size) * columns + j // pattern.block_size
    blocks = torch.searchsorted(stored, wanted).clamp_(max=pattern.nnz - 1)
    return blocks, stored[blocks] == wanted


def _allowed(pattern: Pattern, lead: int, i: Tensor, j: Tensor) -> Tensor:
    blocks, stored = _stored_blocks(pattern, lead, i, j)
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


def _capped_products(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    products, cap = q @ k.mT * problem.scoring.scale, problem.scoring.softcap
    return products if cap is None else cap * torch.tanh(products / cap)


def _relative_entries(relative: RelativeTerms, grid: Index) -> Iterator[tuple[Index, Tensor]]:
    """Per term: where each score reads the projected queries, and whether it does."""
    b, h, i, j = grid
    for term, (lo, hi, start) in enumerate(relative.ranges.tolist()):
        of_query, of_key = relative.q_coords[b, term, i].long(), relative.k_coords[b, term, j].long()
        valid = (of_query != INVALID_COORDINATE) & (of_key != INVALID_COORDINATE)
        yield (b, h, i - relative.first_query, (of_query - of_key).clamp(lo, hi) - lo + start), valid


def _bias_entries(bias: Bias, grid: Index) -> tuple[Index, Tensor]:
    """Where each score reads the bias's values, and whether it does. A remainder by 1 is a broadcast."""
    b, h, i, j = grid
    items, heads, *_, rows, columns = bias.values.shape
    if bias.pattern is None:
        return (b % items, h % heads, i % rows, j % columns), j >= 0
    blocks, stored = _stored_blocks(bias.pattern, b % bias.lead[0] * bias.lead[1] + h % bias.lead[1], i, j)
    return (b % items, h % heads, blocks, i % rows, j % columns), stored


def _distances(problem: Problem, strip: Strip) -> Tensor:
    return (strip.grid[2] + problem.k.shape[2] - problem.q.shape[2] - strip.keys).abs()


def _addends(problem: Problem, strip: Strip) -> Tensor | float:
    scoring = problem.scoring
    total: Tensor | float = 0.0
    if scoring.relative is not None:
        for index, valid in _relative_entries(scoring.relative, strip.grid):
            total = total + torch.where(valid, scoring.relative.projected[index], 0)
    if scoring.alibi_slopes is not None:
        total = total - scoring.alibi_slopes[strip.grid[:2]] * _distances(problem, strip)
    if scoring.bias is not None:
        index, stored = _bias_entries(scoring.bias, strip.grid)
        dtype = torch.promote_types(problem.q.dtype, torch.float32)
        total = total + torch.where(stored, scoring.bias.values[index], 0).to(dtype)
    return total


def _add_addend_gradients(problem: Problem, strip: Strip, grad_scores: Tensor, grads: Gradients) -> None:
    scoring = problem.scoring
    if scoring.relative is not None and grads.projected is not None:
        for index, valid in _relative_entries(scoring.relative, strip.grid):
            grads.projected.index_put_(index, torch.where(valid, grad_scores, 0), accumulate=True)
    if grads.alibi_slopes is not None:
        grads.alibi_slopes[strip.queries[:2]] -= (grad_scores * _distances(problem, strip)).sum((2, 3))
    if scoring.bias is not None and grads.bias is not None:
        index, stored = _bias_entries(scoring.bias, strip.grid)
        grads.bias.index_put_(index, torch.where(stored, grad_scores, 0), accumulate=True)


def _weights(problem: Problem, strip: Strip, scores: Tensor, lse: Tensor) -> Tensor:
    activation = problem.scoring.activation
    if activation == "softmax":
        of_rows = lse[strip.queries][..., None]
        scores = torch.exp(scores - of_rows.masked_fill(of_rows == -math.inf, 0))
    elif activation == "silu":
        scores = torch.nn.functional.silu(scores)
    elif activation == "relu":
        scores = scores.relu()
    return torch.where(strip.allowed, scores, 0)


def _slope(activation: str, scores: Tensor, weights: Tensor) -> Tensor | float:
    """The derivative of a weight by its own score; softmax's normalisation is the caller's."""
    if activation == "silu":
        gate = scores.sigmoid()
        return gate * (1 + scores * (1 - gate))
    if activation == "relu":
        return scores > 0
    return weights if activation == "softmax" else 1.0


def _weight_factors(problem: Problem, strip: Strip, dtype: torch.dtype) -> Tensor | float:
    """Dropout and the output's scale."""
    scoring = problem.scoring
    if scoring.seed is None:
        return scoring.out_scale
    b, h, i, j = strip.grid
    survivors = kept(scoring.seed, b * problem.q.shape[1] + h, i, j, scoring.dropout_p)
    return survivors.to(dtype) * (scoring.out_scale / (1 - scoring.dropout_p))
