"""The form in which masks are pickled: plain data that `torch.load` accepts with `weights_only`."""

import math
from typing import Any

import numpy as np
import torch

from sparsa.pattern import Pattern
from sparsa.pattern.validate import check_index_tensor, checked_shape
from sparsa.support import covering
from sparsa.support.rules import Axis, Band, Box, Documents, Lines
from sparsa.support.rules.encoding import Reader, encode, packed
from sparsa.support.rules.logic import is_made_of
from sparsa.support.support import DEFAULT_BLOCK_SIZE, Support

_PLAIN, _WITH_TENSORS = 1, 2  # versions; a mask is saved in the oldest that can hold it


def saved(support: Support, device: torch.device) -> dict[str, Any]:
    held: list[torch.Tensor] = []
    rule = np.concatenate(encode(support.rule, held), dtype=np.int64)
    is_plain = is_made_of(support.rule, (Axis, Band, Box, Documents, Lines))
    return {
        **({"version": _PLAIN} if is_plain else {"version": _WITH_TENSORS, "tensors": packed(held, device)}),
        "shape": tuple(support.shape),
        "block_size": support.storage,
        "rule": torch.from_numpy(rule),
        "pattern": support.explicit,
        "place": torch.zeros(1, dtype=torch.uint8, device=device),  # a tensor, so that `map_location` moves the mask
    }


def restored(state: dict[str, Any]) -> tuple[Support, torch.device]:
    """The inverse of `saved`, for a state that may have been damaged."""
    if (version := state.get("version")) not in (_PLAIN, _WITH_TENSORS):
        raise ValueError(f"this sparsa reads mask formats {_PLAIN} and {_WITH_TENSORS}, got {version!r}")
    names = "shape", "block_size", "rule", "pattern", "place", *["tensors"] * (version == _WITH_TENSORS)
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"a saved mask lacks {missing}")
    storage, pattern = state["block_size"], state["pattern"]
    shape = checked_shape(state["shape"], DEFAULT_BLOCK_SIZE if storage is None else storage)
    entries = math.prod(shape[:-2])
    check_index_tensor("a saved mask's rule", state["rule"])
    check_index_tensor("a saved mask's place", state["place"])
    words = None
    if version == _WITH_TENSORS:
        check_index_tensor("a saved mask's tensors", state["tensors"])
        words = state["tensors"].to("cpu", torch.int32, copy=True, memory_format=torch.contiguous_format)
    rule = Reader(state["rule"].cpu().long().numpy().copy(), entries, shape[-2], shape[-1], words).last_rule()
    if pattern is not None:
        fits = isinstance(pattern, Pattern) and pattern.shape[-2:] == shape[-2:]
        if not fits or math.prod(pattern.shape[:-2]) not in (1, entries):
            raise ValueError(f"a saved mask of shape {tuple(shape)} cannot hold {pattern!r}")
        pattern = covering.plannable(pattern)
    return Support(shape, rule, pattern, storage), state["place"].device
