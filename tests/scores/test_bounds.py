"""Traced functions keep their values, and their bounds never lose an entry: on the host and in Triton."""

import os

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from sparsa.scores.operations import OPERATIONS
from sparsa.scores.triton import emitted, kernel_inputs
from sparsa.support.rules.predicate import Predicate
from tests.scores.functions import SHAPE, flex_dense, random_function, traced
from tests.support.offline import compile_kernel, run_uninterpreted

HAS_GPU = torch.cuda.is_available()
CASES = int(os.environ.get("SPARSA_TEST_CASES", 0))
ROWS = 1 if HAS_GPU else 64  # Small blocks compile quickly, and few programs are interpreted quickly.


def tiled(dense, height, width):
    """`(entries, tile rows, tile columns, height * width)`, where the last row and column fill the edges."""
    sides = (dense.shape[-2], height), (dense.shape[-1], width)
    rows, columns = (torch.arange(n + -n % side).clamp(max=n - 1) for n, side in sides)
    dense = dense.cpu().reshape(-1, *dense.shape[-2:])[:, rows][:, :, columns]
    return dense.unfold(1, height, height).unfold(2, width, width).flatten(3)


def assert_bounded(dense, height, width, some, every):
    tiles = tiled(dense, height, width)
    assert not (tiles.any(-1) & ~some).any(), "an entry was lost"
    assert not (every & ~tiles.all(-1)).any(), "an entry was added"


def host_bounds(rule, shape, height, width):
    entry = np.arange(np.prod(shape[:-2], dtype=int))[:, None, None]
    top, left = np.arange(0, shape[-2], height)[:, None], np.arange(0, shape[-1], width)
    corners = top, np.minimum(top + height, shape[-2]) - 1, left, np.minimum(left + width, shape[-1]) - 1
    return [torch.from_numpy(x) for x in rule.covers(entry, *corners)]


def test_random_functions_on_the_host():
    decided = 0
    for seed in range(count := CASES or 100):
        fn = random_function(seed)
        rule, dense = Predicate(*traced(fn)), flex_dense(fn, SHAPE)
        kept = rule.keeps(torch.arange(4)[:, None, None], torch.arange(SHAPE[2])[:, None], torch.arange(SHAPE[3]))
        assert torch.equal(kept.expand(4, *SHAPE[2:]), dense.flatten(0, 1)), seed
        for height, width in (1, 1), (3, 5), (16, 16):
            some, every = host_bounds(rule, SHAPE, height, width)
            assert_bounded(dense, height, width, some, every)
        decided += (~some | every).float().mean() / count
    assert decided > 0.25


@triton.jit
def _pairs(extremes, at):
    pairs = ()
    if extremes is not None:
        for n in tl.static_range(len(extremes)):
            pairs += ((tl.load(extremes[n][0] + at), tl.load(extremes[n][1] + at)),)
    return pairs


@triton.jit
def _value_and_bounds(
    results, inputs, of_queries, of_keys, VALUE: tl.constexpr, BOUNDS: tl.constexpr, ROWS: tl.constexpr
):
    """For `SHAPE`, padded to 64 x 128, in tiles of 4 x 4. A program takes `ROWS` rows of one entry."""
    entry, i, j = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 128)[None, :]
    tl.store(results[0] + (entry * 64 + i) * 128 + j, VALUE(inputs, entry, tl.minimum(i, 44), tl.minimum(j, 69)))
    down, across = tl.minimum(i, 11), tl.minimum(tl.arange(0, 32)[None, :], 17)
    rows, columns = (down * 4, tl.minimum(down * 4 + 3, 44)), (across * 4, tl.minimum(across * 4 + 3, 69))
    terms = _pairs(of_queries, entry * 12 + down), _pairs(of_keys, entry * 18 + across)
    some, every = BOUNDS(inputs, entry, rows, columns, terms[0], terms[1])
    tl.store(results[1] + (entry * 12 + down) * 18 + across, some)
    tl.store(results[2] + (entry * 12 + down) * 18 + across, every)


