"""A score function as kernel arguments."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.attention.triton.emitter import Table, emitted
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import larger, smaller
from sparsa.scores.mods.program import ScoreFunction

_MOST_COPIES_BITS, _SCRATCH_BITS = 8, 20


class Function(NamedTuple):
    terms: Any  # Triton functions
    value: Any
    gradient: Any
    inputs: Any


def _described(table: Tensor, is_learned: bool) -> Table:
    reach = sum(size * stride for size, stride in zip(table.shape, table.stride(), strict=True))
    is_packed = table.ndim > 0 and bool(table.stride(-1) == 1)
    is_paired = is_packed and bool(functools.reduce(operator.or_, table.stride()[:-1], 0) % 2 == 0)
    return Table(is_packed, is_paired, bool((reach | table.numel()) >= 2**31), is_learned)


def arguments_of(function: ScoreFunction) -> Function:
    """Triton takes no empty tuple, and no None within one, so 0 stands for those."""
    program, numbers, tables, sums = function
    sums = sums or (None,) * len(tables)
    inputs = (
        tuple((x, *x.shape, *x.stride()) for x in tables) or 0,
        numbers or 0,
        tuple(0 if x is None else (x, x.shape[-1], *x.stride()[:-1]) for x in sums) or 0,
    )
    return Function(*emitted(program, tuple(map(_described, tables, (x is not None for x in sums)))), inputs)


@contextlib.contextmanager
def summing(problem: Problem, grads: Gradients) -> Iterator[Problem]:
    """The problem for the backward kernels, whose score function then adds to its tables' gradients."""
    if (function := problem.scoring.function) is None or grads.captured is None:
        yield problem
        return
    nodes = function.program.nodes
    crowded = {x.slot[0] for x in function.program.lookups if not any(nodes[arg].op in ("i", "j") for arg in x.args)}
    sums = [None if x is None else x[..., None] for x in grads.captured]
    copied = [(slot, grad) for slot, grad in enumerate(grads.captured) if grad is not None and slot in crowded]
    for slot, grad in copied:
        bits = larger(_SCRATCH_BITS - larger(grad.numel() - 1, 0).bit_length(), 0) if grad.ndim else _SCRATCH_BITS
        sums[slot] = grad.new_zeros((*grad.shape, 1 << smaller(bits, _MOST_COPIES_BITS)))
    yield problem._replace(scoring=problem.scoring._replace(function=function._replace(sums=tuple(sums))))
    for slot, grad in copied:
        step(_add_copies, sums[slot], grad)


def _add_copies(copies: Tensor, grad: Tensor) -> None:
    grad.add_(torch.sum(copies, -1))
