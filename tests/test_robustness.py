"""Threads, data-loader workers, streams and long runs."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa import masks
from sparsa.pattern import pattern as pattern_module
from tests.tensor.examples import example


def _everything(x, mask, weight):
    x = x.detach().requires_grad_()
    heads = x.view(1, 1, *x.shape)
    y = F.scaled_dot_product_attention(heads, heads, heads, mask)[0, 0]
    out = F.linear(sparsa.masked_matmul(y, y.mT, mask).softmax(-1) @ y, weight)
    out = out + (weight @ weight.mT).sum(-1) + sparsa.linalg.eigvals(x[:4, :4].float()).abs().sum().to(x.dtype)
    return out.detach(), torch.autograd.grad(out.sum(), x)[0]


def _case(device, length=150):
    weight = example(size=(64, 64), block_size=16, device=device, dtype=torch.float32).sparse
    return (
        torch.randn(length, 64, device=device) / 4,
        masks.documents([50, length - 50], causal=True, device=device),
        weight,
    )


def test_threads_share_masks_and_weights(device):
    for length in range(150, 155):
        case = _case(device, length)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _, case=case: _everything(*case), range(8)))
        torch.testing.assert_close(results, [_everything(*case)] * 8)


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, item):
        x, mask, weight = _case("cpu", 100 + item)
        return x, mask, weight, F.linear(sparsa.attention(*[x[None, None]] * 3, mask), weight)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_run_kernels_and_hand_over_masks_and_tensors(start):
    Items()[0]  # The parent's thread pool must not strand a forked child.
    loader = torch.utils.data.DataLoader(Items(), None, num_workers=1, multiprocessing_context=start, timeout=120)
    items = list(loader)
    assert len(items) == 2
    for x, mask, weight, out in items:
        torch.testing.assert_close(F.linear(sparsa.attention(*[x[None, None]] * 3, mask), weight), out)


@pytest.mark.gpu
def test_everything_runs_on_the_current_stream():
    x, mask, weight = _case("cuda")
    expected, stream = _everything(x, mask, weight), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)  # A kernel on another stream would read the zeros.
        results = _everything(late.copy_(x), mask, weight)
    stream.synchronize()
    torch.testing.assert_close(results, expected)


@pytest.mark.gpu
def test_a_stream_waits_for_a_table_that_another_is_building():
    pattern, seen = example(size=(64, 64), block_size=16, device="cuda").sparse.pattern, []
    table = torch.zeros(8, device="cuda").fill_(0)
    table.clone()  # Loading a kernel would wait for the GPU.
    torch.cuda.synchronize()

    def build():
        torch.cuda._sleep(10**8)
        return table.fill_(1)

    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            seen.append(pattern._cached("slow", build).clone())
    torch.cuda.synchronize()
    assert torch.cat(seen).all()


def test_a_new_mask_each_step_leaves_nothing_behind(device):
    """`SPARSA_SOAK_STEPS` makes the run longer."""
    q = torch.randn(1, 2, 256, 64, device=device, dtype=torch.bfloat16, requires_grad=True)

    def live_after(steps):
        for step in steps:
            cut = 1 + step % 254
            mask = masks.documents([cut, 256 - cut], causal=True, device=device) & masks.sliding_window(
                256, 9 + step // 254
            )
            if step % 2:
                mask = mask | masks.random_blocks(256, 0.2, block_size=32, seed=step, device=device)
            torch.autograd.grad(sparsa.attention(q, q, q, mask).sum(), q)
        gc.collect()
        return len(gc.get_objects()), len(pattern_module._live), torch.cuda.memory_allocated() if q.is_cuda else 0

    before = live_after(range(600))  # by when every kernel that these masks need has been built
    after = live_after(range(600, 600 + int(os.environ.get("SPARSA_SOAK_STEPS", "400"))))
    assert after[0] < before[0] + 300 and after[1] <= before[1] + 4 and after[2] <= before[2] + 10**5, (before, after)


def test_a_pattern_and_its_tables_go_without_the_collector():
    x, _, weight = _case("cpu")
    (weight.mT @ weight)[8:].softmax(-1) @ x.mT
    reference = weakref.ref(weight.pattern)
    gc.disable()
    try:
        del weight
        assert reference() is None
    finally:
        gc.enable()


def _operations(device):
    """Each beside its dense twin, as a function of a 16 x 16 matrix."""
    s, dense, stored = example(size=(16, 16), device=device, dtype=torch.float32)
    mask, places = masks.causal(16, device=device), torch.randint(16, (16, 16), device=device)
    sample = s.pattern.sample

    def attend(x, mask):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, mask)

    return {
        "product": (lambda x: s @ x, lambda x: dense @ x),
        "sampled": (lambda x: sparsa.masked_matmul(x, x, s.pattern).to_dense(), lambda x: (x @ x) * stored),
        "conversion": (lambda x: sample(x).to_dense(), lambda x: x * stored),
        "row sums": (lambda x: sample(x).sum(-1), lambda x: (x * stored).sum(-1)),
        "attention": (lambda x: attend(x, mask), lambda x: attend(x, mask.to_dense())),
        "gather": (
            lambda x: sample(x).gather(-1, sample(places)).values(),
            lambda x: sample((x * stored).gather(-1, places)).values(),
        ),
    }


@pytest.mark.parametrize("name", ["product", "sampled", "conversion", "row sums", "attention", "gather"])
def test_tensors_whose_memory_is_not_their_elements(device, name):
    ours, dense = _operations(device)[name]
    x = torch.randn(16, 16, device=device, requires_grad=True)
    for negated in (torch.complex(x, x).conj().imag, torch._neg_view(x)):
        torch.testing.assert_close(ours(negated), dense(negated), atol=1e-4, rtol=1e-4)
    assert not torch.autograd.grad(ours(x).sgn().sum(), x)[0].any()  # `sgn` passes back zeros that have no memory.


def test_a_vectorised_jacobian_is_right_or_refused(device):
    operations, x = _operations(device), torch.randn(16, 16, device=device)
    jacobians = (torch.autograd.functional.jacobian(run, x, vectorize=True) for run in operations["product"])
    torch.testing.assert_close(*jacobians, atol=1e-4, rtol=1e-4)
    with pytest.raises(NotImplementedError, match="vectorize=False"):
        torch.autograd.functional.jacobian(operations["attention"][0], x, vectorize=True)
