"""The passes. Each walks the graph once and removes more nodes than it adds, so the list always ends."""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from sparsa.compiler.graph import Decision, call_of, decided
from sparsa.compiler.passes.aliasing import isolate_attention
from sparsa.compiler.passes.attention import fuse_attention
from sparsa.compiler.passes.concatenation import write_in_place
from sparsa.compiler.passes.linears import fuse_epilogues, merge_parallel_linears, pair_linears
from sparsa.runtime.torch_private.schemas import overloads_of

PASSES: tuple[Callable[[Graph], Iterator[Decision]], ...] = (
    fuse_attention,
    merge_parallel_linears,
    fuse_epilogues,
    write_in_place,
    pair_linears,
)


def _changes_shape(node: Node) -> bool:
    """Whether a node changes a tensor's shape or strides in place. The graph then records only the last of them."""
    call = call_of(node)
    is_view = any(torch.Tag.inplace_view in overload.tags for overload in overloads_of(call.operator, call.kwargs))
    return is_view and call.name != "detach"


def run_passes(module: GraphModule) -> list[Decision]:
    """Rewrites the graph, and those inside it, such as a checkpointed region's."""
    decisions: list[Decision] = []
    for owner in module.modules():
        if not isinstance(owner, GraphModule):
            continue
        if reshaping := list(filter(_changes_shape, owner.graph.nodes)):
            decisions.append(decided("every pass", reshaping, "a tensor changes its shape in place"))
            continue
        for rewrite in PASSES:
            decisions.extend(rewrite(owner.graph))
        isolate_attention(owner.graph)
        owner.graph.lint()
        owner.recompile()
    return decisions
