import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import sparsa
from sparsa.nn import SparseLinear
from tests.nn.networks import masked_twin, mlp, random_pattern, train_step
from tests.support.accuracy import assert_accurate

KINDS = pytest.mark.parametrize(
    ("block_size", "partial"), [(1, False), (16, False), (16, True)], ids=["csr", "blocks", "partial blocks"]
)


def output_and_gradients(x, weight, bias, grad, dtype):
    x, weight, bias = (t.detach().to(dtype).requires_grad_() for t in (x, weight, bias))
    out = F.linear(x, weight, bias)
    return out, *torch.autograd.grad(out, (x, weight, bias), grad.to(dtype))


@KINDS
def test_output_and_gradients_equal_dense(block_size, partial, device):
    pattern = random_pattern((37, 50), block_size, partial=partial)
    layer = SparseLinear(50, 37, pattern, device=device)
    x, grad = torch.randn(2, 5, 50, device=device, requires_grad=True), torch.randn(2, 5, 37, device=device)
    out = layer(x)
    out.backward(grad)
    exact, plain = (
        output_and_gradients(x, layer.weight.to_dense(), layer.bias, grad, dtype)
        for dtype in (torch.double, torch.float)
    )
    for actual, *expected in zip((out, x.grad, layer.values.grad, layer.bias.grad), exact, plain, strict=True):
        if actual is layer.values.grad:
            expected = [layer.pattern.sample(dense).values() for dense in expected]
        assert_accurate(actual, *expected)


@KINDS
def test_the_weight_is_a_view_and_absent_entries_never_count(block_size, partial, device):
    layer = SparseLinear(50, 37, random_pattern((37, 50), block_size, partial=partial), bias=False, device=device)
    assert type(layer.values) is nn.Parameter
    assert [name for name, _ in layer.named_parameters()] == ["values"]
    nn.init.ones_(layer.values)
    present = layer.pattern.to_dense().float()
    assert torch.equal(layer(torch.eye(50, device=device)), present.mT)
    assert torch.equal(layer.weight.to_dense(), present)
    layer.weight.sum().backward()
    assert layer.values.grad.sum() == layer.weight.values().sum() == present.sum()


@KINDS
def test_writes_to_the_weight_reach_the_values(block_size, partial, device):
    layer = SparseLinear(50, 37, random_pattern((37, 50), block_size, partial=partial), bias=False, device=device)
    nn.init.constant_(layer.weight, 2.0)
    layer.weight.data.mul_(3)
    assert torch.equal(layer(torch.eye(50, device=device)), 6.0 * layer.pattern.to_dense().mT)


@KINDS
@pytest.mark.parametrize("has_ranks", [False, True])
def test_assigning_to_the_weight_writes_or_fails(block_size, partial, has_ranks, monkeypatch):
    monkeypatch.setattr("sparsa.nn.patterned.is_distributed", lambda: has_ranks)
    layer = SparseLinear(50, 37, random_pattern((37, 50), block_size, partial=partial), bias=False)
    dense = layer.weight.to_dense().detach()
    layer.weight.data = layer.weight.data * 2
    with torch.no_grad():
        layer.weight *= 2
    for other in layer.weight * 2, nn.Parameter(dense), None:
        with pytest.raises(AttributeError, match="cannot be replaced"):
            layer.weight = other
    assert torch.equal(layer(torch.eye(50)), 4 * dense.mT)


def test_an_empty_pattern_gives_the_bias(device):
    layer = SparseLinear(32, 20, random_pattern((20, 32), 16, density=0), device=device)
    out = layer(torch.randn(3, 32, device=device))
    out.sum().backward()
    assert torch.equal(out, layer.bias.expand(3, 20))
    assert layer.values.grad.shape == (0, 16, 16)


@pytest.mark.parametrize("block_size", [1, 16])
def test_initialisation_follows_each_rows_fan_in(block_size):
    layout = torch.ones(2, 64, dtype=torch.bool)
    layout[0, 4:] = False
    layer = SparseLinear(1024, 32, sparsa.Pattern.from_layout(layout, 16).reblock(block_size))
    for rows, fan_in in zip(layer.weight.to_dense().split(16), (64, 1024), strict=True):
        assert rows.abs().max() <= fan_in**-0.5
        assert rows.square().sum(1).mean().item() == pytest.approx(1 / 3, rel=0.1)


