"""Calls that recur reuse their plan, and each gets its own results."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa import masks
from tests.support.accuracy import assert_accurate


@pytest.fixture
def plans(target, plans_made):
    if target.backend == "reference":
        pytest.skip("its plan is one step, which keeps nothing")
    return plans_made


def _repeats(plans):
    """Three turns of a loop, of which only the first may plan."""
    yield
    made = len(plans)
    yield from range(2)
    assert 0 < made == len(plans)


def _randn(target, *shape):
    return torch.randn(shape, device=target.device, dtype=torch.float16)


def _with_gradients(function, inputs, grad, dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(dtype))


def _check(function, dense_function, inputs, grad):
    found = _with_gradients(function, inputs, grad, torch.float16)
    exact, plain = (_with_gradients(dense_function, inputs, grad, dtype) for dtype in (torch.float64, torch.float16))
    for results in zip(found, exact, plain, strict=True):
        assert_accurate(*results)


def _attention_pair(mask, **options):
    kept = mask.to_dense()
    return (
        lambda q, k, v: sparsa.attention(q, k, v, mask, **options),
        lambda q, k, v: ((q @ k.mT) * options.get("scale", 1 / 8)).masked_fill(~kept, -torch.inf).softmax(-1) @ v,
    )


def _pattern(target, block_size):
    side = 128 if target.interpreted else 1024 if target.device.type == "cuda" else 256
    layout = torch.rand(side // block_size, side // block_size) < 0.004 * block_size**0.5
    return sparsa.Pattern.from_layout((layout | torch.eye(len(layout), dtype=torch.bool)).to(target.device), block_size)


@pytest.mark.parametrize("family", ["window", "cut rows", "dilated"])
def test_attention(target, plans, family):
    length, device = 70 if target.interpreted else 2048 if target.device.type == "cuda" else 400, target.device
    mask = masks.sliding_window(length, 20, device=device)
    if family != "window":
        cut = mask | masks.global_tokens(length, [0], device=device)
        mask = cut if family == "cut rows" else masks.dilated(length, 40, step=2, device=device)
    for _ in _repeats(plans):
        inputs = _randn(target, 1, length, 3, 2, 64).permute(2, 0, 3, 1, 4).unbind()
        _check(*_attention_pair(mask), inputs, _randn(target, 1, 2, length, 64))


def test_whatever_changes_a_call_is_followed(target, plans):
    mask = masks.causal(40, device=target.device)
    q, k, v, grad = (_randn(target, 1, 2, 40, 64) for _ in range(4))
    _check(*_attention_pair(mask), (q, q, q), grad)
    unaligned = _randn(target, q.numel() + 8)[8 if target.backend == "hopper" else 1 :][: q.numel()].view(q.shape)
    _check(*_attention_pair(mask), (q, k, v), grad)
    _check(*_attention_pair(mask, scale=0.05), (q, q, q), grad)
    _check(*_attention_pair(mask), (q, q, unaligned), grad)
    _check(*_attention_pair(mask), [q.transpose(1, 2).contiguous().transpose(1, 2)] * 3, grad)
    _check(*_attention_pair(mask), [q[:, :1]] * 3, grad[:, :1])
    _check(*_attention_pair(mask), [q.mT.contiguous().mT] * 3, grad)
    _check(*_attention_pair(masks.sliding_window(40, 3, device=target.device)), (q, q, q), grad)


def test_each_call_draws_its_own_dropout(target, plans):
    q, mask = _randn(target, 1, 1, 40, 64), masks.causal(40, device=target.device)

    def dropped(seed):
        torch.manual_seed(seed)
        return sparsa.attention(q, q, q, mask, dropout_p=0.5)

    first = [dropped(seed) for seed in range(3)]
    assert all(torch.equal(dropped(seed), out) for seed, out in enumerate(first))
    assert not torch.equal(first[0], first[1])


@pytest.mark.parametrize("block_size", [1, 16, 32, 64])
def test_linear(target, plans, block_size):
    pattern = _pattern(target, block_size)
    side, kept = pattern.shape[0], pattern.to_dense()
    tokens = side // 8 if target.interpreted else side
    for _ in _repeats(plans):
        x, residual, grad = (_randn(target, tokens, side) for _ in range(3))
        _check(
            lambda x, weight, bias, residual: sparsa.linear(x, pattern.sample(weight), bias, residual=residual),
            lambda x, weight, bias, residual: F.linear(x, weight * kept, bias) + residual,
            (x, _randn(target, side, side), _randn(target, side), residual),
            grad,
        )


def test_the_steps_of_attention(target, plans):
    pattern = _pattern(target, 32)
    side, kept = pattern.shape[0], pattern.to_dense()
    for _ in _repeats(plans):
        *inputs, grad = (_randn(target, 2, side, 32) / 2 for _ in range(4))
        _check(
            lambda q, k, v: sparsa.masked_matmul(q, k.mT, pattern).softmax(-1) @ v,
            lambda q, k, v: (q @ k.mT).masked_fill(~kept, -torch.inf).softmax(-1) @ v,
            inputs,
            grad,
        )


def test_gather_and_its_gradient(target, plans):
    pattern = _pattern(target, 32)
    side, kept = pattern.shape[0], pattern.to_dense()
    for _ in _repeats(plans):
        x, grad = (torch.randn(side, side, device=target.device, requires_grad=True) for _ in range(2))
        index = torch.randint(side, (side, side), device=target.device)
        found, expected = pattern.sample(x).gather(1, pattern.sample(index)), (x * kept).gather(1, index) * kept
        results = [(out, *torch.autograd.grad(out, x, grad)) for out in (found.to_dense(), expected)]
        torch.testing.assert_close(*results)


def test_a_plan_keeps_no_tensor_of_its_call(target, plans):
    mask, references = masks.causal(40, device=target.device), []
    for _ in range(4):
        with torch.inference_mode():
            q = _randn(target, 1, 1, 40, 64)
            references += [weakref.ref(x.untyped_storage()) for x in (q, sparsa.attention(q, q, q, mask))]
    del q
    gc.collect()
    assert plans and not any(reference() for reference in references)


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", ["sparsa's", "Triton's"])
def test_launches_follow_each_call_to_its_own_memory(target, plans, launcher, monkeypatch):
    if target.backend == "cpu":
        pytest.skip("a promise of the GPU kernels")
    if launcher == "Triton's":
        monkeypatch.setattr("sparsa.runtime.launcher.understands", lambda *_: False)
    mask, pattern = masks.sliding_window(1024, 99, device=target.device), _pattern(target, 64)
    weight = pattern.sample(_randn(target, *pattern.shape))

    def layer(q):
        return F.linear(sparsa.attention(q, q, q, mask).view(1024, 1024), weight)

    inputs = [_randn(target, 1, 16, 1024, 64) for _ in range(2)]
    expected = [layer(q) for q in inputs]
    for step in range(16):
        assert torch.equal(layer(inputs[step % 2]), expected[step % 2])
        if step % 3 == 0:  # the same addresses, with other contents
            first = inputs[0].clone()
            inputs[0].copy_(inputs[1]), inputs[1].copy_(first), expected.reverse()
            del first
    launches = [step.code for plan in plans for step in plan.steps if step.compiled]
    assert {code.startswith("if error") for code in launches} == {launcher == "sparsa's"}


@pytest.mark.gpu
def test_threads_launch_on_their_own_streams(target, plans):
    mask = masks.sliding_window(1000, 99, device=target.device)
    inputs = [_randn(target, 1, 4, 1000, 64) for _ in range(3)]
    expected = [sparsa.attention(q, q, q, mask) for q in inputs]
    torch.cuda.synchronize()

    def last_of_several(q):
        with sparsa.backend(target.backend), torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(6):
                late = torch.zeros_like(q)
                torch.cuda._sleep(10**6)  # A kernel on another stream would read the zeros.
                out = sparsa.attention(*[late.copy_(q)] * 3, mask)
            stream.synchronize()
            return out

    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(last_of_several, inputs), expected))


@pytest.mark.parametrize("look", [repr, masks.Mask.to_dense, lambda mask: mask.density])
def test_looking_at_a_mask_leaves_its_pattern_to_be_found(look):
    """A compiled graph finds a pattern's tables by the addresses of its indices."""
    mask = masks.from_layout(torch.rand(2, 4, 4) < 0.5, 16)
    pattern = mask.pattern
    look(mask)
    gc.collect()
    assert sparsa.Pattern._from_tensors(pattern._tensors, pattern.shape, 16) is pattern
