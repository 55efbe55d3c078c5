"""The sampled product in Triton: gathered dot products for CSR, and tiles of several blocks for the rest."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsa.kernels.common.dtypes import KERNEL_DTYPES, dot_precision, has_half_dots
from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.sampled import dense_route
from sparsa.kernels.sampled.triton import wide
from sparsa.kernels.sampled.triton.kernels import bsr_sddmm, bsr_sddmm_short_k, csr_sddmm, sddmm_combine
from sparsa.kernels.sampled.triton.tiles import tiles_of
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import card_of, is_hopper
from sparsa.runtime.gpu_launch import first_that_fits, launch
from sparsa.runtime.symbols import fixed, larger, smaller
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned

# Time per multiplication against cuBLAS on an H100, by block size: for half types, then for float32.
_SLOWDOWN = (
    {1: 150.0, 2: 150.0, 4: 100.0, 8: 50.0, 16: 30.0, 32: 4.5, 64: 1.8, 128: 1.3},
    {1: 20.0, 2: 12.0, 4: 7.0, 8: 4.0, 16: 3.0, 32: 2.0, 64: 1.6, 128: 1.5},
)
_SUMMED = 512  # elements for each program


@dataclass(frozen=True)
class Config:
    """Launch choices. See tiles.py for `members`, `group` and `band`; at block size 1, `group` counts entries."""

    members: int
    group: int
    depth: int  # step along the inner dimension
    warps: int = 4
    stages: int = 3
    band: int = 1
    transposed: bool = False  # gathered columns run down the tile, where Hopper's tensor cores want at least 64
    splits: int = 1  # parts of the inner dimension that run side by side
    walks: bool = False  # a tile's blocks are taken in turn, with one member and all the inner dimension at once


def choose_config(pattern: Pattern, left: Tensor) -> Config:
    """Rules measured on an H100."""
    size, inner = fixed(pattern.block_size), left.shape[-1]
    if size == 1:
        depth = 32 if inner <= 32 else 128
        return Config(1, 1024 // depth, depth, 1)
    members = max(1, 16 // size)
    if not has_half_dots(left.dtype, left.device):
        return Config(members, max(1, 64 // size), 16 if size == 128 else 32, 8 if size == 128 else 4, 2)
    if inner <= 128 and size >= 16:
        depth = fixed(larger(16, 1 << (inner - 1).bit_length()))
        return Config(1, 8 if size <= 32 else 4, depth, min(4, size // 16), 2, walks=True)
    if inner <= 256:
        return Config(members, max(1, 64 // size), 32 if inner <= 32 else 64, 8 if size == 128 else 4, 2)
    depth = 64 if is_hopper(left.device) else 32  # Other cards may have less than half of its shared memory.
    if size < 32:
        return Config(members, 128 // size, depth, 4, 3, 256, True)
    batch = math.prod(left.shape[:2]) // math.prod(pattern.shape[:-2])
    blocks, rows = batch * pattern.nnz, batch * (pattern.row_offsets.shape[0] - 1)
    group, processors = 256 // size, card_of(left.device).processors
    most_splits = larger(1, inner // 512)  # Within that, there are as many as can run at once.
    if size == 32:
        while group > 2 and group * rows > 1.5 * blocks:  # Rows are too short to fill such a tile.
            group //= 2
        splits = 3 * processors // (blocks // group + rows // 2 + 1)
        return Config(1, group, depth, 4, 3, 256, True, larger(1, smaller(splits, most_splits)))
    while group > 1 and blocks < 0.7 * group * processors:  # Too few tiles to fill the GPU.
        group //= 2
    splits = round(2 * processors / blocks) if size == 64 else processors // blocks
    return Config(1, group, depth, size // 16, 4, 512 // size, splits=larger(1, smaller(splits, most_splits)))


def _with_smaller_tiles(config: Config, size: int) -> Iterator[Config]:
    """The configuration, then those to step down to on a card with less shared memory."""
    yield config
    if config.walks:
        yield (config := replace(config, walks=False, group=max(1, 64 // size), depth=min(config.depth, 32)))
    while config.group > 1 and config.group * size > 16:
        yield (config := replace(config, group=config.group // 2))
    while config.depth > 16:
        yield (config := replace(config, depth=config.depth // 2))


def _candidates(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> dict[str, Candidate]:
    rule = choose_config(pattern, left)
    configs = [rule, replace(rule, group=2 * rule.group), replace(rule, warps=min(8, 2 * rule.warps))]
    if pattern.block_size > 1:
        configs.append(replace(rule, group=max(rule.group // 2, ceil_div(16, pattern.block_size))))
        configs.append(replace(rule, band=8 if rule.band > 8 else 256))
        configs += [replace(rule, splits=splits) for splits in (1, 2, 8) if left.shape[-1] >= 256 * splits]
    return named(sample, "portable", configs) | dense_route.as_candidate(left, pattern)


def _by_rule(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    size, single = fixed(pattern.block_size), left.dtype == torch.float32
    if dense_route.is_quicker(pattern, left, _SLOWDOWN[single][size], traffic=32 if single else 256):
        return dense_route.sampled_product(left, right, pattern, out)
    configs = _with_smaller_tiles(choose_config(pattern, left), size)
    first_that_fits(functools.partial(sample, left, right, pattern, out, config) for config in configs)


_tuned = tuned("sampled product", _by_rule, dense_route.describe_product, _candidates, written=(3,))


def sampled_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    (_tuned if out.dtype in KERNEL_DTYPES else wide.sampled_product)(left, right, pattern, out)


def sample(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor, config: Config) -> None:
    size, (*lead, height, width), inner = fixed(pattern.block_size), pattern.shape, left.shape[-1]
    left_arguments, left_across, left_steps = _operand(left, size)
    right_arguments, right_across, right_steps = _operand(right, size)
    (batch, nnz), precision = out.shape[:2], dot_precision(out.dtype, out.device)
    vector = 16 // out.element_size()
    operands = (*left_arguments, *right_arguments)
    sizes = (inner, height, width, math.prod(lead), left.shape[1], nnz)
    options = {
        "GROUP": config.group,
        "DEPTH": config.depth,
        "ALIGN": vector if (left_steps | right_steps) % vector == 0 else 1,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }
    if size == 1:
        programs, tables = ceil_div(nnz, config.group), (stacked_rows(pattern), pattern.column_indices)
        options["STACKED"] = bool(sizes[3] > 1)
        return launch(csr_sddmm, programs * batch, *operands, out, *tables, *sizes, programs, **options)
    tiles = tiles_of(pattern, config.members, config.group, config.band)
    bitmaps = (pattern._bitmap_ids, pattern._bitmaps) if pattern._bitmap_ids.shape[0] else (None, None)
    programs = tiles.shape[0]
    if config.walks:
        return launch(
            bsr_sddmm_short_k, programs * batch, *operands, out, tiles, *bitmaps, *sizes, programs, BLOCK=size,
            LEFT_ACROSS=left_across, RIGHT_ACROSS=right_across, PRECISION=precision, **options,
        )  # fmt: skip
    share = ceil_div(inner, config.depth * config.splits)
    parts = ceil_div(inner, share * config.depth)
    target = out if parts == 1 else out.new_empty((parts, *out.shape), dtype=torch.float32)
    launch(
        bsr_sddmm, programs * batch * parts, *operands, target, tiles, *bitmaps, *sizes, programs, batch, share,
        BLOCK=size, MEMBERS=config.members, LEFT_ACROSS=left_across, RIGHT_ACROSS=right_across,
        TRANSPOSED=config.transposed, PRECISION=precision, **options,
    )  # fmt: skip
    if parts > 1:
        launch(sddmm_combine, ceil_div(out.numel(), _SUMMED), target, out, out.numel(), parts, ELEMENTS=_SUMMED)


def _operand(x: Tensor, block_size: int) -> tuple[tuple[Tensor, int, int, int], bool, int]:
    """Kernel arguments, whether it is ACROSS (see kernels.py), and the bitwise or of all that ALIGN must divide."""
    major, minor, row, step = x.stride()
    shape = x.shape
    if step != 1 and shape[3] > 1 and (row != 1 or block_size * x.element_size() < 32):
        return _operand(x.contiguous(), block_size)  # A gathered read should fill a 32-byte sector.
    across = bool(step != 1 and shape[3] > 1)
    strides = (major if shape[0] > 1 else 0, minor if shape[1] > 1 else 0, step if across else row)
    return (x, *strides), across, strides[0] | strides[1] | strides[2] | shape[2 if across else 3]
