"""`torch.func` through sparse tensors that are built inside the function, and through `SparseLinear`."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import sparsa
from sparsa import BlockSparseTensor, Pattern, SparseCSRTensor, masks
from tests.matmul.operands import random_pattern
from tests.support.accuracy import assert_accurate

ROWS, COLUMNS = 11, 7
PATTERNS = {"blocks": (4, False), "partial blocks": (4, True), "single entries": (1, False)}


def _softmax(d, kept):
    return d.masked_fill(~kept, -1e4).softmax(-1) * kept


# Each has a function of a sparse tensor and a dense one, and a twin that also takes the stored entries as bools.
OPERATIONS = {
    "products": (lambda s, x: (s @ x).T @ s, None),
    "transposes": (lambda s, x: s.t() @ (s.mT.transpose(0, 1) @ x) + F.linear(x.T, s).sum(), None),
    "linear": (lambda s, x: sparsa.linear(x.T, s, activation="silu"), lambda d, x, _: F.silu(x.T @ d.T)),
    "masked_matmul": (
        lambda s, x: sparsa.masked_matmul(s @ x, x.T, s).softmax(-1) @ x,
        lambda d, x, kept: _softmax(d @ x @ x.T + d, kept) @ x,
    ),
    "reductions": (lambda s, x: s.sum(0) * x[:, 0] + s.mean() + s.norm() + (s * x[:, 0]).amax(), None),
    "logsumexp": (
        lambda s, x: (s + s * x[:, 1]).logsumexp((0, 1)),
        lambda d, x, kept: (d + d * x[:, 1]).masked_fill(~kept, -1e4).logsumexp((0, 1)),
    ),
    "copies": (lambda s, x: (s.clone().double().to(x.dtype) * torch.ones_like(s) + s.detach()).tanh() @ x, None),
    "slices": (lambda s, x: torch.cat([s[3:], s[[0, 2]]]) @ x + torch.stack([s, s])[1].sum(), None),
    "two sparse": (lambda s, x: (s.mT @ s) @ x, None),
}


def _gradients(f):
    return grad(lambda a, b: f(a, b).sin().sum(), (0, 1))


# Each takes a function, and batches of its two operands.
TRANSFORMS = {
    "grad": lambda f, a, b: _gradients(f)(a[0], b[0]),
    "vmap": lambda f, a, b: [vmap(f)(a, b), vmap(f, (None, 0))(a[0], b)],
    "jacrev": lambda f, a, b: jacrev(f, (0, 1))(a[0], b[0]),
    "per-sample gradients": lambda f, a, b: vmap(_gradients(f), (None, 0))(a[0], b),
    "grad of vmap": lambda f, a, b: _gradients(vmap(f))(a, b),
}


def _compare(function, twin, device, transforms=TRANSFORMS):
    a, b = (torch.randn(3, *shape, dtype=torch.float64, device=device) / 2 for shape in ((ROWS, COLUMNS), (COLUMNS, 2)))
    for name in transforms:
        torch.testing.assert_close(TRANSFORMS[name](function, a, b), TRANSFORMS[name](twin, a, b), msg=name)


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_equal_dense(name, kind, device):
    (size, partial), (function, twin) = PATTERNS[kind], OPERATIONS[name]
    pattern = random_pattern((ROWS, COLUMNS), size, partial=partial).to(device)
    kept, twin = pattern.to_dense(), twin or (lambda d, x, _: function(d, x))

    def from_values(d, x):
        return function(BlockSparseTensor(pattern.sample(d).values(), pattern), x)

    _compare(from_values, lambda d, x: twin(d * kept, x, kept), device)


def _kept(device):
    return (torch.arange(ROWS * COLUMNS, device=device).view(ROWS, COLUMNS) % 5 < 2).tril()


def _from_csr(d):
    rows, columns = _kept(d.device).nonzero().T
    return SparseCSRTensor(F.pad(_kept(d.device).sum(1).cumsum(0), (1, 0)), columns, d[rows, columns], d.shape)


def _from_layout(d):
    return Pattern.from_layout(_kept(d.device)[:3, :2], 4, d.shape)


BUILDERS = {
    "layout": lambda d: _from_layout(d).sample(d),
    "algebra": lambda d: ((_from_layout(d) & _from_csr(d).pattern).reblock(2) | _from_csr(d).pattern).sample(d),
    "product": lambda d: (_from_csr(d).pattern.reblock(4) @ Pattern.from_layout(_kept(d.device)[:7], 1)).sample(d),
    "indices": _from_csr,
    "edges": lambda d: sparsa.from_edge_index(_kept(d.device).nonzero().T.flip(1), d[_kept(d.device)], d.shape),
    "rule": lambda d: masks.documents(torch.tensor([3, 4]), device=d.device).pattern.sample(d[:COLUMNS]),
    "dense mask": lambda d: sparsa.masked_matmul(d, d[:COLUMNS], masks.from_dense(_kept(d.device), block_size=4)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_patterns_that_are_built_inside(name, device):
    a, b = torch.randn(3, ROWS, COLUMNS, device=device), torch.randn(3, COLUMNS, 2, device=device)

    def function(d, x):
        return BUILDERS[name](d) @ x

    def by_autograd(d, x):
        return torch.autograd.grad(function(d.requires_grad_(), x.requires_grad_()).sin().sum(), (d, x))

    found = vmap(_gradients(function))(a, b)
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*map(by_autograd, a, b), strict=True))))


def test_a_sparse_tensor_that_is_closed_over(device):
    dense, xs = torch.randn(ROWS, COLUMNS, device=device, requires_grad=True), torch.randn(3, ROWS, device=device)
    pattern, results = random_pattern((ROWS, COLUMNS), 4, partial=True).to(device), []
    for s in pattern.sample(dense), dense * pattern.to_dense():
        inner = vmap(grad(lambda x, s=s: ((s.mT * 2).clone() @ x).sin().sum() + (x @ s).sum()))(xs)
        results.append((inner, torch.autograd.grad(inner.square().sum(), dense)))
    torch.testing.assert_close(*results)


def test_an_auxiliary_result_can_be_read():
    dense = torch.randn(ROWS, COLUMNS)
    _, sparse = grad(lambda d: ((s := SparseCSRTensor.from_dense(d.tril())).sum(), s), has_aux=True)(dense)
    assert torch.equal(sparse.mT.double().to_dense(), dense.tril().T.double()) and "values=" in repr(sparse)


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("through_weight", [False, True])
def test_layers_equal_dense(kind, through_weight, device):
    class Layer(sparsa.nn.SparseLinear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias) if through_weight else super().forward(x)

    size, partial = PATTERNS[kind]
    pattern = random_pattern((ROWS, COLUMNS), size, partial=partial).to(device)
    layer, kept = Layer(COLUMNS, ROWS, pattern, device=device, dtype=torch.float64), pattern.to_dense()
    _compare(
        lambda d, x: functional_call(layer, {"values": pattern.sample(d).values(), "bias": d[:, 0]}, x.T),
        lambda d, x: F.linear(x.T, d * kept, d[:, 0]),
        device,
    )
    weight = layer.weight.to_dense()
    _compare(lambda d, x: layer(x.T) * d[0, 0], lambda d, x: F.linear(x.T, weight, layer.bias) * d[0, 0], device)


def test_per_sample_gradients_and_ensembles_of_a_layer(device):
    pattern, xs = random_pattern((ROWS, COLUMNS), 4, partial=True), torch.randn(3, COLUMNS, device=device)
    layers = [sparsa.nn.SparseLinear(COLUMNS, ROWS, pattern, device=device) for _ in xs]
    layer, parameters = layers[0], dict(layers[0].named_parameters())
    found = vmap(grad(lambda given, x: functional_call(layer, given, x).sin().sum()), (None, 0))(parameters, xs)
    for at, x in enumerate(xs):
        expected = torch.autograd.grad(layer(x).sin().sum(), (layer.values, layer.bias))
        torch.testing.assert_close((found["values"][at], found["bias"][at]), expected)
    together = vmap(lambda state: functional_call(layer, state, xs))(torch.func.stack_module_state(layers))
    torch.testing.assert_close(together, torch.stack([one(xs) for one in layers]))


@pytest.mark.parametrize("size", [1, 16])
def test_each_back_end_takes_the_mapped_dimension(target, size):
    if target.backend == "hopper":
        pytest.skip("it takes only half precision")
    pattern = random_pattern((20, 18), size, partial=size > 1).to(target.device)
    kept, (a, b) = pattern.to_dense(), (torch.randn(2, *shape, device=target.device) for shape in ((20, 18), (18, 3)))

    def twin(d, x):
        return _softmax(d, kept) @ x

    runs = (lambda d, x: pattern.sample(d).softmax(-1) @ x, a, b), (twin, a.double(), b.double()), (twin, a, b)
    for results in zip(*(vmap(_gradients(f))(d, x) for f, d, x in runs), strict=True):
        assert_accurate(*results)


def test_vmap_of_a_traced_graph(device):
    pattern = random_pattern((ROWS, COLUMNS), 4, partial=True).to(device)
    kept, sparse = pattern.to_dense(), pattern.sample(torch.ones(ROWS, COLUMNS, device=device).double())

    def function(values, x, bias):
        return sparsa.linear(x, BlockSparseTensor(values, pattern).softmax(-1), bias)

    d, x, bias = (torch.randn(3, *shape, device=device).double() for shape in (kept.shape, (2, COLUMNS), (ROWS,)))
    graph = make_fx(function)(sparse.values(), x[0], bias[0])
    values, products = pattern.sample(d).values(), x @ _softmax(d, kept).mT
    torch.testing.assert_close(vmap(graph, (0, 0, None))(values, x, bias[0]), products + bias[0])
    torch.testing.assert_close(vmap(graph)(values, x, bias), products + bias[:, None])


def test_half_precision_gradients_are_summed_in_float32():
    sparse = Pattern.from_layout(torch.ones(1000, 2), 1).sample(torch.ones(1000, 2, dtype=torch.bfloat16))
    found = grad(lambda xs: vmap(lambda x: (sparse * x).sum())(xs).sum())(torch.ones(3, 2, dtype=torch.bfloat16))
    assert_accurate(found, torch.full((3, 2), 1000.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, d: vmap(p.sample)(d), "cannot be an argument or a result"),
        (lambda p, d: jacrev(p.sample)(d), "cannot be an argument or a result"),
        (lambda p, d: vjp(p.sample, d)[1](p.sample(d)), "cannot be an argument or a result"),
        (lambda p, d: grad(lambda x, s: (s @ x.T).sum())(d[0], p.sample(d[0])), "cannot be an argument or a result"),
        (lambda p, d: grad(lambda s: s.sum())(p.sample(d)), "cannot be an argument or a result"),
        (lambda p, d: vmap(lambda s: s.sum())(p.sample(d)), "cannot be an argument or a result"),
        (lambda p, d: vmap(lambda x: SparseCSRTensor.from_dense(x).sum())(d), "share one pattern"),
        (lambda p, d: grad(lambda x: p.sample(x).mul_(2).sum())(d), "in place"),
        (lambda p, d: grad(lambda x: p.sample(x).cumsum(0).sum())(d), "cumsum is not supported"),
        (lambda p, d: jvp(lambda x: p.sample(x).sum(), (d,), (d,)), "forward-mode"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(NotImplementedError, match=message):
        call(random_pattern((ROWS, COLUMNS), 4), torch.randn(2, ROWS, COLUMNS))
