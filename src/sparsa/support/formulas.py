"""Any rule, and any pattern, as one `Predicate`. Nothing here waits for a GPU.

A formula is an expression as nested tuples. It names its inputs by slot, so rules of one shape have equal formulas, and
only the first of them pays for an `Expression`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern.bitmaps import FULL
from sparsa.pattern.pattern import Pattern
from sparsa.scores.expression import Expression, interned
from sparsa.scores.operations import OPERATIONS
from sparsa.support import transfer
from sparsa.support.rules import Axis, Band, Box, Documents, Lines, Predicate, Rule, Sequences
from sparsa.support.rules.base import Array
from sparsa.support.rules.logic import AllOf, AnyOf, Not
from sparsa.support.rules.sequences import FARTHEST, NO_LIMIT

# `(operation, *operands)`, `(kind of node, dtype, slot, *operands)`, or `("inlined", expression, its first slots)`
Formula = tuple[Any, ...]

ROW, COLUMN = ("i", torch.int32, 0), ("j", torch.int32, 0)
_DIAGONAL = "sub", COLUMN, ROW
_GROUPS = {"query": 0, "key": 1, "scalar": 2, "lookup": 2, "number": 3}
_ABSENT = FULL - 1
MOST_BLOCKS = 1 << 28  # in the table of a pattern, present or not


class Inputs:
    """What a formula reads. Arrays become int32 tensors, all in one copy."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self.rows, self.columns, self.device, self.grain = rows, columns, device, 128
        self.groups: tuple[list[Any], ...] = [], [], [], []
        self._arrays: list[tuple[list[Any], int]] = []

    def number(self, value: int, dtype: torch.dtype = torch.int32) -> Formula:
        numbers = self.groups[3]
        numbers.append(value)
        return "number", dtype, len(numbers) - 1

    def read(self, op: str, data: Tensor | Array) -> Formula:
        """A "query", "key" or "scalar" node, or a "lookup" that still lacks its indices."""
        group = self.groups[_GROUPS[op]]
        group.append(data)
        if isinstance(data, np.ndarray):
            self._arrays.append((group, len(group) - 1))
            return op, torch.int32, len(group) - 1
        return op, data.dtype, len(group) - 1

    def between(self, lo: int, x: Formula, hi: int) -> Formula:
        return "and", ("le", self.number(lo), x), ("le", x, self.number(hi))

    def predicate(self, formula: Formula) -> Predicate:
        if self._arrays:
            tensors = transfer.uploaded([group[slot] for group, slot in self._arrays], self.device)
            for (group, slot), tensor in zip(self._arrays, tensors, strict=True):
                group[slot] = tensor
        of_queries, of_keys, tables, numbers = map(tuple, self.groups)
        return Predicate(_expression(formula), of_queries, of_keys, tables, numbers, self.grain)


def within(start: Formula, x: Formula, stop: Formula) -> Formula:
    return "and", ("le", start, x), ("lt", x, stop)


def joined(op: str, parts: list[Formula]) -> Formula:
    return functools.reduce(lambda first, second: (op, first, second), parts)


def cast(x: Formula, dtype: torch.dtype) -> Formula:
    return "cast", dtype, 0, x


def bisected(table: Formula, row: Formula, count: int, inputs: Inputs) -> Formula:
    """The last of `count` ascending places in a row of a table whose value is at most `j`, or else 0. All is int32."""
    bits, firsts = (count - 1).bit_length(), (row[2], 0, table[2], len(inputs.groups[3]))
    for leap in 0, *(1 << bit for bit in reversed(range(bits))):
        inputs.number(leap)
    return "inlined", _bisection(bits), firsts


@functools.cache
def _bisection(bits: int) -> Expression:
    """As nodes, because each step reads the last one three times, and a formula would repeat it."""
    nodes = [("j", torch.int32, (), 0), ("query", torch.int32, (), 0), ("number", torch.int32, (), 0)]
    for slot in range(1, bits + 1):
        place = len(nodes) - 1
        steps = [
            ("number", (), slot),
            ("add", (place, place + 1), 0),
            ("lookup", (1, place + 2), 0),  # Past the last place, it reads that one.
            ("le", (place + 3, 0), 0),
            ("where", (place + 4, place + 2, place), 0),
        ]
        nodes += [(op, torch.bool if op == "le" else torch.int32, *rest) for op, *rest in steps]  # type: ignore[misc]
    return interned(tuple(nodes))


