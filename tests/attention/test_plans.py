"""New lengths, batch sizes and masks find the old plan, and get their own results from it."""

import random

import pytest
import torch

import sparsa
from sparsa import jagged, masks
from sparsa.kernels.attention.cpu import plan as cpu
from sparsa.support.rules import Band
from sparsa.support.support import Support
from tests.attention.checking import attend, check, check_counts
from tests.support.accuracy import assert_accurate


@pytest.fixture
def gpu_setup(every_setup):
    if every_setup.target.backend not in ("triton", "hopper"):
        pytest.skip("a promise of the GPU kernels")
    return every_setup


def test_new_lengths_and_masks_make_no_plan(every_setup, plans_made, monkeypatch):
    monkeypatch.setattr(cpu, "_config", lambda *_: cpu.Config(16))  # Each way to tile has a plan of its own.

    def run(number):
        length, batch = 20 + 3 * number, 2 + number % 2
        inputs = every_setup.inputs(length, batch=batch)
        check(*inputs, masks.sliding_window(length, 2 + number), scale=0.1 + number / 100)
        check(*inputs, masks.documents([number + 1, length - number - 1], causal=True))

    run(0)
    made = len(plans_made)
    for number in range(1, 4):
        run(number)
    assert 0 < made == len(plans_made)


def test_a_decoding_step_builds_no_table(gpu_setup, plans_made, monkeypatch):
    monkeypatch.delattr(Support, "_tables")
    q, k, v = gpu_setup.inputs(1, 1200, heads=4, key_heads=2)
    for length in (1100, 1101, 1200):
        keys, values = k[:, :, :length], v[:, :, :length]
        for mask, first in ((None, 0), (masks.sliding_window(1, 1029, kv_len=length), length - 1030)):
            dense = [
                torch.nn.functional.scaled_dot_product_attention(
                    q.to(dtype), keys[:, :, first:].to(dtype), values[:, :, first:].to(dtype), enable_gqa=True
                )
                for dtype in (torch.float64, q.dtype)
            ]
            assert_accurate(attend(q, keys, values, mask), *dense)
    assert [[step.name for step in plan.steps] for plan in plans_made] == [["attn_fwd", "attn_combine"]] * len(
        plans_made
    )
    assert len(plans_made) <= 2


def test_random_bands(gpu_setup):
    """The kernels work these out for themselves: empty rows at either end, ragged edges, and rows that are split."""
    draw, longest = random.Random(0), gpu_setup.size(200, gpu=3000)
    for case in range(gpu_setup.size(6, gpu=40)):
        q_len, kv_len = draw.choice([draw.randint(1, longest), draw.randint(1, 40)]), draw.randint(1, longest)
        lo = draw.choice([-(2**33), draw.randint(-q_len, kv_len)])
        hi = draw.choice([2**33, max(lo, -q_len) + draw.randint(-1, kv_len)])
        mask = masks.Mask._of(Support((q_len, kv_len), Band(lo, hi)), gpu_setup.device)
        inputs = gpu_setup.inputs(q_len, kv_len, heads=2, key_heads=1 + case % 2)
        check_counts(*inputs, mask)
        if mask.to_dense().sum(-1).max() < 2:
            # The scores' gradient is exactly 0: a difference of two sums, which agree in any order for whole numbers.
            q, k, v = inputs
            check(q, k, v.round(), mask, grad_out=torch.randn_like(q).round())
        else:
            check(*inputs, mask)


@pytest.mark.parametrize(("q_len", "kv_len"), [(20, 1100), (1100, 20), (700, 700)])
def test_bands_with_split_rows(setup, q_len, kv_len):
    if setup.target.interpreted and q_len == kv_len:
        q_len, kv_len = 130, 580
    check(*setup.inputs(q_len, kv_len, heads=1), "causal" if kv_len >= q_len else None, return_lse=True)


def _batch(x, offsets):
    return torch.nested.nested_tensor_from_jagged(x[0].transpose(0, 1), offsets).transpose(1, 2)


@pytest.mark.parametrize("causal", [False, True])
def test_offsets_that_are_rewritten_unseen(every_setup, causal):
    scale = every_setup.size(1, gpu=20)
    q, k, v = (x.requires_grad_() for x in every_setup.inputs(70 * scale, 90 * scale))
    offsets = [torch.zeros(5, dtype=torch.long, device=q.device) for _ in range(2)]
    for of_queries, of_keys in ([[30, 0, 35, 5], [40, 10, 40, 0]], [[1, 66, 2, 1], [70, 9, 1, 10]]):
        of_queries, of_keys = torch.tensor(of_queries) * scale, torch.tensor(of_keys) * scale
        for target, lengths in zip(offsets, (of_queries, of_keys), strict=True):
            target.data[1:] = lengths.cumsum(0)
        expected = check(q, k, v, masks.documents(of_queries, kv_lengths=of_keys, causal=causal), grad_out=q.detach())
        out = attend(_batch(q, offsets[0]), _batch(k, offsets[1]), _batch(v, offsets[1]), "causal" if causal else None)
        found = out.values()[None], *torch.autograd.grad(out.values(), (q, k, v), q[0].detach())
        for actual, name in zip(found, ("out", "grad of q", "grad of k", "grad of v"), strict=True):
            assert_accurate(actual, expected[name], name=name)


def test_offsets_written_before_the_backward_pass(setup):
    q, offsets = setup.inputs(20)[0].requires_grad_(), torch.tensor([0, 5, 20], device=setup.device)
    out = attend(*[_batch(q, offsets)] * 3).values()
    offsets[1] = 9
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.gpu
def test_a_captured_jagged_batch_follows_its_offsets(gpu_setup):
    q, offsets = gpu_setup.inputs(900)[0], torch.tensor([0, 500, 900], device="cuda")
    x, graph = _batch(q, offsets), torch.cuda.CUDAGraph()
    attend(x, x, x, "causal")
    with torch.cuda.graph(graph):
        out = attend(x, x, x, "causal").values()
    offsets[1] = 130
    graph.replay()
    assert_accurate(out[None], attend(q, q, q, masks.documents([130, 770], causal=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("mask", ["band", "documents", "jagged"])
def test_hopper_runs_its_own_kernels(target, size, mask, rows_taken_for):
    if target.backend != "hopper":
        pytest.skip("needs compute capability 9.0")
    rows_taken_for("long" if size == 128 else "short")
    q = torch.randn(1, 2, 600, size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x = jagged.from_lengths(q[0].transpose(0, 1), [100, 500]).transpose(1, 2) if mask == "jagged" else q
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = sparsa.attention(x, x, x, masks.documents([100, 500]) if mask == "documents" else "causal")
        (out.values() if out.is_nested else out).sum().backward()
        torch.cuda.synchronize()
    backward = "attn_bwd_hopper" if size == 128 else "attn_bwd_pass_hopper"
    assert {"attn_fwd_hopper", backward} <= {event.name for event in profile.events()}


@pytest.mark.gpu
def test_tf32_is_followed_from_call_to_call(monkeypatch):
    q, k, v = torch.randn(3, 1, 2, 300, 64, device="cuda")
    exact, errors = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double()), []
    for precision in ("ieee", "tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors.append(float((sparsa.attention(q, k, v) - exact).abs().max()))
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 1e-2
