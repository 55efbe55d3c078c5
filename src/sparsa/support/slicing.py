"""Slices, padding and broadcasting of a support's rows and columns.

Each is pushed into the leaves, so that kernels see the kinds of rule that they know. What a leaf cannot express becomes
a predicate.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.validate import checked_shape
from sparsa.scores.scalars import Untraceable
from sparsa.scores.tracer import Trace
from sparsa.support import covering, formulas, transfer
from sparsa.support.rules import Axis, Band, Blocks, Box, Documents, Lines, Rule, Sequences, all_of, any_of, negation
from sparsa.support.rules.base import Array
from sparsa.support.rules.logic import NOTHING, AllOf, AnyOf, Not
from sparsa.support.rules.predicate import Predicate
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support

_CPU = torch.device("cpu")
_FAR = 2**33  # past every diagonal


class Slice(NamedTuple):
    """Line `n` of `count` new ones is line `start + n * step` of `length` old ones, or empty if there is no such line.

    The step is 0 only to repeat a single line, and 1 wherever lines are added.
    """

    start: int
    step: int
    count: int  # type: ignore[assignment]
    length: int

    @staticmethod
    def broadcast(length: int, count: int) -> "Slice":
        return Slice(0, int(length == count), count, length)

    @property
    def cuts_end(self) -> bool:
        return self.start + self.count < self.length

    @property
    def pads(self) -> bool:
        return self.start < 0 or self.start + (self.count - 1) * self.step >= self.length

    def edge(self, old: Any) -> Any:
        """The first new line that comes from `old` or later. It takes int64 arrays and tensors."""
        if self.step == 0:
            return old.clip(0, 1) * self.count
        old = old.clip(0, self.length)
        if (self.start, self.step) != (0, 1):
            old = old - self.start if self.step == 1 else (old + (self.step - 1 - self.start)) // self.step
        return old.clip(0, self.count)

    def source(self, new: Any) -> Any:
        """The nearest old line."""
        old = new if (self.start, self.step) == (0, 1) else new * self.step + self.start
        return old.clamp(0, self.length - 1) if self.pads else old


def sliced(support: Support, rows: Slice, columns: Slice, fill: bool = False) -> Support:
    """These rows and columns, with `fill` in the added ones. Only a pattern with no host copy waits for a GPU."""
    if fill and (rows.pads or columns.pads):
        inner = sliced(support, rows, columns)
        return inner | Support(inner.shape, negation(_whole(rows, columns)))
    if all(side == (0, 1, side.length, side.length) for side in (rows, columns)):
        return support
    storage = support.storage_block_size
    shape = checked_shape((*support.shape[:-2], rows.count, columns.count), storage)
    if 0 in shape or any(len(set(side.edge(np.array([0, side.length])))) == 1 for side in (rows, columns)):
        return Support(shape, NOTHING, storage=storage)
    rule, explicit = _rule(support.rule, rows, columns), support.explicit
    if explicit is not None:
        pattern = covering.stacked(covering.planning_copy(explicit))
        if rows.step and columns.step:
            explicit = covering.moved(_pattern(pattern, rows, columns), explicit.device)
        else:
            rule, explicit = all_of([rule, _repeated(pattern.to_dense(), rows, columns)]), None
    elif (rows.pads or columns.pads) and not _is_confined(rule):
        rule = all_of([rule, _whole(rows, columns)])
    return Support(shape, rule, explicit, storage).bounded()


def broadcast(support: Support, rows: int, columns: int) -> Support:
    """The support with a single row or column repeated."""
    if support.shape[-2:] == (rows, columns):
        return support
    sides = Slice.broadcast(support.shape[-2], rows), Slice.broadcast(support.shape[-1], columns)
    return support._cached((broadcast, rows, columns), sliced, support, *sides)


def _is_confined(rule: Rule) -> bool:
    """Whether a result of `_rule` keeps nothing in the added lines."""
    if isinstance(rule, AllOf | AnyOf):
        return (any if isinstance(rule, AllOf) else all)(map(_is_confined, rule.parts))
    return isinstance(rule, Box | Documents | Sequences | Blocks)


def _whole(rows: Slice, columns: Slice) -> Rule:
    return _box(Box(np.array([[0, rows.length, 0, columns.length]])), rows, columns)


def _rule(rule: Rule, rows: Slice, columns: Slice) -> Rule:
    """It may keep anything in the added lines."""
    if isinstance(rule, AllOf | AnyOf | Not):
        parts = [_rule(part, rows, columns) for part in rule.parts]
        return negation(parts[0]) if isinstance(rule, Not) else (all_of if isinstance(rule, AllOf) else any_of)(parts)
    repeats = rows.step == 0 or columns.step == 0
    if repeats and not rule.holds_tensors and not isinstance(rule, Box):
        return _repeated(_blocks_of(rule, rows, columns).to_dense(), rows, columns)
    exact = _LEAVES[type(rule)](rule, rows, columns) if type(rule) in _LEAVES else None
    return exact or _traced(rule, rows, columns)


def _blocks_of(rule: Rule, rows: Slice, columns: Slice) -> Pattern:
    return Support((rule.entries, rows.length, columns.length), rule)._distinct_pattern(128)


def _traced(rule: Rule, rows: Slice, columns: Slice) -> Rule:
    tensors = rule.tensors if isinstance(rule, Predicate) else [rule.row_offsets] if isinstance(rule, Sequences) else []
    device = tensors[0].device if tensors else _CPU
    whole = formulas.predicate_of(rule, rows.length, columns.length, device)
    trace = Trace((rule.entries, rows.count, columns.count), device)
    try:
        result = trace.follow(lambda b, h, i, j: whole.keeps(h, rows.source(i), columns.source(j)))
        return Predicate(*trace.finish(result))
    except Untraceable:  # The expression has grown past its limit.
        return _rule(Blocks(_blocks_of(rule, rows, columns)), rows, columns)


def _repeated(kept: Tensor, rows: Slice, columns: Slice) -> Rule:
    """The rule of a dense `(entries, M, N)` of which one line is repeated."""
    if rows.step:
        return _repeated(kept.mT, columns, rows).transposed()
    return key_rule(kept[:, 0].expand(-1, columns.count).cpu().numpy(), rows.count)


def key_rule(kept: Array, rows: int) -> Rule:
    """The same keys for every query, from bool `(entries, N)`: padding then costs kernels two comparisons."""
    columns, first, count = kept.shape[1], kept.argmax(1), kept.sum(1)
    if ((count == 0) | (first + count == columns - kept[:, ::-1].argmax(1))).all():
        return Box(np.stack([0 * first, 0 * first + rows, first, first + count], 1))
    return _listed(np.arange(columns), kept, Lines.COLUMNS, columns)


def _listed(indices: Array, kept: Array, direction: int, outside: int) -> Rule:
    """Each entry's lines, filled up with repeats of its first. One that keeps none lists a line outside the shape."""
    order = np.argsort(~kept, axis=1, kind="stable")[:, : max(1, kept.sum(1).max())]
    indices, kept = (np.take_along_axis(np.broadcast_to(x, kept.shape), order, 1) for x in (indices, kept))
    return Lines(np.where(kept, indices, np.where(kept[:, :1], indices[:, :1], outside)), direction)


