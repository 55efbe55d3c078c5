"""Sparse @ dense on Hopper: a Gluon kernel for large half-precision products, the portable kernels for the rest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsa.kernels.common.strips import strips_of
from sparsa.kernels.common.structure import longest_row
from sparsa.kernels.matmul.problem import Product, describe_product
from sparsa.kernels.matmul.triton import launches as portable
from sparsa.kernels.matmul.triton.config import prefers_dense
from sparsa.pattern.validate import INDEX_LIMIT, ceil_div
from sparsa.runtime.counters import counter_for
from sparsa.runtime.env import card_of
from sparsa.runtime.gpu_launch import first_that_fits, gluon_module, launch
from sparsa.runtime.launcher import Descriptor
from sparsa.runtime.specs import low_bits
from sparsa.runtime.symbols import fixed, smaller
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned

maximum = portable.maximum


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
# In denser matrices neighbouring rows often use the same column, so three of them share each load of dense rows.
_SHARING_CONFIG = Config(3, 256, 3, 128, 2)
# For few tiles, and for rows so short that their activation is most of the work.
_NARROW_CONFIG = Config(2, 128, 6, 128, 4)
_BRIEF_ROW = 6144  # entries; splitting a row this short does not make the portable kernels quicker
_ALTERNATIVES = {
    16: (Config(4, 256, 8, 256, 2, repack=True), Config(4, 512, 8, 512, 1)),
    32: (Config(4, 256, 6, 256, 2), Config(2, 256, 8, 256, 2)),
    64: (_SHARING_CONFIG, _NARROW_CONFIG),
    128: (_NARROW_CONFIG,),
}


def _candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    size = product.structure.block_size
    if size not in _CONFIGS or not _can_serve(product, out):
        return portable.candidates(product, out)
    rule = _CONFIGS[size]
    configs = [rule, replace(rule, band=4 * rule.band), *_ALTERNATIVES[size]]
    return named(multiply_groups, "gluon", configs) | portable.candidates(product, out)


def _multiply_by_rule(product: Product, out: Tensor) -> None:
    multiply_or(functools.partial(portable.multiply_by_rule, product, out), product, out)


multiply = tuned("matmul", _multiply_by_rule, describe_product, _candidates, written=(1,))


def multiply_or(
    otherwise: Callable[[], None], product: Product, out: Tensor, kept: Tensor | None = None, gates: bool = False
) -> None:
    """Plans the Gluon kernel where it serves best, and else `otherwise`. It has two epilogues that others lack.

    `kept`, laid out like `out`, gets the sums before their activation. With `gates`, the result is the sums times the
    activation's slope at the residual.
    """
    if (config := _choose_config(product, out)) is None:
        return otherwise()
    first_that_fits([functools.partial(multiply_groups, product, out, config, kept, gates), otherwise])


def _can_serve(product: Product, out: Tensor) -> bool:
    values, structure, dense, epilogue = product
    if out.element_size() != 2 or out.shape[:2] != (1, 1) or structure.nnz * structure.block_size > INDEX_LIMIT:
        return False
    return all(x is None or _suits_tma(x) for x in (values, dense, out, epilogue.residual))


def _choose_config(product: Product, out: Tensor) -> Config | None:
    """None where the portable kernels serve better, or alone."""
    structure, columns, config = product.structure, out.shape[3], _preferred_config(product, out)
    if config is None or not _can_serve(product, out) or prefers_dense(product):
        return None
    # Rows are never split here, so the longest strip must be no more than about one multiprocessor's share.
    members = _members(product, config)
    longest = smaller(members * longest_row(structure), structure.block_columns)
    steps = smaller(structure.nnz, ceil_div(structure.block_rows, members) * structure.block_columns)
    work = steps * ceil_div(columns, config.features)
    is_brief = config is _NARROW_CONFIG and longest * structure.block_size <= _BRIEF_ROW
    return config if is_brief or longest * card_of(out.device).processors <= 2 * work else None


def _preferred_config(product: Product, out: Tensor) -> Config | None:
    structure, (height, columns) = product.structure, out.shape[2:]
    size, config = structure.block_size, _CONFIGS.get(structure.block_size)
    if size >= 64 and columns > 32:
        has_few_tiles = ceil_div(height, 128) * ceil_div(columns, 256) < 1.5 * card_of(out.device).processors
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
    kernel = gluon_module("sparsa.kernels.matmul.hopper.kernel")
    values, structure, dense, epilogue = product
    size = fixed(structure.block_size)
    if config.repack and dense.stride(-1) != 1 and dense.shape[-1] % 8 == 0:
        dense = portable.repacked(dense)
    _, groups, steps, count = strips_of(structure, _members(product, config))
    unit, feature_tiles = min(size, 64), ceil_div(out.shape[3], config.features)

    def describe(matrix: Any, columns: int) -> Descriptor | None:
        """Of the last two dimensions, or of their transpose if columns are what is contiguous."""
        if matrix is None:
            return None
        order = 1 if matrix.stride(-1) == 1 else -1
        shape, strides, tile = (pair[::order] for pair in (matrix.shape[-2:], matrix.stride()[-2:], (unit, columns)))
        return Descriptor(matrix, shape, (strides[0], 1), tile, kernel.SHARED_LAYOUTS[tile])

    flipped, activation = (bool(dense.stride(-1) != 1), bool(out.stride(-1) != 1)), epilogue.activation_code
    form = Form(size, config.consumers, config.stages, config.band, structure.transposed, *flipped, activation, gates)
    launch(
        kernel.bsr_spmm_hopper, smaller(count * feature_tiles, card_of(out.device).processors),
        describe(values.as_strided((structure.nnz * size, size), (size, 1)), unit), describe(dense, config.features),
        *(describe(x, config.stored) for x in (out, epilogue.residual, kept)),
        epilogue.bias, groups, steps, counter_for(out.device), count, feature_tiles, structure.height, form,
    )  # fmt: skip


def _members(product: Product, config: Config) -> int:
    return config.consumers // ceil_div(fixed(product.structure.block_size), 64)


def _suits_tma(x: Tensor) -> bool:
    (inner, outer), (rows, columns) = sorted(x.stride()[-2:]), x.shape[-2:]
    return bool(inner == 1 and outer % 8 == 0 and low_bits(x) % 16 == 0 and rows | columns <= INDEX_LIMIT)
