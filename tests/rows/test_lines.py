"""Softmax and reductions along rows and columns, at the level of their ops."""

import math

import pytest
import torch

from sparsa.kernels.lines.op import reduce_lines, softmax_lines
from sparsa.pattern import Pattern
from tests.rows.patterns import random_pattern, values_of, with_gradients
from tests.support.accuracy import assert_accurate

# Operation, along columns, block size, shape, whether blocks are partial, dtype.
CASES = [
    ("softmax", False, 1, (2, 19, 70), False, torch.float32),
    ("softmax", True, 4, (22, 13), True, torch.float16),
    ("softmax", False, 16, (2, 40, 70), True, torch.bfloat16),
    ("softmax", False, 128, (20, 1500), False, torch.float32),
    ("softmax", True, 32, (300, 70), True, torch.float32),
    ("log_softmax", True, 1, (33, 21), False, torch.bfloat16),
    ("log_softmax", False, 8, (2, 21, 40), True, torch.float32),
    ("sum", True, 16, (2, 40, 35), True, torch.float16),
    ("sum", False, 1, (2, 19, 70), False, torch.float32),
    ("amax", False, 2, (2, 9, 15), True, torch.float32),
    ("amax", True, 64, (130, 140), False, torch.bfloat16),
    ("logsumexp", False, 16, (2, 40, 70), True, torch.bfloat16),
    ("logsumexp", True, 1, (33, 21), False, torch.float32),
]


def on_values(operation, values, pattern, columns, backend):
    if operation.endswith("softmax"):
        return softmax_lines(values, pattern, operation == "log_softmax", columns, backend)
    return reduce_lines(values, pattern, operation, columns, backend).to(values.dtype)


def on_dense(operation, dense, pattern, columns):
    present, dim = pattern.to_dense().cpu(), -2 if columns else -1
    if operation == "sum":
        return dense.masked_fill(~present, 0).sum(dim)
    occupied = present.any(dim, keepdim=True)
    result = getattr(torch, operation)(dense.masked_fill(~present, -math.inf).masked_fill(~occupied, 0), dim)
    if operation.endswith("softmax"):
        return values_of(result, pattern)
    return result.masked_fill(~occupied.squeeze(dim), -math.inf)


def assert_equals_dense(target, operation, columns, pattern, dense):
    shape = on_dense(operation, dense, pattern, columns).shape
    upstream = torch.randn(shape).to(dense.dtype)
    inputs = [values_of(dense, pattern)]
    actual = with_gradients(
        lambda x: on_values(operation, x, pattern, columns, target.backend),
        inputs,
        upstream,
        dense.dtype,
        target.device,
    )
    exact, plain = (
        with_gradients(lambda x: on_dense(operation, x, pattern, columns), [dense], upstream, dtype, "cpu")
        for dtype in (torch.float64, dense.dtype)
    )
    assert_accurate(actual[0], exact[0], plain[0])
    assert_accurate(actual[1], values_of(exact[1], pattern), values_of(plain[1], pattern), "gradient")
    assert not actual[1].cpu()[..., ~values_of(pattern.to_dense().cpu(), pattern)].any()


@pytest.mark.parametrize(("operation", "columns", "size", "shape", "partial", "dtype"), CASES, ids=str)
def test_equals_dense(target, operation, columns, size, shape, partial, dtype):
    pattern = random_pattern(shape, size, target.device, density=0.6, partial=partial)
    batch = (2,) if size < 16 else ()
    dense = torch.randn(*batch, *shape).to(dtype if dtype in target.dtypes else torch.float16)
    assert_equals_dense(target, operation, columns, pattern, dense * 3)


@pytest.mark.parametrize(("operation", "size"), [("softmax", 1), ("logsumexp", 1), ("amax", 4)])
def test_a_few_very_long_rows(target, operation, size):
    present = torch.rand(40, 5000) < 0.001 / size**2
    present[3, :4500], present[20, 100:400] = True, True
    pattern = Pattern._from_dense(present.to(target.device), size)
    assert_equals_dense(target, operation, False, pattern, torch.randn(40, 5000) * 3)


