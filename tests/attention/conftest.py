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
def setup(target):
    """Each back end, forced, in the most precise dtype that its kernels have."""
    return _setups(target)[0]


@pytest.fixture(params=[setup for target in TARGETS for setup in _setups(target)], ids=str)
def every_setup(request):
    """As `setup`, and once more in half precision, where kernels use other tiles. For tests with no features."""
    with backend(request.param.target.backend):
        yield request.param
