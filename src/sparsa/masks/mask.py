"""The `Mask` class."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.masks import picture, saving
from sparsa.masks.reading import pattern_tensors
from sparsa.pattern import Pattern
from sparsa.runtime.dispatch import HANDLERS, dispatch, unsupported
from sparsa.runtime.torch_private.subclass import (
    eager_after_breaks,
    in_fake_mode,
    make_wrapper,
    mark_unbacked,
    outside_tracing,
    plain_calls,
)
from sparsa.support.support import Support
from sparsa.tensor.tracing import dispatch_in_graph, is_handled, untraced

_FIELDS = ("_program", "_row_offsets", "_column_indices", "_bitmap_ids", "_bitmaps")


def _field(position: int) -> Any:
    return functools.cached_property(lambda mask: mask._own_tensors[position])


class Mask(Tensor):
    """A bool tensor `(*lead, q_len, kv_len)` for attention, stored as a description or as blocks.

    Build one with the functions of `sparsa.masks` and combine them with `&`, `|` and `~`. Masks can be sliced, padded,
    expanded, concatenated and stacked, and their leading dimensions indexed and reshaped. Any other operation needs
    `to_dense()` first.
    """

    _block_size: int
    # An eager mask starts from its support and a traced one from its tensors; each gives the other on demand.
    _program, _row_offsets, _column_indices, _bitmap_ids, _bitmaps = (_field(n) for n in range(len(_FIELDS)))

    def __new__(cls, saved: object = None, /, *args: object, **kwargs: object) -> Mask:
        if not isinstance(saved, dict):
            raise TypeError("build a Mask with a function of sparsa.masks, such as from_dense or causal")
        return Mask._of(*saving.restored(saved))

    @staticmethod
    def _blank(shape: Sequence[int], device: torch.device) -> Mask:
        if torch.is_inference_mode_enabled():
            # A mask built for evaluation may be kept, and used in training.
            with torch.inference_mode(False):
                return Mask._blank(shape, device)
        return make_wrapper(Mask, shape, torch.bool, device)

    @staticmethod
    def _of(support: Support, device: torch.device) -> Mask:
        mask = Mask._blank(support.shape, device)
        mask._support, mask._block_size = support.to(device), support.storage_block_size
        return mask

    @staticmethod
    def _of_tensors(tensors: Sequence[Tensor], shape: Sequence[int], block_size: int) -> Mask:
        mask = Mask._blank(shape, tensors[1].device)
        mask._block_size = block_size
        mask.__dict__.update(zip(_FIELDS, _of_any_size(tensors), strict=True))
        return mask

    @functools.cached_property
    @untraced
    def _support(self) -> Support:
        if type(self._program) is not Tensor:  # Dynamo takes this error to mean that it must end its graph.
            raise NotImplementedError("a mask that is built in a traced graph cannot be read there")
        return Support.from_tensors(self._tensors, self.shape)

    @functools.cached_property
    @untraced
    def _own_tensors(self) -> Sequence[Tensor]:
        with outside_tracing(), torch.inference_mode(False):
            return _of_any_size(self._support.to_tensors(self.device))

    @property
    def _tensors(self) -> tuple[Tensor, ...]:
        """What `Support.from_tensors` takes."""
        return self._program, self._row_offsets, self._column_indices, self._bitmap_ids, self._bitmaps

    def _become(self, support: Support) -> None:
        for name in (*_FIELDS, "_own_tensors"):
            self.__dict__.pop(name, None)
        self._support, self._block_size = support.to(self.device), support.storage_block_size

    @property
    def pattern(self) -> Pattern:
        """The True entries as blocks, built on first use."""
        if torch.compiler.is_dynamo_compiling() or in_fake_mode():
            return Pattern._wrap(pattern_tensors(self), self.shape, self._block_size)
        return self._support.pattern().to(self.device)

    @property
    def block_size(self) -> int:
        """The block size of `pattern`."""
        return self._block_size

    @property
    @untraced
    def density(self) -> float:
        """The share of entries that are True; 0 for a mask with no entries."""
        support = self._support
        return support._cached("count", support.count) / max(1, math.prod(support.shape))

    @property
    @untraced
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the description and the blocks, without the tables that kernels derive from them."""
        return sum(tensor.nbytes for tensor in self._tensors)

    @untraced
    def plot(self, ax: Any = None, *, resolution: int = 512) -> Any:
        """Draws the first leading entry on matplotlib axes, with at most `resolution` cells a side. Returns them."""
        return picture.plot(self._support, ax, resolution)

    @untraced  # type: ignore[arg-type]
    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        head = f"Mask(shape={tuple(self.shape)}, device='{self.device}'"
        if type(self._program) is not Tensor or self.is_meta:
            return f"{head})"
        return f"{head}, density={self.density:.4g}){picture.text(self._support)}"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    @untraced
    def __deepcopy__(self, memo: dict[int, object]) -> Mask:
        return Mask._of(self._support, self.device)

    @untraced
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Mask, (saving.saved(self._support, self.device),)

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return list(_FIELDS), self._block_size

    @staticmethod
    def __tensor_unflatten__(
        fields: dict[str, Tensor], size: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Mask:
        return Mask._of_tensors([fields[name] for name in _FIELDS], shape, size)

    def _stable_hash_for_caching(self) -> str:
        return f"sparsa.Mask {self.shape} {self.device} {self._block_size} {[tensor.shape for tensor in self._tensors]}"

    @classmethod
    @eager_after_breaks
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            if is_handled(func):
                return dispatch_in_graph(func, args, kwargs)
        elif func in HANDLERS and (result := dispatch(func, args, kwargs)) is not NotImplemented:
            return result
        with plain_calls():
            return func(*args, **kwargs)

    @classmethod
    @eager_after_breaks
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = dispatch(func, args, kwargs or {})
        if result is NotImplemented:
            raise unsupported(func.overloadpacket, "masks")
        return result


def _of_any_size(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    for tensor in tensors:
        mark_unbacked(tensor, 0)
    return tensors


# Saved files name the public path, which stays when modules move.
Mask.__module__ = "sparsa.masks"
torch.serialization.add_safe_globals([Mask])
