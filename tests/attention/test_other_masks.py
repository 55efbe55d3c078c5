"""Sparse and dense tensors as masks."""

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.checking import attend, check


def _pattern(lead, q_len, kv_len, block_size, device, density=0.4):
    layout = torch.rand(*lead, -(-q_len // block_size), -(-kv_len // block_size)) < density
    layout[..., -1, -1] = True
    return sparsa.Pattern.from_layout(layout.to(device), block_size, (q_len, kv_len))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(("block_size", "lead", "batch"), [(1, (2,), ()), (16, (), ()), (16, (2,), (2,))])
def test_sparse_tensors(setup, dtype, block_size, lead, batch):
    q_len, kv_len = setup.size((100, 150), interpreted=(20, 40))
    values = setup.randn(*batch, *lead, q_len, kv_len)
    mask = _pattern(lead, q_len, kv_len, block_size, setup.device).sample(values > 0 if dtype == torch.bool else values)
    check(*setup.inputs(q_len, kv_len, batch=2), mask, return_lse=True)


def test_a_stored_zero_takes_part():
    mask = sparsa.SparseCSRTensor(torch.tensor([0, 2]), torch.tensor([0, 2]), torch.zeros(2), (1, 3))
    v = torch.tensor([1.0, 100.0, 3.0]).view(1, 1, 3, 1)
    assert attend(torch.zeros(1, 1, 1, 1), v, v, mask).item() == 2


def test_a_sparse_mask_that_is_written_between_calls():
    q, k, v = torch.randn(3, 1, 1, 32, 8)
    mask = _pattern((), 32, 32, 16, "cpu").sample(torch.rand(32, 32) < 0.5)
    check(q, k, v, mask)
    mask.copy_(mask.pattern.sample(torch.rand(32, 32) < 0.5))
    check(q, k, v, mask)
    mask.values().logical_not_()
    check(q, k, v, mask)


@pytest.mark.parametrize("sparse_bias", [False, True])
def test_a_sparse_float_mask_with_a_bias(setup, sparse_bias):
    mask, bias = (_pattern((), 40, 50, 16, setup.device).sample(setup.randn(40, 50)) for _ in range(2))
    check(*setup.inputs(40, 50), mask, bias=bias if sparse_bias else setup.randn(2, 1, 50))


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (2, 70, 1), (2, 2, 70, 90)], ids=str)
def test_dense_bool_tensors(setup, shape):
    check(*setup.inputs(70, 90, batch=2), torch.rand(shape, device=setup.device) < 0.6)


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_dense_float_tensors(setup, activation):
    mask = setup.randn(40, 50).masked_fill(torch.rand(40, 50, device=setup.device) < 0.5, -torch.inf)
    mask[3] = -torch.inf
    check(*setup.inputs(40, 50), mask, activation=activation)


@pytest.mark.gpu
def test_a_mask_on_another_device(setup):
    elsewhere = "cpu" if setup.device.type == "cuda" else "cuda"
    allowed = torch.rand(70, 90, device=elsewhere) < 0.3
    for mask in (masks.from_dense(allowed), allowed, _pattern((), 70, 90, 16, elsewhere).sample(allowed)):
        check(*setup.inputs(70, 90), mask)