@functools.lru_cache(1024)
def _expression(formula: Formula) -> Expression:
    places: dict[tuple[Any, ...], int] = {}
    dtypes: dict[int, torch.dtype] = {}

    def node(op: str, dtype: torch.dtype, args: Any, slot: int) -> int:
        place = places.setdefault((op, dtype, tuple(args), slot), len(places))
        dtypes[place] = dtype
        return place

    def added(formula: Formula) -> int:
        op, *rest = formula
        if op in OPERATIONS:
            args = [added(x) for x in rest]
            return node(op, torch.bool if OPERATIONS[op].compares else dtypes[args[-1]], args, 0)
        if op != "inlined":
            args = [added(x) for x in rest[2:]]
            return args[0] if op == "cast" and dtypes[args[0]] is rest[0] else node(op, rest[0], args, rest[1])
        (expression, firsts), moved = rest, list[int]()
        for op, dtype, args, slot in expression.nodes:
            moved.append(node(op, dtype, [moved[n] for n in args], slot + firsts[_GROUPS[op]] if op in _GROUPS else 0))
        return moved[-1]

    added(formula)
    return interned(tuple(places))


def predicate_of(rule: Rule, rows: int, columns: int, device: torch.device) -> Predicate:
    """The same entries of a shape that has some, with the tensors on `device`."""
    if type(rule) is Predicate:
        return rule.to(device)
    inputs = Inputs(rows, columns, device)
    return inputs.predicate(_formula(rule, inputs))


def size_of(rule: Rule) -> tuple[float, int, int]:
    """At most how many nodes and tensors `predicate_of` gives, and its grain."""
    if leaf := _LEAVES.get(type(rule)):
        return leaf[1], leaf[2], 128
    if type(rule) is Predicate:
        return len(rule.expression.nodes), len(rule.tensors), rule.grain
    if not isinstance(rule, AllOf | AnyOf | Not):
        return math.inf, 0, 128
    nodes, tensors, grain = 1.0, 0, 128
    for more_nodes, more_tensors, side in map(size_of, rule.parts):
        nodes, tensors, grain = nodes + more_nodes + 1, tensors + more_tensors, min(grain, side)
    return nodes, tensors, grain


def _formula(rule: Any, inputs: Inputs) -> Formula:
    if (kind := type(rule)) in _LEAVES:
        return _LEAVES[kind][0](rule, inputs)
    if kind is Predicate:
        rule, firsts = rule.to(inputs.device), tuple(map(len, inputs.groups))
        for group, more in zip(inputs.groups, rule.traced[1:], strict=True):
            group += more
        inputs.grain = min(inputs.grain, rule.grain)
        return "inlined", rule.expression, firsts
    parts = [_formula(part, inputs) for part in rule.parts]
    if kind is Not:
        return "invert", parts[0]
    return joined("and" if kind is AllOf else "or", parts) if parts else inputs.number(int(kind is AllOf), torch.bool)


def _band(band: Band, inputs: Inputs) -> Formula:
    band = band.within(-inputs.rows, inputs.columns)
    kept = inputs.between(band.lo, _DIAGONAL, band.hi)
    if band.step == 1:
        return kept
    rest = "remainder", _DIAGONAL, inputs.number(band.step)
    return "and", kept, ("eq", rest, inputs.number(band.lo % band.step))


def _documents(documents: Documents, inputs: Inputs) -> Formula:
    start, stop = documents.spans(inputs.rows, inputs.columns)
    return within(inputs.read("query", start), COLUMN, inputs.read("query", stop))


def _box(box: Box, inputs: Inputs) -> Formula:
    if box.entries == 1:
        top, bottom, left, right = map(inputs.number, box.bounds[0].tolist())
    else:
        top, bottom, left, right = (inputs.read("scalar", edges) for edges in box.bounds.T)
    return "and", within(top, ROW, bottom), within(left, COLUMN, right)


def _lines(lines: Lines, inputs: Inputs) -> Formula:
    indices, line = lines.indices, (ROW, COLUMN, _DIAGONAL)[lines.direction]
    if len(indices) == 1 and indices.size <= 256:  # One run, such as a window's sinks, needs no copy to the GPU.
        distinct = set(indices[0].tolist())
        if (last := max(distinct)) - (first := min(distinct)) < len(distinct):
            return inputs.between(first, line, last)
    is_diagonal = lines.direction == Lines.DIAGONALS
    first, stop = -inputs.rows * is_diagonal, inputs.rows if lines.direction == Lines.ROWS else inputs.columns
    table = np.zeros((len(indices), stop - first + 2), np.bool_)  # The two ends take what lies outside the shape.
    np.put_along_axis(table, (indices - (first - 1)).clip(0, stop - first + 1), True, 1)
    table = table[:, 1:-1]
    if not is_diagonal:
        return "ne", inputs.read(("query", "key")[lines.direction], table), inputs.number(0)
    at = inputs.read("scalar", np.arange(len(table))), ("sub", line, inputs.number(first))
    listed = "ne", (*inputs.read("lookup", table), *at), inputs.number(0)
    # Bounds say nothing about a lookup, so only the hull spares tiles from being evaluated.
    return "and", inputs.between(int(indices.min()), line, int(indices.max())), listed


