import copy
import functools

import pytest
import torch
import transformers
from torch import nn

import sparsa
from sparsa.nn import GradualPruning, SparseLinear
from tests.nn.networks import assert_unchanged, masked_twin, mlp, random_pattern, snapshot, train_step

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "fused adam": functools.partial(torch.optim.Adam, lr=0.01, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


def block_norms(weight, size):
    return weight.unflatten(1, (-1, size)).unflatten(0, (-1, size)).square().sum((1, 3))


@pytest.mark.parametrize("block_size", [1, 8])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_the_smallest_blocks_go(scope, block_size, device):
    dense = mlp(device)
    dense[2].weight.data *= (64 / 48) ** 0.5  # As large as the first layer's, so that both keep blocks.
    model, random_state = copy.deepcopy(dense), torch.get_rng_state()
    report = sparsa.prune(model, 0.75, block_size, scope=scope)
    assert torch.equal(torch.get_rng_state(), random_state)
    for group in [[0, 2]] if scope == "global" else [[0], [2]]:
        norms = torch.cat([block_norms(dense[n].weight, block_size).flatten() for n in group])
        kept = torch.cat([model[n].pattern.to_layout().flatten() for n in group])
        assert kept.sum() == len(kept) // 4
        assert norms[kept].min() >= norms[~kept].max()
    for n in 0, 2:
        assert torch.equal(model[n].weight.to_dense(), dense[n].weight * model[n].pattern.to_dense())
        assert torch.equal(model[n].bias, dense[n].bias)
    assert report.sparsity == 0.75
    assert report.dense_bytes == 4 * (48 * 64 + 64 * 40)
    assert report.dense_bytes / 4 < report.sparse_bytes < report.dense_bytes * 0.55


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 12), (0.5, 6), (1, 0)])
def test_equal_weights_still_give_the_exact_count(sparsity, kept):
    model = mlp()
    nn.init.zeros_(model[0].weight)
    sparsa.prune(model, sparsity, 16, "0")
    assert model[0].pattern.nnz == kept


def test_a_small_layer_keeps_its_best_block():
    model = mlp(sizes=(784, 128, 10))
    head = copy.deepcopy(model[2])
    with pytest.warns(UserWarning, match="no block in layer '2'"):
        sparsa.prune(model, 0.9)
    with pytest.warns(UserWarning, match="no block in the layer"):
        alone = SparseLinear.from_dense(head, 0.9)
    best = head.weight.unflatten(1, (4, 32)).square().sum((0, 2)).argmax()
    assert model[2].pattern.column_indices.tolist() == alone.pattern.column_indices.tolist() == [best]
    assert model[0].pattern.nnz == 10


def test_a_global_ranking_leaves_every_layer_a_block():
    model = mlp()
    model[2].weight.data *= 1e-3
    with pytest.warns(UserWarning, match="no block in layer '2'"):
        sparsa.prune(model, 0.75, 8, scope="global")
    assert (model[0].pattern.nnz, model[2].pattern.nnz) == (21, 1)


def test_conv1d_is_pruned_and_tied_weights_are_not(device):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    dense = transformers.GPT2LMHeadModel(config).to(device).eval()
    model = copy.deepcopy(dense)
    report = sparsa.prune(model, 0.5, 16)
    assert len(report.layers) == 4
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "left alone: lm_head (its weight is tied to transformer.wte.weight)" in str(report)
    assert "transformer.h.0.mlp.c_fc     128 x 32     16     50.0%" in str(report)
    for name in report.layers:
        dense.get_submodule(name).weight.data *= model.get_submodule(name).pattern.to_dense().mT
    ids = torch.randint(50, (2, 9), device=device)
    torch.testing.assert_close(model(ids).logits, dense(ids).logits)


