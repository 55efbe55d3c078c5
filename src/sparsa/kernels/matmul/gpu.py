"""Sparse @ dense on any GPU that Triton serves."""

import math

import torch
from torch import Tensor

from sparsa.kernels.matmul import dense_route, gpu_kernels
from sparsa.kernels.matmul.config import (
    Config,
    alternatives,
    choose_config,
    choose_row_config,
    prefers_dense,
    uses_tf32,
)
from sparsa.kernels.matmul.problem import Epilogue, Product, Structure, describe_product
from sparsa.kernels.matmul.segments import segments_of
from sparsa.pattern.pattern import offsets_of, rows_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.launch import launch
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable

_COPY_TILE = 64
_COMBINE_ELEMENTS = 256
_EXPANDED_ELEMENTS = 8192
# From this many features, scattering single elements costs more than a pass that transposes the result.
_SCATTER_FEATURES = 32


def candidates(product: Product, out: Tensor) -> dict[str, Candidate]:
    routes = named(multiply_sparse, "portable", [choose_config(product), *alternatives(product)])
    return routes | ({"dense": multiply_expanded} if dense_route.is_worth_timing(product) else {})


@tunable("matmul", describe_product, candidates, written=(1,))
def multiply(product: Product, out: Tensor) -> None:
    if prefers_dense(product):
        multiply_expanded(product, out)
    else:
        multiply_sparse(product, out, choose_config(product))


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


def _alignment(size: int, *strides: int) -> int:
    """What a kernel should know to divide `size`. It matters only along a contiguous dimension."""
    return 1 if 1 not in strides or size % 4 else 4 if size % 8 else 8


def _launch(product: Product, out: Tensor, config: Config, winners: Tensor | None) -> None:
    values, structure, dense, epilogue = product
    size, (batch, leads, height, features) = structure.block_size, out.shape
    table, splits, slots = segments_of(structure, config.limit)
    partials = partial_winners = None
    if slots:
        partials = out.new_empty((batch, slots, size, features), dtype=torch.float32)
        partial_winners = None if winners is None else winners.new_empty(partials.shape)

    dense_strides, out_strides, count = _strides(dense), _strides(out)[2:], table.shape[0]
    pointers = (
        values,
        structure.columns,
        structure.order,
        table,
        dense,
        partials,
        out,
        epilogue.bias,
        epilogue.residual,
    )
    strides = (_strides(values)[0], *dense_strides)
    options = {
        "ROWS": config.rows,
        "INNER": config.inner,
        "FEATURES": config.features,
        "BAND": config.band,
        "ACTIVATION": epilogue.activation_code,
        "num_warps": config.warps,
    }
    if config.registers is not None and torch.version.hip is None:
        options["maxnreg"] = config.registers
    tiles = batch * ceil_div(features, config.features)
    if size == 1:
        grid, column_major = (tiles * ceil_div(count, config.rows),), out_strides[1] > 1
        launch(
            gpu_kernels.multiply_rows, grid, *pointers, partial_winners, winners, *strides,
            count, slots, leads, height, features, out_strides[column_major],
            UNROLL=config.stages, COLUMN_MAJOR=column_major, FEATURE_ALIGNMENT=_alignment(
                math.gcd(features, *dense_strides[:3], 0 if column_major else out_strides[0]), dense_strides[3]
            ),
            **options,
        )  # fmt: skip
    else:
        ragged = structure.depth % size != 0
        launch(
            gpu_kernels.multiply_blocks, (tiles * count * (size // config.rows),), *pointers, *strides,
            *out_strides, count, slots, leads, height, structure.depth, features,
            BLOCK=size, TRANSPOSED=structure.transposed, RAGGED=ragged, SWAP=config.swap,
            PRECISION="tf32" if uses_tf32(out.dtype) else "ieee",
            DEPTH_ALIGNMENT=_alignment(structure.depth, dense_strides[2]) if ragged else 1,
            FEATURE_ALIGNMENT=_alignment(features, dense_strides[3], out_strides[1]),
            HEIGHT_ALIGNMENT=_alignment(height, out_strides[0]), num_stages=config.stages, **options,
        )  # fmt: skip
    if slots:
        launch(
            gpu_kernels.combine_partials, (batch * len(splits) * ceil_div(size * features, _COMBINE_ELEMENTS),),
            partials, partial_winners, splits, out, epilogue.bias, epilogue.residual, winners, *out_strides,
            len(splits), slots, leads, height, features,
            BLOCK=size, ELEMENTS=_COMBINE_ELEMENTS, ACTIVATION=epilogue.activation_code,
        )  # fmt: skip


def _copy(source: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    batch, leads, height, features = out.shape
    source_strides, out_strides = _strides(source), _strides(out)[2:]
    launch(
        gpu_kernels.copy_finished, (batch * leads * ceil_div(height, _COPY_TILE) * ceil_div(features, _COPY_TILE),),
        source, out, epilogue.bias, epilogue.residual, *source_strides, *out_strides, leads, height, features,
        TILE=_COPY_TILE, ACTIVATION=epilogue.activation_code,
        HEIGHT_ALIGNMENT=_alignment(height, source_strides[2], out_strides[0]),
        FEATURE_ALIGNMENT=_alignment(features, source_strides[3], out_strides[1]),
    )  # fmt: skip


def _expand(values: Tensor, structure: Structure, first_row: int, panel: Tensor) -> None:
    size, (batch, leads, height, width) = structure.block_size, panel.shape
    row_count = leads * ceil_div(height, size)
    chunk = max(size, min(_EXPANDED_ELEMENTS // size, 2048))
    chunks = ceil_div(width, chunk)

    def cuts() -> Tensor:
        keys = rows_of(structure.offsets, structure.nnz) * chunks + structure.columns // (chunk // size)
        return offsets_of(keys, (len(structure.offsets) - 1) * chunks)

    launch(
        gpu_kernels.expand_tiles, (batch * row_count * chunks,),
        values, structure._cached(("cuts", chunk), cuts), structure.columns, structure.order, panel,
        _strides(values)[0], first_row, row_count, height, width, chunks,
        BLOCK=size, TRANSPOSED=structure.transposed, CHUNK=chunk, ENTRIES=max(1, min(256, 4096 // size**2)),
        num_warps=8 if size == 128 else 4,
    )  # fmt: skip
