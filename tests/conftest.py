import getpass
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
# Tuned choices of the user's own would change which kernels run.
os.environ.setdefault("SPARSA_CACHE_DIR", str(Path(tempfile.gettempdir(), f"sparsa-tests-{getpass.getuser()}")))
# Inductor's own C++ is not under test, and takes several times as long to build with vectors.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
if not HAS_GPU:
    # Read when a kernel is defined, so it must precede every import of one.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)

from sparsa.runtime import plan  # noqa: E402
from sparsa.runtime.backend import backend  # noqa: E402
from sparsa.runtime.torch_private import shortcuts  # noqa: E402
from sparsa.runtime.tuning import tuner  # noqa: E402
from tests.support.interpreter import skip_needless_work, type_comparisons_as_booleans  # noqa: E402
from tests.support.targets import TARGETS  # noqa: E402

if not HAS_GPU:
    type_comparisons_as_booleans()
    skip_needless_work()

# `with torch.device(...)` notes the factory functions at its first use, which must come before any is replaced below.
with torch.device("cpu"):
    torch.empty(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return tensor
        if (tensor.is_floating_point() or tensor.is_complex()) and not tensor.requires_grad:
            tensor.fill_(torch.nan)
        return tensor

    return poisoned


@pytest.fixture(autouse=True)
def poisoned_allocations(request, monkeypatch):
    """Fresh float memory holds NaN, so an element that a kernel leaves unwritten fails the comparison.

    Tracing knows these functions by identity, so tests named for compile, export or opcheck keep the real ones.
    """
    torch.manual_seed(0)
    plan.forget_plans()  # They would bypass what a test replaces.
    allocator_for = shortcuts.allocator_for
    monkeypatch.setattr(shortcuts, "allocator_for", lambda device: _poisoning(allocator_for(device)))
    if any(word in request.node.nodeid for word in ("compil", "export", "opcheck", "test_docs")):
        return
    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, _poisoning(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, _poisoning(getattr(torch.Tensor, name)))


@pytest.fixture
def plans_made(monkeypatch):
    """The plans that the test has made so far."""
    made, make = [], plan.make_plan
    monkeypatch.setattr(plan, "make_plan", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each back end that can run here, forced for the length of the test."""
    with backend(request.param.backend):
        yield request.param


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    """A cache directory and a tuner that know nothing. Calling the value stands for a new process."""
    for library in Path(os.environ["SPARSA_CACHE_DIR"]).glob("v1/c*"):
        shutil.copytree(library, tmp_path / "store" / "v1" / library.name)  # to spare the builds
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path / "store"))
    tuner.state.cache_clear()
    yield tuner.state.cache_clear
    tuner.state.cache_clear()


@pytest.fixture
def data_dir():
    """The folder of public matrices and lengths, which is not part of the project."""
    folder = Path(os.environ.get("SPARSA_DATA_DIR", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set SPARSA_DATA_DIR to a folder of public data")
    return folder
