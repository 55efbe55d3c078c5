"""The sampled product in C++."""

import math
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.common.dtypes import ELEMENT_NAMES, SCALAR_NAMES
from sparsa.kernels.common.lines import clear_absent_, stacked_rows
from sparsa.kernels.sampled import dense_route
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import fixed, smaller
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import tuned

_NARROWEST_PANEL = 8
# The inner dimension is taken this much at a time, so that packed operands stay in cache and sums stay accurate.
_DEPTH = 512
# Time per multiplication against the matrix library's, by block size.
_SLOWDOWN = {1: 4.0, 2: 3.0, 4: 3.0, 8: 1.5}


def _by_rule(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    slowdown = _SLOWDOWN.get(pattern.block_size, 1.0)
    is_dense = out.dtype == torch.float32 and dense_route.is_quicker(pattern, left, slowdown, traffic=32)
    (dense_route.sampled_product if is_dense else _sample)(left, right, pattern, out)


def _candidates(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> dict[str, Candidate]:
    return {"sparse": _sample} | dense_route.as_candidate(left, pattern)


sampled_product = tuned("sampled product", _by_rule, dense_route.describe_product, _candidates, written=(3,))


def _sample_entries(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    library = load_library(Path(__file__).with_name("entries.cpp"), {"ELEMENT": SCALAR_NAMES[out.dtype]})
    left, right = (x if x.stride(-1) == 1 else x.contiguous() for x in (left, right))
    operands = [(x, x.shape[1], *x.stride()[:3]) for x in (left, right)]
    sizes = out.shape[0], math.prod(pattern.shape[:-2]), *left.shape[2:], thread_count()
    call_kernel(library, "sampled_product", pattern.row_offsets, pattern.column_indices, *operands, out, *sizes)


def _sample(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    if out.dtype not in ELEMENT_NAMES:
        return _sample_entries(left, right, pattern, out)
    size, inner, (*lead, height, width) = fixed(pattern.block_size), left.shape[-1], pattern.shape
    library = load_library(Path(__file__).with_name("cpu.cpp"), {"ELEMENT": ELEMENT_NAMES[out.dtype]})
    sums = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
    panel, depth = size if size >= _NARROWEST_PANEL else 1, smaller(inner, _DEPTH)

    def describe(x: Tensor) -> tuple[object, ...]:
        (major, minor, rows, _), room = x.shape, None
        if panel > 1 or x.dtype != torch.float32 or x.stride(-1) != 1:
            room = x.new_empty((major * minor * ceil_div(rows, panel) * panel * depth,), dtype=torch.float32)
        return x, room, minor, rows, *x.stride()

    sizes = out.shape[0], math.prod(lead), ceil_div(height, size), ceil_div(width, size), size, out.shape[1]
    product = stacked_rows(pattern), pattern.column_indices, sums, *sizes, depth, False, thread_count()
    call_kernel(library, "sampled_product", product, describe(left), describe(right), inner, panel)
    if sums is not out:
        out.copy_(sums)
    if height % size or width % size or pattern._bitmap_ids.shape[0]:
        step(clear_absent_, out, pattern)
