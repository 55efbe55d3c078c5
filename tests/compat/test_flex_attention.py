"""The drop-in gives FlexAttention's results, and dense float64's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs

from sparsa.compat import flex_attention as ours
from sparsa.compat._block_masks import mask_of
from tests.attention.oracle import dense_attention
from tests.scores.functions import flex_dense

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "error:sparsa cannot trace")
B, H, L = 2, 4, 40


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """PyTorch's function would run Dynamo for each new function."""
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def _causal(b, h, i, j):
    return i >= j


def _inputs(device, batch=B, heads=H, q_len=L, kv_len=L):
    shapes = (batch, heads, q_len, 32), *[(batch, heads, kv_len, 32)] * 2
    return [torch.randn(shape, device=device) for shape in shapes]


def _close(found, exact):
    assert (found - exact).abs().max() <= 2e-5 * exact.abs().max()


def _compare(inputs, mask_mod, shape, make=lambda: None, learned=()):
    device, grad = inputs[0].device, torch.randn_like(inputs[0])
    expected = theirs.flex_attention(*inputs, make(*learned), theirs.create_block_mask(mask_mod, *shape, device))
    leaves, wide = (
        [x.to(dtype, copy=True).requires_grad_() for x in (*inputs, *learned)] for dtype in (None, torch.float64)
    )
    out = ours.flex_attention(*leaves[:3], make(*leaves[3:]), ours.create_block_mask(mask_mod, *shape, device))
    _close(out, expected)
    exact = dense_attention(*wide[:3], flex_dense(mask_mod, shape, device).to(device), score_mod=make(*wide[3:]))[0]
    for pair in zip(
        torch.autograd.grad(out, leaves, grad), torch.autograd.grad(exact, wide, grad.double()), strict=True
    ):
        _close(*pair)


def _gym_mods(mods, device):
    """For each generator, a function of the learned tensors, and their shapes."""
    graph = (torch.rand(B, L, L) < 0.1).to(device)
    distances = mods.shortest_path_distances(graph, 4)
    paths = mods.shortest_path_edge_types(graph, torch.randint(5, (B, L, L)).to(device), 3)
    return {
        "activation_score_mod": (lambda: mods.generate_activation_score_mod(F.gelu), []),
        "alibi_bias": (lambda: mods.generate_alibi_bias(H), []),
        "graphormer_edge_bias": (lambda x: mods.generate_graphormer_edge_bias(x, *paths), [(H, 3, 5)]),
        "graphormer_spatial_bias": (lambda x: mods.generate_graphormer_spatial_bias(x, distances), [(H, 6)]),
        "mla_rope_score_mod": (lambda *x: mods.generate_mla_rope_score_mod(*x, H, 0.3), [(B, H, L, 4), (B, 1, L, 4)]),
        "sandwich_bias": (lambda: mods.generate_sandwich_bias(H, L, 16, device), []),
        "tanh_softcap": (lambda: mods.generate_tanh_softcap(3), []),
    }


def test_every_score_function_of_attention_gym(device):
    mods = pytest.importorskip("attn_gym.mods")
    cases = _gym_mods(mods, device)
    assert {name.removeprefix("generate_") for name in dir(mods) if name.startswith("generate_")} == cases.keys()
    for make, shapes in cases.values():
        _compare(_inputs(device), _causal, (1, 1, L, L), make, [torch.randn(x, device=device) for x in shapes])
    q, approximate = _inputs(device), mods.softcapping._tanh_approx
    out = ours.flex_attention(*q, lambda s, b, h, i, j: 3 * approximate(s / 3))
    _close(out, theirs.flex_attention(*q, mods.generate_tanh_softcap(3)))


@pytest.mark.parametrize("part", range(7))  # A GPU compiles kernels for each mask's expression.
def test_every_mask_of_attention_gym(device, part):
    from tests.scores.test_attention_gym import CASES, gym

    for name in list(CASES)[part::7]:
        arguments, shape = CASES[name]
        shape = (1, 1, *shape)[-4:]
        _compare(
            _inputs(device, *shape), getattr(gym, name)(*arguments(lambda x: torch.tensor(x, device=device))), shape
        )


def test_the_names_are_pytorchs():
    assert set(theirs.__all__) <= set(ours.__all__)


def test_grouped_heads_a_shared_batch_and_auxiliary_results(device):
    q, (_, k, v) = _inputs(device)[0], _inputs(device, 1, 2)
    block_mask = theirs.create_block_mask(lambda b, h, i, j: i > j + b, B, None, L, L, device, 16)

    def fn(s, b, h, i, j):
        return s * (1 + h) - 0.1 * j

    options = {"scale": 0.1, "enable_gqa": True, "return_aux": ours.AuxRequest(lse=True, max_scores=True)}
    out, aux = ours.flex_attention(q, k, v, fn, block_mask, kernel_options={"BLOCK_M": 16}, **options)
    allowed, k, v = (
        flex_dense(block_mask.mask_mod, (B, 1, L, L), device).to(device),
        *(x.expand(B, -1, -1, -1) for x in (k, v)),
    )
    torch.testing.assert_close((out, aux.lse), dense_attention(q, k, v, allowed, scale=0.1, score_mod=fn))
    h, j = torch.arange(H, device=device)[:, None, None], torch.arange(L, device=device)
    scores = fn(q @ k.repeat_interleave(2, 1).mT * 0.1, 0, h, 0, j)
    torch.testing.assert_close(aux.max_scores, scores.masked_fill(~allowed, -torch.inf).amax(-1))
    assert ours.flex_attention(q, q, q, return_aux=ours.AuxRequest())[1] == (None, None)
    assert ours.flex_attention(q, q, q, return_lse=True)[1].shape == (B, H, L)


