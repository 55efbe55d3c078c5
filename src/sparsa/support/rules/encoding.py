"""Rules as lists of integers. Saved masks hold these lists, so codes may be added but never changed.

A rule is its code, then its fields, then its parts::

    BAND lo hi step
    DOCUMENTS side count row_offsets[count + 1] column_offsets[count + 1]
    BOX entries bounds[entries * 4]
    LINES direction entries count indices[entries * count]
    ALL_OF | ANY_OF | NOT count parts[count]
    AXIS stride size starts[size] stops[size]
    BLOCKS size entries rows n partial offsets[entries * rows + 1] columns[n] ids[n] bitmaps[partial * words]

A rule that holds tensors starts with `HELD words`. Its tensors follow one another in that many int32 words outside the
list, each padded to 16 bytes. In the list, a tensor is `dtype dimensions sizes[dimensions]`::

    SEQUENCES lo hi count offsets[count]      (one tensor for both sides, or the rows' and the columns')
    PREDICATE grain expression count of_queries[count] count of_keys[count] count tables[count]

`scores/encoding.py` lists an expression. A tensor that occurs again is `-1 n`, where it was the `n`th.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern.pattern import Pattern
from sparsa.scores import encoding as expressions
from sparsa.support.rules.axis import Axis
from sparsa.support.rules.base import Array, Rule
from sparsa.support.rules.blocks import SMALLEST_BLOCK, Blocks
from sparsa.support.rules.gathered import Gathered
from sparsa.support.rules.leaves import Band, Box, Documents, Lines
from sparsa.support.rules.logic import AllOf, AnyOf, Not
from sparsa.support.rules.predicate import Predicate
from sparsa.support.rules.sequences import NO_LIMIT, Sequences

BAND, DOCUMENTS, BOX, LINES, ALL_OF, ANY_OF, NOT, AXIS, BLOCKS = range(1, 10)
GATHERED = 24  # only ever written for the C++ planner
HELD, SEQUENCES, PREDICATE = range(32, 35)
_REPEAT = -1
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_COMBINATIONS: dict[int, type[AllOf | AnyOf | Not]] = {ALL_OF: AllOf, ANY_OF: AnyOf, NOT: Not}
_COMBINATION_CODES = {kind: code for code, kind in _COMBINATIONS.items()}


def encode(rule: Rule, held: list[Tensor] | None = None) -> list[Array | tuple[int, ...]]:
    """The pieces of the rule's list, to be concatenated. Its tensors are appended to `held`."""
    if isinstance(rule, Sequences):
        sides = [rule.row_offsets, rule.column_offsets][: 1 + (rule.row_offsets is not rule.column_offsets)]
        return [(SEQUENCES, rule.lo, rule.hi), *_described(sides, held)]
    if isinstance(rule, Predicate):
        groups = (piece for tensors in rule.traced[1:4] for piece in _described(tensors, held))  # type: ignore[arg-type]
        return [(PREDICATE, rule.grain), expressions.encode(rule.expression, rule.numbers), *groups]
    if isinstance(rule, Band):
        return [(BAND, rule.lo, rule.hi, rule.step)]
    if isinstance(rule, Documents):
        return [(DOCUMENTS, rule.side, len(rule.row_offsets) - 1), rule.row_offsets, rule.column_offsets]
    if isinstance(rule, Box):
        return [(BOX, rule.entries), rule.bounds.ravel()]
    if isinstance(rule, Lines):
        return [(LINES, rule.direction, *rule.indices.shape), rule.indices.ravel()]
    if isinstance(rule, Axis):
        return [(AXIS, rule.stride, len(rule.starts)), rule.starts, rule.stops]
    if isinstance(rule, Blocks):
        pattern = rule.pattern
        tables = pattern.row_offsets, pattern.column_indices, pattern._ids(), pattern._bitmaps
        head = BLOCKS, pattern.block_size, rule.entries, pattern._grid[0], pattern.nnz, len(pattern._bitmaps)
        return [head, *[table.numpy().ravel() for table in tables]]
    if isinstance(rule, Gathered):
        return [
            (GATHERED, rule.direction, *rule.indices.shape),
            rule.firsts,
            rule.indices.ravel(),
            *encode(rule.source),
        ]
    assert isinstance(rule, AllOf | AnyOf | Not)
    pieces = [piece for part in rule.parts for piece in encode(part, held)]
    return [(_COMBINATION_CODES[type(rule)], len(rule.parts)), *pieces]