def test_torchs_own_transformer_layer(device):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device).eval()
    report = sparsa.prune(model, 0.5, 16)
    assert (list(report.layers), list(report.skipped)) == (["linear1", "linear2"], ["self_attn.out_proj"])
    x = torch.randn(2, 5, 32, device=device)
    with torch.no_grad():
        torch.testing.assert_close(model(x), masked_twin(model)(x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_padded_input(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).to(device).eval()
    sparsa.prune(model, 0.5, 16, "layers.1.linear*")
    x, padding = torch.randn(2, 5, 32, device=device), (torch.arange(5) >= torch.tensor([[5], [2]])).to(device)
    twin = masked_twin(model).eval()
    with torch.no_grad():
        actual, expected = (each(x, src_key_padding_mask=padding) for each in (model, twin))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_sharing_freezing_and_hooks_survive():
    shared, hooked = nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16)
    hooked.register_forward_hook(lambda layer, args, out: 2 * out)
    model = nn.Sequential(shared, nn.Sequential(shared), hooked).eval()
    report = sparsa.prune(model, 0.5, 8)
    assert isinstance(model[0], SparseLinear)
    assert model[1][0] is model[0]
    assert not model[0].values.requires_grad
    assert not model[0].training
    assert model[2] is hooked
    assert "hooks" in report.skipped["2"]


@pytest.mark.parametrize("include", ["2", ["[12]"], lambda name, layer: layer.out_features == 40])
def test_include(include):
    model = mlp()
    assert list(sparsa.prune(model, 0.5, 8, include).layers) == ["2"]
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sparsity": 90}, ValueError, "got 90"),
        ({"sparsity": float("nan")}, ValueError, "got nan"),
        ({"sparsity": "0.5"}, TypeError, "got '0.5'"),
        ({"block_size": 24}, ValueError, "got 24"),
        ({"scope": "model"}, ValueError, "got 'model'"),
        ({"include": ["0", "*.mlp"]}, ValueError, r"'\*.mlp' matches no"),
        ({"include": 3}, TypeError, "got 3"),
        ({"optimizer": "adam"}, TypeError, "got str"),
        ({"block_size": 8}, ValueError, "2 already has blocks of 16"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = mlp()
    sparsa.prune(model, 0.25, 16, "2")
    before = snapshot(model)
    with pytest.raises(error, match=message):
        sparsa.prune(model, **{"sparsity": 0.5, "block_size": 16} | arguments)
    assert_unchanged(model, before)


def test_bad_models_change_nothing():
    model = mlp()
    optimizer = torch.optim.Adafactor(model.parameters())
    train_step(model, optimizer, torch.randn(4, 48))
    model[2].weight.data[3, 3] = torch.nan
    before = snapshot(model)
    with pytest.raises(ValueError, match="Adafactor's 'row_var'"):
        sparsa.prune(model, 0.5, optimizer=optimizer)
    with pytest.raises(ValueError, match="2 holds NaN"):
        sparsa.prune(model, 0.5)
    assert_unchanged(model, before)
    with pytest.raises(ValueError, match="from_dense"):
        sparsa.prune(model[0], 0.5)
    with pytest.raises(ValueError, match="no linear layer"):
        sparsa.prune(model[1], 0.5)
    with pytest.raises(ValueError, match="meta device"):
        sparsa.prune(mlp("meta"), 0.5)


def assert_trains_as_masked_dense(model, make_optimizer, change, device):
    """Trains beside a dense copy, whose weights, gradients and optimizer state are masked by the current patterns."""
    dense = masked_twin(model)
    for n in 0, 2:
        dense[n].weight = nn.Parameter(dense[n].weight.detach())
    optimizer, dense_optimizer = make_optimizer(model.parameters()), make_optimizer(dense.parameters())
    for step, x in enumerate(torch.randn(10, 16, 48, device=device)):
        loss = train_step(model, optimizer, x)
        torch.testing.assert_close(loss, train_step(dense, dense_optimizer, x), atol=0, rtol=1e-4)
        for moment in "before", "after":
            if moment == "after":
                change(step, optimizer, x)
            for n in (n for n in (0, 2) if isinstance(model[n], SparseLinear)):
                for tensor in dense[n].weight.data, *dense_optimizer.state[dense[n].weight].values():
                    if tensor.dim():
                        tensor *= model[n].pattern.to_dense()
    assert {id(p) for p in optimizer.state} == {id(p) for p in model.parameters()}


@pytest.mark.parametrize(("optimizer", "block_size"), [("adamw", 16), ("fused adam", 1), ("sgd", 16)])
def test_gradual_pruning_carries_the_optimizers_state(optimizer, block_size, device):
    model, reached = mlp(device), {}

    def change(step, optimizer, x):
        schedule = GradualPruning(model, optimizer, 0.75, start=1, end=8, every=3, block_size=block_size)
        if schedule.step(step):
            reached[step] = model[0].pattern.nnz

    assert_trains_as_masked_dense(model, OPTIMIZERS[optimizer], change, device)
    blocks = 48 * 64 // block_size**2
    assert reached == {step: round(blocks * (1 - 0.75 * (1 - ((8 - step) / 7) ** 3))) for step in (4, 7, 8)}


def test_a_bad_schedule():
    model = mlp()
    with pytest.raises(ValueError, match="start=5, end=5"):
        GradualPruning(model, torch.optim.SGD(model.parameters()), 0.5, start=5, end=5)


@pytest.mark.parametrize("by_gradient", [False, True])
@pytest.mark.parametrize("block_size", [1, 16])
def test_regrowing_carries_the_optimizers_state(block_size, by_gradient, device):
    model = mlp(device)
    sparsa.prune(model, 0.5, block_size)

    def change(step, optimizer, x):
        before, parameter = model[0].pattern, model[0].values
        moved = sparsa.regrow(model, 0.3, optimizer, (lambda: model(x).square().sum()) if by_gradient else None)
        assert 0 < moved["0"] == before.nnz - (before & model[0].pattern).nnz
        assert model[0].pattern.nnz == before.nnz
        assert model[0].values is parameter

    assert_trains_as_masked_dense(model, OPTIMIZERS["adamw"], change, device)


def test_blocks_grow_where_the_dense_gradient_is_largest(device, monkeypatch):
    monkeypatch.setattr("sparsa.nn.regrowth._STRIP_ENTRIES", 1000)
    layer = SparseLinear(64, 64, random_pattern((64, 64), 8), device=device)
    model, x = nn.Sequential(layer, nn.ReLU(inplace=True), layer), torch.randn(3, 5, 64, device=device)
    weight, before = layer.weight.to_dense().detach().requires_grad_(), layer.pattern.to_layout()
    ((x @ weight.mT + layer.bias.detach()).relu() @ weight.mT + layer.bias.detach()).square().sum().backward()
    moved = sparsa.regrow(model, 0.25, None, lambda: model(x).square().sum())
    after, promise, strength = layer.pattern.to_layout(), block_norms(weight.grad, 8), block_norms(weight, 8)
    assert moved == {"0": round(0.25 * int(before.sum()))}
    assert promise[after & ~before].min() >= promise[~after & ~before].max()
    assert strength[before & ~after].max() <= strength[before & after].min()
    assert layer.values.grad is None
    assert layer.bias.grad is None


def test_regrowing_needs_sparse_layers_and_a_finite_loss():
    model, x = mlp(), torch.randn(4, 48)
    with pytest.raises(ValueError, match="no trainable SparseLinear"):
        sparsa.regrow(model, 0.3, None)
    sparsa.prune(model, 0.5, 8)
    before = snapshot(model)
    with pytest.raises(ValueError, match="not finite"):
        sparsa.regrow(model, 0.3, None, lambda: model(x).sum() * torch.inf)
    assert sparsa.regrow(model, 0.3, None, lambda: model(x).sum() * 0) == {"0": 0, "2": 0}
    assert_unchanged(model, before)


def test_set_pattern_with_partial_blocks(device):
    old, new = (random_pattern((37, 50), 16, 0.3, partial=True) for _ in range(2))
    layer = SparseLinear(50, 37, old, device=device)
    nn.init.normal_(layer.values)
    expected = layer.weight.to_dense() * new.to_dense().to(device)
    layer.set_pattern(new)
    assert layer.pattern == new
    assert torch.equal(layer.weight.to_dense(), expected)


@pytest.mark.parametrize("has_ranks", [False, True])
@pytest.mark.parametrize("through_weight", [False, True])
def test_a_backward_pass_from_before_the_change_fails(through_weight, has_ranks, monkeypatch):
    for module in "patterned", "parameters":
        monkeypatch.setattr(f"sparsa.nn.{module}.is_distributed", lambda: has_ranks)
    layer, x = SparseLinear(48, 32, random_pattern((32, 48), 8)), torch.randn(4, 48)
    loss = (layer.weight if through_weight else layer(x)).sum()
    sparsa.regrow(layer, 0.5, None)
    with pytest.raises(RuntimeError, match="changed between the forward and the backward pass"):
        loss.backward()
    layer(x).sum().backward()
    torch.testing.assert_close(layer.values.grad, layer.pattern.sample(x.sum(0).expand(32, 48)).values())
