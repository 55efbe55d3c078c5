"""Each test starts its processes once, and runs many cases in them."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sparsa
from sparsa import distributed, masks
from sparsa.distributed._group import _wire_device
from tests.attention.oracle import dense_attention
from tests.distributed.ranks import run_on_ranks
from tests.support.accuracy import assert_accurate
from tests.tensor.examples import example


def _check_attention(rank, world_size, mask, device, dtype=torch.float32, **options):
    made, length = distributed.plan(mask, world_size), mask.shape[-1]
    inputs = [torch.randn(2, heads, length, 64).to(device, dtype) for heads in (4, 2, 2, 4)]
    shards = [made.shard(x, rank).requires_grad_() for x in inputs]
    out = distributed.attention(*shards[:3], made, **options)
    actual, expected = (out, *torch.autograd.grad(out, shards[:3], shards[3])), []
    for precision in (torch.float64, dtype):
        *leaves, grad = (x.to(precision).detach().requires_grad_() for x in inputs)
        whole = dense_attention(*leaves, mask.to_dense().to(device), **options)[0]
        expected.append((whole, *torch.autograd.grad(whole, leaves, grad)))
    for found, exact, plain in zip(actual, *expected, strict=True):
        # Held against the whole tensor, whose largest element and error set the scale.
        joined = exact.detach().to(dtype).index_copy(2, made.positions(rank).to(device), found)
        assert_accurate(joined, exact, plain)
    return made


def _check_features(rank, world_size, device):
    """Every rank holds the learned tensors, and their gradients add up to the whole."""
    mask, length = masks.causal(200), 200
    made = distributed.plan(mask, world_size)
    q, k, v, grad = (torch.randn(2, heads, length, 32, device=device) for heads in (4, 2, 2, 4))
    learned = [torch.rand(shape, device=device) * 0.2 for shape in (4, 4, (4, length), 2 * length)]

    def results(attend, tensors, grad):
        q, k, v, slopes, sinks, gate, table = leaves = [x.detach().requires_grad_() for x in tensors]
        out = attend(q, k, v, slopes, sinks, lambda s, b, h, i, j: s * (1 + table[i - j]) - gate[h, j] * (i % 3))
        return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))

    def ring(q, k, v, slopes, sinks, fn):
        return distributed.attention(q, k, v, made, softcap=4.0, alibi_slopes=slopes, sinks=sinks, score_mod=fn)

    def dense(q, k, v, slopes, sinks, fn):
        slopes, sinks = (x[:, None, None].expand(2, 4, length, 1) for x in (slopes, sinks))
        allowed = mask.to_dense().to(device)
        return dense_attention(q, k, v, allowed, softcap=4.0, alibi_slopes=slopes, sinks=sinks, score_mod=fn)[0]

    actual = results(ring, [*(made.shard(x, rank) for x in (q, k, v)), *learned], made.shard(grad, rank))
    exact = results(dense, [x.double() for x in (q, k, v, *learned)], grad)
    for number, (found, expected) in enumerate(zip(actual, exact, strict=True)):
        if number < 4:
            found = expected.detach().float().index_copy(2, made.positions(rank).to(device), found)
        else:
            dist.all_reduce(found := found.to(_wire_device(None, found.device)))
        assert (found.cpu() - expected.cpu()).abs().max() <= 1e-5 * expected.abs().max(), number


def _check_dropout(rank, world_size, device):
    """With the identity for values, the output shows which weights were kept."""
    made = distributed.plan(masks.causal(64), world_size)
    q, k, grad = (torch.randn(1, 2, 64, 64, device=device) for _ in range(3))
    v, allowed = torch.eye(64, device=device).repeat(1, 2, 1, 1), masks.causal(64).to_dense().to(device)
    shards = [made.shard(x, rank).requires_grad_() for x in (q, k, v)]
    out = distributed.attention(*shards, made, dropout_p=0.25)
    survivors = torch.zeros_like(q).index_copy(2, made.positions(rank).to(device), (out != 0).float())
    dist.all_reduce(survivors := survivors.to(_wire_device(None, q.device)))
    assert 0.7 < survivors.sum() / allowed.sum() / 2 < 0.8
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    whole = dense_attention(*leaves, allowed, dropout_p=0.25, survivors=survivors.to(device))[0]
    exact = whole, *torch.autograd.grad(whole, leaves, grad.double())
    for found, expected in zip((out, *torch.autograd.grad(out, shards, made.shard(grad, rank))), exact, strict=True):
        torch.testing.assert_close(found, made.shard(expected, rank).float())


def _check_matmul(rank, world_size, block_size, reduce, device):
    a, dense, stored = example(size=(45, 45), block_size=block_size, device=device, density=0.1, grad=True)
    x, weights = (torch.randn(45, 7, dtype=a.dtype).to(device).requires_grad_() for _ in range(2))
    own = slice(*[0, *[13, 13, 30][: world_size - 1], 45][rank : rank + 2])
    local, rows = a[own].detach().requires_grad_(), x[own].detach().requires_grad_()
    expected = sparsa.matmul(a, x, reduce=reduce)
    grad_a, grad_x = torch.autograd.grad(expected, (a, x), weights)
    for _ in range(2):  # The second call has its routes ready.
        out = distributed.matmul(local, rows, reduce=reduce)
        grads = torch.autograd.grad(out, (local, rows), weights[own])
        torch.testing.assert_close(
            (out, grads[0].to_dense(), grads[1]), (expected[own], grad_a.to_dense()[own], grad_x[own])
        )
    if block_size == 1:
        assert sum(local.pattern._tables.peek("distributed routes").received) == stored[own].any(0).sum()
    changed = (
        local * (local > 2) if rank else local.with_pattern(sparsa.SparseCSRTensor.from_dense(dense[own] > 2).pattern)
    )
    torch.testing.assert_close(
        distributed.matmul(local if rank else changed, rows), ((dense if rank else dense * (dense > 2)) @ x)[own]
    )


def _check_wide_sums(rank, world_size, device):
    """Every rank reads the first one's row. Added one at a time in bfloat16, 256 + 1 + 1 + 1 would stay 256."""
    x = torch.ones(int(rank == 0), 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    a = sparsa.SparseCSRTensor.from_dense(x.new_full((1, 1), 1 if rank else 256))
    distributed.matmul(a, x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 255 + world_size))


