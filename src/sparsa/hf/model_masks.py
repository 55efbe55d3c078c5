"""A model's own masks, which transformers describes by a function of indices, as sparse masks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.hf.carrier import Carrier, carrying
from sparsa.hf.functions import ignores_length, user_mask
from sparsa.hf.sequences import Frame, by_sequence
from sparsa.masks import Mask, from_function
from sparsa.masks.positions import as_predicate, at_positions
from sparsa.runtime.backend import forced_backend, unavailable
from sparsa.runtime.env import is_capturing
from sparsa.runtime.torch_private.interception import dispatch_is_intercepted
from sparsa.support.formulas import row_predicate
from sparsa.support.support import Support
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
) -> Carrier | None:
    """The mask function that transformers calls once per forward pass and kind of layer."""
    device, is_causal = torch.device(device), not _is_named(mask_function, "bidirectional_mask_function")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    is_step = is_causal and q_length == 1 and not use_vmap and (device.type != "cpu" or forced_backend() == "triton")
    # transformers gives this hint for a step on a static cache. A dense row lets that stay inside a CUDA graph.
    is_dense, frame = is_step and not allow_is_causal_skip, Frame(batch_size, q_length, kv_length, q_offset, kv_offset)
    _check_padding(attention_mask, frame)
    if q_length == 1 and not torch.compiler.is_compiling():
        if not keys and allow_is_causal_skip and _sees_all(mask_function, attention_mask, frame, hints.get("config")):
            return None
        if is_step and _has_kernel(keys, mask_function, attention_mask, frame, device):
            return _step(keys, mask_function, attention_mask, frame, is_dense, device)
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
    lengths = torch.full((batch_size,), kv_length, dtype=torch.int32, device=device) if is_dense else None
    return carrying(own.contiguous() if is_dense else own, restricted, labels is not None, may_hide_packing, lengths)


def _sees_all(mask_function: Predicate, attention_mask: Tensor | None, frame: Frame, config: Any) -> bool:
    """Whether a single query needs no mask. As in transformers' own SDPA, the look at the padding waits for a GPU."""
    if not _is_named(mask_function, "causal_mask_function") or getattr(config, "sliding_window", None) is not None:
        return False
    if isinstance(frame.q_offset, Tensor) or frame.filled != frame.positions or is_capturing():
        return False
    return attention_mask is None or (attention_mask.shape[1] == frame.positions and bool(attention_mask.all()))


def _has_kernel(
    keys: tuple[str, ...], mask_function: Predicate, attention_mask: Tensor | None, frame: Frame, device: torch.device
) -> bool:
    tensors = [x for x in (attention_mask, frame.q_offset) if isinstance(x, Tensor)]
    if forced_backend() == "reference" or unavailable("triton", device) or not (frame.batch and frame.kv_len):
        return False
    is_plain = all(x.device == device for x in tensors) and not dispatch_is_intercepted()
    return (
        is_plain
        and _ends_within_keys(frame)
        and _document_labels(mask_function) is None
        and all(map(ignores_length, keys))
    )


def _step(
    keys: tuple[str, ...],
    mask_function: Predicate,
    real: Tensor | None,
    frame: Frame,
    is_dense: bool,
    device: torch.device,
) -> Carrier:
    from sparsa.hf.steps import step_rows

    allowed, rows = None, {}
    if not _is_named(mask_function, "causal_mask_function"):
        b, h, i, j = _indices(shape := (frame.batch, 1, 1, frame.kv_len), device)
        allowed = mask_function(b, h, i + frame.q_offset, j + frame.kv_offset).expand(shape)[:, 0, 0]
    for key in keys or (None,):
        whole = None if key is None else user_mask(key, frame.positions, frame.positions)
        rule = (None, 1) if whole is None else (as_predicate(whole, device), whole._support.entries)
        own, rows[key], lengths = step_rows(real, allowed, *rule, frame, device)

    def held(row: Tensor) -> Tensor:
        """All layers share a `Mask`'s lists of keys, but a graph cannot hold one."""
        return row if is_dense else Mask._of(Support(row.shape, row_predicate(row.view(-1, frame.kv_len))), device)

    return carrying(held(own), {key: held(rows[key]) for key in keys}, False, False, lengths)


def _ends_within_keys(frame: Frame) -> bool:
    return isinstance(frame.q_offset, Tensor) or frame.filled <= frame.positions


def _indices(shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return [torch.arange(size, device=device).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(shape)]


def _check_padding(attention_mask: Tensor | None, frame: Frame) -> None:
    if attention_mask is not None and (attention_mask.dim() != 2 or attention_mask.shape[0] not in (1, frame.batch)):
        raise ValueError(f"attention_mask must have shape ({frame.batch}, length), got {tuple(attention_mask.shape)}")


def _real_tokens(attention_mask: Tensor | None, frame: Frame) -> Tensor | None:
    """Bool `(batch, positions)`. As in transformers, positions past the end of the given mask are padding."""
    if attention_mask is None:
        return None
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
