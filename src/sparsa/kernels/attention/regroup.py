"""A dilated band, run as dense windows.

With step `s`, the queries `r, r + s, ...` see only the keys of one residue, and among those an ordinary window. So the
residues become the batch of a smaller problem, through strided views. Where the lengths do not divide by the step,
residues fall into at most four runs of equal shape, each with a launch of its own; nothing is padded.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.attention.backends import backend_for
from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.pattern.rules import Band
from sparsa.pattern.support import Support

# Where batch and heads do not merge, items of this many elements get their own launches, and smaller ones a copy.
LARGE_ITEM = 2**22


class Tokens(NamedTuple):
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
    queries: Tokens
    keys: Tokens
    window: Support


def applies(problem: Problem) -> bool:
    """Whether the mask is a dilated band, and the scores depend on positions through no more than a distance."""
    support, scoring = problem.support, problem.scoring
    if not isinstance(support.rule, Band) or support.rule.step == 1 or (band := support.band) is None or band[2] == 1:
        return False
    if scoring.alibi_slopes is not None and (support.shape[-1] - support.shape[-2] - band[0]) % band[2]:
        return False
    return scoring.bias is None and scoring.seed is None


def _step(problem: Problem) -> int:
    assert problem.support.band is not None
    return problem.support.band[2]


def _runs(support: Support) -> list[Run]:
    assert support.band is not None
    lo, hi, step = support.band
    q_len, kv_len = support.shape[-2:]
    # The query residues at which the queries or the keys become one fewer, or the key residue wraps around.
    edges = sorted({0, step, q_len % step, (kv_len - lo) % step, -lo % step})
    runs = []
    for first, stop in itertools.pairwise(edges):
        shift, first_key = divmod(first + lo, step)
        queries = Tokens(first, stop - first, len(range(first, q_len, step)), step)
        keys = Tokens(first_key, stop - first, len(range(first_key, kv_len, step)), step)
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
    return not all(map(_merges, tensors)) and max(x.numel() // len(x) for x in tensors) >= LARGE_ITEM


def _items(problem: Problem) -> Iterator[tuple[slice, Problem]]:
    for number in range(len(problem.q)):
        item, scoring = slice(number, number + 1), problem.scoring
        if scoring.alibi_slopes is not None:
            scoring = scoring._replace(alibi_slopes=scoring.alibi_slopes[item])
        yield item, problem._replace(q=problem.q[item], k=problem.k[item], v=problem.v[item], scoring=scoring)


def _parts(problem: Problem, step: int) -> Iterator[tuple[Run, Problem]]:
    q, k, v, scoring = _readable(problem.q), _readable(problem.k), _readable(problem.v), problem.scoring
    slopes = scoring.alibi_slopes
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks.repeat(q.shape[0]))
    for run in problem.support.cached("residue runs", lambda: _runs(problem.support)):
        if slopes is not None:
            scoring = scoring._replace(alibi_slopes=(slopes.view(1, -1) * step).repeat(run.queries.residues, 1))
        yield run, Problem(run.queries.of(q), run.keys.of(k), run.keys.of(v), run.window, (1, 1), scoring)


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    """A back end's `forward`, by residues."""
    if _goes_by_item(problem.q, problem.k, problem.v):
        for item, part in _items(problem):
            forward(part, forced, out[item], lse[item])
        return
    step = _step(problem)
    every_query = problem.k.shape[2] >= step
    target = _writable(out, every_query)
    if not every_query:
        lse[:] = -math.inf if problem.scoring.sinks is None else problem.scoring.sinks[:, None]
    for run, part in _parts(problem, step):
        part_lse = lse.new_empty(part.q.shape[:3])
        backend_for(part, forced).forward(part, run.queries.of(target), part_lse)
        run.queries.of(lse).copy_(part_lse)
    if target is not out:
        out.copy_(target)


def backward(
    problem: Problem, forced: str | None, results: tuple[Tensor, Tensor, Tensor, Tensor | None], grads: Gradients
) -> None:
    """A back end's `backward`, by residues, given `(out, lse, grad_out, grad_lse)`."""
    out, lse, grad_out, grad_lse = results
    if _goes_by_item(problem.q, problem.k, problem.v, grad_out):
        for item, part in _items(problem):
            of_item = out[item], lse[item], grad_out[item], None if grad_lse is None else grad_lse[item]
            backward(part, forced, of_item, Gradients(*(None if grad is None else grad[item] for grad in grads)))  # type: ignore[arg-type]
        return
    out, grad_out, step = _readable(out), _readable(grad_out), _step(problem)
    every_token = min(problem.q.shape[2], problem.k.shape[2]) >= step
    grad_q, grad_k, grad_v = targets = [_writable(grad, every_token) for grad in (grads.q, grads.k, grads.v)]
    for (queries, keys, _), part in _parts(problem, step):
        grad_slopes = None if grads.alibi_slopes is None else lse.new_zeros(part.q.shape[:2])
        backend_for(part, forced).backward(
            part,
            queries.of(out),
            queries.of(lse).contiguous(),
            queries.of(grad_out),
            None if grad_lse is None else queries.of(grad_lse).contiguous(),
            Gradients(queries.of(grad_q), keys.of(grad_k), keys.of(grad_v), alibi_slopes=grad_slopes),
        )
        if grads.alibi_slopes is not None and grad_slopes is not None:
            grads.alibi_slopes.view(-1).add_(grad_slopes.sum(0), alpha=step)
    for grad, target in zip((grads.q, grads.k, grads.v), targets, strict=True):
        if target is not grad:
            grad.copy_(target)
