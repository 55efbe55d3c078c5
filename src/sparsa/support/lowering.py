"""A support in the form that a GPU plans by itself: a band, and either sequences or one predicate."""

from typing import NamedTuple

import torch

from sparsa.scores.expression import MOST_NODES, MOST_TENSORS
from sparsa.support import formulas, transfer
from sparsa.support.rules import Band, Box, Documents, Predicate, Rule, Sequences, factors
from sparsa.support.rules.logic import AllOf, AnyOf, Not
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support

# Kernels gather smaller blocks, and are then quicker with the host's list than with a lookup for each entry.
SMALLEST_PLANNED_BLOCK = 64
_MOST_DECODED = 16  # queries
_INTERVALS = Sequences, Documents, Box


class Lowered(NamedTuple):
    """The band, and one of the other three."""

    band: tuple[int, int]  # lo <= j - i <= hi, within [-M, N]; empty if lo > hi
    sequences: Sequences | None
    predicate: Predicate | None
    boxes: torch.Tensor | None = None  # int32 `Box.bounds`


def plans_on_device(support: Support) -> bool:
    """Whether the support is likely to be new at every step, and `lowered` takes it. A plain band needs no plan."""
    return planned_grain(support) > 0


def planned_grain(support: Support) -> int:
    """The side of the tiles that suit a support that `plans_on_device`, and 0 for any other."""
    if (grain := support._planned_grain) is None:
        grain = support._planned_grain = _grain(support)
        if grain:  # It will hardly recur, and looking for an equal support costs nearly as much as planning.
            support.own_tables()
    return grain


def _grain(support: Support) -> int:
    rule, explicit = support.rule, support.explicit
    if (explicit is None and type(rule) is Band) or 0 in support.shape:
        return 0
    if explicit is None:
        rest, is_decoding = band_and_rest(support)[1], support.shape[-2] <= _MOST_DECODED
        if not rest or (len(rest) == 1 and type(rest[0]) in _INTERVALS):
            return 128 if rest else 0
        is_new = is_decoding or _changes(rule)
    else:
        is_coarse = explicit.block_size >= SMALLEST_PLANNED_BLOCK
        is_new = rule.holds_tensors or (is_coarse and (explicit._never_waits or _changes(rule)))
    if not is_new:
        return 0
    nodes, tensors, grain = formulas.size_of(rule)
    if explicit is not None:
        more_nodes, more_tensors, side = formulas.size_of_pattern(explicit)
        nodes, tensors, grain = nodes + more_nodes, tensors + more_tensors, min(grain, side)
    if nodes > MOST_NODES or tensors > MOST_TENSORS:
        return 0
    return grain


def _changes(rule: Rule) -> bool:
    """Whether it describes a batch, or is a user's function. Others follow from the model, and are planned once."""
    if isinstance(rule, AllOf | AnyOf | Not):
        return any(map(_changes, rule.parts))
    return type(rule) in (Predicate, Sequences, Documents) or (type(rule) is Box and rule.entries > 1)


def lowered(support: Support, device: torch.device) -> Lowered:
    """With its tensors on `device`. It never waits for a GPU."""
    band, rest = band_and_rest(support)
    if support.explicit is None and len(rest) == 1:
        (rule,) = rest
        if isinstance(rule, Sequences) and rule.row_offsets.device == device:
            return Lowered(band, rule, None)
        if isinstance(rule, Predicate) and all(x.device == device for x in rule.tensors):
            return Lowered(band, None, rule)
    if support.shape[-2] <= _MOST_DECODED:  # It is planned once.
        return _lowered(support, band, rest, device)
    return support._cached((Lowered, device), _lowered, support, band, rest, device)


def _lowered(support: Support, band: tuple[int, int], rest: list[Rule], device: torch.device) -> Lowered:
    if support.explicit is not None:
        rest = [*rest, formulas.pattern_predicate(support.explicit.to(device))]
    if len(rest) == 1 and isinstance(rest[0], Box):
        return Lowered(band, None, None, transfer.uploaded([rest[0].bounds], device)[0])
    if len(rest) == 1 and type(rest[0]) in _INTERVALS:
        return Lowered(band, _sequences(rest[0], device), None)
    rule = rest[0] if len(rest) == 1 else AllOf(tuple(rest))
    return Lowered(band, None, formulas.predicate_of(rule, support.shape[-2], support.shape[-1], device))


def band_and_rest(support: Support) -> tuple[tuple[int, int], list[Rule]]:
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
    assert isinstance(rule, Documents)
    sides = [rule.row_offsets] if rule.row_offsets is rule.column_offsets else [rule.row_offsets, rule.column_offsets]
    offsets = transfer.uploaded([side[None] for side in sides], device)
    lo, hi = 0 if rule.side == rule.ABOVE else -NO_LIMIT, 0 if rule.side == rule.BELOW else NO_LIMIT
    return Sequences(offsets[0], offsets[-1], lo, hi)
