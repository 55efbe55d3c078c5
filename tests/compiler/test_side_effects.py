"""The passes keep every write, draw and assertion, and the memory layout that a program relies on."""

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa import masked_matmul
from tests.compiler import programs
from tests.compiler.test_passes import _layers, _quickly_compiled
from tests.compiler.test_random_programs import check

ATTEND = "sparsa.masked_matmul(y, x.mT, mask).softmax(-1) @ x"
# name: (the lines of a program of `programs`, the passes that must fire)
PROGRAMS = {
    "an intermediate is stored": ("h = a(x); r = h.relu(); cache[:4] = h", set()),
    "a slice of it is stored": ("h = a(x); r = h.relu(); cache[0] = h[1]", set()),
    "it is written through a view": ("h = a(x); h.mT[0] = 1; r = h.relu()", set()),
    "a custom operator takes it": ("h = a(x.detach()); r = h.relu(); accumulate(spare, h.data)", set()),
    "a joined part is stored": ("h = a(x); r = torch.cat([h, y]); cache[:] = h", set()),
    "a part is joined with its slice": ("h = a(x); r = torch.cat([h, h[:1]])", set()),
    "the result is stored": ("r = a(x).relu(); cache[:4] = r", {"linear epilogue"}),
    "a flag makes a write": ("h = a(spare); F.hardtanh(spare, 0.0, 0.1, True); r = h + x", set()),
    "statistics are updated": ("h = a(count); F.batch_norm(x, spare[0, 0], count, training=True); r = h.relu()", set()),
    "a table is renormalised": ("h = a(spare); F.embedding(count.long(), spare[0], max_norm=0.1); r = h.relu()", set()),
    "the grad mode differs": ("h = a(x)\n    with torch.no_grad(): r = h.relu()", set()),
    "a shape changes in place": ("s = count[:, None] * 2; r = c(x) + s; s.squeeze_(1)", set()),
    "a residual is transposed": ("r = y + a(x); r.contiguous().zero_()", set()),
    "dropout lies between siblings": ("r = F.dropout(a(x)) * F.dropout(b(x))", {"parallel linears"}),
    "a sibling is unused": ("r = a(x) * b(x).detach()", {"parallel linears"}),
    "one token's sibling is written": (
        "t = x[0, :1]; r, s = a(t), b(t).sin(); r[0].mul_(2); r = r + s",
        {"parallel linears"},
    ),
    "a sibling's view is returned": ("r = a(x).mT; cache += b(x)", {"parallel linears"}),
    "attention is viewed": (f"r = ({ATTEND}).view(-1)", {"attention"}),
    "attention is written": (f"r = ({ATTEND}).transpose(0, 1).flatten(1); r += 1", {"attention"}),
    "its bias is written later": (
        "r = (sparsa.masked_matmul(x, y, mask) + spare[:, :1]).softmax(-1) @ x; spare.zero_()",
        {"attention"},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_with_the_passes(name):
    lines, fired = PROGRAMS[name]
    assert check(1, f"def program({programs.ARGUMENTS}):\n    {lines}\n    return [r]") == fired


class Caching(torch.nn.Module):
    """Its second layer fuses, so an export is of the rewritten graph."""

    def __init__(self):
        super().__init__()
        self.first, self.second = _layers("cpu", 32, 32)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, cache, total):
        h = self.first(x)
        y = h.relu()
        cache[:4] = h
        with torch.autocast("cpu", torch.bfloat16):
            total += 1
        self.calls += 1
        return F.silu(self.second(y)) * self.calls


@pytest.mark.parametrize("route", ["compile", "export"])
def test_a_cache_is_written_once_for_each_call(route, tmp_path):
    model, x, total = Caching(), torch.randn(4, 32), torch.zeros(())
    if route == "export":
        sparsa.export(model, (x, torch.zeros(6, 32), total), tmp_path / "model")
        run = sparsa.load_exported(tmp_path / "model")
    else:
        run = _quickly_compiled(model)
    cache, calls = torch.zeros(6, 32), 1 + (route == "export")
    with torch.no_grad():
        result, h = run(x, cache, total), model.first(x)
        torch.testing.assert_close(result, F.silu(model.second(h.relu())) * calls)
    torch.testing.assert_close(cache, F.pad(h, (0, 0, 0, 2)))
    assert (total, model.calls) == (calls, 1)


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        (self.layer,) = _layers("cpu", 32)
        self.register_buffer("total", torch.zeros(4, 32))

    def forward(self, x):
        self.total = self.total + self.layer(x).relu()
        return self.total * 2


def test_an_export_warns_of_an_assignment_to_a_buffer(tmp_path):
    model, x = Summing(), torch.randn(4, 32)
    with pytest.warns(UserWarning, match=r"assigns to its buffers \['total'\]"):
        sparsa.export(model, x, tmp_path / "model")
    torch.testing.assert_close(model.total, model.layer(x).relu())


def test_an_export_writes_to_a_tensor_that_it_holds(tmp_path):
    (layer,), cache = _layers("cpu", 32), torch.zeros(32, 4)

    def function(x):
        cache.T[:] = x
        return layer(cache.T).relu()

    sparsa.export(function, torch.randn(4, 32), tmp_path / "model")
    x = torch.randn(4, 32)
    torch.testing.assert_close(sparsa.load_exported(tmp_path / "model")(x), layer(x).relu())


def test_an_assertion_on_an_intermediate_stays():
    def function(x, layer):
        h = layer(x)
        torch._assert_async(h[0, 0], "the first output is zero")
        return h.relu()

    (layer,), compiled = _layers("cpu", 32), _quickly_compiled(function)
    layer.bias = None
    with pytest.raises(RuntimeError, match="the first output is zero"):
        compiled(torch.zeros(2, 32), layer)


@torch.library.custom_op("sparsa_tests::relu", mutates_args=[])
def relu(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


relu.register_fake(torch.empty_like)


def test_an_operator_is_not_known_by_its_name_alone():
    def function(x, layer):
        return torch.ops.sparsa_tests.relu(layer(x))

    x, (layer,) = torch.randn(2, 32), _layers("cpu", 32)
    with torch.no_grad():
        torch.testing.assert_close(_quickly_compiled(function)(x, layer), layer(x).cos())


def _draws_twice(x, mask):
    weights = F.dropout(masked_matmul(x, x.mT, mask).softmax(-1))
    return weights @ F.dropout(x)


def _joins_dropout(x, mask):
    return torch.cat([sparsa.attention(x, x, x, mask, dropout_p=0.5), x])


@pytest.mark.parametrize(("function", "reason"), [(_draws_twice, "keep their order"), (_joins_dropout, "draw twice")])
def test_draws_are_neither_reordered_nor_repeated(function, reason):
    inputs, results = (torch.randn(1, 1, 16, 16), sparsa.masks.causal(16)), []
    assert reason in str(sparsa.explain(function, *inputs))
    for run in (_quickly_compiled(function), function):
        torch.manual_seed(0)
        results.append((run(*inputs), torch.rand(1)))
    torch.testing.assert_close(*results)


def test_a_write_elsewhere_and_sparse_inputs_leave_siblings_merged():
    def function(x, first, second, cache):
        cache.zero_()
        return F.layer_norm(F.linear(x, first).float(), (32,)) * F.linear(x, second)

    weights = [layer.weight.detach() for layer in _layers("cpu", 32, 32)]
    explanation = sparsa.explain(function, torch.randn(3, 32), *weights, torch.ones(2))
    assert [decision.name for decision in explanation.fused] == ["parallel linears"]
