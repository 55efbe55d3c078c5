"""What travels through a transformers model in place of its dense mask."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.subclass import outside_tracing

_UNCHANGED_BY = frozenset({"to", "contiguous", "detach", "clone"})
_USES_WITHOUT_A_RESULT = frozenset({"__setitem__", "__bool__", "item", "tolist", "numpy"})


class Carrier(Tensor):
    """Masks attached to a `(1, 1, 1, 1)` tensor, since transformers hands any 4-D tensor on to attention untouched.

    A model that computes with its mask would compute with the placeholder, so every such operation raises.
    """

    own: Tensor  # the model's causal, window, padding and packing masks
    restricted: dict[str, Tensor]  # the same and each of the user's masks; none between different sequences
    packed: bool
    may_hide_packing: bool
    lengths: Tensor | None  # for a step whose masks are rows, which the kernels of a cache read where they lie

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name in _UNCHANGED_BY and isinstance(args[0], Carrier):
            return args[0]
        result = super().__torch_function__(func, types, args, kwargs)
        if name == "__get__" or not (isinstance(result, Tensor) or name in _USES_WITHOUT_A_RESULT):
            return result
        raise NotImplementedError(
            f"this model applies {name} to its attention mask, which sparsa.hf never builds as a dense tensor; "
            'go back with model.set_attn_implementation("eager")'
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<sparsa masks of shape {tuple(self.own.shape)}>"


def carrying(
    own: Tensor, restricted: dict[str, Tensor], packed: bool, may_hide_packing: bool, lengths: Tensor | None
) -> Carrier:
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else outside_tracing():
        carrier = torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=own.device).as_subclass(Carrier)
    carrier.own, carrier.restricted, carrier.lengths = own, restricted, lengths
    carrier.packed, carrier.may_hide_packing = packed, may_hide_packing
    return carrier
