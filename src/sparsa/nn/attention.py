"""`torch.nn.MultiheadAttention` on sparsa's kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.attention.api import run_attention
from sparsa.functional.attention.masks import AnyMask
from sparsa.masks import Mask
from sparsa.runtime.backend import forced_backend
from sparsa.tensor import SparseTensor


class MultiheadAttention(torch.nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its constructor and its state dict, that also takes sparse masks."""

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: AnyMask = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """The output, and None in place of the attention weights, which are never formed.

        Args:
            query: As in PyTorch's layer or, with `batch_first`, a jagged tensor `(B, ragged, E)`.
            key: As `query`.
            value: As `query`.
            key_padding_mask: `(B, Lk)`; bool, True at keys to ignore, or float, added to the scores.
            need_weights: Must be False.
            attn_mask: A sparse mask as in `sparsa.attention`, where True takes part; or a dense one as in PyTorch's
                layer, `(Lq, Lk)` or `(B * H, Lq, Lk)`, where True is left out.
            average_attn_weights: Has no effect.
            is_causal: Also leaves out the keys with `j > i`. It needs no `attn_mask`.
        """
        if need_weights:
            raise ValueError("need_weights=True would form the dense weights; use torch.nn.MultiheadAttention for them")
        self._check_inputs(query, key, value)
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        mask = self._mask(attn_mask, q.shape[0])
        if query.is_nested and is_causal and mask is None:
            mask = "causal"
        dropout_p = self.dropout if self.training else 0.0
        out = run_attention(
            q,
            k,
            v,
            mask,
            backend=forced_backend(),
            bias=None if key_padding_mask is None else _padding_bias(key_padding_mask, k, query.dim() == 3),
            dropout_p=dropout_p,
            sinks=torch.zeros(self.num_heads, device=q.device) if self.add_zero_attn else None,
            return_lse=self.bias_k is not None,
            is_causal=is_causal,
        )
        if self.bias_k is not None:
            out = self._with_learned_key(q, out[0], out[1], dropout_p)
        return self.out_proj(self._merge_heads(out, query.dim())), None

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        widths = (self.embed_dim, self.kdim, self.vdim)
        ranked = query.dim() in (2, 3) and query.dim() == key.dim() == value.dim()
        if not ranked or (query.shape[-1], key.shape[-1], value.shape[-1]) != widths:
            raise ValueError(
                f"query, key and value must all have 2 or all 3 dimensions, and {widths} features, "
                f"got shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
            )
        if query.is_nested and (not self.batch_first or self.bias_k is not None):
            raise ValueError("a jagged batch needs batch_first=True and add_bias_kv=False")

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value:
            return list(F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        else:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [F.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(0) if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _merge_heads(self, out: Tensor, rank: int) -> Tensor:
        out = out.transpose(1, 2).flatten(2)
        return out.squeeze(0) if rank == 2 else out if self.batch_first else out.transpose(0, 1)

    def _mask(self, mask: Any, batch: int) -> AnyMask:
        if isinstance(mask, Mask) and mask.dim() == 3 and batch > 1 and mask.shape[0] == batch * self.num_heads:
            return mask.unflatten(0, (batch, self.num_heads))
        if not isinstance(mask, Tensor) or isinstance(mask, (Mask, SparseTensor)):
            return mask
        if mask.dim() == 3:
            if mask.shape[0] != batch * self.num_heads:
                raise ValueError(f"a 3-D attn_mask needs {batch * self.num_heads} entries, got {tuple(mask.shape)}")
            mask = mask.unflatten(0, (batch, self.num_heads))
        return ~mask if mask.dtype == torch.bool else mask

    def _with_learned_key(self, q: Tensor, out: Tensor, lse: Tensor, dropout_p: float) -> Tensor:
        """The output as if `bias_k` and `bias_v` were one more key and value, which every query sees."""
        assert self.bias_k is not None and self.bias_v is not None
        key, value = (x.view(self.num_heads, 1, self.head_dim) for x in (self.bias_k, self.bias_v))
        score = (q.to(lse.dtype) * key).sum(-1) / math.sqrt(self.head_dim)
        share = torch.sigmoid(score - lse)[..., None]
        return (out * (1 - share) + F.dropout(share, dropout_p) * value).to(out.dtype)


def _padding_bias(padding: Tensor, k: Tensor, batched: bool) -> Tensor:
    if isinstance(padding, (Mask, SparseTensor)):
        raise TypeError(
            f"key_padding_mask must be a dense tensor, True at keys to ignore, got a {type(padding).__name__}; "
            "join sparsa.masks.padding to the attention mask with & instead"
        )
    if k.is_nested:
        raise ValueError("a jagged batch has no padding, so it takes no key_padding_mask")
    expected = (k.shape[0], k.shape[2]) if batched else (k.shape[2],)
    if padding.shape != expected:
        raise ValueError(f"key_padding_mask must have shape {expected}, got {tuple(padding.shape)}")
    bias = torch.where(padding, -math.inf, 0.0) if padding.dtype == torch.bool else padding
    return bias[..., None, None, :]


# A pickled layer names the public path, which stays when modules move.
MultiheadAttention.__module__ = "sparsa.nn"