def _described(tensors: Sequence[Tensor], held: list[Tensor] | None) -> list[tuple[int, ...]]:
    pieces: list[tuple[int, ...]] = [(len(tensors),)]
    for x in tensors:
        assert held is not None
        if (place := next((n for n, other in enumerate(held) if other is x), None)) is None:
            held.append(x)
        pieces.append((_DTYPES.index(x.dtype), x.dim(), *x.shape) if place is None else (_REPEAT, place))
    return pieces


def packed(held: Sequence[Tensor], device: torch.device) -> Tensor:
    """Contiguous tensors as new int32 words."""
    if not held:
        return torch.empty(0, dtype=torch.int32, device=device)
    gap = torch.zeros(16, dtype=torch.uint8, device=held[0].device)
    pieces = [
        piece for x in held for piece in (x.as_strided((x.numel(),), (1,)).view(torch.uint8), gap[: -x.nbytes % 16])
    ]
    return torch.cat(pieces).view(torch.int32)


class Reader:
    """Reads a list that may come from a file: whatever does not describe a mask of the given size is a ValueError."""

    def __init__(self, numbers: Array, entries: int, rows: int, columns: int, words: Tensor | None = None) -> None:
        """`words` hold the rule's tensors. On a GPU they are not checked, so rules must be safe whatever they hold."""
        self._words, self._held = words, list[Tensor]()
        self._rest, self._entries, self._rows, self._columns = numbers, entries, rows, columns

    def take(self, count: int) -> Array:
        """The next `count` numbers."""
        self._require(0 <= count <= len(self._rest), f"it needs {count} more numbers but has {len(self._rest)}")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def last_rule(self) -> Rule:
        """The rule that makes up the rest of the list."""
        try:
            rule = self._rule()
        except RecursionError:
            raise ValueError("invalid description of a mask: its rules are nested too deeply") from None
        self._require(len(self._rest) == 0, f"{len(self._rest)} numbers follow its end")
        return rule

    def _require(self, condition: object, fault: str) -> None:
        if not condition:
            raise ValueError(f"invalid description of a {self._rows} x {self._columns} mask: {fault}")

    def _rule(self) -> Rule:
        code = int(self.take(1)[0])
        leaves = {BAND: self._band, DOCUMENTS: self._documents, BOX: self._box, LINES: self._lines, AXIS: self._axis}
        if code in leaves:
            return leaves[code]()
        if code == BLOCKS:
            return self._blocks()
        if code in (SEQUENCES, PREDICATE):
            return self._sequences() if code == SEQUENCES else self._predicate()
        self._require(code in _COMBINATIONS, f"unknown rule {code}")
        count = int(self.take(1)[0])
        self._require(count == 1 if code == NOT else count >= 0, f"a combination of {count} rules")
        return _COMBINATIONS[code](tuple(self._rule() for _ in range(count)))

    def _tensor(self) -> Tensor:
        code, dimensions = self.take(2).tolist()
        if code == _REPEAT:
            self._require(0 <= dimensions < len(self._held), f"it repeats tensor {dimensions} of {len(self._held)}")
            return self._held[dimensions]
        shape = self.take(dimensions).tolist()
        self._require(0 <= code < len(_DTYPES) and min(shape, default=0) >= 0, f"a tensor {shape} of type {code}")
        dtype, count = _DTYPES[code], math.prod(shape)
        size = (count * dtype.itemsize + 15) // 16 * 4
        self._require(self._words is not None and size <= self._words.shape[0], f"a tensor {shape} has no data")
        assert self._words is not None
        words, self._words = self._words[:size], self._words[size:]
        if dtype is torch.bool and words.is_cpu:
            self._require((words.view(torch.uint8)[:count] <= 1).all(), "a bool is neither 0 nor 1")
        self._held.append(words.view(dtype)[:count].view(shape))
        return self._held[-1]

    def _tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensor() for _ in range(int(self.take(1)[0])))

    def _sequences(self) -> Rule:
        (lo, hi), sides = self.take(2).tolist(), self._tensors()
        self._require(max(abs(lo), abs(hi)) <= NO_LIMIT, f"sequences with a band from {lo} to {hi}")
        self._require(len(sides) in (1, 2), f"sequences with {len(sides)} sides")
        for x in sides:
            valid = x.dim() == 2 and x.shape[0] in (1, self._entries) and 0 < x.shape[1] == sides[0].shape[1]
            self._require(valid and x.dtype in (torch.int32, torch.int64), f"offsets {tuple(x.shape)} of {x.dtype}")
            self._require(not x.is_cpu or (x[:, 1:] >= x[:, :-1]).all(), "the offsets of sequences go down")
        return Sequences(sides[0], sides[-1], lo, hi)

    def _predicate(self) -> Rule:
        (grain,), (expression, numbers) = self.take(1).tolist(), expressions.decode(self.take)
        self._require(grain in (16, 32, 64, 128), f"a predicate for tiles of {grain}")
        rule = Predicate(expression, self._tensors(), self._tensors(), self._tensors(), numbers, grain)
        expressions.check_inputs(rule.traced, self._entries, self._rows, self._columns)
        return rule

    def _band(self) -> Rule:
        lo, hi, step = self.take(3).tolist()
        valid = step > 0 and (hi - lo) % step == 0 and max(abs(lo), abs(hi), step) <= 2**33
        self._require(valid, f"a band from {lo} to {hi} with step {step}")
        return Band(lo, hi, step)

    def _documents(self) -> Rule:
        side, count = self.take(2).tolist()
        self._require(abs(side) <= 1 and count >= 0, f"{count} documents with side {side}")
        row_offsets, column_offsets = self.take(count + 1), self.take(count + 1)
        for offsets, length in (row_offsets, self._rows), (column_offsets, self._columns):
            valid = offsets[0] == 0 and offsets[-1] == length and (offsets[1:] >= offsets[:-1]).all()
            self._require(valid, f"document offsets do not rise from 0 to {length}")
        return Documents(row_offsets, column_offsets, side)

    def _table(self, entries: int, count: int, lowest: int, highest: int) -> Array:
        self._require(entries in (1, self._entries), f"a rule for {entries} entries, not 1 or {self._entries}")
        table = self.take(entries * count).reshape(entries, count)
        self._require(np.all((lowest <= table) & (table <= highest)), f"an index outside {lowest}..{highest}")
        return table

    def _box(self) -> Rule:
        return Box(self._table(int(self.take(1)[0]), 4, 0, max(self._rows, self._columns)))

    def _lines(self) -> Rule:
        direction, entries, count = self.take(3).tolist()
        self._require(0 <= direction <= 2 and count > 0, f"{count} lines in direction {direction}")
        lowest = -self._rows if direction == Lines.DIAGONALS else 0
        return Lines(self._table(entries, count, lowest, max(self._rows, self._columns)), direction)

    def _axis(self) -> Rule:
        stride, size = self.take(2).tolist()
        valid = stride > 0 and size > 0 and stride * size <= max(self._rows, self._columns)
        self._require(valid, f"an axis of {size} coordinates with stride {stride}")
        starts, stops = edges = self._table(1, 2 * size, 0, size).reshape(2, size)
        self._require((np.diff(edges) >= 0).all() and (starts <= stops).all(), "an axis's intervals go down")
        return Axis(stride, starts, stops)

    def _blocks(self) -> Rule:
        size, entries, rows, count, partial = self.take(5).tolist()
        valid = size in (SMALLEST_BLOCK, 64, 128) and entries in (1, self._entries) and rows == -(-self._rows // size)
        self._require(valid, f"{rows} rows of blocks of size {size} for {entries} entries")
        lengths = entries * rows + 1, count, count, partial * size * size // 32
        offsets, columns, ids, words = (torch.from_numpy(self.take(length).copy()) for length in lengths)
        shape, bitmaps = (entries, self._rows, self._columns), words.int().view(partial, size, size // 32)
        return Blocks(Pattern._checked(offsets, columns, shape, size, *([ids, bitmaps] if partial else []))[0])
