"""Softmax and reductions, through PyTorch's functions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from sparsa import BlockSparseTensor, Pattern, SparseCSRTensor
from tests.rows.patterns import random_pattern
from tests.rows.test_masked_matmul import assert_equals_dense
from tests.support.accuracy import assert_accurate

DIMENSIONS = [dims for count in range(1, 5) for dims in itertools.combinations(range(4), count)]


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "logsumexp"])
@pytest.mark.parametrize(("size", "transposed"), [(1, False), (4, True)])
def test_every_set_of_dimensions(device, name, size, transposed):
    pattern = random_pattern((3, 10, 13), size, "cpu", partial=True)
    present = pattern.to_dense().expand(2, -1, -1, -1)
    x = torch.randint(-3, 1, present.shape).float()  # many ties, some with the 0 of absent entries

    for at, dims in enumerate(DIMENSIONS):

        def sparse(x, dims=dims, keepdim=at % 2 == 1):
            return getattr(torch, name)(pattern.sample(x).mT if transposed else pattern.sample(x), dims, keepdim)

        def dense(x, dims=dims, keepdim=at % 2 == 1):
            x = torch.where(present, x, 0 if name in ("sum", "mean") else -math.inf)
            return getattr(torch, name)(x.mT if transposed else x, dims, keepdim)

        assert_equals_dense(sparse, dense, [x], device)


@pytest.mark.parametrize("dim", [0, -2, 3])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_a_transpose(device, name, dim):
    pattern = random_pattern((3, 10, 13), 4, "cpu", partial=True)
    present = pattern.to_dense().mT

    def dense(x):
        return torch.where(present, getattr(torch, name)(torch.where(present, x.mT, -1e4), dim), 0)

    inputs = [torch.randn(2, 3, 10, 13)]
    assert_equals_dense(lambda x: getattr(F, name)(pattern.sample(x).mT, dim).to_dense(), dense, inputs, device)


def test_spellings():
    x = torch.rand(4, 6) + 1
    s = SparseCSRTensor.from_dense(x)
    for call in (
        lambda t: t.sum(),
        lambda t: torch.sum(t, dim=[1], dtype=torch.float64),
        lambda t: t.mean(axis=0, keepdims=True),
        lambda t: t.amax(),
        lambda t: torch.special.logsumexp(t, 0),
        lambda t: t.softmax(dim=1, dtype=torch.float64).to_dense(),
        lambda t: torch.nn.LogSoftmax(0)(t).to_dense(),
        lambda t: torch.special.softmax(t, -1).to_dense(),
    ):
        torch.testing.assert_close(call(s), call(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.complex64])
def test_other_dtypes(device, dtype):
    x = torch.randint(1, 100, (2, 7, 9), device=device).to(dtype)
    s = BlockSparseTensor.from_dense(x, 4)
    names = ["sum", "mean"] if dtype.is_complex else ["sum", "amax", "logsumexp"]
    for name, dim in itertools.product(names, (0, 1, 2, (0, 2))):
        torch.testing.assert_close(getattr(s, name)(dim), getattr(x, name)(dim))


def test_a_mean_in_float16_does_not_overflow(target):
    s = SparseCSRTensor.from_dense(torch.full((2, 60), 6e4, dtype=torch.float16, device=target.device))
    assert s.mean(-1).tolist() == [6e4, 6e4] and s.mean().item() == 6e4


def test_a_stride_0_gradient_changes_nothing(target):
    pattern = random_pattern((2, 40, 70), 16, target.device, partial=True)
    leaf = pattern.sample(torch.randn(pattern.shape, device=target.device)).requires_grad_()
    before, weights = leaf.values().detach().clone(), torch.softmax(leaf, -1).values()
    upstream = weights.new_ones(())
    weights.backward(upstream.expand_as(weights))
    assert upstream.item() == 1 and torch.equal(leaf.values(), before)
    assert leaf.grad.pattern == pattern and leaf.grad.values().abs().max() < 1e-6


def test_rows_of_3_5_and_7_blocks_far_apart_in_value(target):
    pattern = Pattern.from_layout(torch.arange(7) < torch.tensor([[3], [5], [7]]), 16)
    x = torch.randn(48, 112) - 1000 * (torch.arange(48)[:, None] % 2)
    exact = x.double().masked_fill(~pattern.to_dense(), -math.inf).softmax(-1)
    assert_accurate(torch.softmax(pattern.sample(x.to(target.device)), -1).to_dense(), exact)


def test_dtypes_under_autocast_follow_dense(device):
    x = torch.rand(4, 6, device=device).bfloat16() + 1
    s = SparseCSRTensor.from_dense(x)
    with torch.autocast(device.type, torch.bfloat16):
        for name in ("softmax", "log_softmax", "sum", "mean", "amax", "logsumexp"):
            assert getattr(s, name)(-1).dtype == getattr(x, name)(-1).dtype, name


def test_bad_input():
    s = SparseCSRTensor.from_dense(torch.ones(2, 3, 4))
    for error, message, call in [
        (ValueError, "between -3 and 2, got 3", lambda: s.sum(3)),
        (ValueError, "twice", lambda: s.amax((2, -1))),
        (TypeError, "None", lambda: F.softmax(s)),
        (TypeError, "int32", lambda: s.to(torch.int32).softmax(-1)),
        (TypeError, "int32", lambda: s.to(torch.int32).mean()),
        (TypeError, "complex64", lambda: s.to(torch.complex64).amax()),
        (NotImplementedError, "own pattern", lambda: s.softmax(0)),
        (NotImplementedError, "sum", lambda: torch.sum(s, 0, out=torch.empty(3, 4))),
    ]:
        with pytest.raises(error, match=message):
            call()
