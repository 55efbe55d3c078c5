"""Plans the launches of the portable kernels."""

import functools

from torch import Tensor

from sparsa.kernels.common.dtypes import KERNEL_DTYPES, dot_precision, wide_dtype
from sparsa.kernels.common.structure import Structure
from sparsa.kernels.matmul import dense_route
from sparsa.kernels.matmul.problem import Epilogue, Product, describe_product
from sparsa.kernels.matmul.triton import kernels, vector
from sparsa.kernels.matmul.triton.config import (
    Config,
    alternatives,
    choose_config,
    choose_row_config,
    prefers_dense,
    with_smaller_tiles,
)
from sparsa.kernels.matmul.triton.segments import segments_of
from sparsa.pattern.pattern import offsets_of, rows_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import first_that_fits, launch
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import fixed
from sparsa.runtime.tables import derived
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned

_COPY_TILE = 64
_COMBINE_ELEMENTS = 256
_EXPANDED_ELEMENTS = 8192
# From this many features, scattering single elements costs more than a pass that transposes the result.
_SCATTER_FEATURES = 32


def candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    routes = named(multiply_sparse, "portable", [choose_config(product), *alternatives(product)])
    routes |= {"vector": vector.multiply} if vector.serves(product, out) else {}
    return routes | ({"dense": multiply_expanded} if dense_route.is_worth_timing(product) else {})


def multiply_by_rule(product: Product, out: Tensor) -> None:
    if prefers_dense(product):
        multiply_expanded(product, out)
    elif vector.serves(product, out):
        vector.multiply(product, out)
    else:
        configs = with_smaller_tiles(choose_config(product))
        first_that_fits(functools.partial(multiply_sparse, product, out, config) for config in configs)


_tuned = tuned("matmul", multiply_by_rule, describe_product, candidates, written=(1,))


def multiply(product: Product, out: Tensor) -> None:
    if out.dtype in KERNEL_DTYPES:
        return _tuned(product, out)
    _multiply_wide(product._replace(epilogue=Epilogue()), out)
    if not product.epilogue.is_empty:  # The kernels' activations are float32's.
        step(Epilogue.apply_in_place, product.epilogue, out)


def _multiply_wide(product: Product, out: Tensor) -> None:
    """Single entries in float64 or a complex type, whose features the kernel wants side by side."""
    if vector.serves(product, out):
        return vector.multiply(product, out)
    if out.shape[3] > 1 and product.dense.stride(3) != 1:
        product = product._replace(dense=product.dense.contiguous())
    sums = out if _strides(out)[3] <= 1 else out.new_empty(out.shape)
    _launch(product, sums, choose_row_config(product), None)
    if sums is not out:
        out.copy_(sums)


def maximum(product: Product, out: Tensor, winners: Tensor) -> None:
    multiply_sparse(product, out, choose_row_config(product, maximum=True), winners)


def multiply_expanded(product: Product, out: Tensor) -> None:
    dense_route.multiply(product, out, _expand)
    if not product.epilogue.is_empty:
        _copy(out, out, product.epilogue)


def multiply_sparse(product: Product, out: Tensor, config: Config, winners: Tensor | None = None) -> None:
    if config.repack:
        product = product._replace(dense=repacked(product.dense))
    if product.structure.block_size == 1 and out.stride(-1) != 1 and out.shape[-1] >= _SCATTER_FEATURES:
        sums = out.new_empty(out.shape)
        _launch(product._replace(epilogue=Epilogue()), sums, config, None)
        _copy(sums, out, product.epilogue)
    else:
        _launch(product, out, config, winners)


def repacked(dense: Tensor) -> Tensor:
    """A contiguous copy; PyTorch's own transposing copy is several times slower."""
    copy = dense.new_empty(dense.shape)
    _copy(dense, copy, Epilogue())
    return copy


