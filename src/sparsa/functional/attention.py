"""`sparsa.attention`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.functional import attention_jagged as jagged
from sparsa.functional.attention_checks import (
    Sizes,
    check_activation,
    check_dense,
    check_float_beside,
    checked_inputs,
    checked_number,
)
from sparsa.functional.attention_masks import (
    AnyMask,
    Entries,
    is_float_mask,
    resolve_bias,
    resolve_mask,
    split_float_mask,
    top_left_causal,
)
from sparsa.functional.attention_relative import Relative, flatten_terms, relative_operands
from sparsa.kernels.attention.call import Operands, Settings
from sparsa.kernels.attention.mask_source import MaskSource
from sparsa.kernels.attention.op import attend, attend_into, attend_traced, is_traced
from sparsa.kernels.attention.passes import accumulator_dtype
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.torch_private.nested import jagged_values
from sparsa.tensor import traced

__all__ = ["attention"]


class Options(NamedTuple):
    """The back end that was forced, the keywords of `attention`, and what only PyTorch's spellings need."""

    backend: str | None
    scale: float | None = None
    bias: Tensor | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    relative: Sequence[Sequence[Any]] = ()  # the fields of each `Relative`
    activation: str = "softmax"
    out_scale: float | None = None
    return_lse: bool = False
    is_causal: bool = False  # PyTorch's: the first query lines up with the first key
    mask_shape: Sequence[int] | None = None  # of a `Mask` with several batch dimensions, once those are merged
    out: Tensor | None = None  # for the compiler, when no gradient is wanted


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
) -> Any:
    """Fused attention over the entries that `mask` keeps, differentiable in every float tensor.

    Scores are built in this order: scale, soft cap, relative terms, ALiBi, bias, mask. A query with nothing to attend
    to gives 0, and gets gradient 0.

    Args:
        q: `(B, H, Lq, D)`, or a jagged nested tensor `(B, H, ragged, D)`.
        k: `(B, Hk, Lk, D)`, where `Hk` divides `H`.
        v: `(B, Hk, Lk, Dv)`.
        mask: A `Mask`, a `Pattern`, a sparse or dense tensor (bool: True takes part; float: added to the scores),
            `"causal"` (the last query lines up with the last key) or None. Leading dimensions broadcast.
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

    Returns:
        The output `(B, H, Lq, Dv)`, in `q`'s memory order; with `return_lse`, also `lse` `(B, H, Lq)`, in float32
        (float64 for float64 inputs).
    """
    terms = () if relative is None else flatten_terms(relative)
    return run_attention(
        q, k, v, mask, forced_backend(),
        scale, bias, dropout_p, softcap, alibi_slopes, sinks, terms, activation, out_scale, return_lse,
    )  # fmt: skip


def run_attention(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask, *keywords: Any) -> Any:
    """`attention`, with the fields of `Options` in their order."""
    if type(q) is not Tensor and isinstance(q, Tensor) and q.is_nested:
        return _jagged_attention(q, k, v, mask, Options(*keywords))
    return _dense_attention(q, k, v, mask, *keywords)


@traced
def _dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask, *keywords: Any) -> Any:
    options = Options(*keywords)
    q, k, v, sizes, key_heads = checked_inputs(q, k, v)
    if is_float_mask(mask):
        assert isinstance(mask, Tensor)
        mask, bias = split_float_mask(mask, options.bias, q, sizes, options.activation)
        options = options._replace(bias=bias)
    entries = resolve_mask(mask, sizes, key_heads, is_traced(q), options.mask_shape)
    out, lse = _attend(q, k, v, top_left_causal(entries) if options.is_causal else entries, sizes, options)
    return (out, lse) if options.return_lse else out


def _jagged_attention(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask, options: Options) -> Any:
    jagged.check_batch(q, k, v, mask)
    # Packing keeps the distances between queries and keys only if both are packed alike.
    offsets = [jagged.offsets_of(x) for x in ((q, k, v) if options.alibi_slopes is None else (q, k, v, q))]
    terms = [[x.values() if isinstance(x, Tensor) and x.is_nested else x for x in term] for term in options.relative]
    packed = [jagged_values(x).unsqueeze(0) for x in (q, k, v)]
    out, lse = _packed_attention(packed, offsets, mask is not None, *options._replace(relative=terms))
    out = jagged.unpack(out, q, k, v)
    return (out, jagged.unpack(lse, q, k, v)) if options.return_lse else out


@traced
def _packed_attention(packed: list[Tensor], offsets: list[Tensor], causal: bool, *keywords: Any) -> Any:
    q, k, v, sizes, _ = checked_inputs(*packed)
    return _attend(q, k, v, jagged.sequence_entries(q, k, offsets, causal), sizes, Options(*keywords))


def _per_head(name: str, x: Tensor, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x` as a contiguous tensor of `shape`, whose last dimension it must have, typed like lse."""
    check_dense(name, x)
    check_float_beside(name, x, q)
    if x.shape not in (shape, shape[-1:]):
        choices = " or ".join(dict.fromkeys([str(shape[-1:]), str(shape)]))
        raise ValueError(f"{name} must have shape {choices}, got {tuple(x.shape)}")
    return x.to(accumulator_dtype(q.dtype)).expand(shape).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, entries: Entries, sizes: Sizes, options: Options) -> tuple[Tensor, Tensor]:
    """`out` and `lse` for checked inputs and a resolved mask; the options are checked here."""
    backend, scale, bias, dropout_p, softcap, slopes, sinks, terms, activation, out_scale, return_lse, *_ = options
    if activation != "softmax":
        check_activation(activation, sinks is not None, return_lse)
    if scale is not None:
        scale = checked_number("scale", scale)
    if softcap is not None and (softcap := checked_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, got {softcap}")
    out_scale = 1.0 if out_scale is None else checked_number("out_scale", out_scale)
    if slopes is not None:
        slopes = _per_head("alibi_slopes", slopes, q, sizes[:2])
    if sinks is not None:
        sinks = _per_head("sinks", sinks, q, sizes[1:2])
    bias, bias_pattern, bias_lead = (None, None, (1, 1)) if bias is None else resolve_bias(bias, q, sizes)
    table, q_coords, k_coords, bounds = relative_operands(terms, q, sizes) if terms else (None, None, None, ())
    dropout_p = 0.0 if dropout_p == 0 else checked_number("dropout_p", dropout_p, 0, 1)
    if dropout_p == 1:
        dropout_p = out_scale = 0.0
    seed = torch.randint(2**31, (2,), device=q.device) if dropout_p else None

    operands = Operands(q, k, v, bias, slopes, sinks, table, q_coords, k_coords, seed)
    settings = Settings(entries.lead, bias_lead, bounds, scale, softcap, activation, out_scale, dropout_p, backend)
    if options.out is not None:
        return attend_into(options.out, operands, entries.kept, bias_pattern, settings)
    if isinstance(entries.kept, MaskSource):
        return attend_traced(operands, entries.kept, bias_pattern, settings)
    return attend(operands, entries.kept, bias_pattern, settings)
