"""Small networks, and their dense twins."""

import copy

import torch
from torch import nn

from sparsa import Pattern
from sparsa.nn import SparseLinear


def mlp(device="cpu", sizes=(48, 64, 40)):
    first, hidden, last = sizes
    return nn.Sequential(nn.Linear(first, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, last)).to(device)


def random_pattern(shape, block_size, density=0.5, partial=False):
    if partial:
        return Pattern.from_layout(torch.rand(shape) < density, 1).reblock(block_size)
    layout = torch.rand([-(-size // block_size) for size in shape]) < density
    return Pattern.from_layout(layout, block_size, shape)


def masked_twin(model):
    """The same network from dense layers, whose absent weights are 0 and get no gradient."""
    twin = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, SparseLinear):
            dense = nn.Linear(layer.in_features, layer.out_features)
            dense.weight, dense.bias = nn.Parameter(layer.weight.to_dense().detach()), copy.deepcopy(layer.bias)
            dense.weight.register_hook(layer.pattern.to_dense().mul)
            twin.set_submodule(name, dense)
    return twin


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = (model(x).float() - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def snapshot(model):
    """Everything that an operation which fails must leave alone."""
    identities = [id(part) for part in (*model.modules(), *model.parameters())]
    return identities, {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_unchanged(model, before):
    after = snapshot(model)
    assert after[0] == before[0]
    torch.testing.assert_close(after[1], before[1], atol=0, rtol=0, equal_nan=True)
