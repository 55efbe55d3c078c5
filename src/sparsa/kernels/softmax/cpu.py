"""Softmax, log-softmax and their gradients in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.reduce.cpu import call_over_lines
from sparsa.pattern import Pattern

_SOURCE = Path(__file__).with_name("cpu.cpp")


def forward(values: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the softmax of each line, or its logarithm."""
    call_over_lines(_SOURCE, "softmax_forward", pattern, columns, values, log, out)


def backward(grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the gradient of the values from which `result` came."""
    call_over_lines(_SOURCE, "softmax_backward", pattern, columns, grad, result, log, out)
