"""Sparse results of a `torch.compile` graph, which leave it as plain tensors and are wrapped outside.

AOTAutograd needs a subclass's gradient to arrive exactly as it guessed, but an unused result's arrives as dense zeros.
It also rebuilds a result that is a view with `as_strided`, which a sparse tensor lacks.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from sparsa.pattern import Pattern
from sparsa.runtime.torch_private.subclass import view_base
from sparsa.tensor.base import SparseTensor, unwrap_stored, wrap
from sparsa.tensor.tracing import COMPILER_HOOKS, call_by_name, name_of, traced

_PARTS = 6


class _Recipe(NamedTuple):
    """A sparse result, as an alias of one of the graph's inputs or of the tensors that are wrapped after it."""

    owner: int
    detaches: bool
    transposes: bool


def _root(sparse: Any) -> Any:
    """The tensor that this one is a differentiable view of, or itself."""
    base = view_base(sparse)
    return base if base.requires_grad == sparse.requires_grad else sparse


@traced
def _parts(sparse: SparseTensor) -> tuple[Tensor, ...]:
    values, pattern, _ = unwrap_stored(_root(sparse))
    # Sizes may be symbolic, so an empty tensor carries them.
    return values, pattern.row_offsets.new_empty((0, *pattern.shape)), *pattern._tensors


def _from_parts(parts: Sequence[Tensor], block_size: int, transposed: bool) -> SparseTensor:
    values, sizes, *indices = parts
    return wrap(values, Pattern._from_tensors(indices, sizes.shape[1:], block_size), transposed)


def compile_with_plain_outputs(backend: Callable[..., Any], module: GraphModule, inputs: Sequence[Any]) -> Any:
    """`backend(module, inputs)`, where the back end sees no sparse result."""
    from sparsa.runtime.torch_private.compiler import example_value

    graph = module.graph
    (output,) = graph.find_nodes(op="output")
    results = list(output.args[0])
    sparse = {at: value for at, node in enumerate(results) if isinstance(value := example_value(node), SparseTensor)}
    if not sparse:
        return backend(module, inputs)

    owners = [example_value(node) for node in graph.nodes if node.op == "placeholder"]
    returned = [node for at, node in enumerate(results) if at not in sparse]
    plain_count, forms, recipes = len(returned), [], {}
    for at, value in sorted(sparse.items(), key=lambda item: not item[1].requires_grad):
        root = _root(value)
        found = [n for n, x in enumerate(owners) if x is value] or [n for n, x in enumerate(owners) if x is root]
        if not found and not value.requires_grad:
            found = [n for n, x in enumerate(owners) if isinstance(x, SparseTensor) and x._contents is value._contents]
        if not found:
            with graph.inserting_before(output):
                parts = graph.call_function(call_by_name, (name_of(_parts), results[at]))
                returned += [graph.call_function(operator.getitem, (parts, n)) for n in range(_PARTS)]
            found = [len(owners)]
            owners.append(root)
            forms.append((root._contents.pattern.block_size, root._is_transposed))
        owner = owners[found[0]]
        detaches = owner is not value and owner is not root
        recipes[at] = _Recipe(found[0], detaches, owner._is_transposed != value._is_transposed)
    output.args = (tuple(returned),)
    module.recompile()
    compiled, ordered = backend(module, inputs), sorted(recipes.items())

    def run(*arguments: Any) -> tuple[Any, ...]:
        flat, tensors = compiled(*arguments), list(arguments)
        for start, form in zip(range(plain_count, len(flat), _PARTS), forms, strict=True):
            tensors.append(_from_parts(flat[start : start + _PARTS], *form))
        finished = list(flat[:plain_count])
        for at, recipe in ordered:
            tensor = tensors[recipe.owner].detach() if recipe.detaches else tensors[recipe.owner]
            finished.insert(at, tensor.mT if recipe.transposes else tensor)
        return tuple(finished)

    return run


def _prepare_compiler() -> None:
    from sparsa.runtime.torch_private.compiler import keep_inner_sizes, surround_backend  # It imports Dynamo.

    keep_inner_sizes()
    surround_backend(compile_with_plain_outputs)


COMPILER_HOOKS.append(_prepare_compiler)