def test_non_finite_values(target):
    dense = torch.randn(19, 70)
    dense[0], dense[1, 5], dense[2, :40], dense[3, 69] = -math.inf, math.nan, -math.inf, math.inf
    pattern = Pattern._from_dense(torch.ones(19, 70, dtype=torch.bool, device=target.device), 1)
    values = values_of(dense, pattern).to(target.device)
    for kind in ("sum", "amax", "logsumexp"):
        actual = reduce_lines(values, pattern, kind, False, target.backend)
        assert_accurate(actual, getattr(torch, kind)(dense.double(), -1), name=kind)
    weights = softmax_lines(values, pattern, False, False, target.backend).view(19, 70)
    assert not weights[0].any() and weights[1].isnan().all() and weights[3, 69].isnan()
    assert_accurate(weights[2], dense[2].double().softmax(0))


def test_ties_share_the_gradient_of_amax(target):
    pattern = random_pattern((2, 9, 15), 2, target.device, partial=True)
    assert_equals_dense(target, "amax", False, pattern, torch.randint(-1, 1, (2, 9, 15)).float())


@pytest.mark.parametrize("shape", [(8, 12), (0, 12), (8, 0)])
def test_patterns_with_no_entries(target, shape):
    pattern = Pattern._from_dense(torch.zeros(shape, dtype=torch.bool, device=target.device), 4)
    values = torch.zeros(2, 0, 4, 4, device=target.device, requires_grad=True)
    assert softmax_lines(values, pattern, False, False, target.backend).shape == values.shape
    for kind, neutral in (("sum", 0.0), ("amax", -math.inf), ("logsumexp", -math.inf)):
        numbers = reduce_lines(values, pattern, kind, False, target.backend)
        assert torch.equal(numbers.cpu(), torch.full((2, shape[0]), neutral))
        assert torch.autograd.grad(numbers.sum(), values)[0].shape == values.shape


@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "sum", "amax", "logsumexp"])
def test_function_transforms(target, operation):
    columns = operation in ("log_softmax", "amax")
    pattern = random_pattern((5, 7), 2, target.device, partial=True)  # Its tables are first built under a transform.
    dense = torch.randn(3, 5, 7)
    weights = torch.randn(on_dense(operation, dense[0], pattern, columns).shape)
    present, blocks = pattern.to_dense().cpu(), values_of(torch.arange(35).view(5, 7), pattern)
    stored = values_of(present, pattern)

    def ours(x):
        values = torch.where(stored, x.flatten()[blocks], 0).to(target.device)
        return on_values(operation, values, pattern, columns, target.backend).cpu()

    def transformed(function, x):
        def loss(one):
            return (function(one).clamp(min=-50).square() * weights).sum()

        return {
            "grad": torch.func.grad(loss)(x[0]),
            "vmap": torch.vmap(function, in_dims=2)(x.movedim(0, 2)),
            "jacrev": torch.func.jacrev(function)(x[0]),
            "per-sample": torch.vmap(torch.func.grad(loss))(x),
            "second": torch.func.grad(lambda one: torch.func.grad(loss)(one).square().sum())(x[0]),
        }

    actual = transformed(ours, dense)
    exact, plain = (transformed(lambda x: on_dense(operation, x, pattern, columns), x) for x in (dense.double(), dense))
    for name, result in actual.items():
        assert_accurate(result, exact[name], plain[name], name)


def test_new_patterns_and_batches_find_the_old_plans(target, plans_made):
    def run(height, width, batch):
        pattern = random_pattern((height, width), 16, target.device, partial=True)
        for operation in ("softmax", "sum"):
            assert_equals_dense(target, operation, False, pattern, torch.randn(batch, height, width))

    run(35, 37, 2)
    plans_made.clear()
    for sizes in [(40, 70, 3), (50, 33, 2), (64, 48, 1)]:
        run(*sizes)
    assert not plans_made
