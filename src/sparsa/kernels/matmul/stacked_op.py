"""The ``sparsa::stacked_matmul`` op: several sparse linear layers on one input, as one product. It has no gradient."""

import torch
from torch import Tensor

from sparsa.kernels.matmul.op import sparse_matmul
from sparsa.kernels.pattern_ops import OUTSIDE_GRAPHS
from sparsa.pattern import Pattern
from sparsa.pattern.relocation import concatenate

# With fewer tokens, copying the weights side by side costs more than the launches that it saves.
_FEWEST_TOKENS = 128


def stacked_matmul(
    values: list[Tensor], patterns: list[Pattern], x: Tensor, bias: Tensor | None, backend: str | None
) -> Tensor:
    """``x @ cat(weights).T + bias``. The block size divides every weight's height but the last."""
    indices = [tensor for pattern in patterns for tensor in pattern._tensors]
    return torch.ops.sparsa.stacked_matmul(
        values, indices, [pattern.shape[0] for pattern in patterns], x, bias, backend
    )


torch.library.define(
    "sparsa::stacked_matmul",
    "(Tensor[] values, Tensor[] patterns, SymInt[] heights, Tensor x, Tensor? bias, str? backend) -> Tensor",
    tags=OUTSIDE_GRAPHS,
)


@torch.library.register_fake("sparsa::stacked_matmul")
def _allocate(values: list[Tensor], indices: list[Tensor], heights: list[int], x: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], sum(heights)))


@torch.library.impl("sparsa::stacked_matmul", "default")
def _run(
    values: list[Tensor], indices: list[Tensor], heights: list[int], x: Tensor, bias: Tensor | None, backend: str | None
) -> Tensor:
    size, out, top = values[0].shape[-1], _allocate(values, indices, heights, x), 0
    patterns = [
        Pattern._from_tensors(indices[4 * n : 4 * n + 4], (height, x.shape[1]), size)
        for n, height in enumerate(heights)
    ]
    parts = list(zip(values, patterns, strict=True))
    if len(x) >= _FEWEST_TOKENS:
        joint = patterns[0]._cached_with(tuple(patterns[1:]), "stacked", lambda: concatenate(patterns, -2).pattern)
        parts = [(torch.cat(values), joint)]
    for blocks, pattern in parts:
        rows = slice(top, top := top + pattern.shape[0])
        own_bias = None if bias is None else bias[rows]
        sparse_matmul(blocks.detach(), pattern, x.T, backend=backend, column_major=True, bias=own_bias, out=out.T[rows])
    return out
