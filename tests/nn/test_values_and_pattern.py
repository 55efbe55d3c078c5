"""A layer's values are never read against another pattern."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils import prune
from torch.optim import swa_utils

import sparsa
from sparsa.nn import SparseLinear
from tests.nn.networks import assert_unchanged, random_pattern, snapshot

OTHER_PATTERN = "another pattern"
AVERAGES = {
    "mean": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.999)},
    "multi ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
    "no decay": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0)},
}


def two_layers(device="cpu"):
    """Values of one shape on two patterns, and an input."""
    patterns = [sparsa.Pattern.from_layout(layout, 8) for layout in (torch.eye(2), 1 - torch.eye(2))]
    return *(SparseLinear(16, 16, pattern, device=device) for pattern in patterns), torch.randn(3, 16, device=device)


def dense_output(layer, x):
    return F.linear(x, layer.weight.to_dense(), layer.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_works_until_the_patterns_part(kind, use_buffers, dtype, device):
    layer, _, x = (each.to(dtype) for each in two_layers(device))
    average = swa_utils.AveragedModel(layer, use_buffers=use_buffers, **AVERAGES[kind])
    for _ in range(4):
        layer.values.data.add_(0.1)
        average.update_parameters(layer)
        torch.testing.assert_close(average(x), dense_output(average.module, x), atol=0.05, rtol=0.02)
    sparsa.regrow(layer, 0.5, None)
    average.update_parameters(layer)
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        average(x)
    average.module.load_state_dict(layer.state_dict())
    assert torch.equal(average(x), layer(x))


def test_an_average_follows_set_pattern():
    layer, _, x = two_layers()
    average = swa_utils.AveragedModel(layer)
    sparsa.regrow(layer, 0.5, None)
    average.module.set_pattern(layer.pattern)
    average.update_parameters(layer)
    assert torch.equal(torch.export.export(average, (x,), strict=False).module()(x), layer(x))
    assert torch.equal(average(x), layer(x))


USES = {
    "weight": lambda layer, x: layer.weight,
    "state_dict": lambda layer, x: layer.state_dict(),
    "cast": lambda layer, x: layer.double()(x.double()),
    "deepcopy": lambda layer, x: copy.deepcopy(layer)(x),
    "pickle": lambda layer, x: pickle.loads(pickle.dumps(layer))(x),
    "export": lambda layer, x: torch.export.export(layer, (x,), strict=False),
    "regrow": lambda layer, x: sparsa.regrow(layer, 0.5, None),
    "prune": lambda layer, x: sparsa.prune(layer, 0.75, 8),
    "load of the bias": lambda layer, x: (layer.load_state_dict({"bias": x[0]}, strict=False), layer(x)),
}


@pytest.mark.parametrize("use", USES)
def test_nothing_makes_mixed_values_look_sound(use):
    first, second, x = two_layers()
    average = swa_utils.AveragedModel(first)
    average.update_parameters(second)
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        USES[use](average.module, x)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_checks_without_compiling_again(fullgraph, device):
    first, second, x = two_layers(device)
    average, graphs = swa_utils.AveragedModel(first), []
    torch.compiler.reset()
    compiled = torch.compile(average, fullgraph=fullgraph, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        average.update_parameters(first)
        assert torch.equal(compiled(x), first(x))
    assert len(graphs) == 1
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        functional_call(compiled, {"_orig_mod.module.values": second.values}, x)
    average.update_parameters(second)
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        compiled(x)


def cloned(tensors):
    return {name: tensor.detach().clone() for name, tensor in dict(tensors).items()}


STATES = {
    "state_dict": lambda layer: layer.state_dict(),
    "copied state_dict": lambda layer: cloned(layer.state_dict()),
    "parameters": lambda layer: dict(layer.named_parameters()),
    "detached parameters": lambda layer: {name: x.detach() for name, x in layer.named_parameters()},
    "copied parameters and buffers": lambda layer: cloned([*layer.named_parameters(), *layer.named_buffers()]),
}


@pytest.mark.parametrize("kind", STATES)
def test_functional_call(kind, device):
    first, second, x = two_layers(device)
    same, before = SparseLinear(16, 16, first.pattern, device=device), first(x)
    assert torch.equal(functional_call(first, STATES[kind](same), x), same(x))
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        functional_call(first, STATES[kind](second), x)
    assert torch.equal(first(x), before)


@pytest.mark.parametrize("kind", ["copied state_dict", "copied parameters and buffers"])
def test_functional_call_inside_a_compiled_function(kind):
    first, second, x = two_layers()
    same = SparseLinear(16, 16, first.pattern)
    torch.compiler.reset()
    call = torch.compile(lambda state: functional_call(first, state, x), fullgraph=True, backend="aot_eager")
    assert torch.equal(call(STATES[kind](same)), same(x))
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        call(STATES[kind](second))


def test_an_ensemble_needs_one_pattern():
    first, second, x = two_layers()
    same, base = SparseLinear(16, 16, first.pattern), copy.deepcopy(first).to("meta")
    run = torch.vmap(lambda state: functional_call(base, state, x))
    torch.testing.assert_close(run(stack_module_state([first, same])), torch.stack([first(x), same(x)]))
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        run(stack_module_state([first, second]))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
@pytest.mark.parametrize("partial", [False, True])
def test_the_checks_work_under_transforms(partial, transform, device, monkeypatch):
    # A stand-in for the product keeps this to the layer's own code.
    monkeypatch.setattr("sparsa.nn.linear.linear_from_values", lambda x, values, *_: values.square().sum() * x)
    layer, other = (SparseLinear(32, 32, random_pattern((32, 32), 4, partial=partial), device=device) for _ in range(2))
    per_sample = torch.vmap(transform(lambda state, rest, x: functional_call(layer, (state, rest), x)), (None, None, 0))
    x = torch.arange(3.0, device=device)
    for rest in {}, cloned(layer.named_buffers()), {"_extra_state": layer.get_extra_state()}:
        grads = per_sample(cloned(layer.named_parameters()), rest, x)
        torch.testing.assert_close(grads["values"], 2 * x[:, None, None, None] * layer.values)
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        per_sample(dict(other.named_parameters()), {}, x)


CHANGES = {
    "set_pattern": lambda layer, other: layer.set_pattern(other.pattern),
    "load": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "assign": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_taken_before_a_change_keeps_its_pattern(change, device):
    layer, other, x = two_layers(device)
    weight, state, dense = layer.weight, layer.state_dict(), layer.weight.to_dense()
    CHANGES[change](layer, other)
    assert torch.equal(weight.to_dense(), dense)
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        functional_call(layer, {"values": state["values"]}, x)
    layer.load_state_dict(state | {"bias": layer.bias * 0})
    torch.testing.assert_close(layer(x), x @ dense.mT)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("change", ["set_pattern", "load"])
def test_tied_layers_change_together(change, copied):
    layer, other, x = two_layers()
    tied = SparseLinear(16, 16, layer.pattern)
    tied.values = layer.values
    layer, tied = copy.deepcopy((layer, tied)) if copied else (layer, tied)
    CHANGES[change](layer, other)
    assert tied.values is layer.values
    assert tied.pattern == other.pattern
    torch.testing.assert_close(tied(x), F.linear(x, layer.weight.to_dense(), tied.bias))


def test_values_are_not_assigned_across_patterns():
    first, second, x = two_layers()
    with pytest.raises(ValueError, match=OTHER_PATTERN):
        first.values = second.values
    first.values.data = second.values.data
    with pytest.raises(RuntimeError, match=OTHER_PATTERN):
        first(x)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_of_values_without_their_pattern(assign):
    first, second, x = two_layers()
    same, before = SparseLinear(16, 16, first.pattern), snapshot(first)
    with pytest.raises(ValueError, match=OTHER_PATTERN):
        first.load_state_dict(dict(second.named_parameters()), strict=False, assign=assign)
    assert_unchanged(first, before)
    with pytest.warns(UserWarning, match="no _extra_state"):
        first.load_state_dict(cloned(same.named_parameters()), strict=False, assign=assign)
    assert torch.equal(first(x), same(x))


def test_a_hook_that_renames_a_checkpoints_keys():
    first, second, x = two_layers()
    first.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update({key.lower(): state.pop(key) for key in list(state)})
    )
    first.load_state_dict({key.upper(): tensor for key, tensor in second.state_dict().items()})
    assert torch.equal(first(x), second(x))


def test_equal_patterns_are_equal_however_they_were_built():
    layer = SparseLinear(32, 32, random_pattern((32, 32), 8, partial=True).mT)
    loaded, x = SparseLinear(32, 32, random_pattern((32, 32), 8)), torch.randn(3, 32)
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(functional_call(loaded, layer.state_dict(), x), layer(x))


def test_values_that_a_hook_computes_keep_their_pattern():
    layer, other, x = two_layers()
    prune.identity(layer, "values")
    with pytest.raises(ValueError, match="computed by a hook"):
        layer.set_pattern(other.pattern)
    assert "computed by a hook" in sparsa.prune(nn.Sequential(layer), 0.75, 8).skipped["0"]
    layer.load_state_dict(layer.state_dict() | {"values_mask": torch.zeros(2, 8, 8)})
    assert torch.equal(layer(x), layer.bias.expand(3, 16))


def test_a_change_under_inference_mode_leaves_a_layer_that_trains():
    layer, other, x = two_layers()
    with torch.inference_mode():
        sparsa.regrow(layer, 0.5, None)
        layer.load_state_dict(other.state_dict())
        assert torch.equal(copy.deepcopy(layer)(x), other(x))
    for each in layer, other:
        each(x.requires_grad_()).sum().backward()
    assert torch.equal(layer.values.grad, other.values.grad)


def test_a_steady_call_runs_no_operator_but_the_product(monkeypatch):
    layer, _, x = two_layers()
    monkeypatch.setattr("sparsa.nn.linear.linear_from_values", lambda x, *_: x)
    for each in layer, copy.deepcopy(layer).double():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            each(x)
        assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
