"""What every rule can answer. Rules work in numpy, whose calls cost a tenth of PyTorch's on small arrays."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Spans = tuple[Array, Array]  # start and stop: int32 (1 or entries, M), with 0 <= start <= stop <= N

_LOW_BITS = ((1 << np.arange(33, dtype=np.int64)) - 1).astype(np.uint32)


def bits_below(count: Any) -> Array:
    """Words with their lowest `count` bits set; counts outside 0..32 saturate."""
    return _LOW_BITS.take(count, mode="clip")


def clamped_spans(start: Any, stop: Any, rows: int, columns: int) -> Spans:
    """Brings broadcastable bounds into the form of `Spans`."""
    start, stop, _ = np.broadcast_arrays(start, stop, np.empty((1, rows), np.bool_))
    start = np.clip(start, 0, columns)
    return start.astype(np.int32), np.clip(stop, start, columns).astype(np.int32)


class Rule:  # Not an ABC, whose `isinstance` takes five times as long.
    """A predicate on (entry, i, j): the flattened leading index and the raw row and column."""

    holds_tensors = False  # Whether a leaf keeps its data in tensors, so that reading it may wait for a GPU.
    leaves, depth = 1, 0  # of the tree

    @property
    def entries(self) -> int:
        """How many leading entries the rule tells apart; 1 means that it is the same for all."""
        return 1

    def select(self, entries: Array) -> "Rule":
        """The rule whose entry `e` is this one's `entries[e]`."""
        return self

    def to(self, device: torch.device) -> "Rule":
        """The rule with its tensors on `device`; itself if they are there."""
        return self

    def spans(self, rows: int, columns: int) -> Spans | None:
        """The columns that each row keeps, if they are one interval in every row."""
        return None

    @abstractmethod
    def transposed(self) -> "Rule":
        """The rule with i and j exchanged."""

    @abstractmethod
    def words(self, entry: Array, i: Array, j: Array) -> Array:
        """uint32 words whose bit `t` is the rule at `(i, j + t)`. Arguments and result broadcast together."""

    @abstractmethod
    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        """For rectangles with inclusive corners: whether some entry may be kept, and whether all surely are."""
