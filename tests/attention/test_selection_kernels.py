"""`masks.selected` in attention, on each back end. A GPU takes it by rows of queries, or by blocks of keys."""

import os
import random

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.checking import check, check_counts


def _launched(plans):
    return {step.name for plan in plans for step in plan.steps}


def _chosen(setup, lead, q_len, kv_len, size, count, causal=False):
    """Unsorted and repeated, with padding of both kinds, and a query that has nothing else."""
    indices = torch.randint(-1, kv_len // size + 2, (*lead, q_len, count), device=setup.device)
    indices[..., 1, :] = -1
    return masks.selected(indices, kv_len, block_size=size, causal=causal)


@pytest.mark.parametrize(
    ("q_len", "size", "heads", "kernel"), [(6, 1, 6, "rows"), (3, 24, 16, "rows"), (40, 32, 2, "blocks")]
)
def test_the_cost_follows_the_choice(setup, plans_made, q_len, size, heads, kernel):
    inputs = setup.inputs(q_len, 90, heads=heads, key_heads=1)
    check(*inputs, _chosen(setup, (), q_len, 90, size, 70 if size == 1 else 3, True), return_lse=True)
    if setup.target.backend in ("triton", "hopper"):
        assert {f"attn_{kernel}_fwd", f"attn_{kernel}_bwd"} <= _launched(plans_made)
        assert not any(name.startswith(("attn_fwd", "attn_bwd", "attn_plan")) for name in _launched(plans_made))


@pytest.mark.parametrize(("q_len", "size"), [(5, 2), (34, 16)])
def test_a_union_counts_each_key_once(setup, q_len, size):
    q, k, v = setup.inputs(q_len, 48, heads=2, key_heads=1)
    fixed = masks.sliding_window(q_len, 7, kv_len=48) | masks.global_tokens(q_len, [0], kv_len=48)
    mask = _chosen(setup, (1, 1), q_len, 48, size, 3) | fixed.to(setup.device)
    check(q, k, v, mask, sinks=torch.randn(2, device=setup.device), dropout_p=0.2, softcap=5.0, return_lse=True)
    check_counts(q, k, v, mask)


def test_a_saved_selection_keeps_its_kernels(setup, plans_made, tmp_path):
    torch.save(_chosen(setup, (2,), 3, 50, 4, 5, True), tmp_path / "mask.pt")
    check_counts(*setup.inputs(3, 50), torch.load(tmp_path / "mask.pt"))
    assert ("attn_rows_fwd" in _launched(plans_made)) == (setup.target.backend in ("triton", "hopper"))


def test_a_learned_bias_and_deterministic_mode_go_back_to_tiles(setup):
    inputs, mask = setup.inputs(4, 30, heads=1), _chosen(setup, (), 4, 30, 2, 5)
    check(*inputs, mask, bias=torch.randn(4, 30).to(inputs[0]))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        grad_out = torch.randn_like(inputs[0])
        first, second = (check(*inputs, mask, grad_out=grad_out) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first.values(), second.values()))


def test_heads_take_turns_when_partial_results_are_large(setup, monkeypatch):
    if setup.target.backend != "triton":
        pytest.skip("only these kernels have partial results")
    monkeypatch.setattr("sparsa.kernels.attention.triton.indexed.plan._PARTIAL_BYTES", 2 * 16 * 4 * 32 * 4)
    q, k, v = setup.inputs(16, 32, heads=3)
    mask = _chosen(setup, (3,), 16, 32, 16, 4)
    with sparsa.backend("reference"):
        expected = sparsa.attention(q, k, v, mask)
    torch.testing.assert_close(sparsa.attention(q, k, v, mask), expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSA_TEST_CASES", 1))))
def test_random_selections(setup, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    setup = setup._replace(dtype=draw.choice(setup.target.dtypes[:3]), width=draw.choice([32, 40]))
    batch, key_heads, size = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 5, 16, 48, 100, 1000])
    heads, q_len, kv_len = key_heads * draw.choice([1, 3]), draw.choice([4, setup.size(150, interpreted=23)]), 110
    lead = draw.choice([1, batch]), draw.choice([1, key_heads, heads])
    mask = _chosen(setup, lead, q_len, kv_len, size, draw.choice([2, 12]), draw.random() < 0.5)
    window = masks.sliding_window(q_len, 20, kv_len=kv_len, device=setup.device)
    blocks = masks.random_blocks(q_len, 0.5, block_size=16, kv_len=kv_len, device=setup.device)
    another = _chosen(setup, (), q_len, kv_len, 2, 3)
    mask = draw.choice([mask, mask | window, mask & blocks, (mask & ~window) | blocks, mask | another, another & ~mask])
    options = draw.choice([{}, {"score_mod": (lambda: lambda s, b, h, i, j: s * (1 + h) - (i - j + b) % 3, ())}])
    options = options if mask.density else {}  # The oracle cannot map a function over no scores.
    inputs = setup.inputs(q_len, kv_len, batch=batch, heads=heads, key_heads=key_heads, v_width=draw.choice([None, 24]))
    check(*inputs, mask, return_lse=True, **options)
