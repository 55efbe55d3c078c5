"""Patterns whose blocks are other patterns' blocks, moved: slices, repeats, concatenations and folded heads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import compiled, gpu
from sparsa.pattern.algebra import find
from sparsa.pattern.pattern import Pattern, rows_of
from sparsa.pattern.validate import ceil_div, check_block_count, checked_shape


class Placed(NamedTuple):
    """Some blocks of a pattern, and the flat leading entry, block row and block column where each goes. All int64."""

    blocks: Tensor
    lead: Tensor
    rows: Tensor
    columns: Tensor


class Relocation(NamedTuple):
    """Block `n` of `pattern` is block `sources[n]` of the given patterns, laid end to end."""

    pattern: Pattern
    sources: Tensor


def in_place(pattern: Pattern) -> Placed:
    return Placed(torch.arange(pattern.nnz, device=pattern.device), *pattern._coordinates())


def relocate(patterns: Sequence[Pattern], parts: Sequence[Placed], shape: Sequence[int]) -> Relocation:
    """The patterns have one block size. Blocks are cut to the new shape, and dropped if that leaves them empty."""
    size = patterns[0].block_size
    shape, firsts = checked_shape(shape, size), [0]
    for pattern in patterns:
        firsts.append(firsts[-1] + pattern.nnz)
    height, width = ceil_div(shape[-2], size), max(1, ceil_div(shape[-1], size))
    keys, order = torch.cat([(part.lead * height + part.rows) * width + part.columns for part in parts]).sort()
    sources = torch.cat([part.blocks + first for part, first in zip(parts, firsts, strict=False)])[order]
    if not any(len(pattern._bitmaps) for pattern in patterns):
        return Relocation(Pattern._from_blocks(keys // width, keys % width, shape, size), sources)
    words = torch.cat([pattern._words()(slice(None)) for pattern in patterns])
    result = Pattern._from_blocks(keys // width, keys % width, shape, size, lambda part: words[sources[part]])
    return Relocation(result, sources[find(keys, result._keys())])


def grain_of_runs(block_size: int, starts: Tensor, lengths: Tensor) -> int:
    """The largest block size at which these runs of lines, laid end to end, move whole blocks."""
    size, edges = block_size, torch.cat([starts, lengths[:-1]])
    while size > 1 and bool((edges % size).any()):
        size //= 2
    return size


def take_runs(pattern: Pattern, dim: int, starts: Tensor, lengths: Tensor) -> Relocation:
    """Runs of rows (`dim` -2) or columns (-1), laid end to end. The block size divides all but the last length."""
    size, placed = pattern.block_size, in_place(pattern)
    shape = list(pattern.shape)
    shape[dim] = int(lengths.sum())
    checked_shape(shape, size)
    starts, lengths = starts.to(pattern.device) // size, (lengths.to(pattern.device) + size - 1) // size
    lines, order = placed[dim].sort()
    firsts = torch.searchsorted(lines, starts)
    offsets = F.pad((torch.searchsorted(lines, starts + lengths) - firsts).cumsum(0), (1, 0))
    check_block_count(count := int(offsets[-1]))
    run = rows_of(offsets, count)
    chosen = order[(firsts - offsets[:-1])[run] + torch.arange(count, device=pattern.device)]
    fields = [field[chosen] for field in placed]
    fields[dim] = fields[dim] + (lengths.cumsum(0) - lengths - starts)[run]
    return relocate([pattern], [Placed(*fields)], shape)


def can_take_lines(pattern: Pattern, dim: int, lines: Tensor) -> bool:
    """Whether `take_lines` serves. It makes a table of all columns, which must not dwarf the entries."""
    columns = (pattern.shape[-1] + len(lines)) * (1 if lines.is_cpu else math.prod(pattern.shape[:-2]))
    fits = dim == -2 or columns <= 4096 + 17 * (pattern.nnz + len(lines))
    is_served = compiled.serves(pattern.row_offsets, lines) or gpu.serves(pattern.column_indices, lines)
    return pattern.block_size == 1 and fits and is_served


def take_lines(pattern: Pattern, dim: int, lines: Tensor) -> Relocation | None:
    """These rows (`dim` -2) or columns (-1), which may be negative. A GPU gives None if one is out of range."""
    shape = list(pattern.shape)
    shape[dim] = len(lines)
    checked_shape(shape, 1)
    if compiled.serves(pattern.row_offsets, lines):
        offsets, columns, sources = compiled.take_lines(pattern, dim, lines)
        return Relocation(Pattern._from_csr(offsets, columns, shape, 1), sources)
    rows, order = (pattern, None) if dim == -2 else pattern._transposed()
    if (built := gpu.take_rows(rows, lines)) is None:
        return None
    taken = Pattern._from_built(built, (*shape[:-2], len(lines), rows.shape[-1]), 1)
    if order is None:
        return Relocation(taken, built.places)
    taken, back = taken._transposed()
    return Relocation(taken, order[built.places[back]])


def tile(pattern: Pattern, down: int, across: int) -> Relocation:
    """Copies of each matrix in a grid. The block size divides each extent that is repeated."""
    shape = checked_shape(
        (*pattern.shape[:-2], pattern.shape[-2] * down, pattern.shape[-1] * across), pattern.block_size
    )
    check_block_count(pattern.nnz * down * across)
    (blocks, lead, rows, columns), (height, width) = in_place(pattern), pattern._grid
    rows = rows + height * torch.arange(down, device=pattern.device)[:, None, None]
    columns = columns + width * torch.arange(across, device=pattern.device)[:, None]
    fields = torch.broadcast_tensors(blocks, lead, rows, columns)
    return relocate([pattern], [Placed(*(field.flatten() for field in fields))], shape)


def concatenate(patterns: Sequence[Pattern], dim: int) -> Relocation:
    """Along `dim`, counted from the end. Along the last two, the block size divides all but the last extent."""
    shape, parts, done = list(patterns[0].shape), [], 0
    shape[dim] = sum(pattern.shape[dim] for pattern in patterns)
    for pattern in patterns:
        fields = list(in_place(pattern))
        if dim >= -2:
            fields[dim] = fields[dim] + done // pattern.block_size
        else:
            inner = math.prod(shape[dim + 1 : -2])
            own = max(1, pattern.shape[dim] * inner)
            fields[1] = fields[1] // own * (shape[dim] * inner) + done * inner + fields[1] % own
        parts.append(Placed(*fields))
        done += pattern.shape[dim]
    return relocate(patterns, parts, shape)


def split_heads(pattern: Pattern, heads: int) -> Relocation:
    """`(*lead, M, heads * d)` to `(*lead, heads, M, d)`. With several heads, the block size divides `d`."""
    (blocks, lead, rows, columns), width = in_place(pattern), max(1, pattern._grid[1] // heads)
    shape = (*pattern.shape[:-2], heads, pattern.shape[-2], pattern.shape[-1] // heads)
    return relocate([pattern], [Placed(blocks, lead * heads + columns // width, rows, columns % width)], shape)


def merge_heads(pattern: Pattern) -> Relocation:
    """The inverse of `split_heads`."""
    (blocks, lead, rows, columns), (*outer, heads, height, width) = in_place(pattern), pattern.shape
    placed = Placed(blocks, lead // max(1, heads), rows, lead % max(1, heads) * pattern._grid[1] + columns)
    return relocate([pattern], [placed], (*outer, height, heads * width))
