"""`sparsa.attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention import jagged
from sparsa.functional.attention.by_length import attention_by_length
from sparsa.functional.attention.cache import try_kernels
from sparsa.functional.attention.checks import check_activation, checked_inputs, checked_number, checked_options
from sparsa.functional.attention.masks import AnyMask, is_float_mask, resolve_bias, resolve_mask, split_float_mask
from sparsa.functional.attention.plain import try_plain, try_plain_step
from sparsa.functional.attention.relative import Relative, flatten_terms, relative_operands
from sparsa.functional.attention.score_mod import ScoreMod, passable, traced_function
from sparsa.kernels.attention import op
from sparsa.kernels.attention.call import Call, IntoCall, scored
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.torch_private.nested import jagged_values
from sparsa.tensor import traced


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | Pattern | str | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0,  # an int: under dynamic=True, a float makes the compiler trace everything twice
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    relative: Sequence[Relative] | None = None,
    activation: str = "softmax",
    out_scale: float | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Any:
    """Fused attention over the entries that `mask` keeps, differentiable in every float tensor.

    Scores are built in this order: scale, soft cap, relative terms, ALiBi, bias, `score_mod`, mask. A query with
    nothing to attend to gives 0, and gets gradient 0.

    Args:
        q: `(B, H, Lq, D)`, or a jagged nested tensor `(B, H, ragged, D)`.
        k: `(B, Hk, Lk, D)`, where `Hk` divides `H`.
        v: `(B, Hk, Lk, Dv)`.
        mask: A `Mask`, a `Pattern`, a sparse or dense tensor (bool: True takes part; float: added to the scores),
            `"causal"` (the last query lines up with the last key) or None. Leading dimensions broadcast. A jagged
            batch takes None, `"causal"` or a plain band such as `sliding_window`, and applies it to each sequence.
        scale: Multiplies `q . k`; `1 / sqrt(D)` by default.
        bias: Added to the scores. Dense and broadcastable, or sparse, with absent entries 0.
        dropout_p: The probability of dropping each weight.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: `(H,)` or `(B, H)`; adds `-slope * |i + Lk - Lq - j|`.
        sinks: `(H,)`; one more logit per head in the softmax's denominator.
        relative: Up to 8 `Relative` terms.
        activation: `"softmax"`, or `"silu"`, `"relu"` or `"identity"` applied to each score.
        out_scale: Multiplies the output; 1 by default.
        return_lse: Whether to return each row's log-sum-exp too.
        score_mod: `score_mod(score, b, h, i, j)` gives each new score from scalars, as in FlexAttention. The tensors
            and numbers that it reads are read at every call, and the tensors get gradients.
        kv_lengths: `(B,)`; how many of its keys each item has. Query `r` is then at position `kv_lengths[b] - Lq + r`,
            and takes that row of a mask or a bias of shape `(..., Lk, Lk)`.
        page_table: `(B, pages)`; each item's pages in `k` and `v`, which are then `(all pages, Hk, page size, D)`. It
            needs `kv_lengths`, and gives no gradients.

    Returns:
        The output `(B, H, Lq, Dv)`, in `q`'s memory order; with `return_lse`, also `lse` `(B, H, Lq)`, in float32
        (float64 for float64 inputs).
    """
    is_plain = bias is softcap is alibi_slopes is sinks is relative is out_scale is score_mod is None  # type: ignore[comparison-overlap]
    is_plain = is_plain and activation == "softmax" and dropout_p == 0 and not return_lse
    if kv_lengths is not None or page_table is not None:
        if is_plain and (out := try_plain_step(q, k, v, mask, scale, kv_lengths, page_table)) is not None:
            return out
        given: Any = q, k, v, mask, kv_lengths, page_table
        options: Any = {"scale": scale, "bias": bias, "softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
        if not relative and activation == "softmax" and dropout_p == 0:
            function = None if score_mod is None else passable(score_mod, q)
            found = try_kernels(*given, backend=forced_backend(), out_scale=out_scale, score_mod=function, **options)
            if len(found):
                return found if return_lse else found[0]
        return attention_by_length(
            attention, *given, dropout_p=dropout_p, relative=relative, activation=activation, out_scale=out_scale,
            return_lse=return_lse, score_mod=score_mod, **options,
        )  # fmt: skip
    if is_plain and (out := try_plain(q, k, v, mask, scale)) is not None:
        return out
    return run_attention(
        q, k, v, mask, backend=forced_backend(), scale=scale, bias=bias, dropout_p=dropout_p, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, relative=() if relative is None else flatten_terms(relative),
        activation=activation, out_scale=out_scale, return_lse=return_lse,
        score_mod=None if score_mod is None else passable(score_mod, q),
    )  # fmt: skip


def run_attention(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask, **options: Any) -> Any:
    """`attention`, with the keywords of `dense_attention`."""
    if type(q) is Tensor or not (isinstance(q, Tensor) and q.is_nested):
        return _dense_attention(q, k, v, mask, **options)
    jagged.check_batch(q, k, v, mask)
    # Packing keeps the distances between queries and keys only if both are packed alike.
    options["offsets"] = [
        jagged.offsets_of(x) for x in ((q, k, v) if options.get("alibi_slopes") is None else (q, k, v, q))
    ]
    options["relative"] = [
        [x.values() if isinstance(x, Tensor) and x.is_nested else x for x in term]
        for term in options.get("relative", ())
    ]
    packed = [jagged_values(x).unsqueeze(0) for x in (q, k, v)]
    results = _dense_attention(packed[0], packed[1], packed[2], mask, **options)
    if options.get("return_lse"):
        return jagged.unpack(results[0], q, k, v), jagged.unpack(results[1], q, k, v)
    return jagged.unpack(results, q, k, v)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask,
    *,
    backend: str | None,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    relative: Sequence[Sequence[Any]] = (),  # the fields of each `Relative`
    activation: str = "softmax",
    out_scale: float | None = None,
    return_lse: bool = False,
    score_mod: Any = None,  # from `passable`
    is_causal: bool = False,  # PyTorch's: the first query lines up with the first key
    mask_shape: Sequence[int] | None = None,  # of a `Mask` with several batch dimensions, once those are merged
    offsets: list[Tensor] | None = None,  # of a packed jagged batch, as in `MaskSource`
    out: Tensor | None = None,  # for the compiler, when no gradient is wanted
) -> Any:
    """Checks the arguments, and calls the operator."""
    q, k, v, sizes, key_heads = checked_inputs(q, k, v)
    if offsets is not None:
        kept, lead = jagged.source_of(mask, offsets, q), (1, 1)
    else:
        if is_float_mask(mask):
            mask, bias = split_float_mask(mask, bias, q, sizes, activation)
        kept, lead = resolve_mask(mask, q, sizes, key_heads, is_causal, mask_shape)
    if activation != "softmax":
        check_activation(activation, sinks is not None, return_lse)
    scale, softcap, out_scale, alibi_slopes, sinks = checked_options(q, scale, softcap, out_scale, alibi_slopes, sinks)
    bias, bias_pattern, bias_lead = (None, None, (1, 1)) if bias is None else resolve_bias(bias, q, sizes)
    table, q_coords, k_coords, bounds = relative_operands(relative, q, sizes) if relative else (None, None, None, ())
    dropout_p = 0.0 if dropout_p == 0 else checked_number("dropout_p", dropout_p, 0, 1)
    if dropout_p == 1:
        dropout_p = out_scale = 0.0
    seed = torch.randint(2**31, (2,), device=q.device) if dropout_p else None

    call = Call(
        q, k, v, bias, alibi_slopes, sinks, table, q_coords, k_coords, seed, kept, bias_pattern, lead, bias_lead,
        bounds, scale, softcap, activation, out_scale, dropout_p, backend, split_lse=True,
    )  # fmt: skip
    if score_mod is not None:
        result, lse = op.scored_attention(scored(traced_function(score_mod, q, sizes, offsets), call))
        out = result if out is None else out.copy_(result)
    else:
        out, lse = op.attention(call) if out is None else (out, op.attention_into(IntoCall(out, *call)))
    return (out, lse[0]) if return_lse else out


_dense_attention = traced(dense_attention)
