import math

import pytest
import torch

import sparsa
from sparsa import BlockSparseTensor, Pattern
from tests.rows.patterns import random_pattern, with_gradients
from tests.support.accuracy import assert_accurate


def assert_equals_dense(sparse_function, dense_function, inputs, device, dtype=torch.float32):
    upstream = torch.randn(dense_function(*inputs).shape)
    actual = with_gradients(sparse_function, inputs, upstream, dtype, device)
    exact, plain = (with_gradients(dense_function, inputs, upstream, kind, "cpu") for kind in (torch.float64, dtype))
    for results in zip(actual, exact, plain, strict=True):
        assert_accurate(*results)


def test_ones_with_inner_size_48(target):
    pattern = Pattern.from_layout(torch.ones(2, 2), 16)
    a = torch.ones(32, 48, device=target.device)
    assert torch.equal(sparsa.masked_matmul(a, a.mT, pattern).to_dense().cpu(), torch.full((32, 32), 48.0))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("left", "right", "lead"),
    [
        ((), (), ()),
        ((2, 3), (3,), ()),
        ((2, 1), (), (3,)),
        ((2, 3), (2, 3), (2, 1)),
        ((), (), (1, 2)),
        ((2, 1, 2), (2,), (1, 2)),
    ],
    ids=str,
)
def test_broadcasting(device, size, left, right, lead):
    pattern = random_pattern((*lead, 10, 13), size, "cpu", partial=True)
    assert_equals_dense(
        lambda a, b: sparsa.masked_matmul(a, b, pattern).to_dense(),
        lambda a, b: a @ b * pattern.to_dense(),
        [torch.randn(*left, 10, 5), torch.randn(*right, 5, 13)],
        device,
    )


@pytest.mark.parametrize("size", [1, 4])
def test_a_sparse_bool_mask_keeps_its_true_entries(device, size):
    pattern, truth = random_pattern((10, 13), size, device), torch.rand(2, 10, 13, device=device) < 0.4
    a, b = torch.randn(10, 5, device=device), torch.randn(5, 13, device=device)
    result, kept = sparsa.masked_matmul(a, b, pattern.sample(truth)), truth & pattern.to_dense()
    assert torch.equal(result.pattern.to_dense(), kept)
    assert_accurate(result.to_dense(), a.double() @ b.double() * kept)


@pytest.mark.parametrize("size", [1, 4])
def test_a_sparse_float_mask_is_added(device, size):
    pattern = random_pattern((2, 1, 13, 10), size, "cpu", partial=True)
    assert_equals_dense(
        lambda a, b, bias: sparsa.masked_matmul(a, b, pattern.sample(bias).mT).to_dense(),
        lambda a, b, bias: (a @ b + bias.mT) * pattern.to_dense().mT,
        [torch.randn(3, 10, 5), torch.randn(5, 13), torch.randn(2, 1, 13, 10)],
        device,
    )


def test_dense_masks(device):
    a, b, bias = (torch.randn(shape, device=device) for shape in ((2, 4, 3), (3, 5), (4, 1)))
    assert torch.equal(sparsa.masked_matmul(a, b, None), a @ b)
    assert torch.equal(sparsa.masked_matmul(a, b, bias), a @ b + bias)
    assert torch.equal(sparsa.masked_matmul(a, b, bias > 0), (a @ b).masked_fill(bias <= 0, -math.inf))


@pytest.mark.parametrize("size", [1, 2, 16, 128])
@pytest.mark.parametrize("cap", [torch.tanh, torch.positive])
def test_a_learned_scale_never_unmasks_a_key(device, size, cap):
    mask, causal = sparsa.masks.causal(21, block_size=size), torch.ones(21, 21, dtype=torch.bool).tril()

    def step_by_step(q, k, t):
        scores = sparsa.masked_matmul(q, k.mT, mask) * t
        weights = torch.softmax(cap(scores), -1).to_dense()
        assert not weights.triu(1).any()
        return weights

    def dense(q, k, t):
        return cap(q @ k.mT * t).masked_fill(~causal, -math.inf).softmax(-1)

    assert_equals_dense(step_by_step, dense, [torch.randn(2, 21, 8), torch.randn(2, 21, 8), torch.rand(21, 1)], device)


def test_the_gradient_of_values_ignores_absent_entries(device):
    pattern = random_pattern((10, 13), 4, "cpu", partial=True)
    assert_equals_dense(
        lambda a, b: sparsa.masked_matmul(a, b, pattern).values().sum(),
        lambda a, b: (a @ b * pattern.to_dense()).sum(),
        [torch.randn(10, 5), torch.randn(5, 13)],
        device,
    )


def test_autocast(device):
    a = torch.randn(8, 16, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        result = sparsa.masked_matmul(a, a.mT, random_pattern((8, 8), 1, device))
    assert result.dtype == torch.bfloat16 and torch.autograd.grad(result.sum(), a)[0].dtype == torch.float32


def test_bad_input():
    a, b, pattern = torch.ones(2, 8, 3), torch.ones(2, 3, 8), Pattern.from_layout(torch.ones(2, 2), 4)
    for error, message, arguments in [
        (ValueError, r"\(2, 8, 3\) and \(2, 8, 3\)", (a, a, pattern)),
        (ValueError, r"\(3,\) and \(2, 3, 8\)", (a[0, 0], b, pattern)),
        (ValueError, r"\(8, 8\).*\(2, 4, 8\)", (a[:, :4], b, pattern)),
        (ValueError, r"\(3, 8, 8\).*\(2, 8, 8\)", (a, b, torch.ones(3, 8, 8))),
        (TypeError, "float64", (a, b.double(), pattern)),
        (TypeError, "int64", (a, b, torch.ones(8, 8, dtype=torch.int64))),
        (TypeError, "str", (a, b, "causal")),
        (TypeError, "dense", (BlockSparseTensor.from_dense(a, 4), b, pattern)),
        (TypeError, "dense", (a, b, torch.eye(8).to_sparse())),
        (TypeError, "dense", (sparsa.masks.causal(8), a, None)),
    ]:
        with pytest.raises(error, match=message):
            sparsa.masked_matmul(*arguments)
