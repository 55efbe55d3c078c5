"""Any support as a band and one predicate, for kernels that evaluate a mask where their queries turn out to be."""

import math
from typing import NamedTuple

import torch

from sparsa.pattern import Pattern
from sparsa.runtime.tables import derived
from sparsa.scores.expression import MOST_NODES, MOST_TENSORS
from sparsa.support import formulas
from sparsa.support.lowering import band_and_rest
from sparsa.support.rules import Blocks, Predicate, Rule
from sparsa.support.rules.logic import AllOf, AnyOf, Not
from sparsa.support.support import Support

_MOST_SMALL_BLOCKS = 1 << 24  # With more, a pattern is looked up in large blocks and their bitmaps.
_LARGEST_BLOCK = 128


class Banded(NamedTuple):
    lo: int  # lo <= j - i <= hi, within [-M, N]
    hi: int
    predicate: Predicate | None


@derived
def banded(support: Support, device: torch.device) -> Banded:
    """With its tensors on `device`. Only a support that is too large for one expression waits for a GPU."""
    band, rest = band_and_rest(support)
    rest = [_with_lookups(rule, device) for rule in rest]
    if support.explicit is not None:
        rest.append(_looked_up(support.explicit, device))
    if not rest:
        return Banded(*band, None)
    rule = rest[0] if len(rest) == 1 else AllOf(tuple(rest))
    nodes, tensors, _ = formulas.size_of(rule)
    if nodes > MOST_NODES or tensors > MOST_TENSORS:
        return Banded(*band, _looked_up(support.pattern(_LARGEST_BLOCK), device))
    return Banded(*band, formulas.predicate_of(rule, support.shape[-2], support.shape[-1], device))


def _with_lookups(rule: Rule, device: torch.device) -> Rule:
    if isinstance(rule, AllOf | AnyOf | Not):
        return type(rule)(tuple(_with_lookups(part, device) for part in rule.parts))
    return _looked_up(rule.pattern, device) if isinstance(rule, Blocks) else rule


def _looked_up(pattern: Pattern, device: torch.device) -> Predicate:
    if _grid_size(pattern) > _MOST_SMALL_BLOCKS:
        pattern = pattern.reblock(_LARGEST_BLOCK)
    if _grid_size(pattern) > formulas.MOST_BLOCKS:
        raise ValueError(
            f"with kv_lengths or masks.selected, a mask of stored blocks may span at most {formulas.MOST_BLOCKS} "
            f"blocks of {_LARGEST_BLOCK} x {_LARGEST_BLOCK}, got shape {tuple(pattern.shape)}"
        )
    return formulas.pattern_predicate(pattern.to(device))


def _grid_size(pattern: Pattern) -> int:
    return math.prod(pattern.shape[:-2]) * math.prod(pattern._grid)
