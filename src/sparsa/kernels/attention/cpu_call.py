"""The structures of cpu_call.h, and how a problem is written into them."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention import problem as contract
from sparsa.kernels.attention.dropout import drop_threshold
from sparsa.pattern import tiles as tiling

TILE_WIDTH = 32
MAX_LANES = 64
BIAS_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _fields(*groups: tuple[str, type]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class View(ctypes.Structure):
    _fields_ = _fields(("data", c_void_p), ("batch_stride head_stride row_stride column_stride", c_int64))


class Tiles(ctypes.Structure):
    _fields_ = _fields(
        ("row_offsets columns kinds bitmaps spans", c_void_p),
        ("spans_stride height band_lo band_hi batches heads", c_int64),
    )


class Bias(ctypes.Structure):
    _fields_ = _fields(
        ("values", View), ("type", c_int64), ("row_offsets columns", c_void_p), ("block_size batches heads", c_int64)
    )


class Relative(ctypes.Structure):
    _fields_ = _fields(
        ("projected", View), ("q_coords k_coords ranges", c_void_p), ("terms first_query queries", c_int64)
    )


class Call(ctypes.Structure):
    _fields_ = _fields(
        ("q k v out", View),
        ("lse", c_void_p),
        ("batch heads kv_heads q_len kv_len dim value_dim", c_int64),
        ("tiles", Tiles),
        ("heads_per_tile by_entry threads", c_int64),
        ("scale softcap out_scale", c_double),
        ("activation", c_int64),
        ("alibi_slopes sinks seed", c_void_p),
        ("drop_threshold", c_int64),
        ("bias", Bias),
        ("relative", Relative),
    )


class Gradients(ctypes.Structure):
    _fields_ = _fields(
        ("out", View),
        ("lse", c_void_p),
        ("q k v bias", View),
        ("bias_part_stride", c_int64),
        ("projected alibi_slopes key_sums", c_void_p),
        ("parts heads_per_wave", c_int64),
    )


class Survey(ctypes.Structure):
    _fields_ = _fields(("entries keys vectors lanes_per_vector", c_double))


def address(x: Tensor | None) -> int | None:
    """The tensor must outlive the call."""
    assert x is None or x.is_cpu
    return None if x is None else x.data_ptr()


def view(x: Tensor) -> View:
    return View(x.data_ptr(), *x.stride())


def broadcast_view(x: Tensor) -> View:
    """The first four dimensions, where those of size 1 serve every index."""
    return View(x.data_ptr(), *(x.stride(dim) if x.shape[dim] > 1 else 0 for dim in range(4)))


def describe_tiles(tiles: tiling.Tiles, mask_lead: tuple[int, int]) -> Tiles:
    """The tensors of `tiles` must be contiguous."""
    spans_stride = 0 if tiles.spans is None or len(tiles.spans) == 1 else tiles.spans.stride(0)
    tensors = tiles.row_offsets, tiles.columns, tiles.kinds, tiles.bitmaps, tiles.spans
    return Tiles(*map(address, tensors), spans_stride, tiles.height, *tiles.band, *mask_lead)


def describe(problem: contract.Problem) -> Call:
    """All of a call but its results and its plan."""
    q, k, v, _, _, scoring = problem
    call = Call(view(q), view(k), view(v))
    call.batch, call.heads, call.q_len, call.dim = q.shape
    _, call.kv_heads, call.kv_len, call.value_dim = v.shape
    call.scale, call.softcap = scoring.scale, scoring.softcap or 0
    call.out_scale = scoring.out_scale / (1 - scoring.dropout_p)
    call.activation = contract.ACTIVATIONS.index(scoring.activation)
    call.alibi_slopes, call.sinks = address(scoring.alibi_slopes), address(scoring.sinks)
    if scoring.dropout_p:
        call.seed, call.drop_threshold = address(scoring.seed), drop_threshold(scoring.dropout_p)
    if scoring.bias is not None:
        values, pattern, lead = scoring.bias
        indices = () if pattern is None else (*map(address, pattern._tensors[:2]), pattern.block_size, *lead)
        call.bias = Bias(broadcast_view(values), BIAS_TYPES.index(values.dtype), *indices)
    if scoring.relative is not None:
        projected, q_coords, k_coords, ranges, first_query = scoring.relative
        pointers = map(address, (q_coords, k_coords, ranges))
        call.relative = Relative(view(projected), *pointers, len(ranges), first_query, projected.shape[2])
    return call
