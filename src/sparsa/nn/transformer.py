"""Sparse masks in PyTorch's transformer modules, which would turn them into dense floats."""

import functools
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from sparsa.masks import Mask
from sparsa.nn.attention import MultiheadAttention
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor

Model = TypeVar("Model", bound=nn.Module)


def accept_masks(model: Model) -> Model:
    """Makes PyTorch's attention and transformer modules in `model` take a `Mask`, in place. Returns `model`.

    In a sparse mask True takes part; in a dense one, and in a key padding mask, True is still left out. Parameters and
    the state dict do not change, and a call with no sparse mask runs PyTorch's own code.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = [module for module in model.modules() if isinstance(module, tuple(_VARIANTS))]
    if not found:
        raise ValueError(f"this {type(model).__name__} holds no torch.nn.MultiheadAttention")
    for module in found:
        if not isinstance(module, _Accepting | MultiheadAttention):
            module.__class__ = _accepting(type(module))  # type: ignore[arg-type]
    return model


def _is_sparse(mask: object) -> bool:
    return isinstance(mask, (Mask, SparseTensor, Pattern))


class _Accepting(nn.Module):
    _original: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The class has no name to be found by, so a pickle converts a blank module, and then fills it."""
        blank = object.__new__(self._original)
        nn.Module.__init__(blank)
        return accept_masks, (blank,), self.__getstate__()


class _Attention(_Accepting, MultiheadAttention):
    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool | None = None,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        inputs, rest = (query, key, value, key_padding_mask), (attn_mask, average_attn_weights, is_causal)
        if _is_sparse(attn_mask):
            return MultiheadAttention.forward(self, *inputs, bool(need_weights), *rest)
        return nn.MultiheadAttention.forward(self, *inputs, need_weights is None or need_weights, *rest)


class _EncoderLayer(_Accepting, nn.TransformerEncoderLayer):
    def forward(
        self, src: Tensor, src_mask: Any = None, src_key_padding_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        if not _is_sparse(src_mask):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        seen = self._sa_block(self.norm1(src) if self.norm_first else src, src_mask, src_key_padding_mask, is_causal)
        if self.norm_first:
            attended = src + seen
            return attended + self._ff_block(self.norm2(attended))
        attended = self.norm1(src + seen)
        return self.norm2(attended + self._ff_block(attended))


class _Encoder(_Accepting, nn.TransformerEncoder):
    def forward(
        self, src: Tensor, mask: Any = None, src_key_padding_mask: Tensor | None = None, is_causal: bool | None = None
    ) -> Tensor:
        if not _is_sparse(mask):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


class _Decoder(_Accepting, nn.TransformerDecoder):
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        # Without a hint, PyTorch compares the mask with a dense causal one.
        hint = bool(tgt_is_causal) if _is_sparse(tgt_mask) else tgt_is_causal
        paddings = tgt_key_padding_mask, memory_key_padding_mask
        return super().forward(tgt, memory, tgt_mask, memory_mask, *paddings, hint, memory_is_causal)


# A decoder's layer and `nn.Transformer` only hand their masks on.
_VARIANTS: dict[type, type] = {
    nn.MultiheadAttention: _Attention,
    nn.TransformerEncoderLayer: _EncoderLayer,
    nn.TransformerEncoder: _Encoder,
    nn.TransformerDecoder: _Decoder,
}


@functools.cache
def _accepting(original: type) -> type:
    """A user's subclass keeps its own methods, and `super()` in them finds the variant."""
    variant = next(variant for base, variant in _VARIANTS.items() if issubclass(original, base))
    bases = (variant,) if original in _VARIANTS else (original, variant)
    return type(original.__name__, bases, {"_original": original})


# A pickled model names the public path, which stays when modules move.
accept_masks.__module__ = "sparsa.nn"
