"""An operator that a graph calls by name skips the dispatcher only when nothing needs to see the call."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sparsa
from sparsa.kernels.common.patterns import pattern_arguments


@pytest.fixture
def call():
    pattern = sparsa.Pattern.from_layout(torch.eye(2), 4)
    return lambda a, b: torch.ops.sparsa.sampled_product.default(a, b, *pattern_arguments(pattern), None)


def _blocks(a, b):
    return torch.stack([(a @ b)[:4, :4], (a @ b)[4:, 4:]])


def test_a_plain_call_skips_the_dispatcher(call, monkeypatch):
    monkeypatch.setattr(torch.ops.sparsa.sampled_product.default._op, "dispatched", None)
    a = torch.randn(8, 8)
    torch.testing.assert_close(call(a, a), _blocks(a, a))


def test_gradients_and_lazy_operands_take_the_dispatcher(call):
    a, b = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, dtype=torch.complex64)
    torch.testing.assert_close(*(torch.autograd.grad(f(a, a).sum(), a) for f in (call, _blocks)))
    negated = b.conj().imag
    torch.testing.assert_close(call(negated, negated.abs()), _blocks(negated, negated.abs()))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_sees_the_operator(call, pre_dispatch):
    graph = make_fx(call, pre_dispatch=pre_dispatch)(torch.randn(8, 8), torch.randn(8, 8)).graph
    assert torch.ops.sparsa.sampled_product.default in [node.target for node in graph.nodes]


def test_the_profiler_sees_the_operator(call):
    with torch.profiler.profile() as profile:
        call(torch.randn(8, 8), torch.randn(8, 8))
    assert "sparsa::sampled_product" in [event.name for event in profile.events()]
