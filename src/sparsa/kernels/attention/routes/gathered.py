"""Scattered columns, gathered into tiles of their own.

A column that all queries see costs a whole tile in every tile row. So copies of those keys and values are put side by
side after the last, and the mask becomes two parts: the original keys without the columns, and for the copies whatever
that left out. One pass of the usual kernels then counts each key once. The backward pass copies again.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.attention.problem import LONGEST, Gradients, Problem, Results, may_renumber
from sparsa.kernels.attention.routes import tiled
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.plan import observed, step
from sparsa.runtime.tables import derived
from sparsa.support import transfer
from sparsa.support.rules import EVERYTHING, Band, Box, Lines, Rule, all_of, any_of, factors, negation
from sparsa.support.rules.base import Array
from sparsa.support.rules.gathered import Gathered
from sparsa.support.rules.logic import AllOf, AnyOf, is_made_of
from sparsa.support.support import Support

_TILE = 128
# Tiles that must be saved for each tile of keys. On an H100, copying one costs about as much as computing four.
LEAST_SAVING = 16
_NOTHING = AnyOf(())


class _Gathering(NamedTuple):
    support: Support  # over the keys and their copies
    keys: Tensor  # int64 (B | 1, Hk | 1, copies, 1): what each place after the last key is a copy of


def applies(problem: Problem) -> bool:
    """Whether gathering saves enough tiles, and no score depends on where its key is."""
    scoring = problem.scoring
    if not isinstance(problem.support, Support) or problem.q.shape[2] == 1 or not _is_worthwhile(problem.support):
        return False
    return scoring.alibi_slopes is None and scoring.bias is None and scoring.seed is None and may_renumber(scoring)


def _columns_in(rule: Rule) -> list[Lines]:
    """Those that are not negated. Leaving them out loses entries in their own columns only, and gains none."""
    if isinstance(rule, AllOf | AnyOf):
        return [columns for part in rule.parts for columns in _columns_in(part)]
    return [rule] if type(rule) is Lines and rule.direction == Lines.COLUMNS else []


@observed
def _is_worthwhile(support: Support) -> bool:
    if type(support.rule) is Band or support.explicit is not None or support.rule.holds_tensors:
        return False
    most_saved = sum(columns.indices.shape[1] for columns in _columns_in(support.rule))
    q_len, kv_len = support.shape[-2:]
    if not most_saved or most_saved * q_len < LEAST_SAVING * kv_len or kv_len > LONGEST // 2:
        return False
    return bool(_saving(support) >= LEAST_SAVING)


@derived
def _saving(support: Support) -> float:
    """About how many tiles are saved for each tile of keys."""
    if not is_made_of(support.rule, (Band, Box, Lines)):  # Others have no meaning past the last key.
        return -math.inf
    indices, (q_len, kv_len) = _indices(support), support.shape[-2:]
    touched = np.count_nonzero(np.diff(indices // _TILE, prepend=-1)) / len(indices)
    bands = [part for part in factors(support.rule) if isinstance(part, Band)]
    reach = min([kv_len, *(min(band.hi, kv_len) - max(band.lo, -q_len) + 1 for band in bands)])
    return (touched - ceil_div(indices.shape[1], _TILE)) * max(reach, 0) / kv_len * q_len / kv_len


def _indices(support: Support) -> Array:
    """The columns, sorted, as `(1 or entries, count)`."""
    found = _columns_in(support.rule)
    entries = max(columns.entries for columns in found)
    indices = np.concatenate([np.broadcast_to(x.indices, (entries, x.indices.shape[1])) for x in found], 1)
    return np.sort(indices.clip(0, support.shape[-1] - 1))


def _with_columns(rule: Rule, replacement: Rule) -> Rule:
    """With `EVERYTHING` or `_NOTHING` for each of `_columns_in`."""
    if not isinstance(rule, AllOf | AnyOf):
        return replacement if _columns_in(rule) else rule
    parts = [_with_columns(part, replacement) for part in rule.parts]
    combine, decisive = (all_of, _NOTHING) if isinstance(rule, AllOf) else (any_of, EVERYTHING)
    return decisive if any(part is decisive for part in parts) else combine(parts)


@derived
def _gathering(support: Support, mask_heads: int, key_heads: int, device: torch.device) -> _Gathering:
    rule, indices, (*lead, q_len, kv_len) = support.rule, _indices(support), support.shape
    entries, count = indices.shape
    heads = min(mask_heads, key_heads) if entries > 1 else 1
    sets = mask_heads // heads if entries > 1 else 1  # A key head holds the columns of each of its query heads.
    gap, padding = -kv_len % _TILE, -count % _TILE
    keys = np.pad(indices, ((0, 0), (0, padding)), "edge").reshape(-1, heads, sets * (count + padding))
    keys = np.pad(keys, ((0, 0), (0, 0), (gap, 0)), "edge")
    firsts = kv_len + gap + np.arange(rule.entries) % sets * (count + padding)

    kept = _with_columns(rule, _NOTHING)
    (first, *others) = _columns_in(rule)
    # In its own columns a lone set is everything, and then bounds can tell the full tiles.
    whole = rule if others or first.indices.max() >= kv_len else _with_columns(rule, EVERYTHING)
    left_out = all_of([whole, negation(kept)]).transposed()
    copies = Gathered(left_out, np.broadcast_to(indices, (rule.entries, count)), firsts, Lines.COLUMNS)
    originals = all_of([kept, Box(np.array([[0, q_len, 0, kv_len]]))])
    longer = Support((*lead, q_len, kv_len + keys.shape[2]), any_of([copies, originals]))
    return _Gathering(longer, transfer.uploaded([keys[..., None]], device, torch.int64)[0])


def _longer(x: Tensor, length: int) -> Tensor:
    """Heads and tokens keep their order in memory, which makes the copy a plain one."""
    batch, heads, _, size = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty((batch, length, heads, size)).transpose(1, 2)
    return x.new_empty((batch, heads, length, size))


def _extended(problem: Problem) -> tuple[Problem, Tensor]:
    support, keys = _gathering(problem.support, problem.mask_lead[1], problem.k.shape[1], problem.k.device)
    k, v = (_longer(x, problem.k.shape[2] + keys.shape[2]) for x in (problem.k, problem.v))
    step(_extend, problem.k, keys, k)
    step(_extend, problem.v, keys, v)
    return problem._replace(k=k, v=v, support=support), keys


def _extend(x: Tensor, keys: Tensor, longer: Tensor) -> None:
    originals, copies = longer.split([x.shape[2], keys.shape[2]], 2)
    originals.copy_(x)
    copies.copy_(x.gather(2, keys.expand(copies.shape)))


def _fold(longer: Tensor, keys: Tensor, grad: Tensor) -> None:
    """Adds the copies' gradients to their keys', rounding once however many copies a key has."""
    originals, copies = longer.split([grad.shape[2], keys.shape[2]], 2)
    ranks = torch.searchsorted(keys[..., 0].sort().values, keys[..., 0])[..., None].expand(copies.shape)
    keys, copies = keys.expand(copies.shape), copies.to(wide_dtype(grad.dtype))
    sums = torch.zeros_like(copies).scatter_add_(2, ranks, copies).gather(2, ranks) + originals.gather(2, keys)
    grad.copy_(originals).scatter_(2, keys, sums.to(grad.dtype))


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    tiled.forward(_extended(problem)[0], forced, out, lse)


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    extended, keys = _extended(problem)
    grad_k, grad_v = (_longer(grad, extended.k.shape[2]) for grad in (grads.k, grads.v))
    tiled.backward(extended, forced, results, grads._replace(k=grad_k, v=grad_v))
    step(_fold, grad_k, keys, grads.k)
    step(_fold, grad_v, keys, grads.v)
