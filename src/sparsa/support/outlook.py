"""What a support's description tells at a glance: no tensor is read, and no table is built."""

import math

from sparsa.support.rules import Band, Documents, Lines, Rule, Sequences, factors
from sparsa.support.rules.logic import AnyOf
from sparsa.support.support import Support

_UNKNOWN_ROW = 1024


def typical_row(support: Support) -> int:
    """Roughly how many keys a query keeps. It only chooses between kernels."""
    (*_, rows, columns), pattern = support.shape, support.explicit
    lengths = [_row_of(part, columns) for part in factors(support.rule)]
    if pattern is not None:
        lengths.append(pattern.nnz * pattern.block_size**2 // (math.prod(pattern.shape[:-2]) * rows))
    return min(columns, *lengths)


def _row_of(rule: Rule, columns: int) -> int:
    if type(rule) is Band:
        return rule.hi - rule.lo
    if type(rule) is Documents or type(rule) is Sequences:
        return columns // max(rule.row_offsets.shape[-1] - 1, 1)
    return _UNKNOWN_ROW


def sinks_and_window(support: Support) -> tuple[int, int, int] | None:
    """`(count, start, stop)`, if the only query keeps the first `count` keys, and later ones from `start` to `stop`."""
    rule = support.rule
    if type(rule) is not AnyOf or len(rule.parts) != 2 or support.explicit is not None or support.shape[-2] != 1:
        return None
    band, lines = rule.parts if type(rule.parts[0]) is Band else rule.parts[::-1]
    if type(band) is not Band or band.step > 1 or type(lines) is not Lines or lines.direction != Lines.COLUMNS:
        return None
    count, columns = lines.indices.shape[1], support.shape[-1]
    if count > columns or lines.indices.tolist() != [list(range(count))]:
        return None
    start = min(max(band.lo, count), columns)
    return count, start, min(max(band.hi + 1, start), columns)