def _axis(axis: Axis, inputs: Inputs) -> Formula:
    start, stop = (inputs.read("query", edge[None]) for edge in axis._interval_of(np.arange(inputs.rows)))
    return within(start, ("remainder", COLUMN, inputs.number(axis._period)), stop)


def _sequences(sequences: Sequences, inputs: Inputs) -> Formula:
    down, across = (moved := sequences.to(inputs.device)).row_offsets, moved.column_offsets
    of_rows = _offsets_passed(down, inputs.rows)
    is_same = down is across and inputs.rows == inputs.columns
    passed = inputs.read("query", of_rows)
    same = "eq", passed, inputs.read("key", of_rows if is_same else _offsets_passed(across, inputs.columns))
    parts, diagonal = [same, inputs.between(1, passed, down.shape[1] - 1)], _DIAGONAL
    if down is not across and (sequences.lo > -NO_LIMIT or sequences.hi < NO_LIMIT):
        shifts = across.long().clamp(-FARTHEST, FARTHEST) - down.long().clamp(-FARTHEST, FARTHEST)
        own = of_rows.clamp(max=down.shape[1] - 1).long().expand(len(shifts), -1)
        diagonal = "sub", cast(diagonal, torch.int64), inputs.read("query", shifts.gather(1, own))
    dtype = torch.int32 if diagonal is _DIAGONAL else torch.int64
    if sequences.lo > -NO_LIMIT:
        parts.append(("le", inputs.number(sequences.lo, dtype), diagonal))
    if sequences.hi < NO_LIMIT:
        parts.append(("le", diagonal, inputs.number(sequences.hi, dtype)))
    return joined("and", parts)


def _offsets_passed(offsets: Tensor, length: int) -> Tensor:
    lines = torch.arange(length, dtype=offsets.dtype, device=offsets.device).expand(len(offsets), -1)
    return torch.searchsorted(offsets, lines.contiguous(), right=True, out_int32=True)


# Each kind's formula, with the most nodes and tensors that it has.
_LEAVES: dict[type, tuple[Callable[[Any, Inputs], Formula], int, int]] = {
    Band: (_band, 13, 0),
    Documents: (_documents, 6, 2),
    Box: (_box, 13, 4),
    Lines: (_lines, 15, 2),
    Axis: (_axis, 8, 2),
    Sequences: (_sequences, 21, 3),
}


def size_of_pattern(pattern: Pattern) -> tuple[float, int, int]:
    """`size_of`, for `pattern_predicate`."""
    fits = 0 < math.prod(pattern.shape[:-2]) * math.prod(pattern._grid) <= MOST_BLOCKS
    return 32 if fits else math.inf, 3, _grain(pattern.block_size)


def _grain(block_size: int) -> int:
    return block_size if block_size >= 16 else 64


def pattern_predicate(pattern: Pattern) -> Predicate:
    """On the pattern's device."""
    shape, ids = (math.prod(pattern.shape[:-2]), *pattern._grid), pattern._bitmap_ids
    if pattern._bitmaps.shape[0] == 0:
        layout = ids.new_zeros(math.prod(shape), dtype=torch.bool).scatter_(0, pattern._keys(), True)
        return layout_predicate(layout.view(shape), pattern.block_size)
    kinds = ids.new_full((math.prod(shape),), _ABSENT).scatter_(0, pattern._keys(), ids)
    inputs = Inputs(0, 0, pattern.device)
    kind, number = _block_in(kinds.view(shape), pattern.block_size, inputs), inputs.number
    row, column = (("and", x, number(pattern.block_size - 1)) for x in (ROW, COLUMN))
    word = *inputs.read("lookup", pattern._bitmaps), kind, row, ("rshift", column, number(5))
    bit = "and", ("rshift", word, ("and", column, number(31))), number(1)
    partial = "and", ("le", number(0), kind), ("ne", bit, number(0))
    return inputs.predicate(("or", ("eq", kind, number(FULL)), partial))


def layout_predicate(layout: Tensor, block_size: int) -> Predicate:
    """For a contiguous bool `(entries, R, C)` that nothing writes."""
    inputs = Inputs(0, 0, layout.device)
    return inputs.predicate(_block_in(layout, block_size, inputs))


def row_predicate(rows: Tensor) -> Predicate:
    """For a contiguous bool `(entries, N)` that nothing writes, which holds for every query."""
    inputs = Inputs(0, 0, rows.device)
    return inputs.predicate(inputs.read("key", rows))


def _block_in(table: Tensor, block_size: int, inputs: Inputs) -> Formula:
    inputs.grain, shift = _grain(block_size), inputs.number(block_size.bit_length() - 1)
    if table.shape[0] == 1:
        return *inputs.read("lookup", table[0]), ("rshift", ROW, shift), ("rshift", COLUMN, shift)
    entry = inputs.read("scalar", torch.arange(table.shape[0], dtype=torch.int32, device=table.device))
    return *inputs.read("lookup", table), entry, ("rshift", ROW, shift), ("rshift", COLUMN, shift)
