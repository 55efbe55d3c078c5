"""Which nodes a pass may move or drop. A node is free only if a list here or its schema says so."""

import enum
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sparsa.compiler.graph import Call, call_of, dependants
from sparsa.runtime.torch_private.compiler import example_value, is_shape_assertion
from sparsa.runtime.torch_private.schemas import only_returns, overloads_of, storages_of

# Python's operators, and what PyTorch offers without an operator of the same name.
_PURE = {
    *"add sub mul div floordiv mod pow matmul neg pos abs invert and or xor not lshift rshift".split(),  # noqa: SIM905
    *"rsub rtruediv rfloordiv rmod rpow rmatmul eq ne lt le gt ge getitem getattr get len min max round".split(),  # noqa: SIM905
    *"sqrt ceil floor trunc log log2 sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum sym_sqrt".split(),  # noqa: SIM905
    *"float double half bfloat16 long int bool cpu cuda type dim numel tensor as_tensor new_tensor normalize".split(),  # noqa: SIM905
    "sparsa.runtime.torch_private.compiler._hold",
}
# Where attention takes its dropout rate. sparsa's other functions never draw, and none writes to its inputs.
_RATE_POSITIONS = {"attention_chain": 7, "dense_attention": 7, "packed_attention": 6, "scaled_dot_product_attention": 4}


class Effect(enum.Enum):
    """What a node does besides computing its result."""

    NONE = enum.auto()
    DRAWS = enum.auto()
    ANY = enum.auto()  # It may write, switch a mode or assert.


def _effect_of_call(call: Call) -> Effect:
    if call.in_place:
        return Effect.ANY
    if call.name in _RATE_POSITIONS:
        return Effect.NONE if call.argument(_RATE_POSITIONS[call.name], "dropout_p", 0) == 0 else Effect.DRAWS
    if call.is_sparsas or call.name in _PURE or is_idle_dropout(call):
        return Effect.NONE
    overloads = overloads_of(call.operator, call.kwargs)
    if not overloads or not all(map(only_returns, overloads)):
        return Effect.ANY
    return Effect.DRAWS if any(torch.Tag.nondeterministic_seeded in x.tags for x in overloads) else Effect.NONE


def effect_of(node: Node) -> Effect:
    return Effect.NONE if node.op in ("placeholder", "get_attr", "output") else _effect_of_call(call_of(node))


def is_idle_dropout(call: Call) -> bool:
    training = call.argument(2, "training", call.kwargs.get("train"))
    return call.name == "dropout" and (training is False or call.argument(1, "p") == 0)


def obstacle_to_merging(members: Collection[Node]) -> str | None:
    """Why these nodes cannot all run where the first or the last of them does."""
    node, last, has_drawn = min(members), max(members), False
    while node is not last:
        effect = effect_of(node)
        if node in members:
            has_drawn |= effect is Effect.DRAWS or (call_of(node).name == "dropout" and effect is Effect.ANY)
        elif effect is Effect.ANY and not is_shape_assertion(node):
            return f"`{node.name}` lies between them, and may write to a tensor, change a mode or assert"
        elif effect is Effect.DRAWS and has_drawn:
            return f"`{node.name}` lies between them, and random draws keep their order"
        node = node.next
    return None


def is_size_read(node: Node) -> bool:
    """Whether a node only computes numbers, or opens a sparse tensor so that Dynamo can read its inner sizes."""
    return _opens(node) or (
        node.op != "output" and effect_of(node) is Effect.NONE and not storages_of(example_value(node))
    )


def _opens(node: Node) -> bool:
    call = call_of(node)
    return call.name == "getattr" and call.args[1].startswith("_") and isinstance(example_value(node), Tensor)


def first_needed(nodes: Collection[Node], last: Node) -> Node | None:
    """The first that is neither a read of sizes nor one of Dynamo's checks of the sizes inside a sparse tensor."""
    inner = set(dependants([node for node in nodes if _opens(node)], last))
    return next((x for x in nodes if not (is_size_read(x) or (x in inner and is_shape_assertion(x)))), None)


def obstacle_to_dropping(chain: Collection[Node], last: Node, needed: Any) -> str | None:
    """Why the results of `chain` are still wanted once `last` is computed from `needed` instead."""
    wanted: set[Node] = set()
    torch.fx.map_arg(needed, wanted.add)
    dropped = list(dependants(chain, last))
    user = first_needed([x for x in dropped if x not in chain], last) or next((x for x in dropped if x in wanted), None)
    return f"an intermediate result has another user, `{user.name}`" if user else obstacle_to_merging({*chain, last})


def aliases_of(node: Node) -> list[Node]:
    """The node, and those that share its memory by way of views."""
    found, memory = [node], storages_of(example_value(node))
    for alias in found:
        for other in (*alias.all_input_nodes, *alias.users):
            if other not in found and memory & storages_of(example_value(other)):
                found.append(other)
    return found


def may_be_written(node: Node, after: Node) -> bool:
    users = (user for alias in aliases_of(node) for user in alias.users)
    return any(user > after and effect_of(user) is Effect.ANY for user in users)
