"""Each pass gives what the unfused code gives, runs the operators that it promises, and stays away where it must."""

import collections
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa import masked_matmul, masks
from sparsa.compiler.passes import run_passes
from sparsa.kernels.matmul.problem import ACTIVATIONS
from sparsa.nn import SparseLinear
from tests.support.accuracy import assert_accurate


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def _quickly_compiled(function):
    """The passes and AOTAutograd, without the seconds that Inductor takes."""

    def backend(graph, inputs):
        run_passes(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True)


def operators_run(function, *inputs):
    function(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return collections.Counter(
        e.name.removeprefix("sparsa::") for e in profile.events() if e.name.startswith("sparsa::")
    )


def assert_same(compiled, function, inputs, leaves=()):
    leaves = [x for x in (*inputs, *leaves) if getattr(x, "requires_grad", False) and torch.is_grad_enabled()]
    results = []
    for run in (compiled, function):
        outputs = run(*inputs)
        outputs = [x.to_dense() for x in (outputs if isinstance(outputs, tuple) else (outputs,))]
        grads = torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves, allow_unused=True) if leaves else ()
        results.append([*outputs, *(grad.to_dense() for grad in grads if grad is not None)])
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4)


def _attention_inputs(device, length=40):
    q, k, v = (torch.randn(2, 3, length, 16, device=device, requires_grad=True) for _ in range(3))
    bias = torch.randn(3, length, length, device=device, requires_grad=True)
    mask = masks.sliding_window(length, 9, block_size=16, device=device) & ~masks.global_tokens(length, [3])
    return q, k, v, mask, bias


