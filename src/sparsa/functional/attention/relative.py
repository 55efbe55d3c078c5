"""Relative positions: the public description of a term, and its translation into operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.checks import Sizes, check_beside, check_float_beside
from sparsa.kernels.attention.call import NO_COORDINATE
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.tensor.checks import check_dense

MAX_TERMS = 8
_MAX_BOUND = 2**30


@dataclass(frozen=True, eq=False)
class Relative:
    """One relative-position term, which adds `q[i] . table[clip(q_coords[i] - k_coords[j], lo, hi) - lo]`, unscaled.

    Attributes:
        table: `(hi - lo + 1, D)`, or `(H, hi - lo + 1, D)` for one table per query head.
        q_coords: Integers, `(Lq,)` or `(B, Lq)`.
        k_coords: Integers, `(Lk,)` or `(B, Lk)`.
        lo: The smallest difference with a row of its own.
        hi: The largest.
        q_valid: Optional bools, `(Lq,)` or `(B, Lq)`. The term is 0 for a query whose flag is False.
        k_valid: The same for keys.
    """

    table: Tensor
    q_coords: Tensor
    k_coords: Tensor
    lo: int
    hi: int
    q_valid: Tensor | None = None
    k_valid: Tensor | None = None


def _per_token(name: str, x: Tensor, q: Tensor, length: int, flags: bool) -> Tensor:
    check_dense(name, x)
    if (x.dtype == torch.bool) != flags or x.is_floating_point() or x.is_complex():
        raise TypeError(f"{name} must hold {'bools' if flags else 'integers'}, got {x.dtype}")
    check_beside(name, x, q)
    if x.dim() not in (1, 2) or x.shape[-1] != length or (x.dim() == 2 and x.shape[0] not in (1, q.shape[0])):
        raise ValueError(f"{name} must have shape ({length},) or ({q.shape[0]}, {length}), got {tuple(x.shape)}")
    return x if x.dim() == 2 else x[None]


def _coordinates(side: str, coords: Tensor, valid: Tensor | None, q: Tensor, length: int) -> Tensor:
    coords = _per_token(f"Relative.{side}_coords", coords, q, length, flags=False).long()
    if valid is None:
        return coords
    return torch.where(_per_token(f"Relative.{side}_valid", valid, q, length, flags=True), coords, NO_COORDINATE)


def _table(term: Relative, q: Tensor) -> Tensor:
    table, lo, hi = term.table, term.lo, term.hi
    if not (isinstance(lo, (int, torch.SymInt)) and isinstance(hi, (int, torch.SymInt))):
        raise TypeError(f"Relative.lo and hi must be integers, got {lo!r} and {hi!r}")
    if not -_MAX_BOUND < lo <= hi < _MAX_BOUND:
        raise ValueError(f"Relative needs -2**30 < lo <= hi < 2**30, got lo={lo} and hi={hi}")
    check_dense("Relative.table", table)
    check_float_beside("Relative.table", table, q)
    shared = (hi - lo + 1, q.shape[3])
    if tuple(table.shape) not in (shared, (1, *shared), (q.shape[1], *shared)):
        raise ValueError(
            f"Relative.table must have shape {shared} or {(q.shape[1], *shared)} for lo={lo} and hi={hi}, "
            f"got {tuple(table.shape)}"
        )
    return (table if table.dim() == 3 else table[None]).to(wide_dtype(q.dtype))


def flatten_terms(terms: Sequence[Relative]) -> list[tuple[Any, ...]]:
    """Each term as the tuple of its fields, which is what a compiled graph can pass on."""
    if not isinstance(terms, (list, tuple)) or not all(isinstance(term, Relative) for term in terms):
        raise TypeError(f"relative must be a list or tuple of sparsa.Relative, got {type(terms).__name__}")
    if len(terms) > MAX_TERMS:
        raise ValueError(f"relative takes at most {MAX_TERMS} terms, got {len(terms)}")
    return [(t.table, t.q_coords, t.k_coords, t.lo, t.hi, t.q_valid, t.k_valid) for t in terms]


def relative_operands(
    flattened: Sequence[Sequence[Any]], q: Tensor, sizes: Sizes
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """The joined table, the queries' and keys' coordinates, and the bounds; see `Call`."""
    terms = [Relative(*fields) for fields in flattened]
    tables = [_table(term, q) for term in terms]
    heads = q.shape[1] if any(table.shape[0] != 1 for table in tables) else 1
    of_queries = [_coordinates("q", term.q_coords, term.q_valid, q, sizes[2]) for term in terms]
    of_keys = [_coordinates("k", term.k_coords, term.k_valid, q, sizes[3]) for term in terms]
    batch = q.shape[0] if any(coords.shape[0] != 1 for coords in of_queries + of_keys) else 1
    return (
        torch.cat([table.expand(heads, -1, -1) for table in tables], 1),
        torch.stack([coords.expand(batch, -1) for coords in of_queries], 1),
        torch.stack([coords.expand(batch, -1) for coords in of_keys], 1),
        tuple(bound for term in terms for bound in (term.lo, term.hi)),
    )
