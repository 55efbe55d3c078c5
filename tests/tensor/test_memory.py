"""Writes through aliases, and code that looks for a tensor's own memory."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import sparsa
from sparsa import BlockSparseTensor, Pattern, SparseCSRTensor
from tests.tensor.examples import assert_holds, example

both_kinds = pytest.mark.parametrize("block_size", [1, 4])


def _layer(block_size):
    s, dense, stored = example(block_size=block_size, dtype=torch.float32)
    layer = sparsa.nn.SparseLinear(10, 7, s.pattern, bias=False)
    with torch.no_grad():
        layer.weight.copy_(s)
    return layer, dense, stored


@both_kinds
def test_assigning_to_a_weights_data_changes_the_layer(block_size):
    layer, dense, stored = _layer(block_size)
    layer.weight.data = layer.weight.data * 2
    layer.weight.data *= 3
    torch.testing.assert_close(layer(torch.eye(10)), 6 * dense.T)
    weight = layer.weight
    weight.data = layer.pattern.mT.sample(dense.double().T).mT
    weight.data.mul_(5)
    assert_holds(layer.weight, 5 * dense.double(), stored)


@both_kinds
def test_a_write_that_a_layer_cannot_take_is_refused(block_size):
    layer, dense, stored = _layer(block_size)
    other = example(block_size=block_size, dtype=torch.float32).sparse
    for write in (lambda w: setattr(w, "data", other), lambda w: w.data.copy_(other), lambda w: w.data.add_(other)):
        with pytest.raises(ValueError, match="set_pattern"):
            write(layer.weight)
    with pytest.raises(TypeError, match="sample"):
        layer.weight.data = dense
    with pytest.raises(RuntimeError, match="no_grad"):
        layer.weight.mul_(2)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="set_"):
        layer.weight.set_(other)
    with torch.no_grad(), pytest.raises(RuntimeError, match="swap"):
        torch.utils.swap_tensors(layer.weight, other)
    assert_holds(layer.weight, dense, stored)


@both_kinds
def test_any_other_tensor_takes_new_data(block_size):
    first, second, third = (example(block_size=block_size) for _ in range(3))
    values = nn.Parameter(first.sparse.values().clone())
    s = BlockSparseTensor(values, first.sparse.pattern)
    s.data = second.sparse
    assert_holds(s, second.dense, second.stored)
    assert torch.equal(values, first.sparse.values())
    torch.utils.swap_tensors(first.sparse, third.sparse)
    assert_holds(first.sparse, third.dense, third.stored)


def _on_diagonal(values, block_size):
    if block_size == 1:
        return SparseCSRTensor([0, 1, 2], [0, 1], values[:, 0, 0], (2, 2))
    return BlockSparseTensor(values, Pattern.from_layout(torch.eye(2), block_size))


@both_kinds
@pytest.mark.parametrize("use", [lambda s: s.sum(), lambda s: s.mT.sum(), lambda s: s.clone(), lambda s: s.double()])
def test_a_recorded_write_through_a_plain_alias_is_refused(block_size, use):
    w = torch.ones(2, block_size, block_size, requires_grad=True)
    for values, write in (
        (w * 1, lambda v, s: v.mul_(3)),
        (w * 1, lambda v, s: v[0].zero_()),
        (torch.ones_like(w), lambda v, s: v.mul_(w)),
        (torch.ones_like(w), lambda v, s: s.values().mul_(w.sum())),
    ):
        write(values, s := _on_diagonal(values, block_size))
        with pytest.raises(RuntimeError, match="changed in place"):
            use(s)
        assert not use(s.detach()).requires_grad


@both_kinds
def test_a_tensor_follows_the_steps_of_its_parameter(block_size):
    w = nn.Parameter(torch.ones(2, block_size, block_size))
    s = _on_diagonal(w, block_size)
    with torch.no_grad():
        w.mul_(3)
    s.square().sum().backward()
    assert w.grad.eq(6).all()


@both_kinds
@pytest.mark.parametrize("learns", [False, True])
def test_a_recorded_write_to_a_sparse_tensor_leaves_its_source_alone(block_size, learns):
    values = torch.ones(2, block_size, block_size, requires_grad=learns) * 1
    s, scale = _on_diagonal(values, block_size), torch.tensor(3.0, requires_grad=True)
    s.mul_(scale)
    assert values.eq(1).all()
    values.mul_(scale)
    assert s.values().eq(3).all() and torch.autograd.grad(s.sum(), scale)[0] == values.numel()


@pytest.mark.parametrize("build", [lambda: example().sparse, lambda: sparsa.masks.causal(8)], ids=["tensor", "mask"])
def test_nothing_reads_the_wrappers_memory(build):
    x = build()
    for read in (np.from_dlpack, torch.from_dlpack, np.asarray, torch.Tensor.data_ptr, lambda x: x.apply_(abs)):
        with pytest.raises(NotImplementedError, match="to_dense"):
            read(x)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(x)
    with pytest.raises(AttributeError, match="to_dense"):
        _ = x.__cuda_array_interface__


def test_a_module_shares_its_sparse_buffers():
    (s, dense, stored), module = example(), nn.Module()
    module.register_buffer("graph", s)
    module.register_buffer("mask", sparsa.masks.causal(8))
    assert not s.is_shared()
    module.share_memory()
    assert module.graph.is_shared() and module.graph.values().is_shared()
    assert_holds(module.graph, dense, stored)


@pytest.mark.gpu
def test_pinning():
    s, dense, stored = example()
    pinned = next(iter(DataLoader([s], pin_memory=True)))
    assert pinned.is_pinned() and not s.is_pinned()
    assert_holds(pinned.cuda(non_blocking=True)[0], dense.cuda(), stored.cuda())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_collates():
    rows = [[example(block_size=size) for size in (1, 4)] for _ in range(3)]
    (batch,) = DataLoader([[x.sparse for x in row] for row in rows], batch_size=3, num_workers=1)
    for stacked, column in zip(batch, zip(*rows, strict=True), strict=True):
        assert_holds(stacked, torch.stack([x.dense for x in column]), torch.stack([x.stored for x in column]))


def test_distributed_code_is_told_what_to_use(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = nn.Module()
    module.weight = nn.Parameter(example().sparse)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(NotImplementedError, match="SparseLinear"):
            nn.parallel.DistributedDataParallel(module)
        with pytest.raises(NotImplementedError, match="to_dense"):
            dist.all_reduce(module.weight.detach())
    finally:
        dist.destroy_process_group()
