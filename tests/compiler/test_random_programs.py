"""Random programs give, write and draw the same with the passes as without. `SPARSA_TEST_CASES` sets how many run."""

import collections
import os

import torch

from sparsa.compiler.passes import run_passes
from tests.compiler import programs

CASES = int(os.environ.get("SPARSA_TEST_CASES", 24))
PASSES = {"attention", "parallel linears", "linear epilogue", "concatenation", "linear pair"}


def _observe(function, seed):
    """Everything that a caller can see of one call."""
    arguments = programs.inputs(seed)
    tensors, layers = arguments[:5], arguments[5:8]
    state = [*tensors, *(parameter for layer in layers for parameter in layer.parameters())]
    leaves = [x for x in state if x.requires_grad]
    outputs = function(*arguments)
    seen = {"outputs": outputs, "strides": [x.stride() for x in outputs], "state": state, "next draw": torch.rand(1)}
    loss = sum(x.sin().sum() for x in (*outputs, *tensors[2:]))
    if loss.requires_grad:
        seen["gradients"] = torch.autograd.grad(loss, leaves, allow_unused=True)
    return seen


def check(seed, text):
    """Returns the names of the passes that fired."""
    scope, fired = dict(programs.NAMES), set()
    exec(text, scope)

    def backend(graph, _):
        fired.update(decision.name for decision in run_passes(graph) if decision.fused)
        return graph

    try:
        expected = _observe(scope["program"], seed)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        with torch.no_grad():  # It overwrites what its own backward pass needs.
            return check(seed, text)
    torch.compiler.reset()
    compiled = torch.compile(scope["program"], backend=backend, fullgraph=True)
    torch.testing.assert_close(_observe(compiled, seed), expected, rtol=1e-9, atol=1e-9)
    return fired


def test_random_programs_keep_their_effects():
    fired, fused_cases = collections.Counter(), 0
    for seed in range(CASES):
        with torch.set_grad_enabled(seed % 3 > 0):
            text = programs.source(seed)
            try:
                names = check(seed, text)
            except Exception as error:
                error.add_note(f"seed {seed}:\n{text}")
                raise
        fired.update(names)
        fused_cases += bool(names)
    assert fused_cases >= CASES / 2, fired
    assert CASES < 60 or all(fired[name] >= CASES / 100 for name in PASSES), fired
