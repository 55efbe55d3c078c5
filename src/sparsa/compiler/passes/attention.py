"""Masked product, scale, bias, softmax or activation, dropout and product become one attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from sparsa.compiler import fused
from sparsa.compiler.effects import is_idle_dropout, obstacle_to_dropping
from sparsa.compiler.graph import Decision, call_of, decided, insert_call, is_dense, is_sparse, replace
from sparsa.runtime.torch_private.compiler import example_value, source_name

_CASTS = ("to", "float", "half", "bfloat16", "type_as", "contiguous")
_STAGES = {"mul": 0, "div": 0, "add": 1, "softmax": 2, "silu": 2, "relu": 2, "dropout": 3}
_WIDEST_HEAD = 256


class _Unfit(Exception):
    """Why a chain stays as it is."""


@dataclass
class _Chain:
    nodes: list[Node]
    mask: Any
    stage: int = 0
    scales: list[tuple[Any, bool]] = field(default_factory=list)
    bias: Any = None
    activation: str = "identity"
    dropout_p: Any = 0.0


def fuse_attention(graph: Graph) -> Iterator[Decision]:
    for start in [node for node in graph.nodes if call_of(node).name == "masked_matmul" and is_sparse(node)]:
        call = call_of(start)
        chain = _Chain([start], call.argument(2, "mask"))
        try:
            last = _follow(chain)
            operands = call.argument(0, "a"), call.argument(1, "b"), call_of(last).args[1]
            _check_operands(chain, last, operands[0], operands[2])
            arguments = *operands, chain.mask, chain.scales, chain.bias, chain.activation, chain.dropout_p
            if reason := obstacle_to_dropping(chain.nodes, last, arguments):
                raise _Unfit(reason)
        except _Unfit as unfit:
            yield decided("attention", chain.nodes, str(unfit))
            continue
        yield decided("attention", [*chain.nodes, last], None)
        replace(last, insert_call(last, fused.attention_chain, *arguments), chain.nodes)


def _follow(chain: _Chain) -> Node:
    """Takes in each step, and returns the product that ends them."""
    current = chain.nodes[0]
    while True:
        users = [user for user in current.users if is_sparse(user) or call_of(user).name == "matmul"]
        if not users:
            raise _Unfit("the result is never multiplied by a dense tensor")
        user, call = users[0], call_of(users[0])
        if call.name == "matmul":
            if call.args[:1] != (current,) or len(call.args) != 2 or call.kwargs not in ({}, {"reduce": "sum"}):
                raise _Unfit("the last step is not weights @ values")
            return user
        _take_step(chain, user, current)
        chain.nodes.append(current := user)


def _take_step(chain: _Chain, node: Node, scores: Node) -> None:
    call, before, after = call_of(node), example_value(scores), example_value(node)
    if call.name in _CASTS and call.args[0] is scores and after.is_floating_point() and after.device == before.device:
        return
    if is_idle_dropout(call):
        return
    if _STAGES.get(call.name, -1) < chain.stage or "out" in call.kwargs:
        raise _Unfit(f"`{call.name}` is not a step of attention at that place")
    chain.stage = _STAGES[call.name] + (_STAGES[call.name] > 0)
    if call.name in ("mul", "div", "add"):
        first = call.args[0] is scores
        if call.kwargs or len(call.args) != 2 or call.args[0] is call.args[1] or not (first or call.name != "div"):
            raise _Unfit(f"`{call.name}` is not a plain scale or bias")
        if call.in_place and not first:
            raise _Unfit(f"`{call.name}` writes to another tensor")
        other = call.args[first]
        if call.name == "add":
            chain.bias = _bias(chain, other)
        else:
            chain.scales.append((_scale(other), call.name == "div"))
    elif call.name == "dropout":
        chain.dropout_p = call.argument(1, "p", 0.5)
    elif call.name == "softmax" and call.argument(1, "dim") not in (-1, before.dim() - 1):
        raise _Unfit("the softmax is not along the keys")
    else:
        chain.activation = call.name


def _scale(node: Any) -> Any:
    value = example_value(node)
    if not isinstance(value, Tensor):
        if isinstance(value, int | float) and not 0 < abs(value) < torch.inf:
            raise _Unfit(f"the scale is {value}")
    elif not is_dense(node) or (value.dim() and not (isinstance(value.shape[-1], int) and value.shape[-1] == 1)):
        raise _Unfit("the scale differs from key to key")
    return node


def _bias(chain: _Chain, node: Any) -> Any:
    if is_sparse(node):
        call = call_of(node)
        makes_tensor = call.name in ("sample", "wrap", "from_pattern") and len(call.args) >= 2
        if not makes_tensor or any(call.args[2:]) or not _is_own_pattern(chain, call.args[call.name != "sample"]):
            raise _Unfit("the sparse addend may have another pattern, and the sum would then hold the union")
        if call.name == "sample":
            if len(node.users) == 1:
                chain.nodes.append(node)
            node = call.args[1]
    if not isinstance(example_value(node), Tensor) or not example_value(node).is_floating_point():
        raise _Unfit("the addend is not a floating-point tensor")
    return node


def _is_own_pattern(chain: _Chain, pattern: Any) -> bool:
    """Whether a flattened pattern is the scores', whatever the graph's inputs hold."""
    if isinstance(chain.mask, tuple) and tuple(chain.mask[1]) == tuple(pattern[1]):
        return True
    offsets = pattern[1][0]
    is_mask = isinstance(chain.mask, Node) and not is_sparse(chain.mask)
    return is_mask and source_name(offsets) == f"{source_name(chain.mask)}.pattern.row_offsets"


def _check_operands(chain: _Chain, last: Node, q: Node, v: Node) -> None:
    scores, result, mask = example_value(chain.nodes[0]), example_value(last), example_value(chain.mask)
    if not is_dense(v) or example_value(v).dim() < 2 or result.dim() > 4:
        raise _Unfit("the values are not dense matrices with at most two leading dimensions")
    if not result.is_floating_point() or scores.dtype != result.dtype:
        raise _Unfit(f"the scores are {scores.dtype} and the result {result.dtype}")
    if max(example_value(q).shape[-1], result.shape[-1]) > _WIDEST_HEAD:
        raise _Unfit(f"a head is wider than {_WIDEST_HEAD}")
    if isinstance(mask, Tensor) and mask.is_floating_point() and (chain.scales or chain.bias is not None):
        raise _Unfit("a float mask is added before the scale and the bias")
