"""The form in which masks are pickled: plain data that `torch.load` accepts with `weights_only`."""

import math
from typing import Any

import numpy as np
import torch

from sparsa.pattern import Pattern
from sparsa.pattern.validate import check_index_tensor, checked_shape
from sparsa.support import covering
from sparsa.support.rules.encoding import Reader, encode
from sparsa.support.support import DEFAULT_BLOCK_SIZE, Support

_FORMAT_VERSION = 1


def saved(support: Support, device: torch.device) -> dict[str, Any]:
    support = support.without_tensors()
    return {
        "version": _FORMAT_VERSION,
        "shape": tuple(support.shape),
        "block_size": support.storage,
        "rule": torch.from_numpy(np.concatenate(encode(support.rule), dtype=np.int64)),
        "pattern": support.explicit,
        "place": torch.zeros(1, dtype=torch.uint8, device=device),  # a tensor, so that `map_location` moves the mask
    }


def restored(state: dict[str, Any]) -> tuple[Support, torch.device]:
    """The inverse of `saved`, for a state that may have been damaged."""
    if state.get("version") != _FORMAT_VERSION:
        raise ValueError(f"this sparsa reads mask format {_FORMAT_VERSION}, got {state.get('version')!r}")
    if missing := [name for name in ("shape", "block_size", "rule", "pattern", "place") if name not in state]:
        raise ValueError(f"a saved mask lacks {missing}")
    storage, pattern = state["block_size"], state["pattern"]
    shape = checked_shape(state["shape"], DEFAULT_BLOCK_SIZE if storage is None else storage)
    entries = math.prod(shape[:-2])
    check_index_tensor("a saved mask's rule", state["rule"])
    check_index_tensor("a saved mask's place", state["place"])
    rule = Reader(state["rule"].cpu().long().numpy().copy(), entries, *shape[-2:]).last_rule()
    if pattern is not None:
        fits = isinstance(pattern, Pattern) and pattern.shape[-2:] == shape[-2:]
        if not fits or math.prod(pattern.shape[:-2]) not in (1, entries):
            raise ValueError(f"a saved mask of shape {tuple(shape)} cannot hold {pattern!r}")
        pattern = covering.plannable(pattern)
    return Support(shape, rule, pattern, storage), state["place"].device