def _strides(tensor: Tensor) -> list[int]:
    """Triton specialises on strides, so those that never matter are given one value."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _alignment(size: int, *strides: int, is_wide: bool = False) -> int:
    """What a kernel should know to divide `size`. It matters only along a contiguous dimension."""
    if 1 in strides and size % 4 == 0:
        return 4 if size % 8 else 8
    return 2 if is_wide and size % 2 == 0 else 1  # Two wide numbers fill a load.


def _launch(product: Product, out: Tensor, config: Config, winners: Tensor | None) -> None:
    values, structure, dense, epilogue = product
    size, (batch, leads, height, features) = fixed(structure.block_size), out.shape
    table, fields, splits, count, slots = segments_of(structure, config.limit)
    dense_strides, out_strides, width = _strides(dense), _strides(out)[2:], config.features
    if out.dtype.is_complex:  # The kernel takes each feature for two real ones.
        dense_strides, out_strides = ([2 * stride for stride in x[:-1]] + [1] for x in (dense_strides, out_strides))
        features, width = 2 * features, 2 * width
    partials = partial_winners = None
    if slots:
        partials = out.new_empty((batch, slots, size, features), dtype=wide_dtype(out.dtype).to_real())
        partial_winners = None if winners is None else winners.new_empty(partials.shape)

    pointers = values, structure.columns, structure.order, table, dense, partials, out, epilogue.bias, epilogue.residual
    strides = (_strides(values)[0], *dense_strides)
    options = {
        "ROWS": config.rows,
        "INNER": config.inner,
        "FEATURES": width,
        "BAND": config.band,
        "ACTIVATION": epilogue.activation_code,
        "num_warps": config.warps,
        "maxnreg": config.registers,
    }
    tiles = batch * ceil_div(features, width)
    if size == 1:
        programs, column_major = tiles * ceil_div(count, config.rows), bool(out_strides[1] > 1)
        steps = features | dense_strides[0] | dense_strides[1] | dense_strides[2]
        steps |= 0 if column_major else out_strides[0]
        alignment = _alignment(steps, dense_strides[3], is_wide=out.dtype not in KERNEL_DTYPES)
        launch(
            kernels.csr_spmm, programs, *pointers, partial_winners, winners, *strides,
            count, fields, slots, leads, height, features, out_strides[column_major], UNROLL=config.stages,
            COLUMN_MAJOR=column_major, FEATURE_ALIGNMENT=alignment, COMPLEX=out.dtype.is_complex, **options,
        )  # fmt: skip
    else:
        ragged = bool(structure.depth % size)
        launch(
            kernels.bsr_spmm, tiles * count * (size // config.rows), *pointers, *strides,
            *out_strides, count, slots, leads, height, structure.depth, features,
            BLOCK=size, TRANSPOSED=structure.transposed, RAGGED=ragged, SWAP=config.swap,
            PRECISION=dot_precision(out.dtype, out.device),
            DEPTH_ALIGNMENT=_alignment(structure.depth, dense_strides[2]) if ragged else 1,
            FEATURE_ALIGNMENT=_alignment(features, dense_strides[3], out_strides[1]),
            HEIGHT_ALIGNMENT=_alignment(height, out_strides[0]), num_stages=config.stages, **options,
        )  # fmt: skip
    if slots:
        launch(
            kernels.spmm_combine, batch * splits.shape[0] * ceil_div(size * features, _COMBINE_ELEMENTS),
            partials, partial_winners, splits, out, epilogue.bias, epilogue.residual, winners, *out_strides,
            splits.shape[0], slots, leads, height, features,
            BLOCK=size, ELEMENTS=_COMBINE_ELEMENTS, ACTIVATION=epilogue.activation_code,
        )  # fmt: skip


def _copy(source: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    batch, leads, height, features = out.shape
    source_strides, out_strides = _strides(source), _strides(out)[2:]
    launch(
        kernels.spmm_epilogue, batch * leads * ceil_div(height, _COPY_TILE) * ceil_div(features, _COPY_TILE),
        source, out, epilogue.bias, epilogue.residual, *source_strides, *out_strides, leads, height, features,
        TILE=_COPY_TILE, ACTIVATION=epilogue.activation_code,
        HEIGHT_ALIGNMENT=_alignment(height, source_strides[2], out_strides[0]),
        FEATURE_ALIGNMENT=_alignment(features, source_strides[3], out_strides[1]),
    )  # fmt: skip


@derived
def _chunk_offsets(structure: Structure, chunk: int, chunks: int) -> Tensor:
    """Where the entries of each `chunk` columns of each row start."""
    keys = rows_of(structure.offsets, structure.nnz) * chunks + structure.columns // (chunk // structure.block_size)
    return offsets_of(keys, structure.stacked_rows * chunks)


def _expand(values: Tensor, structure: Structure, first_row: int, panel: Tensor) -> None:
    size, (batch, leads, height, width) = fixed(structure.block_size), panel.shape
    row_count = leads * ceil_div(height, size)
    chunk = max(size, min(_EXPANDED_ELEMENTS // size, 2048))
    chunks = ceil_div(width, chunk)
    launch(
        kernels.bsr_to_dense, batch * row_count * chunks,
        values, _chunk_offsets(structure, chunk, chunks), structure.columns, structure.order, panel,
        _strides(values)[0], first_row, row_count, height, width, chunks,
        BLOCK=size, TRANSPOSED=structure.transposed, CHUNK=chunk, ENTRIES=max(1, min(256, 4096 // size**2)),
        num_warps=8 if size == 128 else 4,
    )  # fmt: skip
