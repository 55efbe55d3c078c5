"""The layouts of DeepSpeed's `FixedSparsityConfig` and `VariableSparsityConfig`."""

import numpy as np

from sparsa.masks.arguments import Device, Integers, flag, integer, integers, plain_shape
from sparsa.masks.blocks import BlockGrid
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.rules import Lines
from sparsa.support.rules.base import Array
from sparsa.support.support import Support


def _windows_and_globals(grid: BlockGrid, windows: Array, global_blocks: Array, horizontal: bool) -> Support:
    """Windows of these sizes, the last of which repeats, and the columns of the global blocks."""
    if flag("horizontal", horizontal) and grid.causal:
        raise ValueError("horizontal=True lets global blocks see every key, so it cannot go with causal=True")
    ends = windows.cumsum()
    edges = np.concatenate([[0], ends, np.arange(ends[-1], grid.rows, windows[-1]), [grid.rows]]).clip(0, grid.rows)
    blocks = Support.of_documents(np.diff(edges)) | grid.lines(global_blocks, Lines.COLUMNS)
    return blocks | grid.lines(global_blocks, Lines.ROWS) if horizontal else blocks


@builder(plain_shape)
def fixed(
    q_len: int,
    *,
    block_size: int = 16,
    local_blocks: int = 4,
    global_blocks: int = 1,
    horizontal: bool = False,
    heads: int | None = None,
    global_patterns: int = 1,
    causal: bool = False,
    device: Device = None,
) -> Mask:
    """Windows of `local_blocks` blocks, of which the last `global_blocks` are seen by every query.

    With `horizontal` they also see every key. With `global_patterns`, head `h` takes its global blocks
    `h % global_patterns` groups earlier in each window.
    """
    grid = BlockGrid(q_len, None, block_size, heads, causal)
    local = integer("local_blocks", local_blocks, 1, INDEX_LIMIT)
    groups, remainder = divmod(local, integer("global_blocks", global_blocks, 1))
    if remainder:
        raise ValueError(f"global_blocks must divide local_blocks, got {global_blocks} and {local_blocks}")
    if integer("global_patterns", global_patterns, 1, groups) > 1 and heads is None:
        raise ValueError(f"global_patterns={global_patterns} gives heads different layouts, so it needs heads")
    group = np.arange(grid.lead[0])[:, None] % global_patterns if global_patterns > 1 else 0  # type: ignore[misc]
    # In a last, short window the global blocks move forward as far as they must to fit.
    starts = np.arange(0, grid.rows, local) + local - (group + 1) * global_blocks
    starts = starts.clip(0, max(0, grid.rows - global_blocks))
    indices = starts[..., None] + np.arange(min(global_blocks, grid.rows))
    indices = indices.reshape(*starts.shape[:-1], starts.shape[-1] * indices.shape[-1])
    return grid.enlarged(_windows_and_globals(grid, np.array([local]), indices, horizontal), device)


@builder(plain_shape)
def variable(
    q_len: int,
    *,
    block_size: int = 16,
    local_blocks: Integers = (4,),
    global_indices: Integers = (0,),
    random_blocks: int = 0,
    horizontal: bool = False,
    heads: int | None = None,
    causal: bool = False,
    seed: int = 0,
    device: Device = None,
) -> Mask:
    """Windows of the sizes in `local_blocks`, the last repeating; the block columns `global_indices`; random blocks.

    With `horizontal` the global blocks also see every key. Those past the end of the sequence are left out.
    """
    grid = BlockGrid(q_len, None, block_size, heads, causal)
    windows = integers("local_blocks", local_blocks, 1, INDEX_LIMIT)
    if len(windows) == 0:
        raise ValueError(f"local_blocks needs at least one window size, got {local_blocks!r}")
    indices = integers("global_indices", global_indices, 0, INDEX_LIMIT)
    blocks = _windows_and_globals(grid, windows, indices[indices < grid.rows], horizontal)
    if integer("random_blocks", random_blocks):
        blocks |= grid.drawn(random_blocks, seed)
    return grid.enlarged(blocks, device)
