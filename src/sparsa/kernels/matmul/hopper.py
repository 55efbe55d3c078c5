"""Sparse @ dense on Hopper: a Gluon kernel for large half-precision products, the portable kernels for the rest."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.matmul import gpu
from sparsa.kernels.matmul.config import prefers_dense
from sparsa.kernels.matmul.problem import Product, describe_product
from sparsa.kernels.matmul.row_groups import can_have_row_groups, row_groups_of
from sparsa.pattern.validate import INDEX_LIMIT, ceil_div
from sparsa.runtime.backend import disable_hopper
from sparsa.runtime.counters import counter_for
from sparsa.runtime.launch import launch, multiprocessors
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable

maximum = gpu.maximum


@dataclass(frozen=True)
class Config:
    """Launch choices of the Gluon kernel."""

    consumers: int  # Computing warp groups.
    features: int  # Dense columns of a tile.
    stages: int
    stored: int  # Columns staged for the store at a time: all of a tile's, or half.
    band: int  # Feature tiles that run together.
    repack: bool = False  # First copy the dense operand so that its rows are contiguous.


@dataclass(frozen=True)
class Form:
    """What the kernel is compiled for. A flipped descriptor is of the transposed matrix, whose rows are contiguous."""

    block: int
    consumers: int
    stages: int
    band: int
    transposed: bool
    dense_flipped: bool
    out_flipped: bool
    activation: int
    gates: bool


_CONFIGS = {
    16: Config(4, 512, 8, 512, 1, repack=True),
    32: Config(2, 512, 5, 256, 2),
    64: Config(2, 256, 4, 128, 2),
    128: Config(2, 256, 4, 128, 2),
}
# Denser rows have enough columns in common to repay a third group.
_SHARING_CONFIG = Config(3, 256, 3, 128, 2)
# For few tiles, and for rows so short that their activation is most of the work.
_NARROW_CONFIG = Config(2, 128, 6, 128, 4)
_BRIEF_ROW = 6144  # entries, which take the portable kernels as long even when they split them
_ALTERNATIVES = {
    16: (Config(4, 256, 8, 256, 2, repack=True), Config(4, 512, 8, 512, 1)),
    32: (Config(4, 256, 6, 256, 2), Config(2, 256, 8, 256, 2)),
    64: (_SHARING_CONFIG, _NARROW_CONFIG),
    128: (_NARROW_CONFIG,),
}


def _candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    size = product.structure.block_size
    if size not in _CONFIGS or not _can_serve(product, out):
        return gpu.candidates(product, out)
    rule = _CONFIGS[size]
    configs = [rule, replace(rule, band=4 * rule.band), *_ALTERNATIVES[size]]
    return named(multiply_groups, "gluon", configs) | gpu.candidates(product, out)


@tunable("matmul", describe_product, _candidates, written=(1,))
def multiply(product: Product, out: Tensor) -> None:
    if not try_multiply(product, out):
        gpu.multiply(product, out)


def try_multiply(product: Product, out: Tensor, kept: Tensor | None = None, gates: bool = False) -> bool:
    """Whether the Gluon kernel served. It has two epilogues that others lack.

    `kept`, laid out like `out`, gets the sums before their activation. With `gates`, the result is the sums times the
    activation's slope at the residual.
    """
    if (config := choose_config(product, out)) is None:
        return False
    try:
        multiply_groups(product, out, config, kept, gates)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Gluon's API is experimental, and fails in many ways when it changes.
        disable_hopper(error)
        return False
    return True


def _can_serve(product: Product, out: Tensor) -> bool:
    values, structure, dense, epilogue = product
    if out.element_size() != 2 or out.shape[:2] != (1, 1) or structure.nnz * structure.block_size > INDEX_LIMIT:
        return False
    return all(x is None or _suits_tma(x[0, 0]) for x in (values, dense, out, epilogue.residual))


def choose_config(product: Product, out: Tensor) -> Config | None:
    """None where the portable kernels serve better, or alone."""
    structure, columns, config = product.structure, out.shape[3], _preferred_config(product, out)
    if config is None or not _can_serve(product, out) or prefers_dense(product):
        return None
    if not can_have_row_groups(structure, members := _members(structure.block_size, config)):
        return None
    # Rows are never split here, so the longest must be no more than about one multiprocessor's share.
    groups = row_groups_of(structure, members)
    work = len(groups.steps) * ceil_div(columns, config.features)
    is_brief = config is _NARROW_CONFIG and groups.longest * structure.block_size <= _BRIEF_ROW
    return config if is_brief or groups.longest * multiprocessors(out.device) <= 2 * work else None


def _preferred_config(product: Product, out: Tensor) -> Config | None:
    structure, (height, columns) = product.structure, out.shape[2:]
    size, config = structure.block_size, _CONFIGS.get(structure.block_size)
    if size >= 64 and columns > 32:
        has_few_tiles = ceil_div(height, 128) * ceil_div(columns, 256) < 1.5 * multiprocessors(out.device)
        is_mostly_activation = product.epilogue.activation is not None and structure.nnz * size**2 < 192 * height
        if columns <= 128 or has_few_tiles or is_mostly_activation:
            return _NARROW_CONFIG
        return _SHARING_CONFIG if size == 64 and structure.density > 0.2 else config
    if size == 16 and structure.density < 0.07:  # Too little work to repay repacking the operand.
        return None
    return config if config is not None and columns >= config.features else None


def multiply_groups(
    product: Product, out: Tensor, config: Config, kept: Tensor | None = None, gates: bool = False
) -> None:
    from sparsa.kernels.matmul import hopper_kernel

    values, structure, dense, epilogue = product
    size, unit = structure.block_size, min(structure.block_size, 64)
    if config.repack and dense.stride(-1) != 1 and dense.shape[-1] % 8 == 0:
        dense = gpu.repacked(dense)
    groups, steps, _ = row_groups_of(structure, _members(size, config))
    feature_tiles = ceil_div(out.shape[3], config.features)
    outputs = [None if x is None else _describe(x, unit, config.stored) for x in (out, epilogue.residual, kept)]
    flipped, activation = (dense.stride(-1) != 1, out.stride(-1) != 1), epilogue.activation_code
    form = Form(size, config.consumers, config.stages, config.band, structure.transposed, *flipped, activation, gates)
    launch(
        hopper_kernel.multiply_groups, (min(len(groups) * feature_tiles, multiprocessors(out.device)),),
        _describe(values.view(-1, size), unit, unit), _describe(dense, unit, config.features), *outputs,
        epilogue.bias, groups, steps, counter_for(out.device), len(groups), feature_tiles, structure.height, form,
    )  # fmt: skip


def _members(block_size: int, config: Config) -> int:
    return config.consumers // ceil_div(block_size, 64)


def _suits_tma(matrix: Tensor) -> bool:
    inner, outer = sorted(matrix.stride())
    return inner == 1 and outer % 8 == 0 and matrix.data_ptr() % 16 == 0 and max(matrix.shape) <= INDEX_LIMIT


def _describe(matrix: Tensor, rows: int, columns: int) -> Any:
    """A TMA descriptor of the last two dimensions, or of their transpose if columns are what is contiguous."""
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    step = 1 if matrix.stride(-1) == 1 else -1
    shape, strides, tile = (list(pair[::step]) for pair in (matrix.shape[-2:], matrix.stride()[-2:], (rows, columns)))
    return TensorDescriptor(matrix, shape, strides, tile, _shared_layout(*tile))


@functools.cache
def _shared_layout(rows: int, columns: int) -> Any:
    from triton.experimental.gluon import language as gl

    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.float16)  # Only the width of the type matters.
