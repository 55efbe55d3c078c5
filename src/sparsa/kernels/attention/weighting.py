"""From products to weights in plain PyTorch, at any positions: `grid` holds batch, head, query and key indices."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsa.kernels.attention.dropout import kept
from sparsa.kernels.attention.problem import INVALID_COORDINATE, Bias, Gradients, Problem, RelativeTerms, Scoring
from sparsa.pattern import Pattern
from sparsa.scores.mods import evaluation

Index = tuple[Tensor, ...]


def stored_blocks(pattern: Pattern, lead: Tensor | int, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """The number of the stored block under each position (any valid one if there is none), and whether there is one."""
    (rows, columns), stored = pattern._grid, pattern._cached("keys", pattern._keys)
    wanted = (lead * rows + i // pattern.block_size) * columns + j // pattern.block_size
    blocks = torch.searchsorted(stored, wanted).clamp_(max=pattern.nnz - 1)
    return blocks, stored[blocks] == wanted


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
    blocks, stored = stored_blocks(bias.pattern, b % bias.lead[0] * bias.lead[1] + h % bias.lead[1], i, j)
    return (b % items, h % heads, blocks, i % rows, j % columns), stored


def _addend(problem: Problem, grid: Index) -> Tensor | None:
    """The sum of the relative terms and the bias."""
    scoring, terms = problem.scoring, []
    if scoring.relative is not None:
        for index, valid in _relative_entries(scoring.relative, grid):
            terms.append(torch.where(valid, scoring.relative.projected[index], 0))
    if scoring.bias is not None:
        index, stored = _bias_entries(scoring.bias, grid)
        dtype = torch.promote_types(problem.q.dtype, torch.float32)
        terms.append(torch.where(stored, scoring.bias.values[index], 0).to(dtype))
    return sum(terms[1:], terms[0]) if terms else None


def scores_of(problem: Problem, grid: Index, products: Tensor) -> Tensor:
    """From the products of queries and keys."""
    scoring, scores, addend = problem.scoring, products * problem.scoring.scale, _addend(problem, grid)
    if scoring.function is not None:
        return evaluation.modified(scoring.function, grid, scores, addend)
    return scores if addend is None else scores + addend


def gradient_of_products(
    problem: Problem, grid: Index, products: Tensor, grad_scores: Tensor, grads: Gradients
) -> Tensor:
    """The reverse of `scores_of`. It adds to the gradients of all that is looked up."""
    scoring, grad_addend = problem.scoring, grad_scores
    if scoring.function is not None:
        given = products * scoring.scale, _addend(problem, grid), grad_scores, grads.captured or ()
        grad_scores, grad_addend = evaluation.propagated(scoring.function, grid, *given)
    if scoring.relative is not None and grads.projected is not None:
        for index, valid in _relative_entries(scoring.relative, grid):
            grads.projected.index_put_(index, torch.where(valid, grad_addend, 0), accumulate=True)
    if scoring.bias is not None and grads.bias is not None:
        index, stored = _bias_entries(scoring.bias, grid)
        grads.bias.index_put_(index, torch.where(stored, grad_addend, 0), accumulate=True)
    return grad_scores * scoring.scale


def weights(scoring: Scoring, scores: Tensor, lse: Tensor, spread: Callable[[Tensor], Tensor]) -> Tensor:
    """The activation of the scores, which still lacks the remainder of `lse`. `spread` gives each its row's number."""
    if scoring.activation == "softmax":
        return (scores - spread(lse.masked_fill(lse == -math.inf, 0))).exp_()
    if scoring.activation == "silu":
        return torch.nn.functional.silu(scores)
    return scores.relu() if scoring.activation == "relu" else scores


def derivative(scoring: Scoring, scores: Tensor, weights: Tensor) -> Tensor | float:
    """The derivative of a weight by its own score; softmax's normalisation is the caller's."""
    if scoring.activation == "silu":
        gate = scores.sigmoid()
        return gate * (1 + scores * (1 - gate))
    if scoring.activation == "relu":
        return scores > 0
    return weights if scoring.activation == "softmax" else 1.0


def factors(problem: Problem, grid: Index, dtype: torch.dtype) -> Tensor | float:
    """What multiplies each weight: dropout and the output's scale."""
    scoring = problem.scoring
    if scoring.seed is None:
        return scoring.out_scale
    b, h, i, j = grid
    survivors = kept(scoring.seed, b * problem.q.shape[1] + h, i, j, scoring.dropout_p)
    return survivors.to(dtype) * (scoring.out_scale / (1 - scoring.dropout_p))