def test_from_dense_copies_the_largest_blocks(device):
    dense = nn.Linear(40, 32, device=device)
    magnitudes = torch.tensor([[1.0, 6, 5], [2, 3, 4]], device=device)
    dense.weight.data = magnitudes.repeat_interleave(16, 0).repeat_interleave(16, 1)[:, :40]
    layer = SparseLinear.from_dense(dense, 0.5, 16)
    assert torch.equal(layer.weight.to_dense(), dense.weight * (dense.weight > 3))
    assert torch.equal(layer.bias, dense.bias)
    assert layer.bias.data_ptr() != dense.bias.data_ptr()
    assert "block_size=16, density=0.400" in repr(layer)


COMPUTED_WEIGHTS = {
    "prune": lambda layer: [prune.l1_unstructured(layer, name, 0.5) for name in ("weight", "bias")],
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized weight": parametrizations.weight_norm,
    "parametrized bias": lambda layer: nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind", COMPUTED_WEIGHTS)
def test_from_dense_reads_the_present_value_of_a_computed_weight(kind):
    dense, saved, x = nn.Linear(16, 8), nn.Linear(16, 8), torch.randn(3, 16)
    for layer in dense, saved:
        COMPUTED_WEIGHTS[kind](layer)
    dense.load_state_dict(saved.state_dict())
    with torch.no_grad():
        sparse = SparseLinear.from_dense(dense, 0, 8)
    torch.testing.assert_close(sparse(x), saved.eval()(x))
    torch.testing.assert_close(dense.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert sparse.values.requires_grad


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_input(layout, device):
    layer = SparseLinear(48, 48, random_pattern((48, 48), 16), device=device)
    parts = [torch.randn(length, 48, device=device, requires_grad=True) for length in (3, 1, 5)]
    x, grad = torch.nested.as_nested_tensor(parts, layout=layout), torch.randn(9, 48, device=device)
    out = torch.cat(layer(x).unbind())
    *of_parts, of_values = torch.autograd.grad(out, [*parts, layer.values], grad)
    exact, plain = (
        output_and_gradients(torch.cat(parts), layer.weight.to_dense(), layer.bias, grad, dtype)
        for dtype in (torch.double, torch.float)
    )
    assert_accurate(out, exact[0], plain[0])
    assert_accurate(torch.cat(of_parts), exact[1], plain[1])
    assert_accurate(of_values, *(layer.pattern.sample(each[2]).values() for each in (exact, plain)))
    assert (layer(x) + x).is_nested


def test_it_can_start_on_the_meta_device(device):
    pattern = random_pattern((37, 50), 16, partial=True)
    with torch.device("meta"):
        layer = SparseLinear(50, 37, pattern)
    assert layer.values.is_meta
    layer.to_empty(device=device).reset_parameters()
    x = torch.randn(3, 50, device=device)
    assert layer.pattern == pattern
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight.to_dense(), layer.bias))


def test_it_moves_casts_copies_and_pickles(device):
    layer, x = SparseLinear(50, 37, random_pattern((37, 50), 16, partial=True)), torch.randn(3, 50)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer.to(device), file)
    assert b"sparsa.nn.linear" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    torch.testing.assert_close(loaded(x), expected)
    widened = copy.deepcopy(layer).double()
    assert (widened.weight.dtype, widened.pattern.device.type) == (torch.float64, device.type)
    torch.testing.assert_close(widened(x.to(device, torch.float64)).float().cpu(), expected)


def test_a_first_rank_with_another_pattern_is_an_error():
    first, other = (
        SparseLinear(16, 16, sparsa.Pattern.from_layout(layout, 8)) for layout in (torch.eye(2), 1 - torch.eye(2))
    )
    same, x = SparseLinear(16, 16, first.pattern), torch.randn(3, 16)
    for layer in same, other:
        # What DistributedDataParallel does when it starts.
        for own, sent in zip(
            [*layer.parameters(), *layer.buffers()], [*first.parameters(), *first.buffers()], strict=True
        ):
            own.detach().copy_(sent)
    assert torch.equal(same(x), first(x))
    with pytest.raises(RuntimeError, match="another pattern than the first rank's"):
        other(x)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_training_follows_the_masked_dense_model(mode, autocast, device):
    model = mlp(device)
    sparsa.prune(model, 0.5, 16, "0")
    sparsa.prune(model, 0.7, 1, "2")
    twin, batches = masked_twin(model), torch.randn(12, 32, 48, device=device)
    torch.compiler.reset()
    # Inductor takes half a minute to start on a CPU, and has only the ReLU to compile.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    sparse = torch.compile(model, fullgraph=True, backend=backend) if mode == "compiled" else model

    def losses(network):
        optimizer = torch.optim.AdamW(network.parameters(), lr=0.02)
        forward = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(network)
        return torch.stack([train_step(forward, optimizer, x) for x in batches])

    actual, expected = losses(sparse), losses(twin)
    assert expected[-1] < 0.5 * expected[0]
    assert model[0].values.grad.dtype == torch.float32
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-2 if autocast else 1e-4)


