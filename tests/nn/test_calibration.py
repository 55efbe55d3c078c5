"""Pruning by inputs or by scores, and `densify`."""

import copy

import pytest
import torch
from torch import nn

import sparsa
from sparsa.nn import SparseLinear, calibration


def _model():
    return nn.Sequential(nn.Linear(70, 130), nn.GELU(), nn.Dropout(0.5), nn.Linear(130, 40)).eval()


def _inputs(count=4):
    """Features that are correlated and of very different sizes, as in trained models."""
    mixing = torch.randn(20, 70, generator=torch.Generator().manual_seed(1)) * torch.logspace(-2, 0, 70)
    return list(torch.randn(count, 200, 20) @ mixing + 0.02 * torch.randn(count, 200, 70))


def _error(model, dense, x):
    return (model(x) - dense(x)).norm() / dense(x).norm()


@pytest.mark.parametrize(
    ("block_size", "scope"), [(1, "layer"), (2, "global"), (8, "layer"), (32, "layer"), (1, "global")]
)
def test_calibration_keeps_the_output_far_better(block_size, scope, device):
    dense, (held_out, *inputs) = _model().to(device), [x.to(device) for x in _inputs()]
    plain, fitted = copy.deepcopy(dense), copy.deepcopy(dense)
    sparsa.prune(plain, 0.5, block_size, scope=scope)
    sparsa.prune(fitted, 0.5, block_size, scope=scope, calibration=iter(inputs))
    assert sum(fitted[n].pattern.nnz for n in (0, 3)) == sum(plain[n].pattern.nnz for n in (0, 3))
    assert _error(fitted, dense, held_out) < 0.7 * _error(plain, dense, held_out)


def test_the_refit_nearly_solves_least_squares():
    layer, x, scores = nn.Linear(24, 6, bias=False).double(), torch.randn(500, 24).double(), torch.rand(6, 24)
    x = x + x[:, :1]
    sparsa.prune(model := nn.Sequential(copy.deepcopy(layer)), 0.5, 1, calibration=[x], scores={"0": scores})
    kept, y = scores > scores.median(), layer(x).detach()
    assert torch.equal(model[0].pattern.to_dense(), kept)
    best = torch.stack([x[:, row] @ torch.linalg.lstsq(x[:, row], y[:, n]).solution for n, row in enumerate(kept)], 1)
    assert (best - y).norm() <= (model(x) - y).norm() < 1.02 * (best - y).norm()


def test_a_sparse_layer_is_thinned_and_refitted():
    dense, (held_out, *inputs) = _model(), _inputs()
    sparsa.prune(dense, 0.3, 4)
    plain, fitted = copy.deepcopy(dense), copy.deepcopy(dense)
    sparsa.prune(plain, 0.6, 4)
    sparsa.prune(fitted, 0.6, 4, calibration=inputs)
    assert fitted[0].pattern.nnz == plain[0].pattern.nnz
    assert not (fitted[0].pattern.to_dense() & ~dense[0].pattern.to_dense()).any()
    assert _error(fitted, dense, held_out) < 0.7 * _error(plain, dense, held_out)


def test_memory_forms_of_input_and_modes_do_not_change_the_result(monkeypatch):
    first, inputs = _model(), _inputs(3)
    second = copy.deepcopy(first).train()
    sparsa.prune(first, 0.5, 2, calibration=inputs)
    monkeypatch.setattr(calibration, "MOST_BYTES", 1)
    passes = []
    second.register_forward_hook(lambda *_: passes.append(1))
    sparsa.prune(second, 0.5, 2, calibration=[inputs[0], (inputs[1],), {"input": inputs[2]}])
    assert len(passes) == 6 and all(module.training for module in second.modules())
    assert all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_dead_inputs_and_unreached_layers():
    model = nn.Sequential(nn.Linear(8, 8, dtype=torch.bfloat16))
    model[0].spare = nn.Linear(8, 8)
    before = model[0].weight.clone()
    model.forward = lambda x: model[0](x)
    report = sparsa.prune(model, 0.0, 1, calibration=[torch.zeros(5, 8, dtype=torch.bfloat16)])
    torch.testing.assert_close(model[0].weight.to_dense(), before)
    assert report.notes["got no calibration input, and were not refitted"] == ["0.spare"]


def test_scores_rank_blocks_by_their_mean():
    model, scores = nn.Sequential(nn.Linear(5, 4)), torch.tensor([-9.0, -9, 1, 1, 1.5]).repeat(4, 1)
    scores[2:] -= 1
    weight = model[0].weight.detach().clone()
    sparsa.prune(model, 0.5, 2, scores={"0": scores})
    assert torch.equal(model[0].weight.to_dense(), weight * (scores > 0.4))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"calibration": torch.zeros(3, 70)}, TypeError, "such as a list, got one Tensor"),
        ({"calibration": []}, ValueError, "no inputs"),
        ({"calibration": ["text"]}, TypeError, "got str"),
        ({"calibration": [torch.full((3, 70), torch.nan)]}, ValueError, "not finite"),
        ({"calibration": [torch.zeros(3, 70), torch.zeros(3, 9)]}, RuntimeError, "size|shape"),
        ({"scores": {"1": torch.zeros(1)}}, ValueError, "'1', which is not being pruned"),
        ({"scores": {"0": torch.zeros(70, 130)}}, ValueError, r"\(130, 70\), got \(70, 130\)"),
        ({"scores": {"0": torch.full((130, 70), torch.nan)}}, ValueError, "NaN"),
        ({"scores": {"0": torch.zeros(130, 70)}, "scope": "global"}, ValueError, "lacks {'3'}"),
    ],
)
def test_bad_input_changes_nothing(keywords, error, message):
    model = _model().train()
    with pytest.raises(error, match=message):
        sparsa.prune(model, 0.5, 2, **keywords)
    assert type(model[0]) is nn.Linear and model[2].training and not model[0]._forward_pre_hooks


def test_densify_keeps_results_ties_and_frozen_weights():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 6)).eval(), torch.randn(3, 6)
    sparsa.prune(model, 0.5, 2)
    model[2] = SparseLinear(6, 6, model[0].pattern)
    model[2].values, before = model[0].values, torch.get_rng_state()
    model[1].requires_grad_(False)
    expected = model(x)
    assert sparsa.densify(model) is model and all(type(layer) is nn.Linear for layer in model)
    assert model[0].weight is model[2].weight and not model[1].weight.requires_grad and model[1].bias is None
    assert torch.equal(before, torch.get_rng_state()) and not model[0].training
    torch.testing.assert_close(model(x), expected)


def test_densify_refuses_to_lose_hooks():
    sparsa.prune(model := _model(), 0.5, 2)
    model[3].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="3 has hooks"):
        sparsa.densify(model)
    assert type(model[0]) is SparseLinear
