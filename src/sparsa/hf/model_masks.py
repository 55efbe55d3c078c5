"""A model's own masks, which transformers describes by a function of indices, as sparse masks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.hf.carrier import Carrier, carrying
from sparsa.hf.functions import ignores_length, user_mask
from sparsa.hf.sequences import Frame, by_sequence
from sparsa.masks import from_function
from sparsa.masks.positions import as_predicate, at_positions
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.env import is_capturing
from sparsa.tensor.tracing import untraced

Predicate = Callable[..., Any]


def build_masks(
    keys: tuple[str, ...],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Predicate,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    **hints: Any,
) -> Carrier:
    """The mask function that transformers calls once per forward pass and kind of layer."""
    device, is_causal = torch.device(device), not _is_named(mask_function, "bidirectional_mask_function")
    # transformers gives this hint for a step on a static cache. A dense row lets that stay inside a CUDA graph.
    is_dense = is_causal and q_length == 1 and not (allow_is_causal_skip or use_vmap)
    is_dense = is_dense and (device.type != "cpu" or forced_backend() == "triton")
    frame = Frame(batch_size, q_length, kv_length, q_offset, kv_offset)
    real, labels = _real_tokens(attention_mask, frame), None
    if not torch.compiler.is_dynamo_compiling():
        labels = _document_labels(mask_function)
    elif real is None and q_length > 1 and not allow_is_causal_skip and _is_named(mask_function, "and_masks"):
        # Dynamo cannot read a closure. Unless something else hides it, a token sees the one before it in its document.
        if use_vmap or getattr(hints.get("config"), "attention_chunk_size", None) or hints.get("local_size") == 1:
            labels = untraced(_document_labels)(mask_function)
        elif q_length == kv_length:
            b, h, i, _ = _indices((batch_size, 1, q_length, 1), device)
            labels = (~mask_function(b, h, i, (i - 1).clamp(min=0))).expand(batch_size, 1, -1, 1).cumsum(2).flatten(1)
    if real is not None and not (is_dense or torch.compiler.is_compiling() or is_capturing()):
        # With no padding, the mask is a band, which needs no plan. transformers' own SDPA takes the same look.
        real = None if real.all() else real

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        kept = mask_function(b, h, i + frame.q_offset, j + kv_offset)
        return kept if real is None else kept & real[b, j + kv_offset]

    shape = batch_size, 1, q_length, kv_length
    own = keeps(*_indices(shape, device)).expand(shape) if is_dense else from_function(keeps, shape, device=device)
    restricted = {}
    # A static cache has keys after the last query; in an encoder, so has another sequence.
    if keys and (frame.filled == frame.positions if not is_causal else _ends_within_keys(frame)):
        restricted = {key: own & _restriction(key, real, labels, frame, is_dense, device) for key in keys}
    may_hide_packing = attention_mask is None and labels is None and q_length > 1 and is_causal
    return carrying(own, restricted, labels is not None, may_hide_packing, is_dense)


def _ends_within_keys(frame: Frame) -> bool:
    return isinstance(frame.q_offset, Tensor) or frame.filled <= frame.positions


def _indices(shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return [torch.arange(size, device=device).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(shape)]


def _real_tokens(attention_mask: Tensor | None, frame: Frame) -> Tensor | None:
    """Bool `(batch, positions)`. As in transformers, positions past the end of the given mask are padding."""
    if attention_mask is None:
        return None
    if attention_mask.dim() != 2 or attention_mask.shape[0] not in (1, frame.batch):
        raise ValueError(f"attention_mask must have shape ({frame.batch}, length), got {tuple(attention_mask.shape)}")
    return F.pad(attention_mask.bool(), (0, frame.positions - attention_mask.shape[1])).expand(frame.batch, -1)


def _is_named(predicate: Any, name: str) -> bool:
    """Whether it is this function of transformers, or was made by it."""
    return hasattr(predicate, "__code__") and predicate.__code__.co_qualname.partition(".")[0] == name


def _document_labels(predicate: Any) -> Tensor | None:
    """transformers hands them on only in a closure."""
    if _is_named(predicate, "packed_sequence_mask_function"):
        return predicate.__closure__[0].cell_contents
    for factor in predicate.__closure__[0].cell_contents if _is_named(predicate, "and_masks") else ():
        if (labels := _document_labels(factor)) is not None:
            return labels
    return None


def _restriction(
    key: str, real: Tensor | None, labels: Tensor | None, frame: Frame, is_dense: bool, device: torch.device
) -> Tensor:
    """The user's mask over each sequence, as if it were alone and not padded. What lies outside is unspecified."""
    if real is None and labels is None and not (is_dense or isinstance(frame.q_offset, Tensor)):
        alone = user_mask(key, frame.q_len, frame.filled).to(device)
        alone = alone[..., frame.kv_offset :] if frame.kv_offset else alone
        return F.pad(alone, (0, frame.positions - frame.filled)) if frame.positions > frame.filled else alone
    if not ignores_length(key):
        mask = by_sequence(key, real, labels, frame, device)
        return mask.to_dense() if is_dense else mask
    positions = torch.arange(frame.positions, device=device).expand(frame.batch, -1)
    if labels is not None:
        starts = torch.where(labels != labels.roll(1, 1), positions, 0)
        positions = positions - starts.cummax(1).values
    elif real is not None:
        positions = (real.cumsum(1) - 1).clamp(min=0)
    queries = (torch.arange(frame.q_len, device=device) + frame.q_offset).clamp(max=frame.positions - 1)
    rows, columns = positions[:, queries], positions[:, frame.kv_offset :]
    whole = user_mask(key, frame.positions, frame.positions)
    if not is_dense:
        return at_positions(whole, rows, columns)
    if torch.compiler.is_compiling():
        return at_positions(whole, rows, columns).to_dense()
    heads = torch.arange(whole._support.entries, device=device)[:, None, None]
    return as_predicate(whole, device).keeps(heads, rows[:, None, :, None], columns[:, None, None])