CHAINS = {
    "plain": lambda q, k, v, m, b: torch.softmax(masked_matmul(q, k.mT, m) * q.shape[-1] ** -0.5, -1) @ v,
    "learned scale, key bias": lambda q, k, v, m, b: (
        F.softmax(b[:, :1, :1] * masked_matmul(q, k.mT, m) + b[:, :1], dim=3) @ v
    ),
    "mask's pattern": lambda q, k, v, m, b: F.silu(masked_matmul(q, k.mT, m) + m.pattern.sample(b)).matmul(v),
    "broadcast": lambda q, k, v, m, b: F.dropout(masked_matmul(q[0], k[0, 0].mT, m.pattern).relu(), 0.5, False) @ v[0],
    "no activation": lambda q, k, v, m, b: sparsa.matmul(masked_matmul(q[0, 0], k[0, 0].mT, m) * -0.1, v[0, 0]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_compiles_to_one_attention(name, device):
    inputs, compiled = _attention_inputs(device), _quickly_compiled(CHAINS[name])
    assert_same(compiled, CHAINS[name], inputs)
    assert operators_run(compiled, *inputs) == {"attention": 1}


def test_dropout_compiles_into_attention():
    def chain(q, k, v, m, b):
        return F.dropout(masked_matmul(q * 0, k.mT, m).softmax(-1), 0.5) @ v

    x = torch.eye(16)
    inputs = x, x, x, masks.sliding_window(16, 16, 16), None
    assert operators_run(compiled := _quickly_compiled(chain), *inputs) == {"attention": 1}
    assert compiled(*inputs).unique().tolist() == [0, 1 / 8]


def _returns_weights(q, k, v, m, b):
    weights = masked_matmul(q, k.mT, m).softmax(-1)
    return weights @ v, weights.sum(-2)


def _writes_between(q, k, v, m, b):
    q = q.detach() + 1
    weights = masked_matmul(q, k.detach().mT, m).softmax(-1)
    q.zero_()
    return weights @ v + q


@pytest.mark.parametrize(
    ("chain", "reason"),
    [
        (_returns_weights, "another user"),
        (_writes_between, "may write"),
        (
            lambda q, k, v, m, b: (masked_matmul(q, k.mT, m) + masked_matmul(k, q.mT, m.mT)).softmax(-1) @ v,
            "another pattern",
        ),
        (lambda q, k, v, m, b: masked_matmul(q, k.mT, m).softmax(-2) @ v, "along the keys"),
        (lambda q, k, v, m, b: ((masked_matmul(q, k.mT, m) + b[:, :1]) * 2).softmax(-1) @ v, "`mul` is not a step"),
        (lambda q, k, v, m, b: (masked_matmul(q, k.mT, m) * b).softmax(-1) @ v, "key to key"),
    ],
)
def test_a_chain_that_means_something_else_compiles_as_it_is(chain, reason):
    inputs = _attention_inputs("cpu")
    explanation = sparsa.explain(chain, *inputs)
    assert not explanation.fused and reason in str(explanation)
    assert_same(_quickly_compiled(chain), chain, inputs)


def _layers(device, *widths, block_size=8):
    return torch.nn.ModuleList(
        SparseLinear.from_dense(torch.nn.Linear(32, n, device=device), 0.5, block_size) for n in widths
    )


LAYERED = {
    # name: (the code, the operators that it runs)
    "epilogue": (lambda x, a, b, c: x + F.dropout(F.gelu(a(x), approximate="tanh"), 0.1, False), {"sparse_matmul": 1}),
    "late bias": (lambda x, a, b, c: F.relu(F.linear(x, a.weight) + b.bias, inplace=True), {"sparse_matmul": 1}),
    "parallel": (lambda x, a, b, c: (F.silu(a(x)) * b(x).view(-1, 8).view(x.shape), c(x)), {"stacked_matmul": 1}),
    "joined features": (lambda x, a, b, c: torch.cat([c(x), x, b(x * 2)], -1), {"sparse_matmul_into": 2}),
    "joined products": (lambda x, a, b, c: torch.stack([a.weight @ x[0].T, x[1].T]), {"sparse_matmul_into": 1}),
}


@pytest.mark.parametrize("name", LAYERED)
@pytest.mark.parametrize(("block_size", "tokens"), [(8, 70), (1, 2)])
def test_layers_compile_to_fewer_operators(name, block_size, tokens, device):
    (function, operators), layers = LAYERED[name], _layers(device, 32, 32, 20, block_size=block_size)
    inputs = torch.randn(2, tokens, 32, device=device, requires_grad=True), *layers
    compiled = _quickly_compiled(function)
    assert_same(compiled, function, inputs, list(layers.parameters()))
    assert operators_run(compiled, *inputs) == operators
    with torch.no_grad():
        assert_same(compiled, function, inputs)
        assert not sparsa.explain(function, *inputs).left


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, a, b, c: (F.relu(y := a(x)), y), "linear epilogue: left linear, relu, because .* another user"),
        (lambda x, a, b, c: (c(x), a(x)), "parallel linears: .* not a multiple of the block size"),
        (lambda x, a, b, c: (a(x), F.linear(x, b.weight.mT)), "parallel linears: .* transposed"),
        (lambda x, a, b, c: torch.stack([a(x), x], -1), "concatenation: .* would not stay contiguous"),
        (lambda x, a, b, c: (torch.cat([y := a(x), x]), y), "concatenation: .* another user"),
    ],
)
def test_layers_that_must_compile_as_they_are(function, reason):
    layers = _layers("cpu", 32, 32, 20)
    inputs = torch.randn(2, 9, 32, requires_grad=True), *layers
    explanation = sparsa.explain(function, *inputs)
    assert not explanation.fused and re.search(reason, str(explanation)), str(explanation)
    assert_same(_quickly_compiled(function), function, inputs, list(layers.parameters()))


