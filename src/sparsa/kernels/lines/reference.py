"""The operators over lines in plain PyTorch: inside each block, then across the blocks of a line."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.pattern import Pattern

KINDS = ("sum", "amax", "logsumexp")


def neutral_of(kind: str, dtype: torch.dtype) -> float:
    """What an empty line reduces to."""
    if kind == "sum" or dtype == torch.bool:
        return 0
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


class BlockLines:
    """Moves between values ``(batch, nnz, b, b)`` and numbers ``(batch, block lines, b)``."""

    def __init__(self, pattern: Pattern, columns: bool) -> None:
        lead, block_rows, block_columns = pattern._coordinates()
        self.count = math.prod(pattern.shape[:-2]) * pattern._grid[columns]
        self.line = lead * pattern._grid[columns] + (block_columns if columns else block_rows)
        self.along = -2 if columns else -1
        self.present = pattern._present()

    def fill_absent(self, values: Tensor, fill: float) -> Tensor:
        return values if self.present is None else values.masked_fill(~self.present, fill)

    def widen(self, values: Tensor, fill: float) -> Tensor:
        """The values in the dtype of arithmetic, with `fill` at absent positions."""
        return self.fill_absent(values.to(wide_dtype(values.dtype)), fill)

    def sum(self, values: Tensor) -> Tensor:
        parts = values.sum(self.along, dtype=values.dtype)
        # index_add_ adds one term at a time, which loses accuracy on long lines. Apple's GPUs have no float64.
        exact = parts.double() if parts.dtype == torch.float32 and not parts.is_mps else parts
        return self._filled(exact, 0).index_add_(1, self.line, exact).to(values.dtype)

    def amax(self, values: Tensor) -> Tensor:
        if values.dtype == torch.bool:  # CUDA cannot scatter bools.
            return self.amax(values.to(torch.uint8)).bool()
        parts = values.amax(self.along)
        index = self.line[:, None].expand_as(parts)
        return self._filled(parts, neutral_of("amax", parts.dtype)).scatter_reduce_(1, index, parts, "amax")

    def shift(self, values: Tensor) -> Tensor:
        """What to subtract from each line before exponentiating."""
        maxima = self.amax(values)
        return maxima.masked_fill_(maxima.isinf(), 0)

    def spread(self, numbers: Tensor) -> Tensor:
        """The numbers, shaped to broadcast against the values."""
        return numbers[:, self.line].unsqueeze(self.along)

    def _filled(self, parts: Tensor, fill: float) -> Tensor:
        return parts.new_full((len(parts), self.count, parts.shape[-1]), fill)


def reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, out: Tensor) -> None:
    """Write one number for each line."""
    lines = BlockLines(pattern, columns)
    values = lines.widen(values, neutral_of(kind, values.dtype))
    if kind == "logsumexp":
        shift = lines.shift(values)
        numbers = shift + lines.sum((values - lines.spread(shift)).exp_()).log_()
    else:
        numbers = lines.sum(values) if kind == "sum" else lines.amax(values)
    out.copy_(numbers.view(*out.shape[:2], -1)[..., : out.shape[2]])


def spread(numbers: Tensor, pattern: Pattern, columns: bool, out: Tensor) -> None:
    """Write each line's number to its present entries."""
    lines, size = BlockLines(pattern, columns), pattern.block_size
    padded = F.pad(numbers, (0, -numbers.shape[-1] % size)).view(len(numbers), -1, size)
    out.copy_(lines.fill_absent(lines.spread(padded).expand_as(out), 0))


def softmax(values: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the softmax of each line, or its logarithm."""
    lines = BlockLines(pattern, columns)
    values = lines.widen(values, -math.inf)
    shifted = values - lines.spread(lines.shift(values))
    weights = shifted.exp() if log else shifted.exp_()
    totals = lines.sum(weights)
    totals.masked_fill_(totals == 0, 1)  # a line that holds only minus infinity
    result = shifted.sub_(lines.spread(totals.log())) if log else weights.div_(lines.spread(totals))
    out.copy_(lines.fill_absent(result, 0))


def softmax_backward(grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    """Write the gradient of the values from which `result` came."""
    lines = BlockLines(pattern, columns)
    grad, result = lines.widen(grad, 0), lines.widen(result, 0)
    if log:
        gradient = grad - result.exp().mul_(lines.spread(lines.sum(grad)))
    else:
        gradient = (grad - lines.spread(lines.sum(grad * result))).mul_(result)
    out.copy_(lines.fill_absent(gradient, 0))
