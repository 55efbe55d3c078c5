"""A dilated band, run as dense windows.

With step `s`, the queries `r, r + s, ...` see only the keys of one residue, and among those an ordinary window. So the
residues become the batch of a smaller problem, through strided views. Where the lengths do not divide by the step,
residues fall into at most four runs of equal shape, each with a launch of its own; nothing is padded.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import Gradients, Problem, Results, may_renumber
from sparsa.kernels.attention.routes import tiled
from sparsa.runtime.plan import step
from sparsa.runtime.tables import derived
from sparsa.support.support import Support

# Where batch and heads do not merge, items of this many elements get their own launches, and smaller ones a copy.
LARGE_ITEM = 2**22


class Residues(NamedTuple):
    """`length` tokens of each of `residues` consecutive residues."""

    first: int
    residues: int
    length: int
    step: int

    def of(self, x: Tensor) -> Tensor:
        """The view `(residues, B * H, length, ...)` of `(B, H, L, ...)`, whose batch and heads must merge."""
        batch, heads, _, *rest = x.shape
        batch_stride, head_stride, token_stride, *rest_strides = x.stride()
        return x.as_strided(
            (self.residues, batch * heads, self.length, *rest),
            (token_stride, head_stride if heads > 1 else batch_stride, token_stride * self.step, *rest_strides),
            x.storage_offset() + self.first * token_stride,
        )


class Run(NamedTuple):
    queries: Residues
    keys: Residues
    window: Support


def applies(problem: Problem) -> bool:
    """Whether the mask is a dilated band, and the scores depend on positions through no more than a distance."""
    support, scoring = problem.support, problem.scoring
    if not isinstance(support, Support) or (band := support.diagonals()) is None or band[2] == 1:
        return False
    if (band := support.band) is None or band[2] == 1:  # Within the shape, it may be one diagonal or none.
        return False
    if scoring.alibi_slopes is not None and (problem.k.shape[2] - problem.q.shape[2] - band[0]) % band[2] != 0:
        return False
    return scoring.bias is None and scoring.seed is None and may_renumber(scoring)


@derived
def _runs(support: Support) -> list[Run]:
    assert support.band is not None
    lo, hi, step = support.band
    q_len, kv_len = support.shape[-2:]
    # The query residues at which the queries or the keys become one fewer, or the key residue wraps around.
    edges = sorted({0, step, q_len % step, (kv_len - lo) % step, -lo % step})
    runs = []
    for first, stop in itertools.pairwise(edges):
        shift, first_key = divmod(first + lo, step)
        queries = Residues(first, stop - first, len(range(first, q_len, step)), step)
        keys = Residues(first_key, stop - first, len(range(first_key, kv_len, step)), step)
        if queries.length and keys.length:
            window = Support.of_band(queries.length, keys.length, shift, shift + (hi - lo) // step)
            runs.append(Run(queries, keys, window))
    return runs


def _merges(x: Tensor) -> bool:
    return x.shape[0] == 1 or x.shape[1] == 1 or x.stride(0) == x.shape[1] * x.stride(1)


def _readable(x: Tensor) -> Tensor:
    return x if _merges(x) else x.contiguous()


def _writable(x: Tensor, whole: bool) -> Tensor:
    """`x`, or a stand-in to copy back; zeroed unless the runs write the `whole` of it."""
    target = x if _merges(x) else x.new_empty(x.shape)
    return target if whole else target.zero_()


def _goes_by_item(*tensors: Tensor) -> bool:
    return not all(map(_merges, tensors)) and max(x.numel() // x.shape[0] for x in tensors) >= LARGE_ITEM


def _items(problem: Problem) -> Iterator[tuple[slice, Problem]]:
    for number in range(problem.q.shape[0]):
        item, scoring = slice(number, number + 1), problem.scoring
        if scoring.alibi_slopes is not None:
            scoring = scoring._replace(alibi_slopes=scoring.alibi_slopes[item])
        yield item, problem._replace(q=problem.q[item], k=problem.k[item], v=problem.v[item], scoring=scoring)


def _parts(problem: Problem) -> Iterator[tuple[Run, Problem]]:
    q, k, v, scoring = _readable(problem.q), _readable(problem.k), _readable(problem.v), problem.scoring
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks.expand(q.shape[:2]).contiguous().view(-1))
    for run in _runs(problem.support):
        if (given := problem.scoring.alibi_slopes) is not None:
            slopes = given.new_empty((run.queries.residues, given.numel()))
            step(_write_scaled, given.view(-1).expand(slopes.shape), run.queries.step, slopes)
            scoring = scoring._replace(alibi_slopes=slopes)
        yield run, Problem(run.queries.of(q), run.keys.of(k), run.keys.of(v), run.window, (1, 1), scoring)


def _write_scaled(x: Tensor, factor: int, out: Tensor) -> None:
    torch.mul(x, factor, out=out)


def _add_scaled_sum(x: Tensor, factor: int, out: Tensor) -> None:
    out.add_(x.sum(0), alpha=factor)


def _planes_last(lse: Tensor) -> Tensor:
    return lse.as_strided((*lse.shape[1:], 2), (*lse.stride()[1:], lse.stride(0)))


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    if _goes_by_item(problem.q, problem.k, problem.v):
        for item, part in _items(problem):
            forward(part, forced, out[item], lse[:, item])
        return
    target = _writable(out, whole=True)
    if problem.k.shape[2] < problem.support.band[2]:  # Some residues have no key.
        step(tiled.write_empty_rows, target, lse, problem.scoring.sinks)
    for run, part in _parts(problem):
        part_lse = lse.new_empty((2, *part.q.shape[:3]))
        tiled.forward(part, forced, run.queries.of(target), part_lse)
        run.queries.of(_planes_last(lse)).copy_(_planes_last(part_lse))
    if target is not out:
        out.copy_(target)


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    out, lse, grad_out, grad_lse = results
    if _goes_by_item(problem.q, problem.k, problem.v, grad_out):
        for item, part in _items(problem):
            of_item = Results(out[item], lse[:, item], grad_out[item], None if grad_lse is None else grad_lse[item])
            backward(part, forced, of_item, Gradients._make(None if grad is None else grad[item] for grad in grads))
        return
    out, grad_out, dilation = _readable(out), _readable(grad_out), problem.support.band[2]
    every_token = problem.q.shape[2] >= dilation and problem.k.shape[2] >= dilation
    grad_q, grad_k, grad_v = targets = [_writable(grad, every_token) for grad in (grads.q, grads.k, grads.v)]
    for (queries, keys, _), part in _parts(problem):
        part_lse = lse.new_empty((2, *part.q.shape[:3]))
        _planes_last(part_lse).copy_(queries.of(_planes_last(lse)))
        part_grad_lse = None if grad_lse is None else queries.of(grad_lse).contiguous()
        grad_slopes = None if grads.alibi_slopes is None else lse.new_zeros(part.q.shape[:2])
        tiled.backward(
            part,
            forced,
            Results(queries.of(out), part_lse, queries.of(grad_out), part_grad_lse),
            Gradients(queries.of(grad_q), keys.of(grad_k), keys.of(grad_v), alibi_slopes=grad_slopes),
        )
        if grads.alibi_slopes is not None:
            step(_add_scaled_sum, grad_slopes, dilation, grads.alibi_slopes.view(-1))
    for grad, target in zip((grads.q, grads.k, grads.v), targets, strict=True):
        if target is not grad:
            grad.copy_(target)
