"""Sparse tensors under autograd, optimisers, modules, copying, saving and the compiler."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa import BlockSparseTensor, SparseCSRTensor
from tests.tensor.examples import assert_holds, example
from tests.tensor.test_pointwise import assert_same_gradients

both_kinds = pytest.mark.parametrize("block_size", [1, 4])


def _worked_example(device):
    a = SparseCSRTensor.from_dense(torch.tensor([[1.0, 0, 2], [0, 3, 0]], device=device))
    return a, torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device)


def test_one_adam_step(device):
    a, b = _worked_example(device)
    (a := nn.Parameter(a)).register_hook((seen := []).append)
    (a @ b).sum().backward()
    assert a.grad.values().tolist() == seen[0].values().tolist() == [3, 11, 7]
    torch.optim.Adam([a], 0.1).step()
    torch.testing.assert_close(a.values().cpu(), torch.tensor([0.9, 1.9, 2.9]))


@both_kinds
@pytest.mark.parametrize(
    "build",
    [
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, weight_decay=0.1, nesterov=True),
        lambda p: torch.optim.AdamW(p, 0.1, amsgrad=True),
        lambda p: torch.optim.AdamW(p, 0.1, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.1, fused=True),
    ],
    ids=["sgd", "adamw", "foreach", "fused"],
)
def test_training_follows_the_masked_dense_parameter(build, block_size, device):
    s, dense, stored = example(block_size=block_size, device=device, dtype=torch.float32)
    x, parameters = torch.randn(5, 10, device=device), [nn.Parameter(s), nn.Parameter(dense)]
    for parameter, factor in zip(parameters, (1, stored), strict=True):
        optimizer = build([parameter])
        for step in range(3):
            optimizer.zero_grad(set_to_none=step == 1)
            for _ in range(2):
                F.linear(x, parameter * factor).square().sum().backward()
            nn.utils.clip_grad_norm_([parameter], 50.0)
            nn.utils.clip_grad_value_([parameter], 9.0)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_holds(parameters[0].detach(), parameters[1].detach(), stored)


def _functions():
    """Each operation, and whether it promises a second derivative."""
    yield lambda s, x, y: s @ y, True
    yield lambda s, x, y: x.mT @ s, True
    yield lambda s, x, y: sparsa.masked_matmul(x, y.mT, s).values(), True
    for name in ("softmax", "log_softmax"):
        yield lambda s, x, y, name=name: getattr(s, name)(0).values(), False
    for name in ("sum", "mean", "amax", "logsumexp"):
        yield lambda s, x, y, name=name: getattr(s, name)(1).clamp(min=-9), False
    for reduce in ("mean", "amax"):
        yield lambda s, x, y, reduce=reduce: sparsa.matmul(s, y, reduce=reduce), False


@both_kinds
def test_gradcheck(block_size, device):
    s = example(block_size=block_size, device=device).sparse
    leaves = [x.to(s.dtype).to(device).requires_grad_() for x in (s.values(), torch.randn(7, 3), torch.randn(10, 3))]
    for function, twice in _functions():

        def call(values, x, y, function=function):
            return function(BlockSparseTensor(values, s.pattern), x, y)

        assert torch.autograd.gradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)
        assert not twice or torch.autograd.gradgradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


@both_kinds
def test_opcheck(block_size, device):
    """On the very arguments that the public functions hand to each operator."""
    s, calls = example(block_size=block_size, device=device, dtype=torch.float32, grad=True).sparse, {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "sparsa":
                calls.setdefault(func, args)
            return func(*args, **(kwargs or {}))

    x, y = (torch.randn(size, 3, device=device, requires_grad=True) for size in (7, 10))
    with Recorder():
        for function, _ in _functions():
            function(s, x, y).sum().backward()
    assert len(calls) >= 7
    for operator, arguments in calls.items():
        # Only gradients that are 0 at absent entries are promised, and opcheck's are not.
        learns = block_size == 1 and "backward" not in operator.name()
        fresh = [
            a.detach().requires_grad_(learns and a.is_floating_point()) if torch.is_tensor(a) else a for a in arguments
        ]
        torch.library.opcheck(operator, fresh)


def test_the_gradient_of_a_huge_product_stays_sparse():
    size = 110_000
    s = sparsa.from_edge_index(torch.randint(size, (2, 860_000)), shape=(size, size)).requires_grad_()
    x = torch.ones(size, 200, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        (s @ x).sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * x.nbytes
    assert s.grad.values().eq(200).all()


def test_autocast_keeps_the_gradients_dtype(device):
    a, b = _worked_example(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = a.requires_grad_() @ b
    out.sum().backward()
    assert (out.dtype, a.grad.dtype, type(a.grad)) == (torch.bfloat16, torch.float32, SparseCSRTensor)


@both_kinds
def test_moving_copying_and_inference_mode(block_size, device):
    s, dense, stored = example((2,), block_size=block_size, grad=True)
    moved = s.to(device=device, dtype=torch.float32, non_blocking=True)
    assert_holds(moved, dense.to(device, torch.float32), stored.to(device))
    assert_same_gradients(moved.cpu().double(), dense.float().double(), [s], [dense])
    twin = copy.deepcopy(s)
    assert torch.equal(twin, s) and twin.requires_grad and not torch.equal(twin.detach().mul_(2), s)
    with torch.inference_mode():
        torch.testing.assert_close((s.mT * 2).clone().sum(-1), dense.sum(-2) * 2)
    assert f"nnz={s.pattern.nnz}" in repr(s) and "requires_grad=True" in repr(s)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    s, dense, stored = example(grad=True)
    checkpoint(lambda s: s.sin().sum(-1), s, use_reentrant=reentrant).sum().backward()
    assert_holds(s.grad, dense.detach().cos() * stored)


@both_kinds
def test_a_buffer_takes_another_pattern(block_size, device):
    first, second = (example(block_size=block_size, density=density) for density in (0.1, 0.7))
    module, sibling = nn.Module(), first.sparse * 2
    module.register_buffer("graph", first.sparse)
    module.weight = nn.Parameter(first.sparse.clone())
    module.to(device, torch.float32).load_state_dict({"graph": second.sparse, "weight": second.sparse})
    for loaded in module.state_dict().values():
        assert_holds(loaded.cpu(), second.dense.float(), second.stored)
    assert_holds(sibling, first.dense * 2, first.stored)


@both_kinds
def test_saving(block_size, device):
    (s, dense, stored), file = example((2,), (3,), block_size=block_size, device=device), io.BytesIO()
    torch.save({"weight": nn.Parameter(s.mT), "pattern": s.pattern}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    assert isinstance(loaded["weight"], nn.Parameter) and loaded["pattern"] == s.pattern
    assert_holds(loaded["weight"].detach(), dense.mT.cpu(), stored.mT.cpu())
    assert_holds(pickle.loads(data := pickle.dumps(s, protocol=2)), dense, stored)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL" and "sparsa" in name}
    assert names == {"sparsa SparseTensor", "sparsa Pattern"}


def test_format_1_still_loads():
    saved = torch.load(Path(__file__).parents[1] / "fixtures" / "tensors_v1.pt", weights_only=True)
    for name, kind in (("blocks", BlockSparseTensor), ("csr", SparseCSRTensor)):
        assert type(saved[name]) is kind
        assert_holds(saved[name], saved["dense"], saved["dense"] != 0, exact=True)


def test_saved_indices_are_checked():
    s, file = SparseCSRTensor.from_dense(torch.eye(3)), io.BytesIO()
    s.pattern.column_indices.data[1] = 9
    torch.save(s, file)
    with pytest.raises(ValueError, match="9"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_kinds
def test_compiled_code_serves_any_pattern(block_size, device):
    def step(s, other, x):
        weights = (sparsa.masked_matmul(x[:7], x.mT, s) * 0.5 + other).softmax(-1)
        return (weights.relu() @ x).sum(0) + (s.mT @ x[:7]).sum(0) + s.mean(-1).sum()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if block_size == 1 else "aot_eager")
    for turn, density in enumerate((0.4, 0.7, 0.3)):
        s = example(block_size=block_size, device=device, density=density, dtype=torch.float32, grad=True).sparse
        other = example(block_size=block_size, device=device, dtype=torch.float32).sparse if turn else s.detach() * 2
        x = torch.randn(10, 4, device=device, requires_grad=True)
        results = [(out := run(s, other, x), *torch.autograd.grad(out.sum(), (s, x))) for run in (compiled, step)]
        torch.testing.assert_close(*([y.to_dense() for y in result] for result in results), atol=1e-4, rtol=1e-4)


def test_compiled_code_comes_back_from_inductors_cache():
    def step(s, other):
        return (s * 2 + other).values().sin().sum()  # The backward pass is given `nnz + 1`, and not `nnz`.

    for _ in range(2):
        torch.compiler.reset()  # as in a new process
        compiled = torch.compile(step, fullgraph=True)
        for density in (0.3, 0.6):
            s, other = (example(block_size=1, density=density, grad=grad).sparse for grad in (True, False))
            grads = (torch.autograd.grad(run(s, other), s)[0].to_dense() for run in (compiled, step))
            torch.testing.assert_close(*grads)
