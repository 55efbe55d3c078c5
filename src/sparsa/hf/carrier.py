"""What travels through a transformers model in place of its dense mask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.masks import Mask

_UNCHANGED_BY = frozenset({"to", "contiguous", "detach", "clone"})
_USES_WITHOUT_A_RESULT = frozenset({"__setitem__", "__bool__", "item", "tolist", "numpy"})


class Carrier(Tensor):
    """Masks attached to a `(1, 1, 1, 1)` tensor, since transformers hands any 4-D tensor on to attention untouched.

    A model that computes with its mask would compute with the placeholder, so every such operation raises.
    """

    own: Mask  # the model's causal, window, padding and packing masks
    restricted: dict[str, Mask]  # the same and each of the user's masks; none between different sequences
    packed: bool
    may_hide_packing = False

    @staticmethod
    def of(own: Mask, restricted: dict[str, Mask], packed: bool, device: torch.device) -> "Carrier":
        carrier = torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=device).as_subclass(Carrier)
        carrier.own, carrier.restricted, carrier.packed = own, restricted, packed
        return carrier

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
