"""The part of a layer that keeps its values and their pattern together."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.func import debug_unwrap

from sparsa.nn import parameters, pattern_format, provenance
from sparsa.nn.parameters import is_distributed, is_sharded, refuse_gradient
from sparsa.pattern import Pattern
from sparsa.runtime.env import is_capturing
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.runtime.torch_private.modules import assert_in_graph, guard_on_fault, inside_data_parallel, version_of
from sparsa.runtime.torch_private.subclass import in_fake_mode, outside_tracing
from sparsa.tensor import entries

PATTERN_KEY = "_extra_state"
_FOREIGN = (
    "this SparseLinear was given the values of another pattern; load them with load_state_dict, which brings their "
    "pattern, or first give the layer that pattern with set_pattern"
)
_MIXED = (
    "this SparseLinear holds values from a layer with another pattern. If it is an average or a copy of a model, load "
    "that model's state_dict into it, and from then on call set_pattern on both before copying. If it has another "
    "pattern than the first rank's, prune the same weights on every rank"
)

# By the id of a Parameter, the layers that have held it. They keep the set alive.
_holders: weakref.WeakValueDictionary[int, weakref.WeakSet[PatternedValues]] = weakref.WeakValueDictionary()


class PatternedValues(nn.Module):
    """A module with the Parameter `values`, which it refuses to use once they show another pattern than `_pattern`."""

    values: nn.Parameter
    _pattern: Pattern
    _absent: Tensor | None
    _has_partial_blocks: bool
    _storage: Callable[[], object]  # gives the memory of the values that were last found right
    _fingerprint: Tensor
    _checked: tuple[Tensor, int]  # a fingerprint that was found right, and its version then

    def _checked_values(self) -> Tensor:
        """The values, if nothing shows that they belong to another pattern."""
        if is_compiling():
            if is_dynamo_compiling():
                guard_on_fault(self)
                if self._fingerprint is not self._checked[0]:  # A traced `functional_call`, which no guard sees.
                    assert_in_graph(~provenance.differences(self._fingerprint, self._checksum).any(), _FOREIGN)
            elif version_of(self._checked[0]) != self._checked[1]:  # `torch.export` has put fakes in the tables.
                with outside_tracing():
                    if provenance.differences(self._checked[0], self._checksum).any():
                        raise RuntimeError(_MIXED)
            return self.values
        values, (fingerprint, version) = self._parameters.get("values"), self._checked
        if (
            type(values) is nn.Parameter
            and values.untyped_storage() is self._storage()
            and self._buffers["_fingerprint"] is fingerprint
            and version_of(fingerprint) == version
        ):
            return values
        values = self.values
        if fault := self._fault_with(values):
            raise RuntimeError(fault)
        if _holders.get(id(values)) is self._holders:  # Its own Parameter, whose `data` may have been replaced.
            provenance.label(values, self._checksum)
        # Sharding, offloading and `functional_call` move parameters without telling their module.
        self._place(self._pattern, values)
        return values

    @property
    def _fault(self) -> str:
        """What compiled code reads before each call."""
        return self._fault_with(self._parameters.get("values"))

    def _fault_with(self, values: Tensor | None) -> str:
        is_known = values is None or (type(values) is nn.Parameter and values.untyped_storage() is self._storage())
        if not is_known and provenance.label_of(values) not in (None, self._checksum):  # type: ignore[arg-type]
            return _FOREIGN
        return _MIXED if self._is_mixed() else ""

    def _is_mixed(self) -> bool:
        """Whether another pattern's fingerprint has come in. It is read, which waits for a GPU, once after a write."""
        given: Any = self._buffers["_fingerprint"]
        found, (checked, version) = given if given is self._checked[0] else debug_unwrap(given), self._checked
        if found is checked and version_of(found) == version:
            return False
        if not provenance.has_memory(found) or in_fake_mode() or is_capturing():
            return False
        # DistributedDataParallel sends the first rank's before every call, and one look at that is enough.
        is_sent = inside_data_parallel()
        if not (is_sent and self._ranks_agree) and debug_unwrap(provenance.differences(given, self._checksum)).any():
            return True
        if not found.is_inference():
            vars(self).update(_checked=(found, version_of(found)), _ranks_agree=is_sent or self._ranks_agree)
        return False

    @staticmethod
    def _needs_watching(values: Tensor) -> bool:
        """Without ranks, `set_data` refuses the gradients from before a change, at no cost to a call."""
        if not torch.is_grad_enabled() or is_compiling():
            return False
        return is_distributed() and values.requires_grad and is_eager(values)

    def _watch(self, alias: Any) -> None:
        checksum = self._checksum
        alias.grad_fn.register_prehook(lambda grads: None if checksum == self._checksum else refuse_gradient(grads))

    def _replace_values(self, pattern: Pattern, data: Tensor, grad: Tensor | None) -> None:
        """`data` is other memory, so that a `weight` or a `state_dict` from before still fits its own pattern."""
        values, checksum = self.values, provenance.checksum_of(pattern)
        tied = [layer for layer in self._holders if layer is not self and layer._parameters.get("values") is values]
        # Whatever needs memory comes first, because it may fail.
        entries.absent_entries(pattern if data.is_meta else pattern.to(data.device))
        parameters.set_data(values, data, grad)
        for layer in self, *tied:
            layer._hold(pattern, checksum)

    def _hold(self, pattern: Pattern, checksum: int | None = None, is_mixed: bool = False) -> None:
        """Declares that the values belong to the pattern.

        Its indices are not buffers: `to_empty` would lose them, and DistributedDataParallel would rewrite them at
        every step, which discards the kernels' tables.
        """
        values = self.values
        self._checksum, self._ranks_agree = provenance.checksum_of(pattern) if checksum is None else checksum, False
        self._place(pattern, values)
        self._claim(values)
        self._stamp(values, is_mixed)

    @torch.inference_mode(False)
    def _place(self, pattern: Pattern, values: Tensor) -> None:
        """Keeps the pattern beside the values, or where it is while they are on the meta device."""
        pattern = pattern if values.is_meta else pattern.to(values.device)
        vars(self).update(
            _pattern=pattern,
            _absent=entries.absent_entries(pattern),
            _has_partial_blocks=len(pattern._bitmaps) > 0,
            # Weak, so that offloading frees it.
            _storage=weakref.ref(values.untyped_storage()) if type(values) is nn.Parameter else lambda: None,
        )

    def _claim(self, values: Tensor) -> None:
        provenance.label(values, self._checksum)
        self._holders = _holders.setdefault(id(values), weakref.WeakSet())
        self._holders.add(self)

    @torch.inference_mode(False)
    def _stamp(self, like: Tensor, is_mixed: bool = False) -> None:
        fingerprint = provenance.fingerprint(self._checksum, like)
        self._checked = fingerprint, version_of(fingerprint)
        self._buffers["_fingerprint"] = fingerprint.fill_(1) if is_mixed else fingerprint
        self._non_persistent_buffers_set.add("_fingerprint")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_fingerprint":  # Loaders put empty memory in place of the buffers that a checkpoint lacks.
            return self._stamp(value, self._is_mixed())
        if name == PATTERN_KEY:  # `functional_call` sets every key of a state_dict.
            self._require_own_pattern(value)
        if name == "values" and isinstance(value, nn.Parameter) and "_checksum" in vars(self):
            if is_sharded(value) and "_was_sharded" not in vars(self):
                parameters.check_ranks_agree(value.device_mesh, self._checksum)  # type: ignore[attr-defined]
                self._was_sharded = True
            if provenance.label_of(value) not in (None, self._checksum):
                raise ValueError(_FOREIGN)
            self._claim(value)
        super().__setattr__(name, value)

    def _require_own_pattern(self, saved: Tensor) -> None:
        own = pattern_format.encode(self._pattern)
        if is_compiling() and saved.shape == own.shape:
            assert_in_graph((saved == own.to(saved.device)).all(), _FOREIGN)
        elif saved.shape != own.shape or debug_unwrap(saved != own.to(saved.device)).any():
            # Equal patterns may list their bitmaps in different orders.
            saved = debug_unwrap(saved)
            if saved.ndim != 1 or provenance.checksum_of(pattern_format.decode(saved)) != self._checksum:
                raise RuntimeError(_FOREIGN)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        is_mixed = bool(self._fault)
        super()._apply(fn, recurse)
        self._hold(self._pattern, self._checksum, is_mixed)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {key: x for key, x in super().__getstate__().items() if key not in ("_checked", "_storage", "_holders")}
        return state | {"_was_mixed": bool(self._fault)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The first release kept another checksum.
        checksum = self._checksum if "_was_mixed" in state or self._pattern.device.type == "meta" else None
        self._hold(self._pattern, checksum, vars(self).pop("_was_mixed", False))

    def get_extra_state(self) -> Tensor:
        if fault := self._fault:
            raise RuntimeError(fault)
        return pattern_format.encode(self._pattern)
