"""The masks of a decoding step on a GPU, as one row of bools for each sequence. One launch builds them.

The host bounds such a step, so this is worth a kernel. `model_masks` has its twin in plain PyTorch.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from sparsa.hf.sequences import Frame
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.plan import Planned, empty, observed
from sparsa.runtime.specs import Spec
from sparsa.runtime.symbols import either, smaller
from sparsa.scores.triton import emitted, kernel_inputs

_LANES, _MOST_PARTS = tl.constexpr(2048), 32


def _plan(real: Any, allowed: Any, whole: Any, heads: int, frame: Frame, device: torch.device) -> tuple[Any, ...]:
    """The model's own mask, `(B, 1, 1, keys)`; the same within the predicate `whole`; and each row's number of keys.

    `real` is the 2-D attention mask or None. `allowed` is `(B, keys)`, or None where the model is plainly causal.
    """
    batch, keys, is_read = frame.batch, frame.kv_len, isinstance(frame.q_offset, Spec)
    own, lengths = empty((batch, 1, 1, keys), torch.bool, device), empty((batch,), torch.int32, device)
    restricted = rule = None
    if whole is not None:
        restricted = empty((batch, heads, 1, keys), torch.bool, device)
        rule = observed(emitted)(whole.expression).value, kernel_inputs(whole)
    if real is not None:
        real = real, either(real.shape[0] > 1, real.stride(0), 0), real.stride(1), real.shape[1]
    parts = smaller(ceil_div(keys, _LANES.value), _MOST_PARTS)
    sizes = parts, keys, heads, frame.kv_offset, 0 if is_read else frame.q_offset
    given = real, None if allowed is None else (allowed, *allowed.stride()), frame.q_offset if is_read else None
    launch(step_masks, batch * parts, own, restricted, lengths, *given, rule, sizes, num_warps=8)
    return own, restricted, lengths


step_rows = Planned(_plan, lambda real, allowed, whole, *_: whole and whole.expression)


@triton.jit
def _is_real(real: tl.tuple, batch: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(real[0] + batch * real[1] + tokens.to(tl.int64) * real[2], tokens < real[3], 0) != 0


@triton.jit
def step_masks(
    own: tl.tensor, restricted: tl.tensor, lengths: tl.tensor, real: tl.tuple, allowed: tl.tuple, query: tl.tensor,
    rule: tl.tuple, sizes: tl.tuple,
) -> None:  # fmt: skip
    """A token's position counts the real ones before it. Each program counts those itself."""
    parts, keys, heads, first_token, token = sizes
    batch, lanes, share = (tl.program_id(0) // parts).to(tl.int64), tl.arange(0, _LANES), tl.cdiv(keys, parts * _LANES)
    left = tl.program_id(0) % parts * share * _LANES
    if query is not None:
        token += tl.load(query).to(tl.int32)
    tl.store(lengths + batch, keys, left == 0)
    last = tl.minimum(token, first_token + keys - 1)
    position, before = last, first_token + left
    if real is not None and restricted is not None:
        up_to_query, up_to_left = lanes * 0, lanes * 0
        for top in tl.range(0, tl.maximum(last + 1, before), _LANES, loop_unroll_factor=4):
            counts = _is_real(real, batch, top + lanes).to(tl.int32)
            up_to_query += tl.where(top + lanes <= last, counts, 0)
            up_to_left += tl.where(top + lanes < before, counts, 0)
        position, before = tl.sum(up_to_query) - 1, tl.sum(up_to_left)
    for corner in range(left, tl.minimum(left + share * _LANES, keys), _LANES):
        columns = corner + lanes
        exist = columns < keys
        is_real = exist
        if real is not None:
            is_real &= _is_real(real, batch, first_token + columns)
        if allowed is None:
            kept = is_real & (first_token + columns <= token)
        else:
            kept = is_real & tl.load(allowed[0] + batch * allowed[1] + columns * allowed[2], exist, False)
        tl.store(own + batch * keys + columns, kept, exist)
        if restricted is not None:
            positions = tl.maximum(before + tl.cumsum(is_real.to(tl.int32)) - 1, 0)
            before += tl.sum(is_real.to(tl.int32))
            for head in range(heads):
                seen = kept & rule[0](rule[1], head, tl.maximum(position, 0), positions)
                tl.store(restricted + (batch * heads + head) * keys + columns, seen, exist)
