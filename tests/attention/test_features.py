"""What changes the scores and weights, alone and combined."""

import random

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.kernels.attention.routes import relative
from tests.attention.checking import Setup, attend, check


def _case(setup, **shape):
    """Inputs and a mask with full tiles, partial tiles and empty rows."""
    q_len, kv_len, heads = setup.size((170, 235, 4), interpreted=(37, 70, 2), gpu=(333, 471, 4))
    mask = masks.documents([3, q_len - 13, 10], kv_lengths=[0, kv_len - 20, 20], causal=True)
    return *setup.inputs(q_len, kv_len, **{"batch": 2, "heads": heads, "key_heads": heads // 2} | shape), mask


def _slopes(q, per_item=False):
    return torch.rand(q.shape[:2] if per_item else q.shape[1], device=q.device) * 0.1


def _sinks(q):
    return torch.randn(q.shape[1], device=q.device) + 3


def _sparse_bias(setup, lead, q_len, kv_len, block_size, batch=()):
    dense = setup.randn(*batch, *lead, q_len, kv_len)
    layout = torch.rand(*lead, -(-q_len // block_size), -(-kv_len // block_size)) < 0.5
    layout[..., -1, -1] = True
    return sparsa.Pattern.from_layout(layout, block_size, (q_len, kv_len)).to(setup.device).sample(dense)


def _term(q, kv_len, lo, hi, *, per_head=False, per_item=False, flags=False, origin=0):
    batch, heads, q_len, width = q.shape
    table = torch.randn(*[heads] * per_head, hi - lo + 1, width).to(q) * 0.1
    shapes = [(*[batch] * per_item, length) for length in (q_len, kv_len)]
    coords = [torch.randint(3 * (hi - lo + 1), shape, device=q.device) + origin for shape in shapes]
    valid = [torch.rand(shape, device=q.device) < 0.7 if flags else None for shape in shapes]
    return sparsa.Relative(table, *coords, lo, hi, *valid)


@pytest.mark.parametrize("softcap", [2.0, 50.0])
def test_softcap(setup, softcap):
    check(*_case(setup), softcap=softcap, return_lse=True)


@pytest.mark.parametrize("per_item", [False, True])
def test_alibi(setup, per_item):
    q, k, v, mask = _case(setup)
    check(q, k, v, None if per_item else mask, alibi_slopes=_slopes(q, per_item), return_lse=True)


def test_sinks(setup):
    q, k, v, mask = _case(setup)
    sinks = _sinks(q)
    lse = check(q, k, v, mask, sinks=sinks, return_lse=True)["lse"]
    torch.testing.assert_close(lse[0, :, 0], sinks)


def test_sinks_far_from_the_scores(setup):
    q, k, v = setup.inputs(20, heads=4)
    check(q, k, v, "causal", sinks=torch.tensor([-torch.inf, -200, 3, 200], device=q.device))


def test_a_loss_on_lse_alone(setup):
    q, k, v = (x.requires_grad_() for x in setup.inputs(20, 1, heads=1))
    grad_q, grad_v = torch.autograd.grad(attend(q, k, v, scale=0.5, return_lse=True)[1].sum(), (q, v))
    torch.testing.assert_close(grad_q, 0.5 * k.expand_as(q))
    assert not grad_v.any()


@pytest.mark.parametrize("dims", ["bhqk", "qk", "hqk", "b11k", "1h1k", "b1qk"])
def test_dense_bias(setup, dims):
    q, k, v, mask = _case(setup)
    sizes = dict(zip("bhqk1", (*q.shape[:3], k.shape[2], 1), strict=True))
    grad = check(q, k, v, mask, bias=setup.randn(*(sizes[dim] for dim in dims)))["grad of bias"]
    if dims.endswith("qk"):
        assert not grad[..., ~mask.to_dense()].any()


@pytest.mark.parametrize(("first", "pitch"), [(0, 512), (0, 510), (1, 512), (2, 511)])
def test_a_bias_cut_from_wider_rows(setup, first, pitch):
    """Whole tiles read neighbouring columns in one load, if the rows' starts allow it."""
    q, k, v, _ = _case(setup, batch=1)
    bias = q.new_full((*q.shape[1:3], pitch), torch.nan)[..., first : first + k.shape[2]]
    check(q, k, v, "causal", bias=bias.normal_())


def test_a_bias_per_query_moves_only_lse(setup):
    q, k, v, mask = _case(setup)
    check(q, k, v, mask, bias=setup.randn(q.shape[2], 1), return_lse=True)
    assert not check(q, k, v, mask, bias=setup.randn(q.shape[2], 1))["grad of bias"].any()


def test_a_bias_per_query_beside_sinks_and_dropout(setup):
    q, k, v, mask = _case(setup)
    bias, sinks = setup.randn(q.shape[1], q.shape[2], 1), setup.randn(q.shape[1])
    bias[:, 3] = -torch.inf
    check(q, k, v, mask, bias=bias, sinks=sinks, dropout_p=0.2, softcap=5.0, return_lse=True)


def test_a_transposed_bias_that_holds_minus_infinity(setup):
    q, k, v, _ = _case(setup, batch=1)
    bias = setup.randn(k.shape[2], q.shape[2]).mT
    bias[:, : k.shape[2] - 4] = bias[7] = -torch.inf
    check(q, k, v, bias=bias, return_lse=True)


def test_a_position_bias_in_half_precision(target):
    setup = Setup(target, torch.float16 if target.interpreted else torch.bfloat16, 64)
    length = setup.size(1025, interpreted=129)
    positions = torch.arange(length, device=setup.device)
    bias = (positions - positions[:, None]) / 50
    results = check(*setup.inputs(length, heads=1), masks.causal(length), bias=bias)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize(
    ("block_size", "lead", "batch"), [(1, "", ""), (16, "h", ""), (16, "h", "b"), (16, "", "bh"), (128, "bh", "")]
)
def test_sparse_bias(setup, block_size, lead, batch):
    q, k, v, mask = _case(setup)
    lead, batch = ([q.shape["bh".index(dim)] for dim in dims] for dims in (lead, batch))
    check(q, k, v, mask, bias=_sparse_bias(setup, lead, q.shape[2], k.shape[2], block_size, batch))


def test_a_sparse_bias_with_no_entries(setup):
    q, k, v = setup.inputs(20)
    bias = sparsa.BlockSparseTensor.from_dense(q.new_zeros(20, 20), 16)
    check(q, k, v, "causal", bias=bias)


@pytest.mark.parametrize("activation", ["silu", "relu", "identity"])
def test_activations(setup, activation):
    q, k, v, mask = _case(setup)
    bias = setup.randn(q.shape[2], k.shape[2]) if activation == "silu" else None
    check(q, k, v, mask, activation=activation, out_scale=1 / k.shape[2], **({} if bias is None else {"bias": bias}))


def test_one_relative_term(setup):
    q, k, v, mask = _case(setup)
    check(q, k, v, mask, relative=[_term(q, k.shape[2], -8, 5)])


def test_eight_relative_terms(setup):
    q, k, v, mask = _case(setup, batch=2)
    terms = [
        _term(q, k.shape[2], lo, hi, per_head=number % 2 == 1, per_item=number % 3 == 0, flags=number >= 4)
        for number, (lo, hi) in enumerate([(-3, 3), (0, 0), (2, 9), (-9, -2), (-20, 20), (0, 4), (-1, 1), (-5, 0)])
    ]
    check(q, k, v, mask, relative=terms, return_lse=True)


def test_relative_coordinates_past_32_bits(setup):
    q, k, v = setup.inputs(30, 40)
    term = _term(q, 40, -4, 4, origin=1_700_000_000_000)
    term.k_coords[:10] -= 2**32
    check(q, k, v, relative=[term])


def test_a_relative_table_projected_in_parts(setup, monkeypatch):
    monkeypatch.setattr(relative, "PROJECTION_BYTES", 1)
    q, k, v = setup.inputs(setup.size(300, interpreted=140), 50, heads=1)
    check(q, k, v, relative=[_term(q, 50, -4, 4)], return_lse=True)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 128), (torch.float16, 256)], ids=str)
@pytest.mark.parametrize("decoding", [False, True])
def test_all_that_language_models_use(target, dtype, width, decoding):
    """Long rows and columns are split on a GPU, and a sink must then count once."""
    setup = Setup(target, torch.float16 if target.interpreted else dtype, width)
    if width == 256 and target.backend != "hopper":
        pytest.skip("only the Hopper kernels are arranged differently at this head size")
    kv_len = setup.size(500, interpreted=70, gpu=4100)
    q_len = 2 if decoding else kv_len
    q, k, v = setup.inputs(q_len, kv_len, heads=setup.size(4, interpreted=2), key_heads=1)
    mask = masks.sliding_window(q_len, 40, kv_len=kv_len) | masks.global_tokens(q_len, [0, kv_len - 1], kv_len=kv_len)
    options = {"softcap": 5.0, "alibi_slopes": _slopes(q) / 50, "sinks": _sinks(q), "dropout_p": 0.2}
    check(q, k, v, mask, return_lse=True, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_combinations(setup, seed):
    if setup.target.backend == "hopper" or (setup.target.backend == "triton" and seed >= 4):
        pytest.skip("each combination is compiled apart")
    draw = random.Random(seed)
    torch.manual_seed(seed)
    q, k, v, mask = _case(setup, batch=setup.size(2, interpreted=1))
    q_len, kv_len = mask.shape
    features = {
        "scale": 0.1,
        "softcap": 3.0,
        "dropout_p": 0.3,
        "out_scale": 0.7,
        "alibi_slopes": _slopes(q, draw.random() < 0.5),
        "relative": [_term(q, kv_len, -4, 6, per_head=True, flags=True)],
        "bias": draw.choice([setup.randn(q_len, kv_len), _sparse_bias(setup, q.shape[1:2], q_len, kv_len, 16)]),
    }
    if seed % 3 == 2:
        options = {"activation": draw.choice(["silu", "identity"])}
    else:
        options, features = {}, features | {"sinks": _sinks(q), "return_lse": True}
    check(q, k, v, mask, **options, **{name: x for name, x in features.items() if seed == 0 or draw.random() < 0.5})