def _band(band: Band, rows: Slice, columns: Slice) -> Rule | None:
    if rows.step != columns.step or rows.step == 0:
        return None
    if band.step == 1:  # An end that cut nothing stays open, so that causal masks of any length are one rule.
        band = Band(
            -_FAR if band.lo <= 1 - rows.length else band.lo, _FAR if band.hi >= columns.length - 1 else band.hi
        )
    # The new diagonal `d` is the old `d * scale + shift`.
    scale, shift = rows.step, columns.start - rows.start
    common = math.gcd(scale, band.step)
    if (band.lo - shift) % common:
        return NOTHING
    step, lo = band.step // common, -((shift - band.lo) // scale)
    lo += ((band.lo - shift) // common * pow(scale // common, -1, step) - lo) % step
    return Band(lo, (band.hi - shift) // scale, step).within(-rows.count, columns.count)


def _box(box: Box, rows: Slice, columns: Slice) -> Rule:
    return Box(np.concatenate([rows.edge(box.bounds[:, :2]), columns.edge(box.bounds[:, 2:])], 1))


def _lines(lines: Lines, rows: Slice, columns: Slice) -> Rule | None:
    if lines.direction != Lines.DIAGONALS:
        (start, step, stop, _), first = (rows, columns)[lines.direction], 0
    elif rows.step == columns.step:
        start, step, stop, first = columns.start - rows.start, rows.step, columns.count, 1 - rows.count
    else:
        return None
    indices, between = np.divmod(lines.indices - start, step)
    return _listed(indices, (between == 0) & (first <= indices) & (indices < stop), lines.direction, stop)


def _axis(axis: Axis, rows: Slice, columns: Slice) -> Rule | None:
    fits = axis._period <= max(rows.count, columns.count)
    return axis if fits and all(side.step == 1 and side.start % axis._period == 0 for side in (rows, columns)) else None


def _documents(documents: Documents, rows: Slice, columns: Slice) -> Rule | None:
    row_offsets, column_offsets, side = documents.row_offsets, documents.column_offsets, documents.side
    if side != Documents.BOTH and any(x.step != 1 or x.cuts_end for x in (rows, columns)):
        # The diagonal runs through each document's end, which would move.
        if not np.array_equal(row_offsets, column_offsets):
            return _sequences(as_sequences(documents), rows, columns)
        band = Band(-_FAR, 0) if side == Documents.BELOW else Band(0, _FAR)
        return _rule(AllOf((band, Documents(row_offsets, column_offsets, Documents.BOTH))), rows, columns)
    down, across = rows.edge(row_offsets), columns.edge(column_offsets)
    # Added lines are documents with no keys, or with no queries.
    if down[0] or across[0]:
        down, across = np.append([0, down[0]], down), np.append([0, 0], across)
    if (down[-1], across[-1]) != (rows.count, columns.count):
        down, across = np.append(down, [rows.count] * 2), np.append(across, [across[-1], columns.count])
    return Documents(down, across, side)


def as_sequences(documents: Documents) -> Sequences:
    """The same rule, on the CPU."""
    sides = [documents.row_offsets, documents.column_offsets]
    offsets = transfer.uploaded([side[None] for side in sides[: 2 - np.array_equal(sides[0], sides[1])]], _CPU)
    lo = 0 if documents.side == Documents.ABOVE else -NO_LIMIT
    return Sequences(offsets[0], offsets[-1], lo, 0 if documents.side == Documents.BELOW else NO_LIMIT)


def _sequences(sequences: Sequences, rows: Slice, columns: Slice) -> Rule | None:
    down, across, lo, hi = sequences.row_offsets, sequences.column_offsets, sequences.lo, sequences.hi
    if lo <= -NO_LIMIT and hi >= NO_LIMIT:
        edges = rows.edge(down.long())
        return Sequences(edges, edges if down is across and rows == columns else columns.edge(across.long()))
    if down is across:
        band = Band(-_FAR if lo <= -NO_LIMIT else lo, _FAR if hi >= NO_LIMIT else hi)
        return _rule(AllOf((band.within(-rows.length, columns.length), Sequences(down, down))), rows, columns)
    if rows.step != 1 or columns.step != 1:
        return None
    shifted = Sequences((down.long() - rows.start).clamp_(0), (across.long() - columns.start).clamp_(0), lo, hi)
    return all_of([shifted, _whole(rows, columns)]) if rows.pads or columns.pads else shifted


def _pattern(pattern: Pattern, rows: Slice, columns: Slice) -> Pattern:
    """For a stacked pattern, and steps above 0. Each block falls into at most two by two new ones."""
    size, (entry, *places) = pattern.block_size, pattern._coordinates()
    shape = (pattern.shape[0], rows.count, columns.count)
    height, width = (-(-count // size) for count in shape[1:])
    firsts, reached = [], []
    for side, place in zip((rows, columns), places, strict=True):
        first, stop = side.edge(place * size), side.edge((place + 1) * size)
        firsts.append(first // size)
        reached.append(torch.stack([first < stop, (firsts[-1] + 1) * size < stop], 1))
    blocks, down, across = (reached[0][:, :, None] & reached[1][:, None]).nonzero(as_tuple=True)
    keys, order = ((entry[blocks] * height + firsts[0][blocks] + down) * width + firsts[1][blocks] + across).sort()
    if size == 1 or len(keys) == 0:
        return Pattern._from_blocks(keys // width, keys % width, shape, size)

    # A piece's bits follow from its bitmap and from where it lies in its block. Most pieces are alike in those.
    blocks, fields = blocks[order], []
    for side, place, target in (rows, places[0], keys // width % height), (columns, places[1], keys % width):
        origin = place[blocks] * size
        fields += [side.start + target * size * side.step - origin, (side.length - origin).clamp(max=size)]
    cases = pattern._ids()[blocks].long()
    for field in fields:
        values, inverse = torch.unique(field, return_inverse=True)
        distinct, cases = torch.unique(cases * len(values) + inverse, return_inverse=True)
    pieces = torch.arange(len(cases), device=pattern.device)
    examples = torch.zeros_like(distinct).scatter_reduce_(0, cases, pieces, "amax")
    words_of, table, lines = pattern._words(), [], torch.arange(size, device=pattern.device)
    for part in bitmaps.chunks(len(examples), 8 * size * size):
        top, tall, left, wide = (field[examples[part], None] for field in fields)
        i, j = top + lines * rows.step, left + lines * columns.step
        bits = bitmaps.unpack(words_of(blocks[examples[part]]), size)
        bits = bits.take_along_dim(i.clamp(0, size - 1)[..., None], 1).take_along_dim(j.clamp(0, size - 1)[:, None], 2)
        table.append(bitmaps.pack(bits & ((i >= 0) & (i < tall))[..., None] & ((j >= 0) & (j < wide))[:, None]))
    piece_words, (keys, owners) = torch.cat(table), torch.unique_consecutive(keys, return_inverse=True)

    def words(part: slice) -> Tensor:
        own = slice(*torch.searchsorted(owners, owners.new_tensor([part.start, part.stop])).tolist())
        empty = piece_words.new_zeros(part.stop - part.start, *piece_words.shape[1:])
        # Pieces never overlap, so adding their bits unites them.
        return empty.index_add_(0, owners[own] - part.start, piece_words[cases[own]])

    return Pattern._from_blocks(keys // width, keys % width, shape, size, words)


_LEAVES: dict[type, Callable[[Any, Slice, Slice], Rule | None]] = {
    Band: _band,
    Box: _box,
    Lines: _lines,
    Axis: _axis,
    Documents: _documents,
    Sequences: _sequences,
    Blocks: lambda blocks, rows, columns: Blocks(_pattern(blocks.pattern, rows, columns)),
}
