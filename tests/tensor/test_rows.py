"""Sparse activations: whole-row functions, normalisation and `outer_add`."""

import random

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.functional import rows
from tests.tensor.examples import assert_holds, example, random_example
from tests.tensor.test_pointwise import assert_same_gradients

CALLS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, (13,), w, b),
    "layer_norm of matrices": lambda x, w, b: F.layer_norm(x, (9, 13), w.expand(9, 13), b.expand(9, 13), eps=0.1),
    "rms_norm": lambda x, w, b: F.rms_norm(x, (13,), w * b),
}


@pytest.mark.parametrize("name", [*CALLS, "map_rows", "linear"])
def test_it_equals_dense_on_the_pattern(name, device, monkeypatch):
    rng = random.Random(name)
    for turn in range(10):
        monkeypatch.setattr(rows, "_BYTES_AT_ONCE", 1000 if turn % 2 else 10**6)
        s, dense, stored = random_example(rng, (2, 3, 9, 13), device, grad=True)
        w, b = (torch.randn(13, dtype=s.dtype, device=device, requires_grad=True) for _ in range(2))
        if name == "linear":
            result, expected = (F.linear(x, w.outer(b), b) for x in (s, dense))
            torch.testing.assert_close(result, expected)
        else:
            call = CALLS.get(name, lambda x, w, b: x.cumsum(-1) * w + b)
            result = call(s, w, b) if name in CALLS else sparsa.map_rows(lambda x: call(x, w, b), s)  # noqa: B023
            expected = call(dense, w, b) * stored
            assert_holds(result, expected, stored)
        if stored.any():
            assert_same_gradients(result, expected, [s, w, b], [dense, w, b])


def test_map_rows_sees_only_rows_that_store_something():
    (s, dense, stored), seen = example(), []
    sparsa.map_rows(lambda x: seen.append(x) or x, s)
    assert torch.equal(torch.cat(seen), dense[stored.any(-1)])
    with pytest.raises(ValueError, match="shape"):
        sparsa.map_rows(lambda x: x[:, :3], s)


@pytest.mark.parametrize("seed", range(8))
def test_outer_add(seed, device):
    s, _, stored = random_example(random.Random(seed), (2, 3, 9, 13), device)
    x, y = (torch.randn(shape, dtype=s.dtype, device=device, requires_grad=True) for shape in ((2, 1, 9), (3, 13)))
    result, expected = sparsa.outer_add(x, y, s.pattern), (x[..., None] + y[..., None, :]) * stored
    assert_holds(result, expected, stored)
    assert_same_gradients(result, expected, [x, y], [x, y])
    with pytest.raises(ValueError, match=r"\(3, 13\).*\(2, 1, 9\)"):
        sparsa.outer_add(y, x, s.pattern)


def test_normalising_compiles():
    s, dense, stored = example(batch=(2,), grad=True)
    torch.compiler.reset()
    result = torch.compile(lambda x: F.layer_norm(x, (10,)), fullgraph=True, backend="aot_eager")(s)
    assert_holds(result, F.layer_norm(dense, (10,)) * stored)