@pytest.mark.parametrize(("activation", "block_size"), list(zip(ACTIVATIONS, [1, 8, 8, 16], strict=True)))
def test_two_layers_compile_around_their_activation_in_training(activation, block_size, device):
    def both(x, a, b):
        hidden = sparsa.linear(x, a.weight, a.bias, activation=activation)
        return F.linear(hidden, a.weight.mT).mul_(2) if block_size == 16 else x + b(hidden)

    layers = _layers(device, 32, 32, block_size=block_size)
    compiled = _quickly_compiled(both)
    for shape in ((2, 9, 32), (1, 32)):
        inputs = torch.randn(shape, device=device, requires_grad=len(shape) == 3), *layers
        assert_same(compiled, both, inputs, list(layers.parameters()))
    ran = operators_run(lambda *inputs: compiled(*inputs).sum().backward(), *inputs)
    assert (ran["activated_matmul"], ran["gated_matmul"]) == (1, 1)
    with torch.no_grad():
        assert operators_run(compiled, *inputs) == {"sparse_matmul": 2}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, a, b: (b(y := F.gelu(a(x))), y), "another user"),
        (lambda x, a, b: b(y := F.gelu(a(x))) + y, "another user"),
        (lambda x, a, b: F.relu(b(F.gelu(a(x)))), "an activation of its own"),
    ],
)
def test_two_layers_that_must_compile_apart(function, reason):
    layers = _layers("cpu", 32, 32)
    inputs = torch.randn(2, 9, 32, requires_grad=True), *layers
    assert re.search(f"linear pair: left .*{reason}", str(sparsa.explain(function, *inputs)))
    assert_same(_quickly_compiled(function), function, inputs, list(layers.parameters()))


def test_attention_heads_compile_into_one_tensor(device):
    def heads(q, k, v, m, b):
        return torch.cat(
            [
                F.scaled_dot_product_attention(q, k, v, m),
                sparsa.attention(q, k, v, "causal", bias=b),
                CHAINS["plain"](q, k, v, m, b),
            ],
            1,
        )

    inputs, compiled = _attention_inputs(device), sparsa.compile(heads, fullgraph=True)
    assert "backward pass needs" in str(sparsa.explain(heads, *inputs))
    with torch.no_grad():
        assert_same(compiled, heads, inputs)
        assert operators_run(compiled, *inputs) == {"attention_into": 3}


class Block(torch.nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.q, self.k, self.v, self.up, self.down = _layers(device, 32, 32, 32, 32, 32)

    def forward(self, x, mask):
        q, k, v = (layer(x).view(*x.shape[:2], 2, 16).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + (torch.softmax(masked_matmul(q, k.mT, mask) * 0.25, -1) @ v).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


def test_a_block_compiles_once_for_every_length(device):
    block = Block(device)
    compiled = sparsa.compile(block, fullgraph=True)
    for turn, length in enumerate((50, 77, 130)):
        inputs = torch.randn(3, length, 32, device=device), masks.documents([length - 9, 9], causal=True, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same(compiled, block, inputs, list(block.parameters()))
    assert [d.name for d in sparsa.explain(block, *inputs).fused] == [
        "attention",
        "parallel linears",
        *["linear epilogue"] * 2,
        "linear pair",
    ]
    assert operators_run(compiled, *inputs) == {
        "stacked_matmul": 1,
        "attention": 1,
        "activated_matmul": 1,
        "sparse_matmul": 1,
    }


def _dense_causal_block(block, x):
    def linear(layer, x):
        return F.linear(x, layer.weight.to_dense(), layer.bias)

    q, k, v = (linear(layer, x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in (block.q, block.k, block.v))
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return x + linear(block.down, F.gelu(linear(block.up, x)))


def test_it_compiles_under_autocast_and_checkpointing(device):
    block, x, mask = Block(device), torch.randn(3, 70, 32, device=device), masks.causal(70, device=device)
    block.k.bias = None  # The softmax cancels it, so its gradient would be rounding alone.
    wide = copy.deepcopy(block).double()

    def step(x, mask):
        with torch.autocast(device.type, torch.bfloat16):
            return checkpoint(block, x, mask, use_reentrant=False)

    def with_gradients(out, module):
        return [out, *torch.autograd.grad(out.square().mean(), list(module.parameters()))]

    with torch.autocast(device.type, torch.bfloat16):
        plain = _dense_causal_block(block, x)
    actual, plain = with_gradients(_quickly_compiled(step)(x, mask), block), with_gradients(plain, block)
    exact = with_gradients(_dense_causal_block(wide, x.double()), wide)
    for name, ours, *references in zip(["out", *dict(block.named_parameters())], actual, exact, plain, strict=True):
        assert ours.dtype == torch.float32
        assert_accurate(ours.bfloat16(), *references, name)  # The products were rounded to that.
    assert len(sparsa.explain(step, x, mask).fused) == 5
