"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsa.functional.attention import attention
from sparsa.hf.carrier import Carrier
from sparsa.hf.functions import user_mask
from sparsa.masks import Mask, causal, selected
from sparsa.nn.pretrained import MASK

# Models hand attention every keyword that they were called with. These do not change its result; any other might.
_IRRELEVANT = frozenset(
    """
    cache_position cu_seq_lens_k deterministic encoder_attention_mask encoder_hidden_states inputs_embeds
    interpolate_pos_encoding labels logits_to_keep max_length_k max_length_q mm_token_type_ids num_items_in_batch
    output_hidden_states output_router_logits position_embeddings position_ids return_dict seq_idx shift_labels
    token_type_ids use_cache
    """.split()  # noqa: SIM905
)


def attend(
    keys: tuple[str, ...],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    indices: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The output as `(B, Lq, H, D)`, and no attention weights."""
    layer = type(module).__name__
    if output_attentions:
        raise NotImplementedError("fused attention forms no attention weights; call without output_attentions=True")
    if unknown := [name for name, given in others.items() if given is not None and name not in _IRRELEVANT]:
        raise NotImplementedError(f"{layer} passes {', '.join(unknown)} to its attention, which sparsa.hf cannot serve")
    packed = isinstance(attention_mask, Carrier) and attention_mask.packed
    packed = packed and not (torch.compiler.is_compiling() and others.get("use_cache"))  # There it is only a guess.
    if cu_seq_lens_q is not None and cu_seq_lens_q.shape[0] - 1 > query.shape[0] and not packed:
        raise NotImplementedError(
            "cu_seq_lens_q describes packed sequences that the model's mask does not; pass position_ids that restart "
            "with each sequence, use_cache=False and no attention_mask"
        )
    if isinstance(attention_mask, Carrier) and attention_mask.may_hide_packing and not torch.compiler.is_compiling():
        attention_mask.may_hide_packing = False  # One look, which waits for a GPU, serves all layers.
        _refuse_packing(others.get("position_ids"), query.shape[2])
    restrict = getattr(module, MASK, None) if keys else None
    if restrict is not None and restrict not in keys:
        raise RuntimeError(f"{layer} lost its mask when a model with the same config was enabled; enable it again")

    mask: Tensor | None
    lengths = None
    if indices is not None:
        if restrict is not None:
            raise NotImplementedError(f"{layer} picks its own keys; leave it out of the mask with include=")
        mask = _picked(indices, attention_mask, key.shape[2])
    elif isinstance(attention_mask, Carrier):
        mask = attention_mask.own if restrict is None else attention_mask.restricted.get(restrict)
        lengths = attention_mask.lengths
        if mask is None:
            raise NotImplementedError(f"{layer} attends across sequences, where a self-attention mask has no meaning")
    elif attention_mask is None:
        if sliding_window is not None:
            raise NotImplementedError(f"{layer} asks for a sliding window of {sliding_window} but built no mask for it")
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _mask_of_unmasked_layer(restrict, bool(is_causal), query.shape[2], key.shape[2])
    elif restrict is None and attention_mask.dim() == 4:
        mask = attention_mask
    else:
        raise NotImplementedError(
            f"{layer} got a ready attention mask of shape {tuple(attention_mask.shape)}, which does not tell where its "
            "sequences start; pass a (batch, length) attention_mask, or a 4-D one with no mask function enabled"
        )
    out = attention(
        query, key, value, mask, scale=scaling, bias=position_bias, dropout_p=dropout, softcap=softcap, sinks=s_aux,
        kv_lengths=lengths,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def _picked(indices: Tensor, dense: Tensor | None, kv_len: int) -> Mask:
    """The keys of an indexer, `(B, Lq, K)` or `(B, heads, Lq, K)`, without any that the model's dense mask hides."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    if dense is not None:
        shape = torch.broadcast_shapes(indices.shape[:-1], dense.shape[:-1])
        indices = indices.expand(*shape, -1)
        seen = dense.expand(*shape, -1).gather(3, indices.long().clamp(0, kv_len - 1))
        indices = indices.where(seen if seen.dtype == torch.bool else seen == 0, -1)
    return selected(indices, kv_len)


def _refuse_packing(positions: Tensor | None, q_len: int) -> None:
    """transformers looks for packed sequences only when there is no cache, and one is made by default."""
    if (
        positions is not None
        and positions.shape[1:] == (q_len,)
        and ((positions[:, 1:] == 0) & (positions[:, :-1] > 0)).any()
    ):
        raise NotImplementedError(
            "position_ids restart, as for packed sequences, but the model's mask lets them see each other; "
            "pass use_cache=False"
        )


def _mask_of_unmasked_layer(restrict: str | None, is_causal: bool, q_len: int, kv_len: int) -> Mask | None:
    """For layers that build no mask, as in vision models."""
    is_causal = is_causal and q_len > 1
    if q_len != kv_len and (is_causal or restrict is not None):
        raise NotImplementedError(f"the model built no mask that lines {q_len} queries up with {kv_len} keys")
    if restrict is None:
        return causal(q_len) if is_causal else None
    mask = user_mask(restrict, q_len, kv_len)
    return mask & causal(q_len) if is_causal else mask  # type: ignore[return-value]
