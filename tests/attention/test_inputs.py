"""The sizes, dtypes and strides of `q`, `k` and `v`."""

import pytest
import torch

from sparsa import masks
from tests.attention.checking import Setup, attend, check
from tests.support.accuracy import assert_accurate


@pytest.mark.parametrize(
    ("dtype", "width", "v_width"),
    [
        (torch.float32, 8, 8),
        (torch.float32, 21, 43),
        (torch.float32, 256, 256),
        (torch.float16, 128, 128),
        (torch.bfloat16, 96, 96),
        (torch.bfloat16, 192, 128),
        (torch.bfloat16, 256, 256),
        (torch.float64, 16, 16),
    ],
    ids=str,
)
def test_head_sizes_and_dtypes(target, dtype, width, v_width):
    if dtype == torch.bfloat16 and target.interpreted:
        dtype = torch.float16
    if dtype not in target.dtypes:
        pytest.skip(f"{target} has no {dtype}")
    setup = Setup(target, dtype, width)
    q_len, kv_len, heads = setup.size((150, 210, 4), interpreted=(35, 70, 2), gpu=(401, 667, 4))
    mask = masks.sliding_window(q_len, kv_len // 2, kv_len=kv_len) | masks.global_tokens(q_len, [1], kv_len=kv_len)
    check(*setup.inputs(q_len, kv_len, heads=heads, key_heads=heads // 2, v_width=v_width), mask, return_lse=True)


def test_a_head_size_past_the_kernels(device):
    q, k, v = torch.randn(3, 1, 2, 40, 300, device=device)
    check(q, k, v, masks.causal(40))


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 1), (6, 2), (8, 1)])
def test_grouped_heads(every_setup, heads, key_heads):
    length, batch = every_setup.size((200, 2), interpreted=(20, 1))
    check(*every_setup.inputs(length, batch=batch, heads=heads, key_heads=key_heads), masks.causal(length))


def _reordered(x, *order):
    return x.permute(order).contiguous().permute(*torch.tensor(order).argsort().tolist())


def _inside(x, before, after):
    """`x` among NaNs: with `before` and `after` more elements in each row, and more rows."""
    return torch.nn.functional.pad(x, (before, after, 3, 70), value=torch.nan)[:, :, 3:-70, before:-after]


LAYOUTS = {
    "tokens before heads": lambda x: _reordered(x, 0, 2, 1, 3),
    "tokens first": lambda x: _reordered(x, 2, 0, 1, 3),
    "channels before tokens": lambda x: _reordered(x, 0, 1, 3, 2),
    "an aligned slice": lambda x: _inside(x, 16, 32),
    "an odd slice": lambda x: _inside(x, 1, 2),
    "one item broadcast": lambda x: x[:1].expand_as(x),
    "one head broadcast": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(setup, layout):
    q_len, kv_len = setup.size((150, 170), interpreted=(19, 27))
    q, k, v = map(LAYOUTS[layout], setup.inputs(q_len, kv_len, batch=2))
    check(q, k, v, masks.causal(q_len, kv_len=kv_len), grad_out=LAYOUTS[layout](setup.randn(*q.shape)))


def test_each_input_in_its_own_layout(setup):
    q, k, v = setup.inputs(40, batch=2)
    q, k, v = LAYOUTS["tokens first"](q), LAYOUTS["an aligned slice"](k), LAYOUTS["tokens before heads"](v)
    check(q, k, v, masks.causal(40), grad_out=LAYOUTS["an odd slice"](setup.randn(*q.shape)))


def test_the_gradient_of_a_sum(setup):
    q, k, v = setup.inputs(40)
    check(q, k, v, masks.causal(40), grad_out=q.new_ones(()).expand_as(q))


def test_the_output_keeps_the_order_of_q(setup):
    q, k, v = (x.transpose(1, 2) for x in setup.randn(2, 20, 3, 2, setup.width).unbind(2))
    assert check(q, k, v, masks.causal(20))["out"].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (1, 0, 5, 7), (1, 2, 0, 7), (1, 2, 5, 0)], ids=str)
def test_sizes_of_zero(setup, shape):
    batch, heads, q_len, kv_len = shape
    inputs = [x.requires_grad_() for x in setup.inputs(q_len, kv_len, batch=batch, heads=heads)]
    out, lse = attend(*inputs, masks.causal(q_len, kv_len=kv_len), return_lse=True)
    assert out.shape == inputs[0].shape and not out.any() and (lse == -torch.inf).all()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("scale", [0.4, -0.2, 0.0])
def test_scales(every_setup, scale):
    length = every_setup.size(200, interpreted=40)
    check(*every_setup.inputs(length, heads=1), masks.sliding_window(length, 150), scale=scale, out_scale=-1.5)


@pytest.mark.parametrize("shift", [-120, 120])
def test_scores_far_from_zero(every_setup, shift):
    """Past the range of an exponential, so a maximum that takes in masked or padded scores of 0 fails."""
    q, k, v = every_setup.inputs(70, heads=1)
    q[..., 0], k[..., 0] = shift * every_setup.width**0.5, 1
    check(q, k, v, masks.sliding_window(70, 30), return_lse=True)


def test_autocast(setup):
    dtype = torch.float16 if setup.target.interpreted else torch.bfloat16
    q, k, v = (x.float().requires_grad_() for x in setup._replace(width=64).inputs(40))
    with torch.autocast(setup.device.type, dtype):
        out = attend(q, k, v.to(dtype), masks.causal(40))
        out.backward(torch.ones_like(out))
    expected = check(q.to(dtype), k.to(dtype), v.to(dtype), masks.causal(40), grad_out=torch.ones_like(out))
    torch.testing.assert_close(out, expected["out"])
    for name, x in (("q", q), ("k", k), ("v", v)):
        assert x.grad.dtype == torch.float32
        assert_accurate(x.grad.to(dtype), expected[f"grad of {name}"], name=name)


@pytest.mark.parametrize("wanted", range(3))
def test_the_gradient_of_one_input(setup, wanted):
    inputs, grad_out = list(setup.inputs(20, heads=1)), setup.randn(1, 1, 20, setup.width)
    expected = check(*inputs, "causal", grad_out=grad_out)[f"grad of {'qkv'[wanted]}"]
    inputs[wanted].requires_grad_()
    attend(*inputs, "causal").backward(grad_out)
    assert_accurate(inputs[wanted].grad, expected)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(target):
    if target.device.type != "cuda":
        pytest.skip("needs 4 GB on a GPU")
    setup, length, stride = Setup(target, torch.bfloat16, 64), 300, 2**30 + 2**20
    memory = torch.empty(2 * stride + 2**20, dtype=setup.dtype, device=setup.device)
    by_item, by_head, by_token = (stride, length * 64, 64), (length * 64, stride, 64), (192, 64, 7_190_016)
    for strides in (by_item, by_head, by_token):
        q, k, v, grad_out = (
            memory.as_strided((3, 3, length, 64), (*strides, 1), part * 2**16).normal_() for part in range(4)
        )
        assert sum((size - 1) * step for size, step in zip(k.shape, k.stride(), strict=True)) > 2**31
        check(q, k, v, masks.sliding_window(length, 200), grad_out=grad_out)