def test_compiled_code_follows_a_new_pattern(device):
    model, x = mlp(device), torch.randn(8, 48, device=device)
    sparsa.prune(model, 0.25, 16)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for change in lambda: None, lambda: sparsa.regrow(model, 0.3, None), lambda: sparsa.prune(model, 0.5, 16):
        change()
        torch.testing.assert_close(compiled(x), masked_twin(model)(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model, x = mlp(device), torch.randn(8, 48, device=device)
    sparsa.prune(model, 0.5, 16)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
    torch.testing.assert_close(program.module()(x[:5]), masked_twin(model)(x[:5]))


@pytest.mark.parametrize("block_size", [1, 32])
def test_memory_is_proportional_to_the_stored_values(block_size, device):
    size = 1 << 17  # The dense weight would take 69 GB.
    indices = torch.arange(size // block_size + 1)
    pattern = sparsa.Pattern._from_csr(indices, indices[:-1].flip(0), (size, size), block_size)
    layer = SparseLinear(size, size, pattern, bias=False, device=device)
    optimizer = torch.optim.Adam(layer.parameters())
    train_step(layer, optimizer, torch.randn(2, size, device=device))
    state = optimizer.state[layer.values]
    for tensor in layer.values, layer.values.grad, state["exp_avg"], state["exp_avg_sq"]:
        assert tensor.untyped_storage().nbytes() == 4 * size * block_size
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) <= 4 * size * (block_size + 2) + 64


def test_bad_arguments():
    pattern = random_pattern((32, 48), 16)
    with pytest.raises(ValueError, match=r"\(48, 32\), got \(32, 48\)"):
        SparseLinear(32, 48, pattern)
    with pytest.raises(TypeError, match="got Tensor"):
        SparseLinear(48, 32, pattern.to_layout())
    with pytest.raises(TypeError, match="got Embedding"):
        SparseLinear.from_dense(nn.Embedding(4, 4), 0.5)
    with pytest.raises(ValueError, match=r"got \(3, 47\)"):
        SparseLinear(48, 32, pattern)(torch.randn(3, 47))
    with pytest.raises(ValueError, match="blocks of 16, got a pattern of 8"):
        SparseLinear(48, 32, pattern).set_pattern(pattern.reblock(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_token(dtype, block_size, transposed, device):
    pattern = random_pattern((301, 203), block_size, partial=block_size > 1).to(device)
    weight = pattern.sample(torch.randn(301, 203, device=device).to(dtype))
    weight = weight.mT if transposed else weight
    height, depth = weight.shape
    wide, biases = (torch.randn(2 * size, device=device).to(dtype) for size in (depth, height))
    for x in (wide[:depth], wide[None, None, :depth], wide[None, ::2]):
        for bias in (None, biases[:height], biases[::2]):
            dense = weight.to_dense()
            exact = F.linear(x.double(), dense.double(), None if bias is None else bias.double())
            assert_accurate(F.linear(x, weight, bias), exact, F.linear(x, dense, bias))


def test_one_token_keeps_a_nan_in_its_own_row_and_records_gradients():
    dense = torch.randn(40, 30) * (torch.rand(40, 30) < 0.3)
    dense[7, 0], x = torch.nan, torch.randn(1, 30)
    weight = sparsa.SparseCSRTensor.from_dense(dense)
    assert F.linear(x, weight).isnan().nonzero().tolist() == [[0, 7]]
    assert F.linear(x.requires_grad_(), weight).requires_grad
    with pytest.raises(ValueError, match=r"\(1, 29\)"):
        F.linear(torch.randn(1, 29), weight)
