"""Softmax, log-softmax and their gradients in plain PyTorch."""

import math

from torch import Tensor

from sparsa.kernels.reduce.reference import BlockLines
from sparsa.pattern import Pattern


def forward(values: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the softmax of each line, or its logarithm."""
    lines = BlockLines(pattern, columns)
    values = lines.widen(values, -math.inf)
    shifted = values - lines.spread(lines.shift(values))
    weights = shifted.exp() if log else shifted.exp_()
    totals = lines.sum(weights)
    totals.masked_fill_(totals == 0, 1)  # a line that holds only minus infinity
    result = shifted.sub_(lines.spread(totals.log())) if log else weights.div_(lines.spread(totals))
    out.copy_(lines.fill_absent(result, 0))


def backward(grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the gradient of the values from which `result` came."""
    lines = BlockLines(pattern, columns)
    grad, result = lines.widen(grad, 0), lines.widen(result, 0)
    if log:
        gradient = grad - result.exp().mul_(lines.spread(lines.sum(grad)))
    else:
        gradient = (grad - lines.spread(lines.sum(grad * result))).mul_(result)
    out.copy_(lines.fill_absent(gradient, 0))
