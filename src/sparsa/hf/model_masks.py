"""A model's own masks, which transformers describes by a function of indices, as sparse masks."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.hf.carrier import Carrier
from sparsa.hf.placement import BLOCK_SIZE, Piece, placed
from sparsa.hf.sequences import Frame, MaskFunction, documents_of, restriction, same_document, unpadded
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.support.rules import Band, Box, Lines, Rule, all_of
from sparsa.support.rules.base import Array
from sparsa.support.support import Support

Predicate = Callable[..., Any]
_STRIP_ENTRIES = 1 << 24
_FAR = 1 << 40


def build_masks(
    functions: dict[str, MaskFunction],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Predicate,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Carrier:
    """The mask function that transformers calls once per forward pass and kind of layer."""
    device = torch.device(device)
    frame = Frame(batch_size, q_length, kv_length, int(q_offset), int(kv_offset))
    real = None if attention_mask is None else _real_tokens(attention_mask, frame)
    predicates = list(_factors(mask_function))
    labels = next(filter(lambda found: found is not None, map(_document_labels, predicates)), None)
    documents = None if labels is None else documents_of(labels.cpu().numpy())

    rules, unknown = [], []
    for predicate in predicates:
        if documents is not None and _document_labels(predicate) is labels:
            rules.append(same_document(documents, frame))
        elif (diagonals := _diagonals(predicate, packed=documents is not None)) is not None:
            shift = frame.q_offset - frame.kv_offset
            rules.append(Band(diagonals[0] + shift, diagonals[1] + shift).within(-q_length, kv_length))
        else:
            unknown.append(predicate)
    if real is not None:
        rules += _real_keys(real[:, frame.kv_offset : frame.kv_offset + kv_length], q_length)
    rule = all_of(rules)
    own = Support((rule.entries, 1, q_length, kv_length), rule)
    if unknown:
        own &= _evaluated(unknown, frame, use_vmap, device)

    restricted = {}
    unseen_keys = frame.kv_offset + kv_length - frame.filled
    # A static cache has keys after the last query; in an encoder, so has another sequence.
    if functions and (unseen_keys == 0 or (unseen_keys > 0 and not _is_bidirectional(mask_function))):
        sequences = [[document] for document in documents] if documents else unpadded(real, frame)
        restricted = {key: Mask._of(own & restriction(x, sequences, frame), device) for key, x in functions.items()}
    carrier = Carrier.of(Mask._of(own, device), restricted, documents is not None, device)
    carrier.may_hide_packing = (
        real is None and documents is None and q_length > 1 and not _is_bidirectional(mask_function)
    )
    return carrier


def _real_tokens(attention_mask: Tensor, frame: Frame) -> Array:
    """Bool `(batch, positions)`. As in transformers, positions past the end of the given mask are padding."""
    if attention_mask.dim() != 2 or attention_mask.shape[0] not in (1, frame.batch):
        raise ValueError(f"attention_mask must have shape ({frame.batch}, length), got {tuple(attention_mask.shape)}")
    real = attention_mask.bool().cpu().numpy()
    real = np.pad(real, ((0, 0), (0, max(0, frame.kv_offset + frame.kv_len - real.shape[1]))))
    return np.broadcast_to(real, (frame.batch, real.shape[1]))


def _real_keys(real: Array, q_len: int) -> list[Rule]:
    if real.all():
        return []
    counts, first = real.sum(1), real.argmax(1)
    stop = np.where(counts > 0, real.shape[1] - real[:, ::-1].argmax(1), 0)
    rules: list[Rule] = [Box(np.stack([np.zeros_like(first), np.full_like(first, q_len), first, stop], axis=1))]
    if (counts < stop - first).any():
        rules.append(Lines(np.where(real, np.arange(real.shape[1]), first[:, None]), Lines.COLUMNS))
    return rules


def _made_by(predicate: Predicate, factory: str) -> dict[str, Any] | None:
    """The arguments that this factory of transformers was given, if it made the predicate."""
    name = getattr(predicate, "__qualname__", "").partition(".")[0]
    if name != factory or predicate.__module__ != "transformers.masking_utils":
        return None
    return dict(inspect.getclosurevars(predicate).nonlocals)


def _factors(predicate: Predicate) -> Iterator[Predicate]:
    if made := _made_by(predicate, "and_masks"):
        for part in made["mask_functions"]:
            yield from _factors(part)
    else:
        yield predicate


def _is_bidirectional(predicate: Predicate) -> bool:
    return _made_by(predicate, "bidirectional_mask_function") is not None


def _document_labels(predicate: Predicate) -> Tensor | None:
    return (_made_by(predicate, "packed_sequence_mask_function") or {}).get("packed_sequence_mask")


def _diagonals(predicate: Predicate, packed: bool) -> tuple[int, int] | None:
    """The least and greatest `key - query` that a predicate keeps, if it is known to be a band."""
    if _is_bidirectional(predicate):
        return -_FAR, _FAR
    if _made_by(predicate, "causal_mask_function") is not None:
        return -_FAR, 0
    if made := _made_by(predicate, "sliding_window_overlay"):
        return 1 - made["sliding_window"], _FAR
    if made := _made_by(predicate, "sliding_window_bidirectional_overlay"):
        return -made["sliding_window"], made["sliding_window"]
    if packed and (made := _made_by(predicate, "remap_positions_for_packed_sequence")):
        # Positions go up by one inside a document, so counting from its start moves no diagonal.
        parts = [_diagonals(part, packed) for part in _factors(made["mask_function"])]
        if all(parts):
            return max(part[0] for part in parts if part), min(part[1] for part in parts if part)
    return None


def _evaluated(predicates: list[Predicate], frame: Frame, use_vmap: bool, device: torch.device) -> Support:
    """Any other predicates, evaluated by transformers itself, a strip of rows at a time."""
    from transformers.masking_utils import and_masks, sdpa_mask

    height = max(1, _STRIP_ENTRIES // (frame.batch * frame.kv_len * BLOCK_SIZE)) * BLOCK_SIZE
    pieces = []
    for top in range(0, frame.q_len, height):
        strip = sdpa_mask(
            batch_size=frame.batch,
            q_length=min(height, frame.q_len - top),
            kv_length=frame.kv_len,
            q_offset=frame.q_offset + top,
            kv_offset=frame.kv_offset,
            mask_function=and_masks(*predicates),
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        ).cpu()
        pieces += [
            Piece(row, top, 0, Support.of(Pattern._from_dense(kept, BLOCK_SIZE))) for row, kept in enumerate(strip)
        ]
    return placed(pieces, frame.batch, frame.q_len, frame.kv_len)
