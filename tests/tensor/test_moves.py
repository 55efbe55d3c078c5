"""Moving plain values between patterns and dense tensors: under `torch.func`, with batched gradients, and in plans."""

import pytest
import torch

from sparsa.kernels.moves import reference
from sparsa.tensor import entries
from tests.rows.patterns import random_pattern, values_of


def moved_around(dense, pattern):
    """Samples, transposes, changes the block size and expands."""
    values, transposed = entries.transpose(entries.sample(dense, pattern), pattern)
    coarse = transposed.reblock(8)
    return entries.scatter(entries.resample(values, transposed, coarse), coarse)


def test_function_transforms_leave_the_pattern_usable(target):
    pattern = random_pattern((9, 14), 4, target.device, partial=True)
    dense = torch.randn(2, 9, 14, device=target.device)
    expected = (dense * pattern.to_dense()).mT
    per_sample = torch.vmap(torch.func.grad(lambda x: moved_around(x, pattern).square().sum()))(dense)
    assert torch.equal(per_sample, 2 * expected.mT)
    assert torch.equal(moved_around(dense, pattern), expected)


@pytest.mark.parametrize("through_vmap", [False, True])
def test_batched_gradients(target, through_vmap):
    pattern = random_pattern((9, 14), 4, target.device, partial=True)
    dense, upstream = torch.randn(9, 14, device=target.device), torch.randn(2, 14, 9, device=target.device)
    result = moved_around(dense.requires_grad_(), pattern)
    if through_vmap:
        (grads,) = torch.vmap(lambda one: torch.autograd.grad(result, dense, one))(upstream)
    else:
        (grads,) = torch.autograd.grad(result, dense, upstream, is_grads_batched=True)
    assert torch.equal(grads, upstream.mT * pattern.to_dense())


def test_new_patterns_find_the_old_plans(target, plans_made):
    for shape in [(19, 22), (9, 14), (30, 11)]:
        plans_made.clear()
        pattern, dense = random_pattern(shape, 4, target.device), torch.randn(shape, device=target.device)
        assert torch.equal(entries.sample(dense, pattern), values_of(dense, pattern))
    assert not plans_made


def test_the_reference_reads_zeros_and_drops_what_is_outside():
    pattern, dense = random_pattern((2, 9, 14), 4, "cpu"), torch.randint(1, 99, (3, 2, 9, 14))
    moves, values, back = entries._to_dense_moves(pattern), torch.full((3, pattern.nnz, 4, 4), -1), -dense.sign()
    reference.move(dense, moves.reversed(), values)
    assert torch.equal(values, values_of(dense, pattern))
    reference.move(values, moves, back)
    assert torch.equal(back, torch.where(pattern.to_dense(), dense, -1))
