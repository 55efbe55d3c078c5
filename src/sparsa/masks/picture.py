"""Pictures of a mask's first leading entry. Work follows the edges or the blocks, never rows times columns."""

import math
from typing import Any

import numpy as np

from sparsa.pattern.bitmaps import chunks, unpack
from sparsa.pattern.validate import ceil_div
from sparsa.support.counting import cell_counts, cell_edges
from sparsa.support.rules.base import Array
from sparsa.support.support import Support

_TEXT_CELLS = 32
_SHADES = "·░▒▓█"


def shares(support: Support, most_cells: int) -> tuple[Array, int]:
    """The share of True entries in each square cell, and the cells' side, a power of two."""
    rows, columns = support.shape[-2:]
    side = 1 << (ceil_div(max(rows, columns, 1), most_cells) - 1).bit_length()
    row_edges, column_edges = cell_edges(rows, side), cell_edges(columns, side)
    counts = np.zeros((len(row_edges) - 1, len(column_edges) - 1))
    if math.prod(support.shape):
        first = support.select(np.zeros((), np.int64))
        if first.explicit is None:
            counts += cell_counts(first.rule, rows, columns, side)
        else:
            _count_blocks(counts, first, side)
    return counts / np.outer(np.diff(row_edges), np.diff(column_edges)), side


def _count_blocks(counts: Array, support: Support, side: int) -> None:
    size = min(side, support.block_size or 128)
    pattern = support.pattern(size).to("cpu")
    _, rows, columns = (coordinate.numpy() * size for coordinate in pattern._coordinates())
    areas = np.minimum(pattern.shape[0] - rows, size) * np.minimum(pattern.shape[1] - columns, size)
    table, ids = pattern._bitmaps, pattern._ids().numpy()
    if len(table):
        filled = np.concatenate([unpack(table[part], size).sum((1, 2)) for part in chunks(len(table), 8 * size * size)])
        areas = np.where(ids < 0, areas, filled[ids])
    np.add.at(counts, (rows // side, columns // side), areas)


def text(support: Support) -> str:
    """Lines of shaded cells, each after a line break. Only an empty cell is a dot and only a full one is solid."""
    if math.prod(support.shape) == 0:
        return ""
    cells, side = shares(support, _TEXT_CELLS)
    levels = np.where(cells == 1, 4, np.ceil(cells * 3)).astype(int)
    lines = ["".join(_SHADES[level] * 2 if level else f"{_SHADES[0]} " for level in row).rstrip() for row in levels]
    notes = [f"one cell is {side} x {side}"] * (side > 1) + [f"first of {support.entries}"] * (support.entries > 1)
    return "".join(f"\n{line}" for line in lines + [f"({'; '.join(notes)})"] * bool(notes))


def plot(support: Support, ax: Any, resolution: int) -> Any:
    """See `Mask.plot`."""
    if not isinstance(resolution, int) or resolution < 1:
        raise ValueError(f"resolution must be a positive int, got {resolution!r}")
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot() needs matplotlib: pip install 'sparsa[plot]'") from error
        ax = pyplot.subplots()[1]
    cells, side = shares(support, resolution)
    if cells.size:
        # A thin diagonal would vanish if shade were proportional to its share of a large cell.
        shades = np.where(cells > 0, 0.25 + 0.75 * cells, 0)
        extent = (0, cells.shape[1] * side, cells.shape[0] * side, 0)
        ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, extent=extent)
        ax.set(xlim=(0, support.shape[-1]), ylim=(support.shape[-2], 0))
    ax.set(xlabel="key", ylabel="query")
    return ax
