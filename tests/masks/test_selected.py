"""Each query's own keys, and the options of `top_blocks` that choose them."""

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.checking import check
from tests.masks.checks import assert_mask


def _dense(indices, kv_len, size, causal):
    kept = (indices.cpu()[..., None] == torch.arange(kv_len) // size).any(-2)
    return kept.tril(kv_len - indices.shape[-2]) if causal else kept


@pytest.mark.parametrize("size", [1, 3, 4, 48, 64, 128, 1000])
@pytest.mark.parametrize(
    ("shape", "kv_len"), [((70, 5), 150), ((2, 3, 9, 20), 131), ((4, 0), 9), ((0, 2), 9), ((3, 2), 0)]
)
def test_repeated_unsorted_and_out_of_range_indices(device, size, shape, kv_len):
    indices = torch.randint(-2, kv_len // size + 3, shape, device=device)
    if indices.numel():
        indices[..., 0, :], indices[..., 1, 0], indices[..., 2, 0] = -1, 2**63 - 1, -(2**63)
    for causal in False, True:
        assert_mask(
            masks.selected(indices, kv_len, block_size=size, causal=causal), _dense(indices, kv_len, size, causal)
        )


@pytest.mark.parametrize("size", [1, 16])
def test_one_softmax_with_a_window_and_global_tokens(device, size):
    q, k, v = (torch.randn(2, heads, 100, 32, device=device) for heads in (6, 2, 2))
    chosen = masks.selected(torch.randint(-1, 100 // size, (2, 2, 100, 3), device=device), 100, block_size=size)
    mask = chosen | masks.sliding_window(100, 7) | masks.global_tokens(100, [0])
    i, j = torch.arange(100)[:, None], torch.arange(100)
    assert_mask(mask, chosen.to_dense().cpu() | ((i >= j) & (i - j <= 7)) | (i == 0) | (j == 0))
    check(q, k, v, mask)


def test_in_a_compiled_graph(device):
    def step(q, indices):
        return sparsa.attention(q, q, q, masks.selected(indices, 20, block_size=2, causal=True))

    compiled, q = torch.compile(step, backend="aot_eager", fullgraph=True), torch.randn(1, 2, 20, 32, device=device)
    for indices in torch.randint(10, (2, 20, 3), device=device):
        torch.testing.assert_close(compiled(q, indices), step(q, indices))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len", "keep"), [(50, 50, 3), (5, 61, 2), (30, 21, 9), (9, 9, 1)])
def test_top_blocks_for_each_query(device, q_len, kv_len, keep, causal):
    q, k = torch.randn(2, 4, q_len, 8, dtype=torch.float64), torch.randn(2, 2, kv_len, 8, dtype=torch.float64)
    indices = torch.full((2, 4, q_len, keep), -1)
    for row in range(max(0, q_len - kv_len), q_len):
        own = indices[:, :, row, 0] = (row + kv_len - q_len) // 8
        means = k[:, :, : own * 8].unflatten(2, (own, 8)).mean(3).repeat_interleave(2, 1)
        best = (means @ q[:, :, row, :, None])[..., 0].argsort(descending=True)[..., : keep - 1]
        indices[:, :, row, 1 : 1 + best.shape[2]] = best
    mask = masks.top_blocks(q.to(device), k.to(device), keep, block_size=8, causal=causal, per_query=True)
    assert_mask(mask, _dense(indices, kv_len, 8, causal))


@pytest.mark.filterwarnings("error")
def test_no_later_token_changes_a_querys_choice():
    q, k = torch.randn(2, 1, 2, 64, 8, requires_grad=True)
    later = (torch.arange(64) >= 43)[:, None] * torch.randn(64, 8) * 100
    first, second = (
        masks.top_blocks(q + x, k + x, 3, block_size=8, causal=True, per_query=True).to_dense() for x in (0, later)
    )
    assert torch.equal(first[:, :, :43], second[:, :, :43]) and not torch.equal(first, second)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(64, 64), (20, 61), (45, 30)])
def test_the_diagonal_stays(device, q_len, kv_len, causal):
    q, k = (torch.randn(1, 2, length, 8, device=device) for length in (q_len, kv_len))
    kept, plain = (masks.top_blocks(q, k, 2, block_size=8, causal=causal, keep_diagonal=x) for x in (True, False))
    assert kept.to_dense().diagonal(kv_len - q_len, 2, 3).all() and kept.pattern.nnz == plain.pattern.nnz


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [((torch.zeros(3).int(), 4), ValueError, r"\(3,\)"), ((torch.zeros(3, 1), 4), TypeError, "float32")],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        masks.selected(*arguments)
