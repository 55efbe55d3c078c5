"""The public names of `torch.nn.attention.flex_attention`, computed by `sparsa.attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from sparsa.compat._block_masks import DescribedBlockMask, mask_of
from sparsa.functional.attention.api import attention
from sparsa.functional.attention.score_mod import ScoreMod
from sparsa.masks.function import MaskFunction

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_SHARPNESS = 2.0**40


def create_block_mask(
    mask_mod: MaskFunction,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    *more: Any,
    **options: Any,
) -> BlockMask:
    """A `BlockMask` that holds `sparsa.masks.from_function`. Its lists of blocks are made only if they are read."""
    device = (torch.accelerator.current_accelerator(True) or "cpu") if device is None else device
    shape = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    return DescribedBlockMask(mask_mod, shape, device, BLOCK_SIZE, more, options)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As PyTorch's. It needs no `torch.compile`, has gradients on a CPU too, and ignores `kernel_options`."""
    if return_lse and return_aux is not None:
        raise ValueError(f"give return_lse or return_aux, not both; got {return_lse} and {return_aux}")
    if query.dim() == key.dim() == value.dim() == 4:
        if not enable_gqa and query.shape[1] != key.shape[1]:
            raise ValueError(f"{query.shape[1]} query heads and {key.shape[1]} key heads need enable_gqa=True")
        if query.shape[0] != 1 and key.shape[0] == value.shape[0] == 1:
            key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    if key.element_size() == value.element_size() == 1 and key.is_floating_point():
        key, value = key.to(query.dtype), value.to(query.dtype)
    mask = None if block_mask is None else mask_of(block_mask, query.shape[-2], key.shape[-2], query.shape[:2])
    wants_lse = return_lse or (return_aux is not None and bool(return_aux.lse or return_aux.max_scores))
    results = attention(query, key, value, mask, scale=scale, return_lse=wants_lse, score_mod=score_mod)
    if return_aux is None:
        return results
    out, lse = results if wants_lse else (results, None)
    highest = None
    if return_aux.max_scores:
        highest = _highest(query, key, value, mask, scale, score_mod)
        highest = torch.where(highest.isfinite(), highest, results[1].detach())  # A huge score is its own lse.
    return out, AuxOutput(lse if return_aux.lse else None, highest)


def _highest(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, score_mod: ScoreMod | None) -> Tensor:
    """Each row's greatest score is the log-sum-exp of its scores at a temperature near 0."""

    def sharpened(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        # Adding 0 makes a kernel round the score before it scales it, which it then does exactly.
        return ((score if score_mod is None else score_mod(score, b, h, i, j)) + 0.0) * _SHARPNESS

    with torch.no_grad():
        return attention(q, k, v, mask, scale=scale, return_lse=True, score_mod=sharpened)[1] / _SHARPNESS
