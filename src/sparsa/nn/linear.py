"""`SparseLinear`."""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsa.functional.linear import linear_from_values
from sparsa.nn import blocks, pattern_format
from sparsa.nn.parameters import check_ranks_agree, check_state, check_whole, is_sharded, move_state, set_data
from sparsa.pattern import Pattern
from sparsa.pattern.algebra import count_entries
from sparsa.pattern.validate import check_block_size
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.runtime.torch_private.versions import versions
from sparsa.tensor import SparseTensor, entries, wrap

PATTERN_KEY = "_extra_state"


def dense_types() -> tuple[type[nn.Module], ...]:
    """`nn.Linear`, and transformers' `Conv1D` if any model can hold one."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (nn.Linear,) if utilities is None else (nn.Linear, utilities.Conv1D)


def as_out_by_in(layer: nn.Module, tensor: Tensor) -> Tensor:
    """A tensor shaped like a dense layer's weight, as `(out_features, in_features)`."""
    return tensor if isinstance(layer, nn.Linear) else tensor.mT


class SparseLinear(nn.Module):
    """`x @ weight.T + bias` with a block-sparse or unstructured weight.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        pattern: The weights that exist, of shape `(out_features, in_features)`. Block size 1 is unstructured.
        bias: Whether the layer has a bias.
        device: Where the parameters go; the pattern follows them.
        dtype: The parameters' dtype.

    Attributes:
        values: The trained weights, a plain Parameter `(nnz, b, b)`, or `(nnz,)` for block size 1.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    _fingerprint: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pattern: Pattern,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._check_pattern(pattern)
        self.values = nn.Parameter(torch.empty(blocks.values_shape(pattern), device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.values.new_empty(out_features)) if bias else None)
        self._hold(pattern)
        self.reset_parameters()

    @classmethod
    def from_dense(cls, linear: nn.Module, sparsity: float, block_size: int = 32) -> Self:
        """A copy of an `nn.Linear` or a transformers `Conv1D` without the share `sparsity` of its smallest blocks."""
        if not isinstance(linear, dense_types()):
            raise TypeError(f"linear must be an nn.Linear or a transformers Conv1D, got {type(linear).__name__}")
        sparsity = blocks.checked_share("sparsity", sparsity)
        check_block_size(block_size)
        weight = as_out_by_in(linear, cast(Tensor, linear.weight).detach())
        check_whole(weight, "the weight")
        scores = blocks.dense_scores(weight, block_size)
        if scores.isnan().any():
            raise ValueError("the weight holds NaN, so its blocks cannot be ranked")
        chosen = blocks.largest(scores, round((1 - sparsity) * len(scores)))
        layer = cls._replacing(linear, blocks.full_blocks(chosen, weight.shape, block_size))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return layer

    @classmethod
    def _replacing(cls, dense: Any, pattern: Pattern) -> Self:
        """A layer with a dense one's weights on `pattern`, and its very bias. Draws no random numbers."""
        weight = as_out_by_in(dense, dense.weight.detach())
        layer = cls(weight.shape[1], weight.shape[0], pattern, bias=False, device="meta", dtype=weight.dtype)
        values = layer.values.detach() if weight.is_meta else blocks.sampled(weight, pattern)
        layer.values, layer.bias = nn.Parameter(values, dense.weight.requires_grad), dense.bias
        layer._hold(pattern)
        return layer.train(dense.training)

    @property
    def pattern(self) -> Pattern:
        """Which weights exist."""
        return self._pattern

    @property
    def weight(self) -> SparseTensor:
        """The sparse `(out_features, in_features)` weight. Its gradient reaches `values`."""
        values = self.values
        if self._absent is not None:
            if not (is_eager(values) and isinstance(values, nn.Parameter)):
                return wrap(self._clean_values(), self._pattern)
            # A cleaned copy would swallow writes to the weight. No result has depended on these entries.
            with torch.inference_mode(values.is_inference()):
                values.data.masked_fill_(self._absent, 0)
        return wrap(values, self._pattern)

    def forward(self, input: Tensor) -> Tensor:
        values: Tensor = self.values
        if not torch.compiler.is_compiling():
            # Sharding and offloading move parameters without telling their module.
            if values.device != self._device:
                self._hold(self._pattern)
            if self._unconfirmed and any(versions([self._fingerprint])):
                self._confirm_pattern()
        if self._has_partial_blocks:
            values = self._clean_values()
        if not torch.compiler.is_compiling() and values.requires_grad and torch.is_grad_enabled():
            values = values.view_as(values)
            values.register_hook(functools.partial(self._refuse_stale_gradient, self._checksum))
        return linear_from_values(input, values, self._pattern, self.bias)

    def _refuse_stale_gradient(self, checksum: int, _: object) -> None:
        if checksum != self._checksum:
            raise RuntimeError("this SparseLinear's pattern changed between the forward and the backward pass")

    def _clean_values(self) -> Tensor:
        """Kernels trust absent entries to be 0, which an initialiser or an optimizer need not respect."""
        assert self._absent is not None
        return self.values.masked_fill(self._absent, 0)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws as `nn.Linear` does, with each output's number of stored weights as its fan-in."""
        if self.values.is_meta:
            return
        pattern, size = self._pattern.to(self.values.device), self._pattern.block_size
        rows, present = pattern._rows(), pattern._present()
        widths = rows.new_full((pattern.nnz, size), size) if present is None else present.sum(2)
        bounds = rows.new_zeros(pattern._grid[0], size).index_add_(0, rows, widths).clamp(min=1).rsqrt()
        scale = bounds[rows, :, None] if present is None else bounds[rows, :, None] * present
        _draw_uniform(self.values, scale.view(-1) if size == 1 else scale)
        if self.bias is not None:
            _draw_uniform(self.bias, bounds.flatten()[: self.out_features])

    @torch.no_grad()
    def set_pattern(self, pattern: Pattern, optimizer: Optimizer | None = None) -> None:
        """Changes which weights exist. Those in both patterns keep their values and gradients; new ones start at 0.

        `values` stays the same Parameter. Pass the optimizer that trains it, whose state then moves the same way.
        """
        self._check_pattern(pattern)
        if pattern.block_size != self._pattern.block_size:
            raise ValueError(
                f"the layer has blocks of {self._pattern.block_size}, got a pattern of {pattern.block_size}"
            )
        check_whole(self.values, "the layer")
        check_state(optimizer, self.values, "the layer")
        move, grad = blocks.mover(self._pattern, pattern.to(self.values.device)), self.values.grad
        set_data(self.values, move(self.values))
        self.values.grad = None if grad is None else move(grad)
        move_state(optimizer, self.values, self.values, move)
        self._hold(pattern)

    def _check_pattern(self, pattern: Pattern) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"pattern must be a sparsa.Pattern, got {type(pattern).__name__}")
        if pattern.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"the pattern must have shape (out_features, in_features) = {(self.out_features, self.in_features)}, "
                f"got {tuple(pattern.shape)}"
            )
        if pattern.device.type == "meta":
            raise ValueError("the pattern is on the meta device and has no indices; build it outside that context")

    def _hold(self, pattern: Pattern, checksum: int | None = None) -> None:
        """Keeps the pattern beside the values, or where it is while they are on the meta device.

        Its indices are not buffers: `to_empty` would lose them, and DistributedDataParallel would rewrite them at
        every step, which discards the kernels' tables.
        """
        self._device = self.values.device
        if checksum is None:
            checksum = zlib.crc32(pattern_format.encode(pattern).cpu().numpy().tobytes())
        with torch.inference_mode(False):
            self._pattern = pattern if self.values.is_meta else pattern.to(self._device)
            self._absent, self._has_partial_blocks = entries.absent_entries(self._pattern), len(pattern._bitmaps) > 0
            self.register_buffer("_fingerprint", torch.tensor(checksum, device=self._device), persistent=False)
        self._checksum, self._unconfirmed = checksum, True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "values" and is_sharded(value) and "_was_sharded" not in self.__dict__:
            check_ranks_agree(value.device_mesh, self._checksum)
            self.__dict__["_was_sharded"] = True
        super().__setattr__(name, value)

    def _confirm_pattern(self) -> None:
        """DistributedDataParallel has sent the first rank's values, and with them the checksum of its pattern."""
        if int(self._fingerprint) != self._checksum:
            raise RuntimeError(
                "this SparseLinear has another pattern than the first rank's; prune the same weights on every rank"
            )
        self._unconfirmed = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._hold(self._pattern, self._checksum)
        return self

    def get_extra_state(self) -> Tensor:
        return pattern_format.encode(self._pattern)

    def set_extra_state(self, state: Tensor) -> None:
        if (pattern := self._saved_pattern(state)) is not self._pattern:
            self.set_pattern(pattern)

    def _saved_pattern(self, state: Tensor) -> Pattern:
        """The pattern in a checkpoint: this layer's own, with its tables, if they are equal."""
        if isinstance(state, Tensor) and not state.is_meta:
            own = self.get_extra_state()
            if state.dtype == own.dtype and torch.equal(state.to(own.device), own):
                return self._pattern
        pattern = pattern_format.decode(state)
        self._check_pattern(pattern)
        return pattern

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        try:
            pattern = self._pattern_to_load(*(state_dict.get(prefix + key) for key in (PATTERN_KEY, "values", "bias")))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot load the sparse layer {prefix[:-1]!r}: {error}") from None
        if (values := state_dict.get(prefix + "values")) is not None:
            if values.shape != self.values.shape:
                set_data(self.values, self.values.new_empty(values.shape))
            if not is_sharded(values):
                state_dict[prefix + "values"] = blocks.without_absent(values, pattern)
        if pattern is not self._pattern:
            self.values.grad = None
            self._hold(pattern)
            # What was saved need not be canonical; this spares `set_extra_state` a second reading.
            state_dict[prefix + PATTERN_KEY] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.values.device != self._device:
            self._hold(pattern, self._checksum)

    def _pattern_to_load(self, saved: Tensor | None, values: Tensor | None, bias: Tensor | None) -> Pattern:
        """Checks all of this layer's part of a checkpoint, before any of it is loaded."""
        pattern = self._pattern if saved is None else self._saved_pattern(saved)
        if values is None and pattern is not self._pattern:
            raise ValueError("the checkpoint has another pattern and no values for it")
        for name, tensor, shape in (
            ("values", values, blocks.values_shape(pattern)),
            ("bias", bias, (self.out_features,)),
        ):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        if values is not None and values.shape != self.values.shape and is_sharded(self.values):
            raise ValueError(f"its {self._pattern.nnz} blocks are sharded and cannot become {pattern.nnz}; load first")
        return pattern

    def extra_repr(self) -> str:
        density = count_entries(self._pattern) / max(1, self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"block_size={self._pattern.block_size}, density={density:.3f}, bias={self.bias is not None}"
        )


def _draw_uniform(parameter: Tensor, bounds: Tensor) -> None:
    if is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        bounds = distribute_tensor(bounds, parameter.device_mesh, parameter.placements, src_data_rank=None)  # type: ignore[attr-defined]
    parameter.uniform_(-1, 1).mul_(bounds)


# Saved models name the public path, which stays when modules move.
SparseLinear.__module__ = "sparsa.nn"
