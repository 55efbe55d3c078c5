"""The one way to define an operator: for eager calls, traced graphs, autograd and `torch.func` alike."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import is_transformed, tree_leaves, tree_map
from sparsa.runtime.torch_private.shortcuts import direct_apply, may_skip_dispatcher, needs_gradient, shorten

Call = TypeVar("Call", bound=NamedTuple)

# For an operator that reads the host's memory or waits for the GPU, which a replayed graph would skip.
OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,)

_library = torch.library.Library("sparsa", "FRAGMENT")


class Wire(NamedTuple):
    """How an object, such as a pattern, crosses a schema as `width` arguments."""

    width: int
    flatten: Callable[[Any], Sequence[Any]]
    restore: Callable[..., Any]


def _refuse_batched_gradients(*_: Any) -> None:
    raise NotImplementedError("this sparsa operation takes no batched gradients; pass vectorize=False")


class Operator(Generic[Call]):
    """An operator of the `sparsa` namespace. Its arguments are one named tuple, with a field for each in the schema.

    Args:
        schema: As `torch.library` takes it. A released one may only gain trailing arguments with defaults.
        call_type: The named tuple. The fields that are annotated `Tensor` or `Tensor | None` are the operands.
        run: `run(call)` gives the results for real tensors. It is usually `Planned`.
        fake: `fake(call)` allocates them.
        wires: For each field that stands for several arguments of the schema.
        save: `save(ctx, call, results)` keeps what `gradient` needs.
        gradient: `gradient(ctx, needed, *grads)` gives gradients by field name. `needed` is a call of bools.
        tangent: `tangent(ctx, changes)` gives the results' tangents, for forward mode.
        batched: `batched(size, dims, call)` gives the results under `vmap`, with the mapped dimension first.
            Without it, or if it returns None, the operator runs once for each item.
        broadcasts: In place of `batched`, the operands that take a new first dimension, as the results then do.
    """

    def __init__(
        self,
        schema: str,
        call_type: type[Call],
        run: Callable[[Call], Any],
        fake: Callable[[Call], Any],
        *,
        wires: Mapping[str, Wire] = {},
        save: Callable[[Any, Call, Any], None] = lambda ctx, call, results: None,
        gradient: Callable[..., Mapping[str, Tensor | None]] | None = None,
        tangent: Callable[[Any, Call], Any] | None = None,
        batched: Callable[[int, Any, Call], Any] | None = None,
        broadcasts: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.run, self._type, self._save, self._gradient, self._batched = run, call_type, save, gradient, batched
        self._broadcasts = broadcasts
        self._make = functools.partial(tuple.__new__, call_type)
        self._wires = [(at, wires[name]) for at, name in enumerate(call_type._fields) if name in wires]
        self._starts = [0, *itertools.accumulate(wires[x].width if x in wires else 1 for x in call_type._fields[:-1])]
        kinds = list(call_type.__annotations__.values())
        places = [at for wanted in (Tensor, Tensor | None) for at, kind in enumerate(kinds) if kind == wanted]
        self._operands = operator.itemgetter(*places) if places[1:] else lambda call: (call[places[0]],)

        _library.define(schema, tags=tags)
        name, _, overload = schema.partition("(")[0].partition(".")
        self.op = getattr(getattr(torch.ops.sparsa, name), overload or "default")
        _library.impl(self.op, lambda *arguments: run(self.restore(arguments)), "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, lambda *arguments: fake(self.restore(arguments)), lib=_library)
        if gradient is not None:
            torch.library.register_autograd(self.op, self._flat_backward, setup_context=self._flat_save, lib=_library)
        if schema.endswith("[]"):  # The older `vmap` of `torch.autograd` has no fallback for a list.
            _library.impl(self.op, _refuse_batched_gradients, "Batched")
        if broadcasts:
            torch.library.register_vmap(self.op, self._flat_vmap, lib=_library)
        shorten(self.op, lambda *arguments: run(self.restore(arguments)), [self._starts[at] for at in places])
        self._define_functions(name.title().replace("_", ""), tangent)

    def __call__(self, call: Call) -> Any:
        operands = self._operands(call)
        if may_skip_dispatcher(operands):
            return self._eager(*call) if self._gradient and needs_gradient(operands) else self.run(call)
        return self._transformable.apply(*call) if is_transformed() else self._dispatch(call)

    def restore(self, arguments: Sequence[Any]) -> Call:
        """The call that the schema's arguments stand for."""
        fields = list(arguments)
        for at, wire in self._wires:
            fields[at : at + wire.width] = [wire.restore(*fields[at : at + wire.width])]
        return self._type(*fields)  # type: ignore[call-overload]

    def _dispatch(self, call: Call) -> Any:
        arguments = list(call)
        for at, wire in reversed(self._wires):
            arguments[at : at + 1] = wire.flatten(call[at])
        return self.op(*arguments)

    def _backward(self, ctx: Any, needs: Sequence[Any], grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
        if self._gradient is None:
            raise NotImplementedError(f"{self.op} has no gradient")
        return tuple(map(self._gradient(ctx, self._make(needs), *grads).get, self._type._fields))

    def _flat_save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self._save(ctx, self.restore(inputs), output)

    def _flat_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs, starts = ctx.needs_input_grad, self._starts
        found = self._backward(ctx, [at < len(needs) and needs[at] is True for at in starts], grads)
        by_place = dict(zip(starts, found, strict=True))
        # Autograd wants the inputs' structure back: a list for each list of tensors.
        return tuple(
            [None] * len(need) if isinstance(need, list) else by_place.get(at) for at, need in enumerate(needs)
        )

    def _flat_vmap(self, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        """For a traced graph that is run under `vmap`."""
        fields = [*dims, *[None] * (self._starts[-1] + 1 - len(dims))]
        for at, wire in self._wires:
            if any(dim is not None for dim in tree_leaves(fields[at : at + wire.width])):
                raise NotImplementedError(f"under vmap, all items of {self.op.name()} must share one pattern")
            fields[at : at + wire.width] = [None]
        return self._vmap(self._dispatch, info.batch_size, self._make(fields), self.restore(arguments)), 0

    def _define_functions(self, name: str, tangent: Callable[[Any, Call], Any] | None) -> None:
        """Two from the same formula. `torch.func` needs a `setup_context`, which makes each call 10 us slower."""

        def eager(ctx: Any, *fields: Any) -> Any:
            self._save(ctx, call := self._make(fields), results := _as_tuple(self.run(call)))
            return results

        methods: dict[str, Any] = {"backward": lambda ctx, *grads: self._backward(ctx, ctx.needs_input_grad, grads)}
        self._eager = direct_apply(_function(name, forward=eager, **methods))
        methods["jvp"] = lambda ctx, *changes: (tangent or self._refuse_tangent)(ctx, self._make(changes))
        self._transformable = _function(
            name,
            forward=lambda *fields: _as_tuple(self._untransformed(self._make(fields))),
            setup_context=lambda ctx, fields, results: self._save(ctx, self._make(fields), results),
            vmap=lambda info, dims, *rest: (self._vmap(self, info.batch_size, self._make(dims), self._make(rest)), 0),
            **methods,
        )

    def _refuse_tangent(self, ctx: Any, changes: Call) -> None:
        raise NotImplementedError(f"forward-mode differentiation is not supported for {self.op.name()}")

    def _untransformed(self, call: Call) -> Any:
        return self.run(call) if may_skip_dispatcher(self._operands(call)) else self._dispatch(call)

    def _vmap(self, run: Callable[[Call], Any], size: int, dims: Call, call: Call) -> Any:
        if self._broadcasts and (whole := with_batch(size, dims, call, *self._broadcasts)) is not None:
            return _as_tuple(run(whole))
        if self._batched is not None and (results := self._batched(size, dims, call)) is not None:
            return _as_tuple(results)
        items = [run(tree_map(functools.partial(_item, number), call, dims)) for number in range(size)]
        return _as_tuple(tree_map(lambda *parts: torch.stack(parts), *items))


def _item(number: int, x: Any, dim: int | None) -> Any:
    return x if dim is None else x.select(dim, number)


def _as_tuple(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results


def _function(name: str, **methods: Any) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def with_batch(size: int, dims: Any, call: Call, *names: str) -> Call | None:
    """The call with a new first dimension on each of the named operands. None if anything else is mapped."""
    if any(dim is not None for name in call._fields if name not in names for dim in tree_leaves(getattr(dims, name))):
        return None
    given = {name: (x, getattr(dims, name)) for name in names if (x := getattr(call, name)) is not None}
    return call._replace(
        **{name: x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for name, (x, dim) in given.items()}
    )
