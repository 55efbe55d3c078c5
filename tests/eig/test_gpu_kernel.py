"""Each shape of team, on a GPU where there is one and in an emulator everywhere."""

import dataclasses
import platform
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import sparsa
from sparsa.kernels.eig import cuda
from sparsa.kernels.eig.problem import Problem
from sparsa.runtime.build import cpp, nvrtc
from sparsa.runtime.plan import Planned
from tests.eig.matrices import DTYPES, assert_solves, hard_matrices

TEAMS = [
    (torch.float32, 5, cuda.Config(1, 32)),
    (torch.float64, 9, cuda.Config(8, 4)),
    (torch.complex64, 6, cuda.Config(32, 1)),
    (torch.float32, 6, cuda.Config(128, 1, scratch_blocks=3)),
]


def solve(matrices, config, with_vectors=True):
    values = matrices.new_empty(matrices.shape[:2], dtype=matrices.dtype.to_complex())
    vectors = values.new_empty(matrices.shape) if with_vectors else None
    problem = Problem(matrices, values, vectors, torch.full_like(values[:, 0], -1, dtype=torch.int32))
    Planned(lambda specs: cuda.solve(specs, config))(problem)
    return problem


def hard_batch(n, dtype):
    named = hard_matrices(n, dtype)
    return list(named), torch.stack([*named.values(), torch.full((n, n), torch.nan)]).to(dtype)


def assert_batch_solved(problem, names):
    assert problem.info.tolist() == [0] * len(names) + [1]
    assert_solves(*(tensor[:-1] for tensor in problem[:3]), names)


@pytest.fixture
def emulator(monkeypatch):
    """Sends launches to emulator.cpp, whose fibres take turns backwards if `emulator.backwards` is set."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs ucontext")
    settings = SimpleNamespace(backwards=False)
    # Less optimised code builds sooner.
    tools = dataclasses.replace(cpp.toolchain(), flags=(*cpp.toolchain().flags, "-O1"))

    def load_kernel(source, name, device, defines):
        library = cpp._load(tools, Path(__file__).with_name("emulator.cpp"), defines)

        def launch(*args):
            assert library.call("launch", settings.backwards, *args) == 0

        return SimpleNamespace(launch=launch)

    monkeypatch.setattr(nvrtc, "load_kernel", load_kernel)
    return settings


@pytest.mark.parametrize(("dtype", "n", "config"), TEAMS, ids=str)
def test_emulated_teams_solve_in_either_order(emulator, dtype, n, config):
    names, matrices = hard_batch(n, dtype)
    forwards = solve(matrices, config)
    assert_batch_solved(forwards, names)
    emulator.backwards = True
    assert torch.equal(solve(matrices, config).vectors[:-1], forwards.vectors[:-1])
    assert torch.equal(solve(matrices[:4], config, with_vectors=False).values, forwards.values[:4])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "n", "config"), TEAMS, ids=str)
def test_teams_solve(dtype, n, config):
    for size in (n, 2 * n + 1):
        names, matrices = hard_batch(size, dtype)
        assert_batch_solved(solve(matrices.cuda(), config), names)


@pytest.mark.parametrize("shared_bytes", [48 << 10, 99 << 10, 227 << 10])
def test_the_rule_fits_the_device(shared_bytes):
    for dtype in DTYPES:
        for n in range(1, 129):
            matrices = torch.empty(1, n, n, dtype=dtype, device="meta")
            workspace = Problem(matrices, matrices, matrices, matrices).workspace_elements * dtype.itemsize
            config = cuda.choose_config(n, workspace, nvrtc.Limits(100, shared_bytes))
            assert config.scratch_blocks or config.teams_per_block * workspace <= shared_bytes
            assert config.teams_per_block == 1 or (config.team <= 32 and config.team * config.teams_per_block <= 128)


@pytest.mark.gpu
def test_a_captured_gradient_handles_a_jordan_block():
    matrices = torch.randn(8, 4, 4, device="cuda")

    def gradient():
        leaf = matrices.detach().requires_grad_()
        return torch.autograd.grad(sparsa.linalg.eig_ex(leaf).eigenvalues.abs().amax(-1).sum(), leaf)[0]

    gradient()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = gradient()
    corner = torch.tensor([0.0, 0, 0, 1]).diag()
    matrices[:] = torch.tensor([1.0, 1, 0]).diag(1) + 5 * corner
    graph.replay()
    torch.testing.assert_close(actual.cpu(), corner.expand(8, 4, 4))


@pytest.mark.gpu
def test_eig_ex_runs_on_the_current_stream_and_never_waits():
    matrices = torch.randn(64, 8, 8, device="cuda")
    sparsa.linalg.eig_ex(matrices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values, vectors, _ = sparsa.linalg.eig_ex(matrices)
    matrices.normal_()
    graph.replay()
    assert_solves(matrices, values, vectors)
