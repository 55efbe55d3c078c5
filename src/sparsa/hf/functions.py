"""The users' mask functions, and whether one call of each can serve sequences of every length."""

import contextlib
import functools
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsa.masks import Mask
from sparsa.masks.positions import as_predicate
from sparsa.runtime.torch_private.subclass import outside_tracing, run_while_tracing

MaskFunction = Callable[[int, int], Mask]

FUNCTIONS: dict[str, MaskFunction] = {}  # by the key that layers hold
_LONGEST_TRIED, _LONGEST_COMPARED_WHOLE = 1 << 20, 256


def key_of(function: MaskFunction | None) -> str | None:
    """Models hold keys and names alone, so copies keep their masks. They are random, so that other processes fail."""
    if function is None:
        return None
    key = next((key for key, known in FUNCTIONS.items() if known is function), uuid.uuid4().hex[:12])
    FUNCTIONS[key] = function
    return key


def user_mask(key: str, q_len: int, kv_len: int) -> Mask:
    """What the user's function returns, checked."""
    mask = FUNCTIONS[key](q_len, kv_len)
    if not isinstance(mask, Mask):
        raise TypeError(f"the mask function must return a sparsa.Mask, got {type(mask).__name__}")
    if mask.shape[-2:] != (q_len, kv_len) or mask.shape[:-3] not in ((), (1,)):
        raise ValueError(
            f"the mask function must describe one sequence, as ({q_len}, {kv_len}) or (heads, {q_len}, {kv_len}), "
            f"got shape {tuple(mask.shape)}; pass kv_len= to the builders"
        )
    return mask


@run_while_tracing
def ignores_length(key: str) -> bool:
    """Whether a short sequence's mask is a corner of a long one's, as with windows and sinks."""
    return _ignores_length(key)


@functools.cache
def _ignores_length(key: str) -> bool:
    # Any error comes again when the function is called for a real sequence.
    with outside_tracing(), torch.random.fork_rng([]), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return all(_comparisons(key))
    return False


def _comparisons(key: str) -> Iterator[bool]:
    """At a ladder of lengths, and around each number that the function compares a length with."""
    compared: set[int] = set()

    def noting(name: str) -> Callable[[int, Any], Any]:
        def compare(length: int, other: Any) -> Any:
            if isinstance(other, int | float) and 0 < other < _LONGEST_TRIED and type(other) is not type(length):
                compared.add(int(other))
            return getattr(float(length), name)(other)

        return compare

    methods = {f"__{name}__": noting(f"__{name}__") for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    watched = type("Length", (int,), methods | {"__hash__": int.__hash__})
    for bits in range(8, _LONGEST_TRIED.bit_length(), 2):  # A mask that stores its entries is found out while small.
        longest: Any = user_mask(key, watched(1 << bits), watched(1 << bits))
        yield longest._support.explicit is None and not any(x.numel() > 64 << bits for x in longest._tensors)
    ladder = {*range(1, 9), *(step << bits for bits in range(1, _LONGEST_TRIED.bit_length() - 3) for step in (5, 7))}
    for length in sorted(ladder | {n + more for n in sorted(compared)[:16] for more in (0, 1)}):
        try:
            last, square = user_mask(key, 1, length), user_mask(key, length, length)
        except ValueError:  # It may be too short for its sinks.
            yield length < _LONGEST_COMPARED_WHOLE
            continue
        rows = torch.arange(length) if length <= _LONGEST_COMPARED_WHOLE else torch.tensor([0, length // 2, length - 1])
        expected = _entries(longest, rows, length)
        yield torch.equal(_entries(square, rows, length), expected)
        yield torch.equal(_entries(last, rows[:1], length), expected[:, -1:])


def _entries(mask: Mask, rows: Tensor, columns: int) -> Tensor:
    with mask.device:
        indices = (
            torch.arange(mask._support.entries)[:, None, None],
            rows.to(mask.device)[:, None],
            torch.arange(columns),
        )
    return as_predicate(mask, mask.device).keeps(*indices).expand(len(indices[0]), len(rows), columns)