@pytest.mark.parametrize("library", [ours, theirs])
@pytest.mark.parametrize("inference", [False, True])
def test_a_block_mask_follows_the_tensors_that_it_reads(library, inference, device):
    with torch.inference_mode(inference):
        inputs, reach = _inputs(device), torch.tensor(3, device=device)
        block_mask = library.create_block_mask(lambda b, h, i, j: (i - j).abs() <= reach, None, None, L, L, device)
        for _ in range(2):
            _close(
                ours.flex_attention(*inputs, None, block_mask),
                dense_attention(*inputs, flex_dense(block_mask.mask_mod, (L, L), device).to(device))[0],
            )
            reach += 5


@pytest.mark.parametrize("library", [ours, theirs])
def test_a_block_mask_is_converted_once(library, device):
    ids = torch.arange(L, device=device) // 7
    block_mask = library.create_block_mask(
        ours.and_masks(_causal, lambda b, h, i, j: ids[i] % 2 == ids[j] % 2), 1, 1, L, L, device
    )
    first = mask_of(block_mask, L, L)
    assert mask_of(block_mask, L, L) is first
    ids[3] = 1
    assert mask_of(block_mask, L, L) is not first


@pytest.mark.parametrize("library", [ours, theirs])
@pytest.mark.parametrize("spelling", ["chained", "searched"])
def test_a_block_mask_follows_tensors_however_it_reads_them(library, spelling, device):
    inputs, ids, reach = _inputs(device, 1), torch.arange(L, device=device)[None] // 7, [9]

    def mask_mod(b, h, i, j):
        x, y = (ids[b][n] if spelling == "chained" else torch.searchsorted(ids[0], n) for n in (i, j))
        return (x == y) & (i - j < reach[0])

    block_mask = library.create_block_mask(mask_mod, 1, 1, L, L, device)
    for change in lambda: None, lambda: ids.mul_(3), lambda: ids.floor_divide_(6), lambda: reach.insert(0, 2):
        change()
        expected = dense_attention(*inputs, flex_dense(mask_mod, (1, 1, L, L), device).to(device))[0]
        _close(ours.flex_attention(*inputs, None, block_mask), expected)
        assert mask_of(block_mask, L, L) is mask_of(block_mask, L, L)


@pytest.mark.parametrize("library", [ours, theirs])
def test_a_shared_block_mask_that_reads_its_head_warns(library, device):
    block_mask = library.create_block_mask(lambda b, h, i, j: i + h >= j, None, None, L, L, device)
    with pytest.warns(UserWarning, match=f"reads h.*H={H}") as caught:
        ours.flex_attention(*_inputs(device), None, block_mask)
    assert caught[0].filename == __file__


def test_new_lengths_of_a_block_mask(device):
    inputs, block_mask = _inputs(device), ours.create_block_mask(_causal, None, None, 64, 64, device)
    block_mask.seq_lengths = L, L
    _close(ours.flex_attention(*inputs, None, block_mask), F.scaled_dot_product_attention(*inputs, is_causal=True))


def test_the_greatest_of_huge_scores(device):
    request = ours.AuxRequest(max_scores=True)
    aux = ours.flex_attention(*_inputs(device), lambda s, b, h, i, j: s - 1e30, return_aux=request)[1]
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, torch.full((B, H, L), -1e30, device=device))


def test_a_block_mask_serves_as_pytorchs(device):
    mine, other = (x.create_block_mask(_causal, None, None, 64, 64, device, 16) for x in (ours, theirs))
    assert isinstance(mine, ours.BlockMask) and "kv_indices" not in vars(mine)
    assert (mine.shape, mine.sparsity(), str(mine)) == (other.shape, other.sparsity(), str(other))
    q, k, v = _inputs(device, q_len=16, kv_len=64)
    row = mine[:, :, 2]
    row.mask_mod, row.seq_lengths = (lambda b, h, i, j: i + 32 >= j), (16, 64)
    _close(
        ours.flex_attention(q, k, v, block_mask=row), dense_attention(q, k, v, q.new_ones(16, 64).tril(32).bool())[0]
    )
    with pytest.raises(ValueError, match="16 queries"):
        ours.flex_attention(q, k, v, block_mask=mine)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.flex_attention(q, k[:, :2], v[:, :2])


@pytest.mark.parametrize("where", ["alone", "ours", "theirs", "inside", "reading"])
def test_compiled(where, device):
    torch.compiler.reset()
    inputs, gate = _inputs(device), torch.randn(L, device=device)
    reach = torch.tensor(0, device=device)
    mask_mod = (lambda b, h, i, j: i + reach >= j) if where == "reading" else _causal
    block_mask = (theirs if where == "theirs" else ours).create_block_mask(mask_mod, None, None, L, L, device, 16)

    def fn(s, b, h, i, j):
        return s * gate[j]

    def model(q, k, v, fn, block_mask):
        if where == "inside":
            block_mask = ours.create_block_mask(_causal, None, None, L, L, q.device)
        return ours.flex_attention(q, k, v, fn, block_mask)

    reach += 3
    compiled = torch.compile(ours.flex_attention if where == "alone" else model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, fn, block_mask), model(*inputs, fn, block_mask))
