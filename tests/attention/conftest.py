"""Each dtype, head size and set of features is compiled apart on a GPU, so most tests share the few setups here."""

import pytest
import torch

from sparsa.runtime.backend import backend
from tests.attention.checking import Setup
from tests.support.targets import TARGETS


def _setups(target):
    if target.backend == "hopper":
        return [Setup(target, torch.bfloat16, 64), Setup(target, torch.bfloat16, 128)]
    if target.backend == "reference" or target.interpreted:
        return [Setup(target, torch.float32, 32)]
    return [Setup(target, torch.float32, 32), Setup(target, torch.bfloat16, 64)]


@pytest.fixture
def rows_taken_for(monkeypatch):
    """The Hopper back end picks its kernels by the length of a mask's rows, which is short in most tests."""

    def pretend(length):
        keys = {"short": 1, "medium": 1499, "long": 10**6}[length]
        monkeypatch.setattr("sparsa.kernels.attention.hopper.plan._row_length", lambda problem: keys)

    return pretend


@pytest.fixture
def setup(target):
    """Each back end, forced, in the most precise dtype that its kernels have."""
    return _setups(target)[0]


@pytest.fixture(params=[setup for target in TARGETS for setup in _setups(target)], ids=str)
def every_setup(request, rows_taken_for):
    """As `setup`, and once more in half precision, where kernels use other tiles. For tests with no features."""
    if request.param.width == 128:
        rows_taken_for("long")
    with backend(request.param.target.backend):
        yield request.param
