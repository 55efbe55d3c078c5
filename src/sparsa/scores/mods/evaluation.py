"""Score functions and their gradients in plain PyTorch. `grid` holds `b`, `h`, `i` and `j`, which broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.scores.expression import Node
from sparsa.scores.mods.derivative import derivative_of
from sparsa.scores.mods.program import INDICES, ScoreFunction, needed_for
from sparsa.scores.operations import OPERATIONS


def _places(table: Tensor, node: Node, values: dict[int, Tensor]) -> tuple[Tensor, ...]:
    return tuple(values[arg].long().clamp(-size, size - 1) for arg, size in zip(node.args, table.shape, strict=True))


def _values(nodes: Sequence[Node], wanted: list[int], function: ScoreFunction, given: dict[str, Tensor]) -> Any:
    values, order, device = dict[int, Tensor](), needed_for(nodes, wanted), given["score"].device
    last_use = {arg: n for n in order for arg in nodes[n].args} | dict.fromkeys(wanted, -1)
    for n in order:
        op, dtype, args, slot = node = nodes[n]
        operands = [values[arg] for arg in args]
        if op in OPERATIONS:
            values[n] = OPERATIONS[op].torch(*operands)
        elif op in ("cast", "detach") or op in given:
            values[n] = (operands[0] if operands else given[op]).to(dtype)
        elif op == "lookup":
            values[n] = function.tables[slot[0]][_places(function.tables[slot[0]], node, values)]
        elif op == "quotient":
            sign, factor = operands[0] >> 31, operands[1].long() + 2**32
            values[n] = ((operands[0] ^ sign) * factor.view(1) >> 31 + operands[2]).int().view(sign.shape) ^ sign
        elif op == "number" and dtype is torch.float64 and type(function.numbers[slot]) is int:
            values[n] = torch.full((), function.numbers[slot], dtype=torch.int64, device=device).view(dtype)
        else:
            values[n] = torch.full((), function.numbers[slot] if op == "number" else slot, dtype=dtype, device=device)
        for arg in args:
            if last_use[arg] == n:
                values.pop(arg, None)
    return values


def modified(function: ScoreFunction, grid: Sequence[Tensor], scores: Tensor, addend: Any) -> Tensor:
    nodes, given = function.program.nodes, dict(zip(INDICES, grid, strict=False), score=scores, addend=addend)
    return _values(nodes, [len(nodes) - 1], function, given)[len(nodes) - 1].expand_as(scores).contiguous()


def propagated(
    function: ScoreFunction, grid: Sequence[Tensor], scores: Tensor, addend: Any, seed: Tensor, grads: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """The gradients of what the function was given. It adds to those of the tables."""
    nodes, of_score, of_addend, of_lookups = derivative_of(
        function.program, tuple(grad is not None for grad in grads), True
    )
    wanted = [of_score, of_addend, *(x for lookup, share in of_lookups for x in (share, *nodes[lookup].args))]
    given = dict(zip(INDICES, grid, strict=False), score=scores, addend=addend, seed=seed)
    values = _values(nodes, wanted, function, given)
    for lookup, share in of_lookups:
        grad = grads[nodes[lookup].slot[0]]
        places = _places(grad, nodes[lookup], values)
        sums = values[share].to(grad.dtype).sum_to_size(torch.broadcast_shapes(*(x.shape for x in places)))
        grad.index_put_(places, sums, accumulate=True) if places else grad.add_(sums)
    return values[of_score].expand_as(scores), values[of_addend].expand_as(scores)
