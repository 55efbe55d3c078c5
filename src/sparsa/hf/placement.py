"""Small masks placed at any offset in the rows of a batch, as one mask."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import rectangles
from sparsa.pattern.validate import ceil_div
from sparsa.support.rules import Band
from sparsa.support.support import Support

BLOCK_SIZE = 32  # Each row of a bitmap is then one word, which a shift moves sideways.


class Piece(NamedTuple):
    """A mask `(..., heads or 1, m, n)` with its corner at `(top, left)`. Columns left of 0 are cut off."""

    row: int
    top: int
    left: int
    support: Support


def placed(pieces: list[Piece], batch: int, q_len: int, kv_len: int, exact: bool = True) -> Support:
    """The union of pieces that do not overlap, `(batch or 1, heads or 1, q_len, kv_len)`.

    Unless `exact`, it may also keep entries that no piece covers.
    """
    heads = max((piece.support.entries for piece in pieces), default=1)
    if others := {piece.support.entries for piece in pieces} - {1, heads}:
        raise ValueError(
            f"the masks of all sequences must have the same number of heads, got {heads} and {others.pop()}"
        )
    if [piece.row for piece in pieces] == list(range(batch)) and len({piece[1:] for piece in pieces}) == 1:
        batch, pieces = 1, pieces[:1]
        _, top, left, support = pieces[0]
        if (top, left, *support.shape[-2:]) == (0, 0, q_len, kv_len):
            return support.select(np.arange(heads)[None])
    if not pieces:
        return Support.of_band(q_len, kv_len, 0, -1)
    if not exact and (band := _common_band(pieces)) is not None:
        return Support((q_len, kv_len), band.within(-q_len, kv_len))
    return Support.of(_shifted_pattern(pieces, (batch, heads, q_len, kv_len)))


def _common_band(pieces: list[Piece]) -> Band | None:
    """The one band that agrees with every piece, if there is one."""
    bands = [piece.support.band for piece in pieces]
    if not all(bands):
        return None
    shifts = [piece.left - piece.top for piece in pieces]
    moved = [
        Band(lo + shift, hi + shift, step) for (lo, hi, step), shift in zip(filter(None, bands), shifts, strict=True)
    ]
    common = Band(min(band.lo for band in moved), max(band.hi for band in moved), max(band.step for band in moved))
    for piece, shift, band in zip(pieces, shifts, moved, strict=True):
        height, width = piece.support.shape[-2:]
        ours, its = (each.within(shift + 1 - height, shift + width - 1) for each in (common, band))
        if (ours.lo, ours.hi, ours.step) != (its.lo, its.hi, its.step):
            return None
    return common


def _shifted_pattern(pieces: list[Piece], shape: tuple[int, int, int, int]) -> Pattern:
    grid = ceil_div(shape[2], BLOCK_SIZE), ceil_div(shape[3], BLOCK_SIZE)
    keys, words = (
        torch.cat(parts) for parts in zip(*(_quarters(piece, shape[1], grid) for piece in pieces), strict=True)
    )
    keys, slots = torch.unique(keys, return_inverse=True)
    # Pieces never overlap, so adding their bits unites them.
    merged = words.new_zeros(len(keys), BLOCK_SIZE).index_add_(0, slots, words)
    return Pattern._from_blocks(keys // grid[1], keys % grid[1], shape, BLOCK_SIZE, lambda part: merged[part, :, None])


def _quarters(piece: Piece, heads: int, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Each shifted block falls on up to four: their positions in the flattened layout, and their bitmaps."""
    pattern = piece.support.select(np.arange(heads) % piece.support.entries).pattern(BLOCK_SIZE).to("cpu")
    head, rows, columns = pattern._coordinates()
    height, width = pattern.shape[-2:]
    inside = rectangles(height - rows * BLOCK_SIZE, width - columns * BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)
    (block_row, down), (block_column, across) = divmod(piece.top, BLOCK_SIZE), divmod(piece.left, BLOCK_SIZE)
    wide = ((pattern._words()(slice(None)) & inside).long() & 0xFFFFFFFF) << across
    halves = torch.stack([wide[..., 0].int(), (wide[..., 0] >> 32).int()], dim=1)
    words = F.pad(halves, (down, BLOCK_SIZE - down)).unflatten(-1, (2, BLOCK_SIZE))

    step = torch.arange(2)
    rows = ((piece.row * heads + head) * grid[0] + rows + block_row)[:, None, None] + step
    columns = (columns + block_column)[:, None, None] + step[:, None]
    kept = words.ne(0).any(-1) & (columns >= 0)
    return (rows * grid[1] + columns)[kept], words[kept]
