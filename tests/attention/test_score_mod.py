"""`score_mod` on every back end, and beside the other features."""

import math

import pytest
import torch

import sparsa
from sparsa import jagged, masks
from sparsa.kernels.attention.routes import dilated, entrywise
from sparsa.runtime import plan
from sparsa.scores.mods.program import program_of
from tests.attention.checking import attend, check
from tests.attention.oracle import dense_attention
from tests.scores.mods import MODS, check_mod
from tests.support.accuracy import assert_accurate


@pytest.mark.parametrize("name", MODS)
def test_results_and_gradients(setup, name):
    length = setup.size(70, interpreted=20, gpu=333)
    check_mod(setup, name, length, length + 21, "causal", return_lse=True)


def test_half_precision_and_wide_heads(every_setup):
    if every_setup.dtype is torch.float32 or (every_setup.target.backend, every_setup.width) == ("hopper", 64):
        pytest.skip("the other tests use this")
    for name in "sides", "tables":
        check_mod(every_setup, name, *[every_setup.size(70, gpu=700)] * 2, "causal")


def test_after_every_built_in_term(setup):
    length, heads = setup.size(70, interpreted=20, gpu=200), 2
    slopes, sinks, gate = (torch.rand(shape).to(setup.device) for shape in (heads, heads, (heads, length)))
    options = {"softcap": 5.0, "alibi_slopes": slopes / 8, "sinks": sinks, "bias": setup.randn(length, length)}
    if setup.target.backend != "hopper":
        places = torch.arange(length, device=setup.device)
        options["relative"] = [sparsa.Relative(setup.randn(5, setup.width) * 0.2, places, places, -2, 2)]
    scaled = (lambda gate: lambda s, b, h, i, j: s * gate[h, j]), [gate]
    check(*setup.inputs(length), "causal", dropout_p=0.2, score_mod=scaled, **options)


def test_decoding_with_packed_heads(setup):
    check_mod(setup, "sides", 3, setup.size(300, interpreted=40, gpu=3000))


def test_infinities_and_nan_that_the_mask_hides(setup):
    """Minus infinity hides a score, here all of the first row's. Above the diagonal, the logarithm is NaN."""

    def make(weight):
        return lambda s, b, h, i, j: torch.where(i > 0, s * torch.log(i - j + 1.5) * weight, -math.inf)

    q, k, v = setup.inputs(setup.size(40, interpreted=20, gpu=200))
    results = check(q * 0.3, k, v, "causal", score_mod=(make, [torch.tensor(0.7, device=setup.device)]))
    assert not results["out"][:, :, 0].any()


@pytest.mark.parametrize("route", [dilated, entrywise])
def test_routes_keep_the_positions(route, monkeypatch, device):
    monkeypatch.setattr(entrywise, "FEWEST_TILES", 0)
    length, calls, forward = 400, [], route.forward
    monkeypatch.setattr(route, "forward", lambda *arguments: (calls.append(1), forward(*arguments)))
    mask = masks.dilated(length, 24, step=4, device=device)
    if route is entrywise:
        mask = sparsa.SparseCSRTensor.from_dense(torch.rand(length, length, device=device) < 0.002).pattern
    q, k, v = torch.randn(3, 1, 2, length, 8, dtype=torch.float64, device=device)
    plan.forget_plans()
    gated = (lambda gate: lambda s, b, h, i, j: s * gate[j] + (i - j) % 5), [torch.rand_like(q[0, 0, :, 0])]
    check(q, k, v, mask, score_mod=gated)
    assert len(calls) == (route is entrywise)
    check(q, k, v, mask, score_mod=(lambda: lambda s, b, h, i, j: s.tanh(), []))
    assert len(calls) == 1 + (route is entrywise)
    plan.forget_plans()


def test_a_jagged_batch_counts_within_each_sequence(setup):
    lengths = setup.size([30, 0, 1, 45], interpreted=[9, 0, 1, 12], gpu=[130, 0, 1, 245])
    tensors = *setup.randn(3, sum(lengths), 2, setup.width), torch.randn(4, max(lengths)).to(setup.device)
    grad = setup.randn(sum(lengths), 2, setup.width)

    def ours(q, k, v, gate):
        q, k, v = (jagged.from_lengths(x, lengths).transpose(1, 2) for x in (q, k, v))
        out = attend(q, k, v, "causal", score_mod=lambda s, b, h, i, j: s + gate[b, j] * (1 + i % 2))
        return out.transpose(1, 2).values()

    def dense(q, k, v, gate):
        parts = []
        for row, *item in zip(gate, *(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True):
            i = torch.arange(item[0].shape[2], device=q.device)
            bias = row[: len(i)] * (1 + i[:, None] % 2)
            parts.append(dense_attention(*item, i[:, None] >= i, bias=bias)[0])
        return torch.cat(parts, 2)[0].transpose(0, 1)

    def results(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
        return (out := function(*leaves)), *torch.autograd.grad(out, leaves, grad.to(out.dtype))

    for found in zip(results(ours), results(dense, torch.float64), results(dense, setup.dtype), strict=True):
        assert_accurate(*found)


def test_new_numbers_tensors_and_lengths_need_no_new_program(setup):
    def run(length, factor, divisor):
        gate = torch.randn(2, length).to(setup.device)
        fn = (lambda gate: lambda s, b, h, i, j: s * factor - gate[h, j] + (i - j) // divisor * 0.1), [gate]
        check(*setup.inputs(length), "causal", score_mod=fn)

    length = setup.size(40, interpreted=18, gpu=200)
    run(length, 0.5, 8)
    programs = program_of.cache_info().misses
    run(length + 3, 1.25, 7)
    assert program_of.cache_info().misses == programs


def test_a_gradient_that_threads_share(monkeypatch):
    from sparsa.kernels.attention.cpu import plan as cpu

    monkeypatch.setattr(cpu, "_MOST_SUMS", 0)
    plan.forget_plans()
    q, k, v = torch.randn(3, 2, 4, 100, 32)
    make, shapes = MODS["tables"]
    with sparsa.backend("cpu"):
        check(q, k, v, "causal", score_mod=(make, [torch.randn(shape) * 0.3 for shape in shapes(100, 100)]))
    plan.forget_plans()
