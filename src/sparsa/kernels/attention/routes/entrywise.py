"""A very sparse mask of single entries (a graph, top-k keys), at a cost in proportion to its entries.

Tiles would be nearly empty, so the scores are computed entry by entry, by the sampled product, the row reductions and
sparse @ dense. They are held in float32, one number for each entry and head, and never saved.
"""

import math

import torch
from torch import Tensor

from sparsa.kernels.attention import weighting
from sparsa.kernels.attention.built_in import as_function
from sparsa.kernels.attention.problem import Gradients, Problem, Results, may_renumber, needs_remainder
from sparsa.kernels.lines.op import reduce_lines, spread_lines
from sparsa.kernels.matmul.op import sampled_product, sparse_matmul
from sparsa.runtime.plan import step
from sparsa.runtime.tables import derived
from sparsa.support import covering
from sparsa.support.support import Support

_TILE = 64
# Fewer tiles than this, over all heads, cost less than the launches here.
FEWEST_TILES = 1024


def _entries_worth_a_tile(q: Tensor) -> int:
    return 32 if q.is_cuda and q.element_size() == 2 else 256


def applies(problem: Problem) -> bool:
    """Whether the mask is stored entry by entry, and those lie too thinly for tiles."""
    explicit = problem.support.explicit if isinstance(problem.support, Support) else None
    if explicit is None or explicit.block_size != 1:
        return False
    tiles, repeats = _tiles_around(problem.support), math.prod(problem.q.shape[:2]) // math.prod(explicit.shape[:-2])
    return tiles * repeats >= FEWEST_TILES and explicit.nnz < tiles * _entries_worth_a_tile(problem.q)


@derived
def _tiles_around(support: Support) -> int:
    assert support.explicit is not None
    return Support.of(support.explicit).tile_count(_TILE, _TILE)


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    step(_forward, as_function(problem, keep_bias=True)[0], forced, out, lse)


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    problem, grads = as_function(problem, grads, keep_bias=True)
    step(_backward, problem, forced, results, grads)


class _Entries:
    """The kernels, on dense operands `(copies, leads, L, D)` and values `(copies, nnz)`.

    A lead is a leading entry of the mask, and its copies are the batch items and heads that share it.
    """

    def __init__(self, problem: Problem, backend: str | None, dtype: torch.dtype) -> None:
        support, device = problem.support, problem.q.device
        self.pattern = support._cached(("entries", device), lambda: covering.stacked(support.pattern(1).to(device)))
        self.backend, self.dtype, (batch, self.heads) = backend, dtype, problem.q.shape[:2]
        items, heads = problem.mask_lead
        self.split = batch // items, items, heads, self.heads // heads

    def arranged(self, x: Tensor) -> Tensor:
        """`(B, H or Hk, ...)` as `(copies, leads, ...)`, in the accumulator's type."""
        x = x.to(self.dtype) if x.is_floating_point() else x
        if x.shape[1] != self.heads:
            x = x.repeat_interleave(self.heads // x.shape[1], 1)
        return x.reshape(*self.split, *x.shape[2:]).movedim(3, 1).flatten(2, 3).flatten(0, 1)

    def restore(self, x: Tensor, target: Tensor) -> None:
        """The reverse of `arranged`, summing over the heads that share a key head."""
        copies, items, heads, group = self.split
        x = x.view(copies, group, items, heads, *x.shape[2:]).movedim(1, 3)
        if target.shape[1] == self.heads:
            target.view(x.shape).copy_(x)
        else:
            target.copy_(x.reshape(*target.shape[:2], -1, *target.shape[2:]).sum(2))

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        return sampled_product(left, right.mT, self.pattern, self.backend).flatten(1)

    def times(self, values: Tensor, dense: Tensor, transpose: bool = False) -> Tensor:
        return sparse_matmul(values[..., None, None], self.pattern, dense, transpose, self.backend)

    def of_rows(self, values: Tensor, kind: str) -> Tensor:
        return reduce_lines(values[..., None, None], self.pattern, kind, False, self.backend)

    def spread(self, of_rows: Tensor) -> Tensor:
        return spread_lines(of_rows, self.pattern, False, self.backend).flatten(1)

    def grid(self, problem: Problem) -> weighting.Index:
        """Each value's position, if anything depends on it."""
        scoring = problem.scoring
        if scoring.bias is None and scoring.seed is None and may_renumber(scoring):
            return ()
        lead, i, j = self.pattern._coordinates()
        streams = torch.arange(math.prod(self.split), device=lead.device).view(-1, self.heads)
        streams = self.arranged(streams)[:, lead]
        return streams // self.heads, streams % self.heads, i, j


def _times(values: Tensor, factors: Tensor | float) -> Tensor:
    return values if isinstance(factors, float) and factors == 1 else values * factors


def _is_renormalised(problem: Problem) -> bool:
    return problem.scoring.activation == "softmax" and needs_remainder(problem)


def _forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    entries, scoring = _Entries(problem, forced, lse.dtype), problem.scoring
    q, k, v = map(entries.arranged, problem[:3])
    grid = entries.grid(problem)
    scores = weighting.scores_of(problem, grid, entries.products(q, k))
    of_rows = entries.of_rows(scores, "logsumexp")
    if scoring.sinks is not None:
        sinks = entries.arranged(scoring.sinks.expand(out.shape[:2])[..., None])
        of_rows = torch.logaddexp(of_rows, sinks)
    weights = weighting.weights(scoring, scores, of_rows, entries.spread)
    result = entries.times(_times(weights, weighting.factors(problem, grid, lse.dtype)), v)
    if not _is_renormalised(problem):
        lse[1] = 0
    else:  # The weights add up to 1 but for the remainder.
        sums = entries.of_rows(weights, "sum") + (0 if scoring.sinks is None else (sinks - of_rows).exp())
        result /= sums.masked_fill_(of_rows == -math.inf, 1)[..., None]
        entries.restore(sums.log_(), lse[1])
    entries.restore(of_rows, lse[0])
    entries.restore(result, out)


def _backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    _, (lse, remainders), grad_out, grad_lse = results
    entries, scoring = _Entries(problem, forced, lse.dtype), problem.scoring
    q, k, v, incoming = map(entries.arranged, (*problem[:3], grad_out))
    shares: Tensor | float = 1.0
    if _is_renormalised(problem):  # Dividing what meets a row's weights is cheaper than dividing those.
        shares = entries.arranged(remainders).neg().exp_()
        incoming = incoming * shares[..., None]
    grid = entries.grid(problem)
    products = entries.products(q, k)
    scores, factors = weighting.scores_of(problem, grid, products), weighting.factors(problem, grid, lse.dtype)
    weights = weighting.weights(scoring, scores, entries.arranged(lse), entries.spread)
    entries.restore(entries.times(_times(weights, factors), incoming, transpose=True), grads.v)

    grad_scores = _times(entries.products(incoming, v), factors)
    if scoring.activation == "softmax":
        through_totals = entries.of_rows(weights * grad_scores, "sum")
        if grad_lse is not None:
            through_totals -= entries.arranged(grad_lse)
        grad_scores -= entries.spread(_times(through_totals, shares))
    grad_scores *= weighting.derivative(scoring, scores, weights)
    grad_scores = weighting.gradient_of_products(problem, grid, products, grad_scores, grads)
    entries.restore(entries.times(grad_scores, k), grads.q)
    entries.restore(entries.times(grad_scores, q, transpose=True), grads.k)
