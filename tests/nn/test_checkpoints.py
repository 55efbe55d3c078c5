import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import sparsa
from sparsa.nn import SparseLinear
from tests.nn.networks import assert_unchanged, mlp, random_pattern, snapshot, train_step


def pruned(sparsity=0.5, block_size=16, device="cpu"):
    model = mlp(device)
    sparsa.prune(model, sparsity, block_size)
    return model


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    x = torch.randn(3, 48, device=expected[0].values.device)
    torch.testing.assert_close(actual(x), expected(x))


@pytest.mark.parametrize("saver", ["torch", "safetensors"])
@pytest.mark.parametrize("kind", ["csr", "blocks", "partial blocks", "empty"])
def test_a_fresh_dense_model_becomes_the_saved_one(kind, saver, device, tmp_path):
    saved, file = pruned(1 if kind == "empty" else 0.5, 1 if kind == "csr" else 16, device), tmp_path / "model"
    if kind == "partial blocks":
        saved[2].set_pattern(random_pattern((40, 64), 16, partial=True))
    (torch.save if saver == "torch" else safetensors.torch.save_file)(saved.state_dict(), file)
    model = mlp(device)
    sparsa.load_state_dict(model, torch.load(file) if saver == "torch" else safetensors.torch.load_file(file))
    assert_same_model(model, saved)


@pytest.mark.parametrize(("sparsity", "block_size"), [(0.5, 16), (0.25, 16), (0.9, 1)])
def test_loading_another_pattern(sparsity, block_size, device):
    model, saved, x = pruned(device=device), pruned(sparsity, block_size, device), torch.randn(4, 48, device=device)
    optimizer, saved_optimizer = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, saved))
    earlier_graph, earlier_weight = train_step(model, optimizer, x), model[0].weight.detach().clone()
    earlier_dense = earlier_weight.to_dense()
    train_step(saved, saved_optimizer, x)
    model.load_state_dict(saved.state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved_optimizer.state_dict()))
    assert_same_model(model, saved)
    assert torch.equal(earlier_weight.to_dense(), earlier_dense)
    assert earlier_graph.grad_fn is not None
    for _ in range(2):
        torch.testing.assert_close(train_step(model, optimizer, x), train_step(saved, saved_optimizer, x))


def test_a_model_on_the_meta_device(device):
    saved, model = pruned(device=device), mlp("meta")
    with pytest.raises(ValueError, match="assign=True"):
        sparsa.load_state_dict(model, saved.state_dict())
    sparsa.load_state_dict(model, saved.state_dict(), assign=True)
    assert_same_model(model, saved)


@pytest.mark.parametrize("assign", [False, True])
def test_save_pretrained(assign, tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    saved, model = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    sparsa.prune(saved, 0.5, 16)
    saved.save_pretrained(tmp_path)
    sparsa.load_state_dict(model, safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=assign)
    ids = torch.randint(50, (2, 9))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model(ids).logits, saved(ids).logits)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp_path):
    saved, model = pruned(), pruned()
    shared, layout = model[0].pattern, model[0].pattern.to_layout()
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert_same_model(model, saved)
    assert torch.equal(shared.to_layout(), layout)


def test_format_1_still_loads():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 5))
    file = Path(__file__).parents[1] / "fixtures" / "sparse_layers_v1.safetensors"
    sparsa.load_state_dict(model, safetensors.torch.load_file(file))
    assert [layer.pattern.block_size for layer in model] == [1, 2]
    assert model[0].weight.to_dense().tolist() == [[1, 0, 2], [0, 3, 0]]
    assert model[1].weight.to_dense().tolist() == [[4, 0], [5, 6], [0, 0], [0, 0], [7, 8]]
    assert model[1].pattern.to_dense().sum() == 5
    assert model(torch.ones(3)).tolist() == [13, 34, 1, 1, 46]


def test_modules_pickled_by_the_first_release_still_load():
    model = torch.load(Path(__file__).parents[1] / "fixtures" / "sparse_modules_v1.pt", weights_only=False)
    assert model(torch.ones(3)).tolist() == [13, 34, 1, 1, 46]
    fresh = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 5))
    sparsa.load_state_dict(fresh, model.state_dict())
    assert torch.func.functional_call(fresh, dict(model.named_parameters()), torch.ones(3)).sum() == 95


def overwritten(position, number):
    def damage(state):
        state["2._extra_state"][position] = number

    return damage


def changed(key, change):
    return lambda state: state.update({key: change(state[key])})


LAYER_DAMAGE = {
    "reads layer format 1, got 2": overwritten(0, 2),
    r"must have shape .* got \(39, 64\)": overwritten(1, 39),
    "power of two": overwritten(3, 15),
    "-1 blocks": overwritten(4, -1),
    "must not go down": overwritten(7, 99),
    r"must lie in \[0, 4\), got 4": overwritten(-1, 4),
    "sorted and unique": overwritten(slice(10, None), 0),
    "numbers, got 11": changed("2._extra_state", lambda saved: saved[:11]),
    "must hold integers": changed("2._extra_state", torch.Tensor.half),
    "values must have shape": changed("2.values", lambda saved: saved[1:]),
    "bias must have shape": changed("2.bias", lambda saved: saved[1:]),
    "no values": lambda state: state.pop("2.values"),
}
MODEL_DAMAGE = {
    r"missing keys \['2.bias'\]": lambda state: state.pop("2.bias"),
    r"unexpected keys \['extra'\]": lambda state: state.update(extra=torch.ones(1)),
}


@pytest.mark.parametrize("start", [mlp, pruned])
@pytest.mark.parametrize("message", LAYER_DAMAGE | MODEL_DAMAGE)
def test_a_failed_load_changes_nothing(message, start):
    model, state, x = start(), pruned(0.25).state_dict(), torch.randn(3, 48)
    (LAYER_DAMAGE | MODEL_DAMAGE)[message](state)
    before, out = snapshot(model), model(x)
    with pytest.raises((ValueError, TypeError), match=message):
        sparsa.load_state_dict(model, state)
    assert_unchanged(model, before)
    assert torch.equal(model(x), out)
    model(x).sum().backward()


@pytest.mark.parametrize("message", LAYER_DAMAGE)
def test_torchs_own_load_leaves_a_refusing_layer_alone(message):
    model, state = pruned(), pruned(0.25).state_dict()
    LAYER_DAMAGE[message](state)
    before = snapshot(model[2])
    with pytest.raises((ValueError, TypeError), match=f"layer '2': .*{message}"):
        model.load_state_dict(state)
    assert_unchanged(model[2], before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_refusal_by_another_module_changes_nothing(assign):
    model, saved = pruned().append(nn.BatchNorm1d(40)), pruned(0.25).append(nn.BatchNorm1d(41))
    saved[3].num_batches_tracked += 1
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        sparsa.load_state_dict(model, saved.state_dict(), assign=assign)
    assert_unchanged(model, before)


def test_a_partial_checkpoint_loads_if_asked():
    model, saved = mlp(), pruned()
    result = sparsa.load_state_dict(model, saved[:1].state_dict(), strict=False)
    assert result.missing_keys == ["2.weight", "2.bias"]
    assert [type(model[n]) for n in (0, 2)] == [SparseLinear, nn.Linear]
