import pytest
import torch

import sparsa

_SOLVERS = [("reference", "cpu"), ("cpu", "cpu")]
if torch.cuda.is_available():
    _SOLVERS = [("reference", "cuda"), ("cpu", "cpu"), ("cuda", "cuda")]


def _forced(request):
    name, device = request.param
    with sparsa.backend(name):
        yield torch.device(device)


@pytest.fixture(params=_SOLVERS, ids="-".join)
def solver(request):
    """The device of each back end of eig that can run here, which is forced for the length of the test."""
    yield from _forced(request)


@pytest.fixture(params=_SOLVERS[1:], ids="-".join)
def kernel(request):
    """As `solver`, without the reference."""
    yield from _forced(request)
