"""The passes. Each walks the graph once and removes more nodes than it adds, so the list always ends."""

from collections.abc import Callable, Iterator

from torch.fx import Graph, GraphModule

from sparsa.compiler.graph import Decision
from sparsa.compiler.passes.attention import fuse_attention
from sparsa.compiler.passes.concatenation import write_in_place
from sparsa.compiler.passes.linears import fuse_epilogues, merge_parallel_linears, pair_linears

PASSES: tuple[Callable[[Graph], Iterator[Decision]], ...] = (
    fuse_attention,
    merge_parallel_linears,
    fuse_epilogues,
    write_in_place,
    pair_linears,
)


def run_passes(module: GraphModule) -> list[Decision]:
    """Rewrites the graph, and those inside it, such as a checkpointed region's."""
    decisions: list[Decision] = []
    for owner in module.modules():
        if isinstance(owner, GraphModule):
            for rewrite in PASSES:
                decisions.extend(rewrite(owner.graph))
            owner.graph.lint()
            owner.recompile()
    return decisions
