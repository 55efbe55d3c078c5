"""The entries that attention may see: the plain object behind a `Mask`."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern.algebra import complement, count_entries
from sparsa.pattern.bitmaps import word_count
from sparsa.pattern.pattern import Pattern
from sparsa.pattern.validate import ceil_div, check_block_count, check_memory, checked_shape
from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import Tables, tables_of
from sparsa.support import counting, covering
from sparsa.support.rules import EVERYTHING, Band, Blocks, Box, Documents, Rule, all_of, any_of, factors, negation
from sparsa.support.rules.base import Array
from sparsa.support.rules.blocks import SMALLEST_BLOCK
from sparsa.support.rules.encoding import HELD, Reader, encode, packed
from sparsa.support.rules.logic import simplified
from sparsa.support.spans import Outline, outline_of
from sparsa.support.tiles import Tiles

Derived = TypeVar("Derived")
DEFAULT_BLOCK_SIZE = 64
MOST_DEPTH, MOST_LEAVES = 32, 4096  # of a rule; a larger one is replaced by its blocks
_MOST_REPLACING_BLOCKS = 1 << 24
_MOST_LISTED_BLOCKS = 1 << 20  # A union or a complement with more stays a rule.
_BYTES_PER_BLOCK = 16  # while a pattern is built
_CPU = torch.device("cpu")


def _table_registry(remembered: int) -> Callable[[bytes, tuple[int, ...]], Tables]:
    """Finds the tables of a support that is alive or was recently, so that rebuilding a mask each step is cheap."""
    live: weakref.WeakValueDictionary[Hashable, Tables] = weakref.WeakValueDictionary()
    return functools.lru_cache(remembered)(lambda program, shape: live.setdefault((program, shape), Tables()))


_rule_tables = _table_registry(32)


def _tables_for(explicit: Pattern | None, program: bytes, shape: tuple[int, ...]) -> Tables:
    registry = _rule_tables if explicit is None else explicit._cached("supports", lambda: _table_registry(8))
    return registry(program, shape)


class Support:
    """`rule & explicit` over `shape = (*lead, M, N)`. Immutable.

    The rule and the explicit pattern each have one leading entry, shared by all, or one for each of `prod(lead)`.
    So reshaping the leading dimensions, or expanding a single entry, changes `shape` alone.
    """

    _planned_grain: int | None = None  # kept for `lowering`, which every call asks

    def __init__(
        self, shape: Sequence[int], rule: Rule = EVERYTHING, explicit: Pattern | None = None, storage: int | None = None
    ) -> None:
        self.shape, self.rule, self.explicit = torch.Size(shape), rule, explicit
        self.storage = storage  # the block size that the user asked for
        if rule.holds_tensors:  # No other support is known to equal it.
            self._tables = Tables(is_capturing())

    @staticmethod
    def of(pattern: Pattern) -> Support:
        return Support(pattern.shape, explicit=pattern)

    @staticmethod
    def everything(q_len: int, kv_len: int) -> Support:
        return Support((q_len, kv_len))

    @staticmethod
    def up_to(q_len: int, kv_len: int, diagonal: int) -> Support:
        """`j - i <= diagonal`."""
        return Support((q_len, kv_len), Band(-q_len, diagonal))

    @staticmethod
    def of_band(q_len: int, kv_len: int, lo: int, hi: int, step: int = 1) -> Support:
        """`lo <= j - i <= hi` in raw indices, on the diagonals a multiple of `step` from `lo`."""
        return Support((q_len, kv_len), Band(lo, hi, step).within(-q_len, kv_len))

    @staticmethod
    def of_documents(lengths: Any, kv_lengths: Any = None, causal: bool = False) -> Support:
        """From trusted lengths, as lists or arrays. Causality aligns at each document's end."""
        rows = _offsets(lengths)
        columns = rows if kv_lengths is None else _offsets(kv_lengths)
        shape = checked_shape((int(rows[-1]), int(columns[-1])), DEFAULT_BLOCK_SIZE)
        return Support(shape, Documents(rows, columns, Documents.BELOW if causal else Documents.BOTH))

    @functools.cached_property
    def program(self) -> bytes:
        """All but the shape and the pattern's indices, as int64.

        `storage` or 0, the pattern's block size or 0, the number of its leading dimensions, those, then the rule.
        """
        return self._listed(encode(self.rule)).tobytes()

    def _listed(self, pieces: Sequence[Any]) -> Array:
        lead = () if self.explicit is None else self.explicit.shape[:-2]
        return np.concatenate([(self.storage or 0, self.block_size or 0, len(lead), *lead), *pieces], dtype=np.int64)

    def to_tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        """Five new 1-D tensors, whatever the family: the program, on the CPU, and aliases of the pattern's indices.

        If the rule holds tensors, nothing is an alias, and they follow the pattern's bitmaps in the fifth.
        """
        if self.rule.holds_tensors:
            with torch.inference_mode(False):  # `tables_of` needs version counters.
                return self._with_held_tensors(device)
        program = torch.from_numpy(np.frombuffer(self.program, np.int64).copy())
        if self.explicit is None:
            return program, *[torch.empty(0, dtype=torch.int32, device=device) for _ in range(4)]
        return program, *[tensor.as_strided((tensor.numel(),), (1,)).detach() for tensor in self.explicit._tensors]

    def _with_held_tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        held: list[Tensor] = []
        pieces = encode(self.rule, held)
        words = packed(held, device)
        program = torch.from_numpy(self._listed([(HELD, words.shape[0]), *pieces]))
        if self.explicit is None:
            indices = [words.new_empty(0) for _ in range(3)]
        else:
            indices = [x.clone() for x in self.explicit._tensors[:3]]
            words = torch.cat([self.explicit._bitmaps.flatten(), words.to(self.explicit.device)])
        # Both objects are new, so whoever presents them, unwritten, means this support.
        tables_of(program, words).put(Support, self)
        return program, *indices, words

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor], shape: Sequence[int]) -> Support:
        """The inverse of `to_tensors`, with the derived tables of an equal support if there is one."""
        numbers, shape, explicit = tensors[0].cpu().numpy(), tuple(shape), None
        storage, block_size, lead_count = numbers[:3].tolist()
        listed, bitmaps, words = numbers[3 + lead_count :], tensors[4], None
        if len(listed) > 2 and listed[0] == HELD:
            if (known := tables_of(tensors[0], tensors[4]).peek(Support)) is not None and known.shape == shape:
                return known
            if not 0 <= listed[1] <= len(bitmaps):
                raise ValueError(f"invalid description of a mask: it needs {listed[1]} words but has {len(bitmaps)}")
            bitmaps, words = bitmaps.split([len(bitmaps) - int(listed[1]), int(listed[1])])
            words = words.clone() if words.storage_offset() % 4 else words
        if block_size:
            indices = *tensors[1:4], bitmaps.view(-1, block_size, word_count(block_size))
            explicit = Pattern._from_tensors(indices, (*numbers[3 : 3 + lead_count].tolist(), *shape[-2:]), block_size)
            if explicit._versions is None and explicit.device.type != "cpu":  # It was computed in a graph.
                covering.never_waiting(explicit)
        if words is not None:
            rule = Reader(listed[2:].copy(), math.prod(shape[:-2]), shape[-2], shape[-1], words).last_rule()
            return Support(shape, rule, explicit, storage or None)
        program = numbers.tobytes()
        tables = _tables_for(explicit, program, shape)
        listed = np.frombuffer(program, np.int64)[3 + lead_count :]
        rule = tables.get(Rule, lambda: Reader(listed, math.prod(shape[:-2]), shape[-2], shape[-1]).last_rule())
        support = Support(shape, rule, explicit, storage or None)
        support.__dict__.update(program=program, _tables=tables)
        return support

    @functools.cached_property
    def _tables(self) -> Tables:
        return _tables_for(self.explicit, self.program, tuple(self.shape))

    def own_tables(self) -> None:
        """Stops the support from looking for an equal one's tables, unless it has them already."""
        self.__dict__.setdefault("_tables", Tables())

    def _cached(self, key: Hashable, build: Callable[..., Derived], *arguments: Any) -> Derived:
        """A derived table, built once for all equal supports."""
        return self._tables.get(key, build, *arguments)

    @property
    def entries(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def block_size(self) -> int | None:
        """The explicit pattern's block size."""
        return None if self.explicit is None else self.explicit.block_size

    @property
    def storage_block_size(self) -> int:
        """The block size of `pattern()`."""
        return self.storage or self.block_size or DEFAULT_BLOCK_SIZE

    def diagonals(self) -> tuple[int, int, int] | None:
        """`(lo, hi, step)` if the whole mask is a band. It may be empty, or reach past the shape."""
        rule = self.rule
        if self.explicit is not None:
            return None
        if type(rule) is Band:
            return rule.lo, rule.hi, rule.step
        return None if factors(rule) else (-self.shape[-2], self.shape[-1], 1)

    @property
    def band(self) -> tuple[int, int, int] | None:
        """`(lo, hi, step)`, within `[-M, N]`, if the whole mask is a band that is not empty."""
        if (diagonals := self.diagonals()) is None:
            return None
        band = Band(*diagonals).within(-self.shape[-2], self.shape[-1])
        return (band.lo, band.hi, band.step) if band.lo <= band.hi else None

    @property
    def mT(self) -> Support:
        def build() -> Support:
            shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
            explicit = None if self.explicit is None else covering.transposed(self.explicit)
            return Support(shape, self.rule.transposed(), explicit, self.storage)

        return self._cached("transposed", build)

    def to(self, device: torch.device) -> Support:
        """The support with its explicit pattern and its rule's tensors on `device`."""
        rule, explicit = self.rule.to(device), self.explicit
        if explicit is not None and explicit.device != device:
            explicit = covering.moved(explicit, device)
        return (
            self
            if rule is self.rule and explicit is self.explicit
            else Support(self.shape, rule, explicit, self.storage)
        )

    def rows(self, start: int, stop: int) -> Support:
        """The same shape, with the rows outside `start..stop` emptied."""
        box = Box(np.array([[start, min(stop, self.shape[-2]), 0, self.shape[-1]]]))
        return Support(self.shape, all_of([self.rule, box]), self.explicit, self.storage)

    def select(self, entries: Array) -> Support:
        """The support whose leading dimensions are those of `entries`, an array of flat leading indices."""
        shape = checked_shape((*entries.shape, *self.shape[-2:]), self.storage_block_size)
        rule, explicit = self.rule, self.explicit
        if entries.size == 0:
            return Support(shape, storage=self.storage_block_size)
        if entries.size != self.entries or not np.array_equal(entries.ravel(), np.arange(entries.size)):
            rule = rule.select(entries.ravel())
            if explicit is not None and math.prod(explicit.shape[:-2]) > 1:
                explicit = covering.selected(explicit, entries)
        return Support(shape, rule, explicit, self.storage)

    def expand(self, lead: Sequence[int]) -> Support:
        """The support with its leading dimensions broadcast to `lead`."""
        if self.shape[:-2] == tuple(lead):
            return self
        return self.select(np.broadcast_to(np.arange(self.entries).reshape(self.shape[:-2]), lead))

    def _aligned(self, other: Support) -> tuple[Support, Support, int]:
        storage = combined_block_size(self.storage_block_size, other.storage_block_size)
        if self.shape == other.shape:
            return self, other, storage
        shape = combined_shape(self.shape, other.shape)
        return self.expand(shape[:-2]), other.expand(shape[:-2]), storage

    def __and__(self, other: Support) -> Support:
        first, second, storage = self._aligned(other)
        explicit = second.explicit if first.explicit is None else first.explicit
        if first.explicit is not None and second.explicit is not None and first.explicit is not second.explicit:
            explicit = covering.stacked(first.explicit) & covering.stacked(second.explicit)
        return Support(first.shape, all_of([first.rule, second.rule]), explicit, storage).bounded()

    def __or__(self, other: Support) -> Support:
        first, second, storage = self._aligned(other)
        size = min(filter(None, (first.block_size, second.block_size)), default=None)
        if size is None or not (first._is_worth_listing(size) and second._is_worth_listing(size)):
            return Support(first.shape, any_of([first.as_rule(), second.as_rule()]), storage=storage).bounded()
        return Support(first.shape, EVERYTHING, first._distinct_pattern(size) | second._distinct_pattern(size), storage)

    def __invert__(self) -> Support:
        # The complement of a sparse pattern is nearly dense, which small blocks would store entry by entry.
        size, storage = max(self.block_size or 0, DEFAULT_BLOCK_SIZE), self.storage or self.block_size
        if self.explicit is None or self.rule.holds_tensors or self._grid_size(size) > _MOST_LISTED_BLOCKS:
            return Support(self.shape, negation(self.as_rule()), storage=storage).bounded()
        return Support(self.shape, explicit=complement(self._distinct_pattern(size)), storage=storage)

    def as_rule(self) -> Rule:
        """The rule and the explicit pattern in one. It waits for a GPU if the host has no copy of the pattern."""
        if self.explicit is None:
            return self.rule
        pattern = covering.planning_copy(self.explicit).to(_CPU)
        return all_of([self.rule, Blocks(covering.stacked(pattern.reblock(max(pattern.block_size, SMALLEST_BLOCK))))])

    def bounded(self) -> Support:
        """The same entries, by a rule that is small enough for code that walks it."""
        if self.rule.depth <= MOST_DEPTH and self.rule.leaves <= MOST_LEAVES:
            return self
        rule = simplified(self.rule)
        if rule.depth > MOST_DEPTH or rule.leaves > MOST_LEAVES:
            alone = Support((rule.entries, *self.shape[-2:]), rule)
            if (count := alone._estimated_blocks(128, _MOST_REPLACING_BLOCKS)) > _MOST_REPLACING_BLOCKS:
                raise ValueError(
                    f"a mask of more than {MOST_LEAVES} parts or {MOST_DEPTH} levels of &, | and ~ is stored as at "
                    f"most {_MOST_REPLACING_BLOCKS} blocks of 128 x 128, got {rule.leaves} parts, {rule.depth} levels "
                    f"and {count} blocks in the shape {tuple(self.shape)}"
                )
            rule = Blocks(alone._distinct_pattern(128))
        return Support(self.shape, rule, self.explicit, self.storage)

    def _grid_size(self, block_size: int) -> int:
        return self.entries * ceil_div(self.shape[-2], block_size) * ceil_div(self.shape[-1], block_size)

    def _estimated_blocks(self, block_size: int, most: int) -> int:
        """For a bare rule, and only as exactly as it takes to compare with `most`."""
        if (count := self._grid_size(block_size)) <= most:
            return count
        count = counting.surely_kept(self.rule, *self.shape[-2:]) * self.entries // self.rule.entries // block_size**2
        return count if count > most else self.tile_count(block_size, block_size)

    def _is_worth_listing(self, block_size: int) -> bool:
        """Whether listing the blocks is quick, and reads no tensor of the rule."""
        most = _MOST_LISTED_BLOCKS * self.entries // max(1, self.rule.entries)
        return not self.rule.holds_tensors and (
            self.explicit is not None or self._estimated_blocks(block_size, most) <= most
        )

    def _distinct_pattern(self, block_size: int) -> Pattern:
        """The blocks, shaped `(1 or entries, M, N)`."""
        if self.explicit is not None and not factors(self.rule):
            return covering.stacked(self.explicit.reblock(block_size))
        return covering.pattern_of(self.rule, self.explicit, self.entries, self.shape[-2], self.shape[-1], block_size)

    def pattern(self, block_size: int | None = None) -> Pattern:
        """The same entries as a pattern, on the explicit pattern's device or else the CPU."""
        size = self.storage_block_size if block_size is None else block_size
        checked_shape(self.shape, size)
        if self.explicit is not None and self.explicit.shape == self.shape and not factors(self.rule):
            return self.explicit.reblock(size)
        return self._cached(("pattern", size), self._whole_pattern, size)

    def _whole_pattern(self, block_size: int) -> Pattern:
        if self.explicit is None:
            check_block_count(count := self._estimated_blocks(block_size, 1 << 26))
            check_memory(f"the pattern of a {tuple(self.shape)} mask", count * _BYTES_PER_BLOCK, _CPU)
        return covering.unstacked(self._distinct_pattern(block_size), self.shape)

    def to_dense(self, device: torch.device) -> Tensor:
        """A new bool tensor of the support's shape."""
        if math.prod(self.shape) == 0:
            return torch.zeros(self.shape, dtype=torch.bool, device=device)
        check_memory(f"a dense {tuple(self.shape)} mask", math.prod(self.shape), device)
        distinct = self._distinct_pattern(self.block_size or DEFAULT_BLOCK_SIZE).to(device).to_dense()
        return distinct.expand(self.entries, -1, -1).contiguous().view(self.shape)

    def count(self) -> int:
        """The number of entries kept."""
        if math.prod(self.shape) == 0:
            return 0
        if self.explicit is None:
            *_, rows, columns = self.shape
            counts = counting.cell_counts(self.rule, rows, columns, 1 << max(rows, columns).bit_length())
            return counts.item() * self.entries // self.rule.entries
        pattern = self._distinct_pattern(self.explicit.block_size)
        return count_entries(pattern) * self.entries // pattern.shape[0]

    def _outline(self) -> Outline:
        return outline_of(self.rule, *self.shape[-2:])

    def tile_count(self, height: int, width: int) -> int:
        """About how many tiles `tiles` gives: exactly so for bands, documents and bare patterns on the host."""
        return self._cached(
            ("tile count", height, width),
            lambda: covering.tile_count(self._outline(), self.explicit, self.entries, height, width),
        )

    def tiles(self, height: int, width: int) -> Tiles:
        """The tiles, with sides that are powers of two up to 128. Not cached; the tensors must not be written."""
        return covering.tiles_of(self._outline(), self.explicit, self.entries, height, width)


def _offsets(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.asarray(lengths, np.int64).cumsum(out=offsets[1:])
    return offsets


def combined_block_size(first: int, second: int) -> int:
    """The block size of `&` or `|`: the smaller one, not counting the default."""
    return second if first == DEFAULT_BLOCK_SIZE else first if second == DEFAULT_BLOCK_SIZE else min(first, second)


def combined_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """The shape of `&` or `|`. Sizes may be symbolic."""
    count = max(len(first), len(second)) - 2
    leads = [(1,) * (count + 2 - len(shape)) + tuple(shape[:-2]) for shape in (first, second)]
    pairs = list(zip(*leads, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs) or first[-2] != second[-2] or first[-1] != second[-1]:
        raise ValueError(
            "masks must agree in their last two dimensions and broadcast in the others, "
            f"got shapes {tuple(first)} and {tuple(second)}"
        )
    return *(b if a == 1 else a for a, b in pairs), first[-2], first[-1]
