"""A new mask at every step, from tensors on the GPU: no wait, no growth, and graphs that follow the tensors.

All tests share one expression of each kind, because a GPU compiles its kernels for each. Those that take a `device`
also run on the CPU.
"""

import contextlib
import gc
import itertools
import sys

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.checking import check, check_counts
from tests.support.accuracy import assert_accurate

LENGTH, GPU = 320, torch.device("cuda", 0)


def _ids():
    return torch.randint(-1, 4, (2, LENGTH)).sort().values


def _ranges(count):
    starts = torch.randint(-9, LENGTH, (LENGTH, count))
    return starts, starts + torch.randint(-3, 200 // count, starts.shape)


def _function(ids, reach):
    return masks.from_function(lambda b, h, i, j: reach[ids[b, i], ids[b, j]] > (i - j).abs(), (2, 1, LENGTH, LENGTH))


# Each kind's tensors, drawn anew on the CPU, and its mask.
KINDS = {
    "documents": (
        lambda: [torch.randint(LENGTH // 2, (2, 4))],
        lambda lengths: masks.documents(lengths, causal=True, q_len=LENGTH, check=False),
    ),
    "padding": (lambda: [torch.randint(LENGTH, (2,))], lambda lengths: masks.padding(lengths, LENGTH, check=False)),
    "segments": (lambda: [_ids()], lambda ids: masks.segments(ids, causal=True)),
    "ranges": (lambda: _ranges(2), lambda starts, stops: masks.ranges(starts, stops, LENGTH)),
    "searched ranges": (lambda: _ranges(17), lambda starts, stops: masks.ranges(starts, stops, LENGTH)),
    "function": (lambda: [_ids(), torch.randint(LENGTH, (4, 4))], _function),
    "layout": (lambda: [torch.rand(2, LENGTH // 64, LENGTH // 64) < 0.5], lambda layout: masks.from_layout(layout, 64)),
    "top_blocks": (lambda: [torch.randn(2, 2, LENGTH, 8)], lambda x: masks.top_blocks(x, x, 2, block_size=64)),
}


def _drawn(kind, device):
    return [x.to(device) for x in KINDS[kind][0]()]


def _inputs(device):
    """`q`, `k`, `v` and the result's gradient."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return [torch.randn(2, 2, LENGTH, 64, device=device, dtype=dtype) for _ in range(4)]


def _attend(kind, tensors, q, k, v):
    return sparsa.attention(q, k, v, KINDS[kind][1](*tensors))


def _step(kind, tensors, inputs, attend=_attend):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out = attend(kind, tensors, *leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[3])


def _check_step(results, kind, tensors, inputs):
    """Against an eager step under a mask from the host, which is itself held against dense float64."""
    mask = KINDS[kind][1](*(x.cpu() for x in tensors))
    for result, expected in zip(results, check(*inputs[:3], mask, grad_out=inputs[3]).values(), strict=True):
        assert_accurate(result, expected.detach())


@contextlib.contextmanager
def _never_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_with_a_new_mask_never_waits(kind, plans_made):
    inputs, tensors = _inputs(GPU), _drawn(kind, GPU)
    _step(kind, _drawn(kind, GPU), inputs)
    plans_made.clear()
    with _never_waiting(GPU):
        results = _step(kind, tensors, inputs)
    assert not plans_made
    _check_step(results, kind, tensors, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_follows_the_tensors(kind):
    inputs, tensors, graph = _inputs(GPU), _drawn(kind, GPU), torch.cuda.CUDAGraph()
    _step(kind, tensors, inputs)
    with torch.cuda.graph(graph):
        results = _step(kind, tensors, inputs)
    for _ in range(3):
        for tensor, new in zip(tensors, _drawn(kind, GPU), strict=True):
            tensor.copy_(new)
        graph.replay()
        _check_step(results, kind, tensors, inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_graph_follows_the_tensors(kind, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    attend, inputs, tensors = (
        torch.compile(_attend, backend=backend, fullgraph=True),
        _inputs(device),
        _drawn(kind, device),
    )
    _step(kind, tensors, inputs, attend)
    for _ in range(2):
        for tensor, new in zip(tensors, _drawn(kind, device), strict=True):
            tensor.copy_(new)
        with torch.compiler.set_stance("fail_on_recompile"), _never_waiting(device):
            results = _step(kind, tensors, inputs, attend)
        _check_step(results, kind, tensors, inputs)


@pytest.mark.gpu
def test_memory_stays_flat_over_ten_thousand_masks():
    inputs, kinds = _inputs(GPU), itertools.cycle(KINDS)

    def used_after(steps):
        for kind in itertools.islice(kinds, steps):
            _step(kind, _drawn(kind, GPU), inputs)
        gc.collect()
        return torch.cuda.memory_allocated(), sys.getallocatedblocks()

    (bytes_before, objects_before), (bytes_after, objects_after) = used_after(1000), used_after(10_000)
    # A leak of one tensor or object for each mask of one kind would exceed these.
    assert bytes_after - bytes_before < 512 * 1000 and objects_after - objects_before < 1000


@pytest.mark.parametrize("kind", list(KINDS)[:6])
def test_bad_values_read_nothing_out_of_bounds(kind, device):
    """For compute-sanitizer, with PYTORCH_NO_CUDA_MEMORY_CACHING=1, and for AddressSanitizer."""
    bad = torch.tensor([-1, -(2**31), 2**31 - 1, 2**31, 2**32 + 5, -(2**63), 2**63 - 1, LENGTH, LENGTH + 1])
    inputs = _inputs(device)
    for share in 0.3, 1:
        tensors = [
            torch.where(torch.rand(x.shape) < share, bad[torch.randint(len(bad), x.shape)], x) for x in KINDS[kind][0]()
        ]
        if kind == "function" and device.type == "cpu":  # Only here can the host see the indices.
            with pytest.raises(IndexError):
                _function(*tensors)
            continue
        mask = KINDS[kind][1](*(x.to(device) for x in tensors))
        check_counts(*inputs[:3], mask)
        check(*inputs[:3], mask)
