"""Each query's own keys as a rule, and how a support that holds such a rule comes apart.

The rule is a `Predicate` that searches a sorted row, so it is sliced, combined and saved like any other. Kernels that
recognise it read the row instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.runtime.plan import observed
from sparsa.runtime.tables import derived
from sparsa.support.formulas import COLUMN, Inputs, bisected
from sparsa.support.rules import Predicate, Rule, all_of, negation
from sparsa.support.rules.logic import AllOf, AnyOf, assuming, simplified
from sparsa.support.support import Support


class Selection(NamedTuple):
    """Query `i` of entry `e` keeps `size` keys from each of `starts[rows[e, i]]`."""

    rows: Tensor  # int32 (1 or entries, M)
    starts: Tensor  # int32; each row holds ascending multiples of `size`, which may repeat, and then the key count
    size: int

    def rule(self) -> Predicate:
        inputs = Inputs(0, 0, self.starts.device)
        row, table = inputs.read("query", self.rows), inputs.read("lookup", self.starts)
        start = *table, row, bisected(table, row, self.starts.shape[1], inputs)
        size = inputs.number(self.size)
        return inputs.predicate(("and", ("le", start, COLUMN), ("lt", ("sub", COLUMN, start), size)))


def selection_of(starts: Tensor, size: int, kv_len: int) -> Selection:
    """From `(*lead, M, K)` multiples of `size` in any order, with padding outside the keys."""
    table = starts.clamp(max=kv_len).masked_fill_(starts < 0, kv_len).int().flatten(0, -2).sort().values.contiguous()
    rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    return Selection(rows.view(-1, starts.shape[-2]), table, size)


def _recognised(rule: Predicate) -> Selection | None:
    if (len(rule.of_queries), len(rule.of_keys), len(rule.tables)) != (1, 0, 1) or rule.tables[0].dim() != 2:
        return None
    size = rule.numbers[-1] if rule.numbers else 0
    if type(size) is not int or size < 1 or not rule.of_queries[0].dtype is rule.tables[0].dtype is torch.int32:
        return None
    twin = (found := Selection(rule.of_queries[0], rule.tables[0], size)).rule()
    return found if twin.expression is rule.expression and twin.numbers == rule.numbers else None


def _leaves(rule: Rule, is_negated: bool = False) -> list[tuple[Predicate, bool]]:
    if type(rule) is Predicate:
        return [(rule, is_negated)]
    is_negated = is_negated or not isinstance(rule, AllOf | AnyOf)
    return [leaf for part in getattr(rule, "parts", ()) if part.holds_tensors for leaf in _leaves(part, is_negated)]


def _first_in(rule: Rule) -> Predicate | None:
    """The first selection that can only add entries."""
    leaves = _leaves(rule)
    return next((x for x, _ in leaves if (x, True) not in leaves and _recognised(x)), None)


@observed
def has_selection(support: Support) -> bool:
    return support.rule.holds_tensors and support._cached(_first_in, lambda: _first_in(support.rule) is not None)


class Split(NamedTuple):
    """The support is `(selection & within) | rest`, and those two share no entry."""

    selection: Selection
    within: Support
    rest: Support | None


@derived
def split(support: Support, device: torch.device) -> Split:
    """For a support that `has_selection`."""
    leaf = _first_in(support.rule)
    assert leaf is not None
    selection = _recognised(leaf.to(device))
    assert selection is not None
    with_it, without = (assuming(support.rule, leaf, value) for value in (True, False))
    others = () if without is None else without.parts if isinstance(without, AnyOf) else (without,)
    within = simplified(all_of([*map(negation, others), with_it or support.rule]))
    rest = None if without is None else Support(support.shape, without, support.explicit)
    return Split(selection, Support(support.shape, within, support.explicit), rest)
