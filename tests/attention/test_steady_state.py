"""What a training loop relies on: the same bits, no waiting, and no compiling."""

import contextlib
import os
import random
import subprocess
import sys

import pytest
import torch

from sparsa import masks
from tests.attention.checking import attend, check
from tests.support.accuracy import assert_accurate


@pytest.fixture
def gpu_setup(every_setup):
    if every_setup.target.backend not in ("triton", "hopper"):
        pytest.skip("a promise of the GPU kernels")
    return every_setup


@contextlib.contextmanager
def _deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _long_lines(length):
    return masks.sliding_window(length, length // 4, 30) | masks.global_tokens(length, [0, 1, length - 1])


MASKS = {
    "long lines": _long_lines,
    "documents": lambda n: masks.documents([n // 3, n - n // 3], causal=True),
    "dilated": lambda n: masks.dilated(n, 400, step=4),
    "blocks on the GPU": lambda n: masks.from_layout(torch.rand(4, n // 32, n // 32, device="cuda") < 0.1, 32),
}


def _step(inputs, mask, grad_out, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves, mask, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


def _assert_alike(actual, expected):
    """Sums may run in another order from one backward pass to the next."""
    for result, wanted in zip(actual, expected, strict=True):
        assert_accurate(result, wanted)


def test_deterministic_mode_repeats_every_bit(every_setup):
    if every_setup.target.interpreted:
        pytest.skip("the interpreter runs programs in order")
    length = every_setup.size(500, gpu=3000)
    inputs, mask = every_setup.inputs(length, heads=4, key_heads=2), _long_lines(length)
    grad_out = torch.randn_like(inputs[0])
    check(*inputs, mask, grad_out=grad_out)
    with _deterministic():
        first = _step(inputs, mask, grad_out)
        for _ in range(every_setup.size(2, gpu=10)):
            assert all(map(torch.equal, _step(inputs, mask, grad_out), first))
    _assert_alike(first, _step(inputs, mask, grad_out))


def test_deterministic_mode_with_learned_addends(setup):
    """Many programs add to one element of these gradients. A back end may refuse, but must not differ."""
    if setup.target.interpreted:
        pytest.skip("the interpreter runs programs in order")
    length = setup.size(300, gpu=1000)
    inputs = setup.inputs(length, batch=3, heads=4)
    for name, learned in (("alibi_slopes", torch.rand(4, device=setup.device) / 50), ("bias", setup.randn(length))):
        learned.requires_grad_()
        with _deterministic():
            outs = [attend(*inputs, "causal", **{name: learned}) for _ in range(4)]
            first, *others = (torch.autograd.grad(out.sum(), learned)[0] for out in outs)
        assert all(torch.equal(first, other) for other in others), name


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MASKS)
def test_forward_repeats_every_bit(gpu_setup, kind):
    inputs, mask = gpu_setup.inputs(4096, heads=4), MASKS[kind](4096)
    first = attend(*inputs, mask)
    assert not sum((attend(*inputs, mask) != first).sum() for _ in range(200))


_BUSY = "import torch\nx = torch.ones(4096, 4096, device='cuda')\nprint(flush=True)\nwhile (x @ x).sum(): pass"


@pytest.mark.gpu
def test_no_tile_is_lost_beside_a_busy_process(gpu_setup):
    """The card switches between the two in the middle of kernels, whose programs draw their work from a counter."""
    inputs, mask = gpu_setup.inputs(4096, heads=4), MASKS["documents"](4096)
    first, differences = _step(inputs, mask, inputs[0]), 0
    with subprocess.Popen([sys.executable, "-c", _BUSY], stdout=subprocess.PIPE) as busy:
        try:
            assert busy.stdout.readline()
            for _ in range(int(os.environ.get("SPARSA_SOAK_STEPS", 500))):
                out, grad_q, grad_k, grad_v = _step(inputs, mask, inputs[0])
                differences += (out != first[0]).any() | (grad_k != first[2]).any() | (grad_v != first[3]).any()
                differences += ~torch.isclose(grad_q, first[1], 2**-7, 1e-4).all()  # Its sum has no fixed order.
            assert differences == 0 and busy.poll() is None
        finally:
            busy.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MASKS)
def test_a_ready_mask_never_waits_and_can_be_captured(gpu_setup, kind):
    inputs, mask = gpu_setup.inputs(2048, heads=4), MASKS[kind](2048)
    grad_out = torch.randn_like(inputs[0])
    _step(inputs, mask, grad_out)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _step(inputs, mask, grad_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = _step(inputs, mask, grad_out)
    for _ in range(2):
        for x in (*inputs, grad_out):
            x.normal_()
        graph.replay()
        _assert_alike(captured, _step(inputs, mask, grad_out))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_weights(setup):
    if setup.target.backend not in ("triton", "hopper"):
        pytest.skip("a promise of the GPU kernels")
    inputs, mask, graph = setup.inputs(200), masks.causal(200), torch.cuda.CUDAGraph()
    attend(*inputs, mask, dropout_p=0.5)
    with torch.cuda.graph(graph):
        out = attend(*inputs, mask, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)


@pytest.mark.gpu
def test_streams(gpu_setup):
    """Two streams share a new mask, and each one's inputs are written only after a delay on it."""
    sources, mask = [gpu_setup.inputs(2500, heads=4) for _ in range(2)], _long_lines(2500)
    grad_out, results = torch.randn_like(sources[0][0]), []
    torch.cuda.synchronize()
    for source, delay in zip(sources, (50_000_000, 1), strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(_step([x.clone() for x in source], mask, grad_out))
    torch.cuda.synchronize()
    for source, result in zip(sources, results, strict=True):
        _assert_alike(result, _step(source, mask, grad_out))


@pytest.mark.gpu
def test_new_lengths_and_documents_build_no_kernel(gpu_setup, monkeypatch):
    import triton

    draw, built = random.Random(0), []
    for length in range(1000, 1050):
        if length == 1003:
            monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **found: built.append(found["repr"]))
        cuts = torch.tensor([0, *sorted(draw.sample(range(length), draw.randint(1, 6))), length])
        inputs = gpu_setup.inputs(length)
        _step(inputs, masks.documents(cuts.diff(), causal=True), torch.randn_like(inputs[0]))
    assert not built
