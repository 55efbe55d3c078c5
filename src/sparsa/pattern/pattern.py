"""The `Pattern` class."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import algebra, compiled, gpu, products, validate
from sparsa.pattern import bitmaps as bitmap_tools
from sparsa.pattern.bitmaps import FULL, BitmapPool, chunks, no_bitmaps
from sparsa.pattern.csr import offsets_of as offsets_of
from sparsa.pattern.csr import rows_of as rows_of
from sparsa.pattern.retile import retile
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import Tables, keep_if_capturing
from sparsa.runtime.torch_private.interception import constant, outside_transforms
from sparsa.runtime.torch_private.subclass import data_dependence_error, eager_after_breaks, in_fake_mode
from sparsa.runtime.torch_private.versions import versions

Derived = TypeVar("Derived")
_FORMAT_VERSION = 1

# Eagerly built patterns by the addresses of their indices, which cannot be reused while the pattern holds them.
# Indices computed inside a compiled graph are never listed: their memory may be rewritten unnoticed.
_live: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()
_constants: weakref.WeakValueDictionary[int, ConstantIndices] = weakref.WeakValueDictionary()


def _identity(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Hashable:
    offsets, columns, ids, bitmaps = tensors
    return offsets.data_ptr(), columns.data_ptr(), ids.data_ptr(), bitmaps.data_ptr(), tuple(shape), block_size


def _listed(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Pattern | None:
    found = _live.get(_identity(tensors, shape, block_size))
    return found if found is not None and found._versions == versions(found._tensors) else None


class Pattern:
    """Which entries of a `(*lead, M, N)` tensor are present: square blocks, with a bitmap for each partial one.

    A pattern is immutable. `row_offsets` and `column_indices` are one CSR structure over the block rows of all
    leading entries stacked, with each row's columns sorted and unique. Build one with `Pattern.from_layout`, or take
    the `pattern` of a mask or a sparse tensor.
    """

    shape: torch.Size
    block_size: int
    row_offsets: Tensor
    column_indices: Tensor
    _bitmap_ids: Tensor  # (nnz,), FULL or an index into _bitmaps; empty when no block is partial
    _bitmaps: Tensor
    _tables: Tables
    _versions: tuple[int, ...] | None = None  # of the indices, for a pattern that was built eagerly
    _never_waits = False  # It is new at every step, so planning on it keeps to sizes that the host knows.
    _longest: tuple[int | None, int | None] = None, None  # bounds on the blocks in a row and in a column, where known
    _host_copy: Pattern | None = None  # of a pattern on a GPU, to plan on without waiting for that

    # The tensor layer lies above this one, so it supplies the body of `sample`.
    _sampler: ClassVar[Callable[[Pattern, Tensor], Tensor]]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a Pattern with Pattern.from_layout, or take the .pattern of a mask or sparse tensor")

    @staticmethod
    def _wrap(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Pattern:
        """A pattern over the four tensors as they are, unlisted. Safe to trace."""
        pattern = object.__new__(Pattern)
        pattern.shape, pattern.block_size, pattern._tables = torch.Size(shape), block_size, Tables()
        pattern.row_offsets, pattern.column_indices, pattern._bitmap_ids, pattern._bitmaps = tensors
        return pattern

    @staticmethod
    def _adopt(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Pattern:
        """A pattern over four trusted, canonical int32 tensors, listed so that operators find its derived tables."""
        if not _are_real(tensors):
            return Pattern._wrap(tensors, shape, block_size)
        tensors = [constant(x) for x in tensors]
        # Inference tensors have no version counter and cannot be saved for a later backward pass.
        if any(map(Tensor.is_inference, tensors)):
            with torch.inference_mode(False), outside_transforms():
                tensors = [x.clone() if x.is_inference() else x for x in tensors]
        pattern = Pattern._wrap(tensors, shape, block_size)
        pattern._versions = versions(tensors)
        if is_capturing():
            pattern._tables = Tables(is_captured=True)
        elif _listed(tensors, shape, block_size) is None:  # The one that is there has its tables already.
            _live[_identity(tensors, shape, block_size)] = pattern
        return pattern

    @staticmethod
    def _from_tensors(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Pattern:
        """The live pattern that owns these tensors, with its derived tables, or else a fresh wrapper."""
        if not _are_real(tensors):
            return Pattern._wrap(tensors, shape, block_size)
        if (found := _listed(tensors, shape, block_size)) is not None:
            keep_if_capturing(found)
            return found
        if _constants and (owner := _constants.get(tensors[0].data_ptr())) is not None:
            return owner.adopt(tensors, shape, block_size)
        pattern = Pattern._wrap(tensors, shape, block_size)
        pattern._tables = Tables(is_capturing())
        return pattern

    @staticmethod
    def _from_csr(
        row_offsets: Tensor,
        column_indices: Tensor,
        shape: Sequence[int],
        block_size: int,
        bitmap_ids: Tensor | None = None,
        bitmaps: Tensor | None = None,
    ) -> Pattern:
        """From trusted, canonical indices of any integer type."""
        validate.check_block_count(column_indices.shape[0])
        if bitmap_ids is None or bitmaps is None or bitmaps.shape[0] == 0:
            bitmap_ids, bitmaps = row_offsets.new_empty(0), no_bitmaps(block_size, block_size, row_offsets.device)
        tensors = [tensor.int().contiguous() for tensor in (row_offsets, column_indices, bitmap_ids, bitmaps)]
        return Pattern._adopt(tensors, shape, block_size)

    @staticmethod
    def _from_built(built: gpu.Built, shape: Sequence[int], block_size: int) -> Pattern:
        pattern = Pattern._from_csr(built.offsets, built.columns, shape, block_size)
        pattern._longest = built.longest
        return pattern

    @staticmethod
    def _from_blocks(
        rows: Tensor,
        columns: Tensor,
        shape: Sequence[int],
        block_size: int,
        words: Callable[[slice], Tensor] | None = None,
    ) -> Pattern:
        """From unique int64 block coordinates in row-major order; `rows` count over all leading entries stacked.

        `words(part)` gives the packed bitmaps of a slice of the blocks, of which empty ones are dropped. Without it
        all are full.
        """
        block_rows = ceil_div(shape[-2], block_size)
        ids = table = None
        if words is not None and rows.shape[0]:
            pool = BitmapPool(block_size, block_size, rows.device)
            rows_left, columns_left = shape[-2] - rows % block_rows * block_size, shape[-1] - columns * block_size
            parts = chunks(rows.shape[0], 2 * block_size * max(block_size, 32))
            added = [pool.add(words(part), rows_left[part], columns_left[part]) for part in parts]
            ids, occupied = (torch.cat(column) for column in zip(*added, strict=True))
            rows, columns = rows[occupied], columns[occupied]
            ids, table = pool.finish(ids[occupied])
        offsets = offsets_of(rows, math.prod(shape[:-2]) * block_rows)
        return Pattern._from_csr(offsets, columns, shape, block_size, ids, table)

    @staticmethod
    def _from_dense(present: Tensor, block_size: int, whole_blocks: bool = False) -> Pattern:
        """Exactly the True entries of a bool tensor, or with `whole_blocks` every block that holds one."""
        shape = validate.checked_shape(present.shape, block_size)
        if block_size == 1:
            return Pattern.from_layout(present, 1)
        blocks = as_blocks(constant(present), block_size)
        layout = blocks.any(-1).any(-2)
        if whole_blocks:
            return Pattern.from_layout(layout.view(*shape[:-2], *_grid(shape, block_size)), block_size, shape)
        rows, columns = layout.nonzero(as_tuple=True)
        return Pattern._from_blocks(
            rows, columns, shape, block_size, lambda part: bitmap_tools.pack(blocks[rows[part], :, columns[part]])
        )

    @staticmethod
    def _checked(
        row_offsets: Tensor,
        column_indices: Tensor,
        shape: Sequence[int],
        block_size: int,
        bitmap_ids: Tensor | None = None,
        bitmaps: Tensor | None = None,
        *,
        sort: bool = False,
    ) -> tuple[Pattern, Tensor | None]:
        """From untrusted indices, which are copied. With `sort`, also the order to put values in, if they must move."""
        shape = validate.checked_shape(shape, block_size)
        validate.check_structure(row_offsets, column_indices, shape, block_size)
        count, width = column_indices.shape[0], max(1, _grid(shape, block_size)[1])
        rows, columns, order = rows_of(row_offsets.long(), count), column_indices.long().clone(), None
        keys = rows * width + columns
        if sort and bool((keys[1:] < keys[:-1]).any()):
            keys, order = keys.sort(stable=True)
            columns = columns[order]
        wrong = (keys[1:] <= keys[:-1]).nonzero()
        if wrong.numel():
            at = int(wrong[0])
            pair = columns[at : at + 2].tolist()
            raise ValueError(f"column_indices must be sorted and unique in a row, got {pair} in row {int(rows[at])}")
        if bitmap_ids is None or bitmaps is None:
            return Pattern._from_blocks(rows, columns, shape, block_size), order
        validate.check_bitmaps(bitmap_ids, bitmaps, count, block_size)
        if bitmap_ids.shape[0] == 0:
            return Pattern._from_blocks(rows, columns, shape, block_size), order
        ids = bitmap_ids.long() if order is None else bitmap_ids.long()[order]
        table = _with_full_bitmap(bitmaps)
        pattern = Pattern._from_blocks(rows, columns, shape, block_size, lambda part: table[ids[part]])
        if pattern.nnz != count:
            raise ValueError(f"{count - pattern.nnz} of {count} stored blocks have an empty bitmap")
        return pattern, order

    @staticmethod
    @eager_after_breaks
    def from_layout(layout: Tensor, block_size: int, shape: Sequence[int] | None = None) -> Pattern:
        """The pattern of full blocks where a 0/1 `layout` `(*lead, R, C)` is not 0.

        `shape` is `(M, N)` or `(*lead, M, N)`, for sizes that the block size does not divide.
        """
        layout = constant(torch.as_tensor(layout))
        shape = validate.layout_shape(layout.shape, block_size, shape)
        if layout.dtype != torch.bool:
            others = layout[(layout != 0) & (layout != 1)]
            if others.numel():
                raise ValueError(f"a layout holds only 0 and 1, got {others[0].item()}")
        if layout.numel() <= gpu.MOST_CELLS and gpu.serves(layout):
            return Pattern._from_built(gpu.from_layout(layout.bool()), shape, block_size)
        if layout.numel() > validate.INDEX_LIMIT:
            validate.check_block_count(int(layout.count_nonzero()))
        rows, columns = layout.flatten(0, -2).nonzero(as_tuple=True)
        return Pattern._from_blocks(rows, columns, shape, block_size)

    @property
    def nnz(self) -> int:
        """The number of stored blocks."""
        return self.column_indices.shape[0]

    @property
    def device(self) -> torch.device:
        return self.row_offsets.device

    @property
    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.row_offsets, self.column_indices, self._bitmap_ids, self._bitmaps

    @property
    def _grid(self) -> tuple[int, int]:
        """Block rows and block columns of one leading entry."""
        return _grid(self.shape, self.block_size)

    def _cached(self, key: Hashable, build: Callable[..., Derived], *arguments: Any, tables: Any = None) -> Derived:
        """A derived table, built once. Unlike `_tables.get`, it is safe to trace."""
        tables = tables or self._tables
        if not (torch.compiler.is_dynamo_compiling() or in_fake_mode()):
            return tables.get(key, build, *arguments)
        if (table := tables.peek(key)) is None:
            table = build(*arguments)
            # A traced pattern lasts for one trace, and may keep that trace's tables. A real one must not.
            if not torch.compiler.is_dynamo_compiling() and type(self.row_offsets) is not Tensor:
                tables.put(key, table)
        return table

    def _cached_with(
        self, others: Pattern | tuple[Pattern, ...], key: Hashable, build: Callable[[], Derived]
    ) -> Derived:
        """A table derived from several patterns, kept while all live."""
        tables = self._tables
        for other in others if isinstance(others, tuple) else (others,):
            tables = tables.shared_with(other._tables)
        return self._cached(key, build, tables=tables)

    @property
    def _has_data(self) -> bool:
        """False while tracing and on the meta device, where indices cannot be read."""
        return _are_real(self._tensors)

    def _require_data(self, operation: str) -> None:
        """For an operation whose result's size depends on the indices, which a traced graph does not have."""
        if in_fake_mode():
            raise data_dependence_error(f"sparsa: {operation} reads the pattern, so it runs between compiled graphs")
        if self.row_offsets.is_meta:
            raise ValueError(f"{operation} reads the pattern, which is on the meta device")

    def _reshaped(self, lead: Sequence[int]) -> Pattern:
        """The same indices under other leading dimensions with as many entries."""
        shape = (*lead, *self.shape[-2:])
        if shape == self.shape:
            return self
        if self._versions is None:
            return Pattern._wrap(self._tensors, shape, self.block_size)
        found = _live.get(_identity(self._tensors, shape, self.block_size))
        if found is not None:
            return found
        return self._cached(("reshaped", shape), lambda: Pattern._adopt(self._tensors, shape, self.block_size))

    def _rows(self) -> Tensor:
        """Each block's int64 row, counted over all leading entries stacked."""
        return rows_of(self.row_offsets, self.nnz)

    def _coordinates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's flat leading entry, block row and block column, as int64."""
        rows, block_rows = self._rows(), max(1, self._grid[0])
        return rows // block_rows, rows % block_rows, self.column_indices.long()

    def _keys(self) -> Tensor:
        """Each block's ascending position in the flattened layout."""
        return self._rows() * self._grid[1] + self.column_indices

    def _ids(self) -> Tensor:
        """A bitmap id for every block."""
        return self._bitmap_ids if self._bitmaps.shape[0] else torch.full_like(self.column_indices, FULL)

    def _words(self) -> Callable[[Tensor | slice], Tensor]:
        """A function from block numbers to their packed bitmaps, not cut to the shape."""
        table, ids = _with_full_bitmap(self._bitmaps), self._ids()
        return lambda blocks: table[ids[blocks]]

    def _present(self, blocks: Tensor | slice = slice(None)) -> Tensor | None:
        """Bool `(blocks, b, b)`, True at stored entries; None when every entry of every block is stored."""
        size, (height, width) = self.block_size, self.shape[-2:]
        if self._bitmaps.shape[0] == 0 and height % size == 0 and width % size == 0:
            return None
        _, rows, columns = self._coordinates()
        inside = bitmap_tools.rectangles(height - rows[blocks] * size, width - columns[blocks] * size, size, size)
        return bitmap_tools.unpack(self._words()(blocks) & inside, size)

    def _transposed(self) -> tuple[Pattern, Tensor]:
        """The transposed pattern, and for each of its blocks the int32 number of the block it came from."""
        return self._cached("transposed", self._transpose)

    def _transpose(self) -> tuple[Pattern, Tensor]:
        shape = validate.checked_shape((*self.shape[:-2], self.shape[-1], self.shape[-2]), self.block_size)
        if compiled.serves(self.row_offsets, self.column_indices):
            offsets, new_columns, order = compiled.transpose(self)
        elif gpu.serves(self.row_offsets, self.column_indices):
            offsets, new_columns, order = gpu.transpose(self)
        else:
            lead, rows, columns = self._coordinates()
            new_rows, order = (lead * self._grid[1] + columns).int().sort(stable=True)
            offsets, new_columns = offsets_of(new_rows, math.prod(shape[:-2]) * self._grid[1]), rows[order].int()
        ids, table = self._bitmap_ids, self._bitmaps
        if table.shape[0]:
            ids, table = ids[order], bitmap_tools.transpose(table, self.block_size).contiguous()
        result = Pattern._adopt((offsets, new_columns, ids, table), shape, self.block_size)
        result._longest = self._longest[1], self._longest[0]
        return result, order.int()

    def _select(self, entries: Tensor, lead: Sequence[int], copies: int = 0) -> tuple[Pattern, Tensor]:
        """The pattern made of these flat leading entries, shaped `lead`, and the source of each of its blocks.

        If every entry occurs `copies` times, all sizes are known: a graph goes on, and a GPU is not waited for.
        """
        if not copies:
            self._require_data("choosing among leading entries that each have their own pattern")
        shape = validate.checked_shape((*lead, *self.shape[-2:]), self.block_size)
        block_rows = self._grid[0]
        rows = (
            entries.to(self.device).reshape(-1, 1) * block_rows + torch.arange(block_rows, device=self.device)
        ).flatten()
        offsets = F.pad(self.row_offsets.diff()[rows].cumsum(0), (1, 0))
        count = self.nnz * copies if copies else int(offsets[-1])
        validate.check_block_count(count)
        source = (self.row_offsets[rows] - offsets[:-1])[rows_of(offsets, count)]
        source += torch.arange(count, device=self.device)
        ids = table = None
        if self._bitmaps.shape[0] and copies:
            ids, table = self._bitmap_ids[source], self._bitmaps
        elif self._bitmaps.shape[0]:
            used, ids = torch.unique(F.pad(self._bitmap_ids[source], (0, 1), value=FULL), return_inverse=True)
            ids, table = ids[:-1] - 1, self._bitmaps[used[1:]]
        return Pattern._from_csr(offsets, self.column_indices[source], shape, self.block_size, ids, table), source

    def _expanded(self, lead: Sequence[int]) -> Pattern:
        """The pattern with its leading dimensions broadcast to `lead`."""
        if self.shape[:-2] == tuple(lead):
            return self
        if math.prod(lead) == math.prod(self.shape[:-2]) > 0:
            return self._reshaped(lead)
        return self._expansion(lead)[0]

    def _expansion(self, lead: Sequence[int]) -> tuple[Pattern, Tensor]:
        """A new pattern with the leading dimensions broadcast to `lead`, and the source of each of its blocks."""
        lead = tuple(map(int, lead))  # A symbolic size cannot be a key.

        def build() -> tuple[Pattern, Tensor]:
            entries = torch.arange(math.prod(self.shape[:-2])).view(self.shape[:-2]).expand(lead)
            return self._select(entries, lead, math.prod(lead) // max(1, math.prod(self.shape[:-2])))

        return self._cached(("expanded", lead), build)

    @eager_after_breaks
    def to_layout(self) -> Tensor:
        """Bool `(*lead, R, C)`, True where a block is stored."""
        layout = torch.zeros(*self.shape[:-2], *self._grid, dtype=torch.bool, device=self.device)
        layout.view(-1)[self._keys()] = True
        return layout

    @eager_after_breaks
    def to_dense(self) -> Tensor:
        """A bool tensor of the pattern's shape, True where an entry is stored."""
        size, (block_rows, block_columns) = self.block_size, self._grid
        stacked = math.prod(self.shape[:-2]) * block_rows
        blocks = torch.zeros(stacked, size, block_columns, size, dtype=torch.bool, device=self.device)
        present = self._present()
        blocks[self._rows(), :, self.column_indices] = True if present is None else present
        padded = blocks.view(*self.shape[:-2], block_rows * size, block_columns * size)
        return padded[..., : self.shape[-2], : self.shape[-1]].contiguous()

    @eager_after_breaks
    def sample(self, dense: Tensor) -> Tensor:
        """The sparse tensor that holds `dense`'s entries on this pattern. Differentiable."""
        return Pattern._sampler(self, dense)

    @eager_after_breaks
    def to(self, device: torch.device | str | int) -> Pattern:
        """The pattern on `device`. It is copied once, and the copy is kept."""
        target = torch.device(device)
        if target != self.device and target.index is None:
            target = torch.empty(0, device=target).device
        if target == self.device:
            return self

        def build() -> Pattern:
            # Indices are never written, so the copy of pinned ones need not be waited for.
            pinned = target.type == "cuda" and _are_real(self._tensors) and self.row_offsets.is_pinned()
            pinned = pinned and not is_capturing()
            tensors = [x.to(target, non_blocking=pinned) for x in self._tensors]
            return Pattern._adopt(tensors, self.shape, self.block_size)

        return self._cached(target, build)

    @property
    @eager_after_breaks
    def mT(self) -> Pattern:
        """The pattern with its last two dimensions swapped."""
        return self._transposed()[0]

    @eager_after_breaks
    def reblock(self, block_size: int) -> Pattern:
        """The same entries, stored in blocks of another size."""
        validate.checked_shape(self.shape, block_size)
        if block_size == self.block_size:
            return self

        def build() -> Pattern:
            offsets, columns, ids, table = retile(self, block_size, block_size)
            return Pattern._from_csr(offsets, columns, self.shape, block_size, ids, table)

        return self._cached(("reblocked", block_size), build)

    @eager_after_breaks
    def __or__(self, other: Pattern) -> Pattern:
        return algebra.union(self, other) if isinstance(other, Pattern) else NotImplemented

    @eager_after_breaks
    def __and__(self, other: Pattern) -> Pattern:
        return algebra.intersection(self, other) if isinstance(other, Pattern) else NotImplemented

    @eager_after_breaks
    def __matmul__(self, other: Pattern) -> Pattern:
        """The entries that a product of tensors on the two patterns can reach."""
        return products.product(self, other) if isinstance(other, Pattern) else NotImplemented

    @eager_after_breaks
    def __eq__(self, other: object) -> bool:
        """Whether both have the same shape, block size and entries."""
        return algebra.same_content(self, other) if isinstance(other, Pattern) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.shape, self.block_size, self.nnz))

    def __repr__(self) -> str:
        return (
            f"Pattern(shape={tuple(self.shape)}, block_size={self.block_size}, nnz={self.nnz}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Pattern:
        return self

    def __getstate__(self) -> dict[str, Any]:
        names = ("row_offsets", "column_indices", "bitmap_ids", "bitmaps")
        state = {"version": _FORMAT_VERSION, "shape": tuple(self.shape), "block_size": self.block_size}
        return state | dict(zip(names, self._tensors, strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or state.get("version") != _FORMAT_VERSION:
            found = state.get("version") if isinstance(state, dict) else state
            raise ValueError(f"this sparsa reads pattern format {_FORMAT_VERSION}, got {found!r}")
        names = ("row_offsets", "column_indices", "shape", "block_size", "bitmap_ids", "bitmaps")
        if missing := [name for name in names if name not in state]:
            raise ValueError(f"a saved pattern lacks {missing}")
        if getattr(state["row_offsets"], "is_meta", False):
            tensors = [state[name] for name in (*names[:2], *names[4:])]
            shape = validate.checked_shape(state["shape"], state["block_size"])
            self.__dict__.update(Pattern._wrap(tensors, shape, state["block_size"]).__dict__)
            return
        self.__dict__.update(Pattern._checked(*(state[name] for name in names))[0].__dict__)
        _live[_identity(self._tensors, self.shape, self.block_size)] = self


class ConstantIndices:
    """Tensors from a file, which nothing writes to. A pattern over them is checked once, and keeps its tables."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = {x.data_ptr(): x for x in tensors if x.dtype == torch.int32 and x.numel()}
        self._patterns: list[Pattern] = []
        _constants.update(dict.fromkeys(self._tensors, self))

    def adopt(self, tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Pattern:
        if is_capturing() or not all(x.data_ptr() in self._tensors or not x.numel() for x in tensors):
            return Pattern._wrap(tensors, shape, block_size)
        Pattern._checked(tensors[0], tensors[1], shape, block_size, *tensors[2:])
        self._patterns.append(pattern := Pattern._adopt(tensors, shape, block_size))
        return pattern


def _are_real(tensors: Sequence[Tensor]) -> bool:
    return not torch.compiler.is_dynamo_compiling() and type(tensors[0]) is Tensor and not tensors[0].is_meta


def _grid(shape: Sequence[int], block_size: int) -> tuple[int, int]:
    return ceil_div(shape[-2], block_size), ceil_div(shape[-1], block_size)


def _with_full_bitmap(bitmaps: Tensor) -> Tensor:
    """The table with a last bitmap of all ones, which the id FULL then indexes."""
    return F.pad(bitmaps, (0, 0, 0, 0, 0, 1), value=-1)


def as_blocks(dense: Tensor, block_size: int) -> Tensor:
    """`(*lead, M, N)`, padded with zeros, as `(lead * R, b, C, b)`."""
    block_rows, block_columns = _grid(dense.shape, block_size)
    padding = (0, -dense.shape[-1] % block_size, 0, -dense.shape[-2] % block_size)
    padded = F.pad(dense, padding) if any(padding) else dense
    return padded.reshape(math.prod(dense.shape[:-2]) * block_rows, block_size, block_columns, block_size)


# Saved files name the public path, which stays when modules move.
Pattern.__module__ = "sparsa"
torch.serialization.add_safe_globals([Pattern])
