"""A support in the form that a GPU plans by itself: a band, and either sequences or one predicate."""

from typing import Any, NamedTuple

import numpy as np
import torch

from sparsa.support import transfer
from sparsa.support.rules import Band, Box, Documents, Rule, Sequences, factors
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support


class Lowered(NamedTuple):
    """`band & sequences` or `band & predicate`."""

    band: tuple[int, int]  # lo <= j - i <= hi, within [-M, N]; empty if lo > hi
    sequences: Sequences | None
    predicate: Any


def plans_on_device(support: Support) -> bool:
    """Whether the support is likely to be new at every step, and `lowered` takes it. A plain band needs no plan."""
    rest = _split(support)[1]
    return support.explicit is None and len(rest) == 1 and isinstance(rest[0], Sequences | Documents | Box)


def lowered(support: Support, device: torch.device) -> Lowered:
    """With its tensors on `device`. It never waits for a GPU."""
    band, (rule,) = _split(support)
    if isinstance(rule, Sequences) and rule.row_offsets.device == device:
        return Lowered(band, rule, None)
    return support._cached((Lowered, device), lambda: Lowered(band, _sequences(rule, device), None))


def _split(support: Support) -> tuple[tuple[int, int], list[Rule]]:
    """The band, and the other factors."""
    *_, rows, columns = support.shape
    lo, hi, rest = -rows, columns, []
    for factor in factors(support.rule):
        if type(factor) is Band:
            lo, hi = max(lo, factor.lo), min(hi, factor.hi)
        if type(factor) is not Band or factor.step > 1:
            rest.append(factor)
    return (min(lo, columns), max(hi, -rows)), rest


def _sequences(rule: Rule, device: torch.device) -> Sequences:
    if isinstance(rule, Sequences):
        return rule.to(device)
    if isinstance(rule, Box):
        edges = np.maximum.accumulate(rule.bounds.reshape(-1, 2, 2), axis=2)
        return Sequences(*transfer.uploaded([edges[:, 0], edges[:, 1]], device))  # type: ignore[arg-type]
    assert isinstance(rule, Documents)
    sides = [rule.row_offsets] if rule.row_offsets is rule.column_offsets else [rule.row_offsets, rule.column_offsets]
    offsets = transfer.uploaded([side[None] for side in sides], device)
    lo, hi = 0 if rule.side == rule.ABOVE else -NO_LIMIT, 0 if rule.side == rule.BELOW else NO_LIMIT
    return Sequences(offsets[0], offsets[-1], lo, hi)
