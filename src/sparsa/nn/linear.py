"""`SparseLinear`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsa.functional.linear import linear_from_values
from sparsa.nn import blocks, parameters, pattern_format, pretrained, provenance
from sparsa.nn.dense import dense_types, present_weights
from sparsa.nn.parameters import check_state, check_whole, is_sharded, run_to_completion
from sparsa.nn.patterned import PATTERN_KEY, PatternedValues
from sparsa.pattern import Pattern
from sparsa.pattern.algebra import count_entries
from sparsa.pattern.validate import check_block_size
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.runtime.torch_private.nested import ragged_dim
from sparsa.tensor import SparseTensor, wrap


class SparseLinear(PatternedValues):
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

    bias: nn.Parameter | None
    _was_transposed = False  # It replaced a `Conv1D`, which `densify` must give back.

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
        pretrained.guard_saving(SparseLinear)

    @classmethod
    def from_dense(cls, linear: nn.Module, sparsity: float, block_size: int = 32) -> Self:
        """A copy of an `nn.Linear` or a transformers `Conv1D` without the share `sparsity` of its smallest blocks."""
        if not isinstance(linear, dense_types()):
            raise TypeError(f"linear must be an nn.Linear or a transformers Conv1D, got {type(linear).__name__}")
        sparsity = blocks.checked_share("sparsity", sparsity)
        check_block_size(block_size)
        weight, bias = present_weights(linear)
        check_whole(weight, "the weight")
        scores = blocks.dense_scores(weight.detach(), block_size)
        if scores.isnan().any():
            raise ValueError("the weight holds NaN, so its blocks cannot be ranked")
        (chosen,) = blocks.survivors({"the layer": scores}, len(scores), sparsity)
        pattern = blocks.full_blocks(chosen, weight.shape, block_size)
        bias = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls._sampling(weight, bias, pattern)._like(linear)

    @classmethod
    def _replacing(cls, dense: nn.Module, pattern: Pattern) -> Self:
        """A layer with a dense one's weights on `pattern`, and its very bias."""
        return cls._sampling(*present_weights(dense), pattern)._like(dense)

    def _like(self, dense: nn.Module) -> Self:
        self._was_transposed = not isinstance(dense, nn.Linear)
        return self.train(dense.training)

    @classmethod
    def _sampling(cls, weight: Tensor, bias: Any, pattern: Pattern) -> Self:
        """Draws no random numbers."""
        layer = cls(weight.shape[1], weight.shape[0], pattern, bias=False, device="meta", dtype=weight.dtype)
        values = layer.values.detach() if weight.is_meta else blocks.sampled(weight.detach(), pattern)
        layer.values, layer.bias = nn.Parameter(values, weight.requires_grad), bias
        layer._hold(pattern, layer._checksum)
        return layer

    @property
    def pattern(self) -> Pattern:
        """Which weights exist."""
        return self._pattern

    @property
    def weight(self) -> SparseTensor:
        """The sparse `(out_features, in_features)` weight. Its gradient reaches `values`."""
        values = self._checked_values()
        if self._absent is not None:
            if not (is_eager(values) and isinstance(values, nn.Parameter)):
                return wrap(values.masked_fill(self._absent, 0), self._pattern)
            # A cleaned copy would swallow writes to the weight. No result has depended on these entries.
            with torch.inference_mode(values.is_inference()):
                values.data.masked_fill_(self._absent, 0)
        weight = wrap(values, self._pattern)
        if self._needs_watching(values):
            self._watch(weight)
        return weight

    def forward(self, input: Tensor) -> Tensor:
        values = self._checked_values()
        if self._has_partial_blocks:
            # Kernels trust absent entries to be 0, which an initialiser or an optimizer need not respect.
            values = values.masked_fill(self._absent, 0)  # type: ignore[arg-type]
        if self._needs_watching(values):
            self._watch(values := values.view_as(values))
        # `self.bias` takes a microsecond, and is needed only where a hook or a parametrization computes it.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        if isinstance(input, Tensor) and input.is_nested:
            return _on_nested(lambda rows: linear_from_values(rows, values, self._pattern, bias), input)
        return linear_from_values(input, values, self._pattern, bias)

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
        self._stamp(self._fingerprint)

    def set_pattern(self, pattern: Pattern, optimizer: Optimizer | None = None) -> None:
        """Changes which weights exist. Those in both patterns keep their values and gradients; new ones start at 0.

        `values` stays the same Parameter. Pass the optimizer that trains it, whose state then moves the same way.
        Layers that share `values` change together.
        """
        self._check_pattern(pattern)
        if pattern.block_size != self._pattern.block_size:
            raise ValueError(
                f"the layer has blocks of {self._pattern.block_size}, got a pattern of {pattern.block_size}"
            )
        if "values" not in self._parameters:
            raise ValueError("the layer's values are computed by a hook, such as torch's pruning; remove it first")
        values = self.values
        check_whole(values, "the layer")
        check_state(optimizer, values, "the layer")
        self._checked_values()
        if pattern.to(values.device) is self._pattern:
            return
        move = blocks.mover(self._pattern, pattern.to(values.device))
        data, grad = move(values), None if values.grad is None else move(values.grad)
        state = parameters.moved_state(optimizer, values, move)

        def change() -> None:
            self._replace_values(pattern, data, grad)
            parameters.hand_over(optimizer, values, values, state)

        run_to_completion(change)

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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            # `layer.weight *= 2` assigns what it has already written.
            if isinstance(value, SparseTensor) and value._parameter is self.values and value.pattern is self._pattern:
                return
            raise AttributeError(
                "a SparseLinear's weight is a view of its values, and cannot be replaced; write it with "
                "layer.weight.data.copy_(layer.pattern.sample(dense)), or tie layers with b.values = a.values"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        pretrained.guard_saving(SparseLinear)

    def set_extra_state(self, state: Tensor) -> None:
        if (pattern := self._saved_pattern(state)) is not self._pattern:
            self.set_pattern(pattern)

    def _saved_pattern(self, state: Tensor) -> Pattern:
        """The pattern in a checkpoint: this layer's own, with its tables, if they are equal."""
        if isinstance(state, Tensor) and not state.is_meta:
            own = pattern_format.encode(self._pattern)
            if state.dtype == own.dtype and torch.equal(state.to(own.device), own):
                return self._pattern
        pattern = pattern_format.decode(state)
        self._check_pattern(pattern)
        return pattern

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        load_tensors = functools.partial(super()._load_from_state_dict, state_dict, prefix, *args, **kwargs)

        def load() -> None:
            # As the last hook, because the others may rename keys.
            self._load_state_dict_pre_hooks[-1] = self._load_pattern
            try:
                load_tensors()
            finally:
                del self._load_state_dict_pre_hooks[-1]
            is_whole = prefix + "values" in state_dict and prefix + PATTERN_KEY in state_dict
            self._hold(self._pattern, self._checksum, not is_whole and bool(self._fault))

        run_to_completion(load)

    def _load_pattern(self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        """Takes a checkpoint's pattern together with its values, before PyTorch loads the rest."""
        saved, values, bias = (state_dict.get(prefix + key) for key in (PATTERN_KEY, "values", "bias"))
        try:
            if pretrained.is_marker(state_dict.get(prefix + "weight")):
                del state_dict[prefix + "weight"]
            pattern = self._pattern_to_load(saved, values, bias)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot load the sparse layer {prefix[:-1]!r}: {error}") from None
        if values is None or "values" not in self._parameters:
            return
        if saved is None and provenance.label_of(values) is None:
            warnings.warn(
                f"sparsa: the checkpoint has {prefix}values and no {prefix}{PATTERN_KEY}, so the values are taken to "
                "be on the layer's present pattern",
                stacklevel=2,
            )
        if not is_sharded(values) and not isinstance(values, nn.Parameter):  # A Parameter may be tied.
            values = state_dict[prefix + "values"] = blocks.without_absent(values, pattern)
        assign = metadata.get("assign_to_params_buffers", False)
        if assign:
            provenance.label(values, self._checksum if pattern is self._pattern else provenance.checksum_of(pattern))
        if pattern is self._pattern:
            return
        if assign:
            self._parameters["values"] = nn.Parameter(values, self.values.requires_grad)
            self._hold(pattern)
        elif is_sharded(self.values):
            self.values.detach().copy_(values.detach())
            self.values.grad = None
            self._hold(pattern)
        else:
            data = blocks.zero_values(self.values, pattern).copy_(values.detach())
            run_to_completion(lambda: self._replace_values(pattern, data, None))
        # What was saved need not be canonical; this spares `set_extra_state` a second reading.
        state_dict[prefix + PATTERN_KEY] = pattern_format.encode(self._pattern)

    def _pattern_to_load(self, saved: Tensor | None, values: Tensor | None, bias: Tensor | None) -> Pattern:
        """Checks all of this layer's part of a checkpoint, before any of it is loaded."""
        pattern = self._pattern if saved is None else self._saved_pattern(saved)
        if pattern is not self._pattern and (values is None or "values" not in self._parameters):
            raise ValueError("the checkpoint has another pattern and no values for it")
        for name, tensor, shape in (
            ("values", values, blocks.values_shape(pattern)),
            ("bias", bias, (self.out_features,)),
        ):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        if saved is None and values is not None and provenance.label_of(values) not in (None, self._checksum):
            raise ValueError("the checkpoint has the values of another pattern, and not that pattern")
        if values is not None and values.shape != self.values.shape and is_sharded(self.values):
            raise ValueError(f"its {self._pattern.nnz} blocks are sharded and cannot become {pattern.nnz}; load first")
        return pattern

    def extra_repr(self) -> str:
        density = count_entries(self._pattern) / max(1, self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"block_size={self._pattern.block_size}, density={density:.3f}, bias={self.bias is not None}"
        )


def _on_nested(linear: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Applies a function of the last dimension to all the rows of a nested tensor at once."""
    if x.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(linear(x.values()), x.offsets(), x.lengths(), ragged_dim(x))
    parts = x.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    outs = linear(torch.cat(rows)).split([len(part) for part in rows])
    return torch.nested.as_nested_tensor(
        [out.reshape(*part.shape[:-1], out.shape[-1]) for out, part in zip(outs, parts, strict=True)]
    )


def _draw_uniform(parameter: Tensor, bounds: Tensor) -> None:
    if is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        bounds = distribute_tensor(bounds, parameter.device_mesh, parameter.placements, src_data_rank=None)  # type: ignore[attr-defined]
    parameter.uniform_(-1, 1).mul_(bounds)


# Saved models name the public path, which stays when modules move.
SparseLinear.__module__ = "sparsa.nn"