def _check_disagreement(rank, device):
    x, world_size = torch.ones(1, 1, 64, 8, device=device), dist.get_world_size()
    made = distributed.plan(masks.sliding_window(64 * world_size, 64 * world_size, 64 * world_size), world_size)
    other = distributed.plan(~masks.sliding_window(64 * world_size, 0), world_size)
    graph = sparsa.SparseCSRTensor.from_dense(torch.ones(2, 64 * world_size, device=device))
    for message, call in [
        ("disagree.*plan", lambda: distributed.attention(x, x, x, other if rank else made)),
        ("gradients", lambda: distributed.attention(x.clone().requires_grad_(rank == 1), x, x, made)),
        (
            "63 queries" if rank == 1 else r"ranks \[1\]",
            lambda: distributed.attention(x[:, :, rank == 1 :], x, x, made),
        ),
        ("features", lambda: distributed.matmul(graph, x[0, 0, :, rank:])),
        ("rows of x", lambda: distributed.matmul(graph, x[0, 0, rank:])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def operations(rank, world_size, device):
    torch.manual_seed(0)
    for mask in (
        masks.causal(333),
        masks.sliding_window(301, 40),
        masks.documents([100, 0, 3, 170, 41], causal=True),
        masks.random_blocks(270, 0.1, block_size=8, heads=4),
    ):
        _check_attention(rank, world_size, mask, device)
    _check_attention(rank, world_size, masks.causal(400), device, torch.bfloat16, scale=0.2, softcap=4.0)
    _check_features(rank, world_size, device)
    _check_dropout(rank, world_size, device)
    if world_size > 1:
        assert 0 in _check_attention(rank, world_size, masks.causal(11), device).lengths
        assert 0 in _check_attention(rank, world_size, masks.documents([16, 60], kv_lengths=[76, 0]), device).work
        _check_disagreement(rank, device)
    for block_size, reduce in itertools.product((1, 4), ("sum", "mean", "amax")):
        _check_matmul(rank, world_size, block_size, reduce, device)
    _check_wide_sums(rank, world_size, device)


@pytest.mark.parametrize(("world_size", "backend"), [(2, "cpu:gloo"), (4, "gloo")])
def test_operations_equal_one_process(world_size, backend, device):
    run_on_ranks(operations, world_size, device, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "inputs"), [("nccl", "cuda"), (None, "cpu"), (None, "cuda"), ("cpu:gloo,cuda:nccl", "cuda")]
)
def test_operations_through_nccl(backend, inputs):
    run_on_ranks(operations, 1, torch.device(inputs), backend=backend)


@pytest.mark.parametrize(
    ("name", "of_cpu", "of_gpu"),
    [
        ("gloo", "cpu", "cpu"),
        ("cpu:gloo", "cpu", "cpu"),  # also a group with no name on a machine with no GPU
        ("cuda:nccl", "cuda", "cuda:1"),  # also one on a machine with a GPU
        ("nccl", "cuda", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:1"),
        ("cuda:gloo,cpu:gloo", "cpu", "cpu"),
    ],
)
def test_tensors_are_sent_from_a_device_that_the_group_serves(name, of_cpu, of_gpu, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: str(dist.BackendConfig(name)))
    assert [str(_wire_device(None, torch.device(x))) for x in ("cpu", "cuda:1")] == [of_cpu, of_gpu]


def _model(seed, sparsity=0.5):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.Linear(40, 9))
    if sparsity:
        sparsa.prune(model, sparsity, 8, "0")
        sparsa.prune(model, sparsity, 1, "2")
    return model


def _train(model, x):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def _sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def layers(rank, world_size, folder):
    model, x = _model(0), torch.randn(world_size, 6, 24)
    expected = _train(copy.deepcopy(model), x)(x)
    for wrap in (DistributedDataParallel, _sharded):
        trained = _train(wrap(copy.deepcopy(model)), x[rank])
        torch.testing.assert_close(trained(x), expected)
    dcp.save(trained.state_dict(), checkpoint_id=folder)
    with pytest.raises(RuntimeError, match="another pattern"):
        _sharded(_model(rank))
    mixed = DistributedDataParallel(_model(rank))
    if rank:
        with pytest.raises(RuntimeError, match="another pattern"):
            mixed(x)
    else:
        mixed(x)


def test_layers_train_on_two_ranks_and_load_on_one(tmp_path):
    run_on_ranks(layers, 2, tmp_path / "checkpoint")
    model, x = _model(0), torch.randn(2, 6, 24)
    expected, other, dense = _train(model, x)(x), _model(7), _model(7, sparsity=0)
    dcp.load(state := other.state_dict(), checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    other.load_state_dict(state)
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "whole.pt")
    sparsa.load_state_dict(dense, torch.load(tmp_path / "whole.pt"))
    torch.testing.assert_close((other(x), dense(x)), (expected, expected))