def kernel_arguments(fn, device, rows=ROWS):
    found = traced(fn, device)
    results = tuple(torch.zeros(4, *x, dtype=torch.bool, device=device) for x in ((64, 128), (12, 18), (12, 18)))

    def extremes(term):
        tiles = tiled(term.expand(4, -1)[:, None], 1, 4)
        return tiles.amin(-1).to(device), tiles.amax(-1).to(device)

    terms = (tuple(map(extremes, side)) or None for side in (found.of_queries, found.of_keys))
    return results, kernel_inputs(found), *terms, *emitted(found.expression), rows


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy reports overflow.
def test_random_functions_in_triton():
    device = "cuda" if HAS_GPU else "cpu"
    for seed in range(CASES or (40 if HAS_GPU else 8)):
        # The interpreter truncates to bfloat16, where a GPU rounds.
        arguments = kernel_arguments(random_function(seed, device, halves=HAS_GPU), device)
        _value_and_bounds[4, 64 // ROWS](*arguments)
        dense = flex_dense(random_function(seed, halves=HAS_GPU), SHAPE)
        kept, some, every = (x.cpu() for x in arguments[0])
        assert torch.equal(kept[:, :45, :70], dense.flatten(0, 1)), seed
        assert_bounded(dense, 4, 4, some, every)


def every_operation(device):
    """A function that uses each operation on each kind of operand, whose thresholds no rounding comes near."""
    table, flags = torch.arange(12, device=device).view(3, 4), torch.arange(70, device=device) % 5 > 0
    per_head, halves = torch.tensor([3, -7], device=device), torch.arange(70, device=device).bfloat16()

    def fn(b, h, i, j):
        d, n = i - j, per_head[h]
        whole = d // n + d % n + d.fmod(n) + d.div(n, rounding_mode="trunc") + (d << 2) + (d >> 1) + (d & n | d ^ 5)
        whole = torch.where(flags[j], whole * 2**40, ~whole.abs()).clamp(-99, 99) + table[d % 3, -(d % 4)].char()
        kept = (whole % 3 != 0) & (halves[i] - halves[j] <= 30)
        for x in d.float() / 8, d.double() / 8:
            smooth = x.exp() + x.exp2() + x.tanh() + x.erf() + x.sin() + x.cos() + (x.abs() + 1).log().sqrt()
            kept = kept ^ (smooth + (x * x + 1).log2() < 4.5) ^ (x.round() + x.floor() == x.ceil().clamp(-2, 2))
        return kept

    return fn


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_operation_in_triton():
    device = "cuda" if HAS_GPU else "cpu"
    fn, dense = every_operation(device), flex_dense(every_operation("cpu"), SHAPE)
    assert {node.op for node in traced(fn, device).expression.nodes} >= OPERATIONS.keys()
    _value_and_bounds[4, 64 // ROWS](*(arguments := kernel_arguments(fn, device)))
    kept, some, every = (x.cpu() for x in arguments[0])
    assert torch.equal(kept[:, :45, :70], dense.flatten(0, 1))
    assert_bounded(dense, 4, 4, some, every)


def compile_every_operation():
    from tests.scores.gluon_kernel import value_in_gluon

    results, inputs, *_, value, _, _ = arguments = kernel_arguments(every_operation("cpu"), "cpu", 1)
    for kernel, given in (_value_and_bounds, arguments), (value_in_gluon, (results[0], inputs, value)):
        ptx = compile_kernel("sm_90", kernel, dict(zip(kernel.arg_names, given, strict=True)), {}).asm["ptx"]
        assert "div.rn.f32" in ptx


@pytest.mark.skipif(not CASES, reason="takes long")
def test_emitted_code_compiles_for_sm_90():
    run_uninterpreted(compile_every_operation)
