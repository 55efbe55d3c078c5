"""An interrupt at any line of a change leaves the old model or the new one, with its optimizer."""

import copy
import itertools
import sys

import pytest
import torch
from torch import nn

import sparsa
from sparsa.nn import SparseLinear
from tests.nn.networks import train_step

# The other modules only compute, so an interrupt there is one at the line that called them.
WRITERS = "checkpoint", "linear", "parameters", "patterned", "pruning", "regrowth"
FILES = {getattr(sparsa.nn, name).__file__ for name in WRITERS}
X = torch.tensor([[1.0, 2, 3]])


def row(*present):
    return sparsa.Pattern.from_layout(torch.tensor([present]), 1)


def checkpoint():
    last = SparseLinear(1, 3, row(1, 0, 1).mT)
    return nn.Sequential(SparseLinear(3, 1, row(0, 1, 1)), last).state_dict()


CHANGES = {
    "set_pattern": lambda model, optimizer, _: model[0].set_pattern(row(0, 1, 1), optimizer),
    "regrow": lambda model, optimizer, _: sparsa.regrow(model, 0.5, optimizer, lambda: model(X).sum()),
    "prune": lambda model, optimizer, _: sparsa.prune(model, 0.6, 1, optimizer=optimizer),
    "load": lambda model, _, state: sparsa.load_state_dict(model, state),
    "assign": lambda model, _, state: sparsa.load_state_dict(model, state, assign=True),
    "torch's load": lambda model, _, state: model[:1].load_state_dict(state, strict=False),
}


def lines_run(action, stop=None):
    """The lines that the action passes. At the one numbered `stop` it is interrupted."""
    places, counter, previous = [], itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line":
            places.append((frame.f_code, frame.f_lineno))
            if next(counter) == stop:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in FILES else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return places


def outcome(model, optimizer):
    trained = optimizer.param_groups[0]["params"]
    tensors = [model(X), *model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
    tensors += [state for p in trained for state in optimizer.state[p].values()]
    hooks = [len(module._forward_hooks) + len(module._load_state_dict_pre_hooks) for module in model]
    return hooks, [any(p is q for q in trained) for p in model.parameters()], [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("change", CHANGES)
def test_an_interrupted_change_is_whole_or_absent(change):
    original, state = nn.Sequential(SparseLinear(3, 1, row(1, 1, 0)), nn.Linear(1, 3)), checkpoint()

    def prepare():
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        train_step(model, optimizer, X)
        return model, optimizer, lambda: CHANGES[change](model, optimizer, copy.deepcopy(state))

    model, optimizer, action = prepare()
    old, places, new = outcome(model, optimizer), lines_run(action), outcome(model, optimizer)
    assert old != new
    # Each line at its last visit, which is the nearest to the change.
    for stop in {place: number for number, place in enumerate(places)}.values():
        model, optimizer, action = prepare()
        with pytest.raises(KeyboardInterrupt):
            lines_run(action, stop)
        assert outcome(model, optimizer) in (old, new), places[stop]
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(X)
    assert graphs, "compiling was left switched off"
