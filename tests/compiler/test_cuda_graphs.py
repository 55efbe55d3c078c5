"""Sparse operators run inside Inductor's own CUDA graphs, and give what eager code gives."""

import pytest
import torch

import sparsa
from sparsa import masks
from sparsa.runtime.plan import Planned
from tests.compiler.test_passes import Block, assert_same
from tests.matmul.operands import random_sparse
from tests.support.accuracy import assert_accurate


@pytest.fixture
def host_calls(monkeypatch):
    """The plans that the host has run. A graph's replay runs none."""
    calls, call = [], Planned.__call__
    monkeypatch.setattr(Planned, "__call__", lambda self, *arguments: calls.append(self) or call(self, *arguments))
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", [torch.compile, sparsa.compile], ids=["torch", "sparsa"])
@pytest.mark.parametrize("block_size", [1, 64])
def test_layers_and_attention_are_replayed(host_calls, compiler, block_size):
    first, second = (
        sparsa.nn.SparseLinear.from_dense(
            torch.nn.Linear(256, 256, device="cuda", dtype=torch.float16), 0.9, block_size=block_size
        )
        for _ in range(2)
    )

    class Model(torch.nn.Sequential):
        def forward(self, x):
            q = self[0](x).relu().unflatten(2, (4, 64)).transpose(1, 2)
            return self[1](sparsa.attention(q, q, q, "causal").transpose(1, 2).flatten(2))

    model = Model(first, second)
    compiled = compiler(model, mode="reduce-overhead", fullgraph=True)
    for step in range(8):
        if step == 4:  # as many blocks, in other places
            first.set_pattern(sparsa.Pattern.from_layout(first.pattern.to_layout().roll(1, 1), block_size))
            first.reset_parameters()
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 300, 256, device="cuda", dtype=torch.float16)
        expected = (out := model(x)), *torch.autograd.grad(out.sum(), list(model.parameters()))
        host_calls.clear()
        found = (out := compiled(x)), *torch.autograd.grad(out.sum(), list(model.parameters()))
        assert step not in (3, 7) or not host_calls
        for actual, wanted in zip(found, expected, strict=True):
            torch.testing.assert_close(actual, wanted, rtol=0, atol=4e-3 * float(wanted.detach().abs().max()))


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [1, 32])
def test_a_replay_follows_each_new_pattern(host_calls, block_size):
    def plain(s, q, v):
        return sparsa.masked_matmul(q, q.mT, s.pattern).softmax(-1) @ v + s.mT @ v + s.sum(-2)[:, None]

    compiled, first = torch.compile(plain, mode="reduce-overhead"), random_sparse((512, 512), block_size, device="cuda")
    for step in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        pattern = sparsa.Pattern.from_layout(first.pattern.to_layout().roll(step, 0), block_size)
        s, (q, v) = (
            pattern.sample(torch.randn(512, 512, device="cuda")),
            torch.randn(2, 512, 32, device="cuda").unbind(),
        )
        host_calls.clear()
        found = compiled(s, q, v)
        assert step < 3 or not host_calls
        assert_accurate(found, plain(s.double(), q.double(), v.double()), plain(s, q, v))


@pytest.mark.gpu
def test_a_block_compiles_and_trains_with_reduced_overhead():
    block = Block("cuda")
    compiled = sparsa.compile(block, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        mask = masks.documents([60 - step, 10 + step], causal=True, device="cuda")
        assert_same(compiled, block, (torch.randn(3, 70, 32, device="cuda"), mask), list(block.parameters()))


@pytest.mark.gpu
def test_a_compiled_graph_follows_a_new_pattern_of_the_same_size():
    def product(weight, x):
        return (weight @ x.sin()).tanh()

    compiled, weight = torch.compile(product, mode="reduce-overhead"), random_sparse((512, 512), 64, device="cuda")
    for step in range(5):
        layout = weight.pattern.to_layout().roll(step, 0)
        other = sparsa.BlockSparseTensor(weight.values().half() / 8, layout)
        x = torch.randn(512, 300, dtype=torch.float16, device="cuda")
        torch.testing.assert_close(compiled(other, x), product(other, x), atol=1e-2, rtol=0)
