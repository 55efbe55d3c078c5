"""Attention under `torch.compile` and `torch.export`, and the registration of its operators."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa import masks


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def _compiled(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, dynamic=True, backend=counter), counter


def _inputs(length, device, batch=2):
    return [torch.randn(batch, length, 3, 32, device=device).transpose(1, 2).requires_grad_() for _ in range(3)]


def _assert_same(compiled, function, *arguments, leaves=None):
    leaves = leaves or [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    results = []
    for run in (compiled, function):
        torch.manual_seed(3)
        out = run(*arguments)
        results.append([x.to_dense() for x in (out, *torch.autograd.grad(out.square().sum(), leaves))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def _changing_masks(device):
    yield masks.documents([20, 30], causal=True, device=device)
    yield masks.documents([5, 0, 40, 22], device=device)
    yield masks.dilated(71, 20, step=2, device=device)
    yield masks.from_dense(torch.rand(90, 90, device=device) < 0.3)
    yield masks.from_layout(torch.eye(2, device=device), size := masks.causal(1).block_size) & masks.causal(2 * size)


@pytest.mark.parametrize("call", [sparsa.attention, F.scaled_dot_product_attention], ids=["sparsa", "torch"])
def test_one_graph_for_every_mask_and_length(device, call):
    def step(q, k, v, mask):
        return call(q * 2, k, v, mask).sin()

    compiled, counter = _compiled(step)
    for mask in _changing_masks(device):
        _assert_same(compiled, step, *_inputs(mask.shape[-1], device), mask)
    assert counter.frame_count == 1


def test_inductor(device):
    def step(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True)

    compiled, counter = _compiled(step, "inductor")
    for mask in _changing_masks(device):
        _assert_same(compiled, step, *_inputs(mask.shape[-1], device), mask)
    assert counter.frame_count == 1


def test_a_mask_built_in_the_graph():
    def step(q, k, v):
        return sparsa.attention(q, k, v, masks.sliding_window(q.shape[2], 7)) + sparsa.attention(q, k, v, "causal")

    compiled, counter = _compiled(step)
    for length in (20, 45):
        _assert_same(compiled, step, *_inputs(length, "cpu"))
    assert counter.frame_count == 1


def test_every_feature():
    def step(q, k, v, mask, bias, slopes, sinks, table):
        at = torch.arange(q.shape[2])
        out, lse = sparsa.attention(
            q, k, v, mask, bias=bias, alibi_slopes=slopes, sinks=sinks, scale=0.2, softcap=4.0, dropout_p=0.3,
            relative=[sparsa.Relative(table, at, at, -2, 2, k_valid=at > 3)], out_scale=0.5, return_lse=True,
        )  # fmt: skip
        return out + lse[..., None]

    compiled, counter = _compiled(step)
    for length in (20, 45):
        learned = [torch.rand(shape, requires_grad=True) for shape in ((length, length), (3,), (3,), (5, 32))]
        _assert_same(compiled, step, *_inputs(length, "cpu"), masks.causal(length), *learned)
    assert counter.frame_count == 1


@pytest.mark.parametrize("role", ["bool mask", "float mask", "bias"])
def test_sparse_operands(role):
    def step(q, k, v, sparse):
        return sparsa.attention(q, k, v, bias=sparse) if role == "bias" else sparsa.attention(q, k, v, sparse)

    compiled, counter = _compiled(step)
    for length in (20, 45):
        dense = torch.randn(length, length).relu()
        sparse = sparsa.SparseCSRTensor.from_dense(dense > 0 if role == "bool mask" else dense)
        _assert_same(compiled, step, *_inputs(length, "cpu"), sparse.requires_grad_(role != "bool mask"))
    assert counter.frame_count == 1


def test_jagged_batches():
    def step(x):
        x = x.transpose(1, 2)
        return sparsa.attention(x, x, x, "causal").values()

    compiled, counter = _compiled(step)
    for lengths in ([5, 0, 9, 4], [7, 3, 2, 11, 6]):
        values = torch.randn(sum(lengths), 3, 32, requires_grad=True)
        batches = iter([sparsa.jagged.from_lengths(values, lengths) for _ in range(2)])
        _assert_same(*(lambda run=run, it=batches: run(next(it)) for run in (compiled, step)), leaves=[values])
    assert counter.frame_count == 1


def test_checkpointing_with_dropout():
    def step(q, k, v, mask):
        return sparsa.attention(q, k, v, mask, dropout_p=0.5).sin()

    compiled, _ = _compiled(lambda *arguments: checkpoint(step, *arguments, use_reentrant=False))
    _assert_same(compiled, step, *_inputs(20, "cpu"), masks.causal(20))


def test_the_layer_under_autocast():
    layer, x = sparsa.nn.MultiheadAttention(64, 2, batch_first=True), torch.randn(2, 20, 64, requires_grad=True)

    def step(x, mask):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x, x, x, attn_mask=mask)[0]

    _assert_same(_compiled(step)[0], step, x, masks.causal(20))


def test_a_forced_back_end_is_honoured():
    compiled, _ = _compiled(lambda q, k, v: sparsa.attention(q, k, v, "causal"))
    inputs = _inputs(20, "cpu")
    compiled(*inputs)
    with sparsa.backend("cuda"), pytest.raises(ValueError, match="'cuda' cannot serve"):
        compiled(*inputs)


class _Windowed(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, masks.sliding_window(x.shape[2], 5))


def test_export_with_a_dynamic_length():
    shapes = ({2: torch.export.Dim("length", min=2, max=4096)},)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(_Windowed(), (torch.randn(2, 3, 20, 32),), dynamic_shapes=shapes), saved)
    saved.seek(0)
    x = torch.randn(2, 3, 77, 32)
    torch.testing.assert_close(torch.export.load(saved).module()(x), _Windowed()(x))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func] = args
        return func(*args, **kwargs or {})


def test_opcheck():
    inputs, mask, sinks = _inputs(20, "cpu"), masks.causal(20), torch.randn(3, requires_grad=True)
    bias = sparsa.BlockSparseTensor.from_dense(torch.randn(20, 20), 16).requires_grad_()
    with _Recorder() as recorder:
        sparsa.attention(*inputs, mask, bias=bias, sinks=sinks).sum().backward()
    for op, differentiable in ((torch.ops.sparsa.attention, True), (torch.ops.sparsa.attention_backward, False)):
        arguments = [
            x.detach().requires_grad_(differentiable and x.is_floating_point()) if isinstance(x, torch.Tensor) else x
            for x in recorder.calls[op.default]
        ]
        torch.library.opcheck(op.default, tuple(arguments))


def test_gradcheck():
    q, k, v = (torch.randn(1, heads, 5, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1))
    mask = masks.sliding_window(5, 2)
    assert torch.autograd.gradcheck(lambda *x: sparsa.attention(*x, mask, return_lse=True), (q, k, v))


def test_meta_tensors():
    q, k, v = _inputs(20, "meta")
    out = sparsa.attention(q, k, v, masks.causal(20))
    assert out.is_meta and out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape
