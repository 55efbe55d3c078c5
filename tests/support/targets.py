"""The back ends that can run on this machine."""

import importlib.util
from typing import NamedTuple

import torch

from sparsa.runtime.backend import is_hopper


class Target(NamedTuple):
    backend: str
    device: torch.device
    dtypes: tuple

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device.type == "cpu"

    def __str__(self):
        return f"{self.backend}-{self.device.type}"


def _targets():
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    kernel_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    yield Target("reference", gpu if torch.cuda.is_available() else cpu, (*kernel_dtypes, torch.float64))
    yield Target("cpu", cpu, kernel_dtypes)
    if torch.cuda.is_available():
        yield Target("triton", gpu, kernel_dtypes)
        if is_hopper(gpu):
            yield Target("hopper", gpu, (torch.bfloat16, torch.float16))
    elif importlib.util.find_spec("triton"):
        # The interpreter's bfloat16 arithmetic is wrong.
        yield Target("triton", cpu, (torch.float32, torch.float16))


TARGETS = list(_targets())
