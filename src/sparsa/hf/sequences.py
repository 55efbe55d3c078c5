"""The sequences in a padded or packed batch, and the user's mask over each of them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsa.hf.placement import Piece, placed
from sparsa.masks import Mask
from sparsa.support.rules import Box, Documents, Rule, any_of
from sparsa.support.rules.base import Array
from sparsa.support.support import Support

MaskFunction = Callable[[int, int], Mask]


class Frame(NamedTuple):
    """The scores of one call, and the positions of their first query and key among all the tokens so far."""

    batch: int
    q_len: int
    kv_len: int
    q_offset: int
    kv_offset: int

    @property
    def filled(self) -> int:
        return self.q_offset + self.q_len


class Extent(NamedTuple):
    """The positions of one sequence in a row of the batch."""

    row: int
    start: int
    stop: int


def unpadded(real: Array | None, frame: Frame) -> list[Extent]:
    """Each row from its first real token to its last."""
    if real is None:
        return [Extent(row, 0, frame.filled) for row in range(frame.batch)]
    tokens = (np.flatnonzero(row[: frame.filled]) for row in real)
    return [Extent(row, int(found[0]), int(found[-1]) + 1) for row, found in enumerate(tokens) if len(found)]


def documents_of(labels: Array) -> list[Extent]:
    """The runs of equal labels in each row."""
    return [
        Extent(row, start, stop)
        for row, line in enumerate(labels)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(line)) + 1).tolist(), len(line)])
    ]


def same_document(documents: list[Extent], frame: Frame) -> Rule:
    if frame.batch == 1:
        offsets = np.array([0, *(document.stop for document in documents)])
        return Documents(offsets, offsets, Documents.BOTH)
    rows = [list(row) for _, row in itertools.groupby(documents, lambda document: document.row)]
    nth_documents = itertools.zip_longest(*rows, fillvalue=Extent(0, 0, 0))
    return any_of(Box(np.array(nth)[:, [1, 2, 1, 2]]) for nth in nth_documents)


def user_mask(restrict: MaskFunction, q_len: int, kv_len: int) -> Mask:
    """What the user's function returns, checked."""
    mask = restrict(q_len, kv_len)
    if not isinstance(mask, Mask):
        raise TypeError(f"the mask function must return a sparsa.Mask, got {type(mask).__name__}")
    if mask.shape[-2:] != (q_len, kv_len) or mask.shape[:-3] not in ((), (1,)):
        raise ValueError(
            f"the mask function must describe one sequence, as ({q_len}, {kv_len}) or (heads, {q_len}, {kv_len}), "
            f"got shape {tuple(mask.shape)}; pass kv_len= to the builders"
        )
    return mask


def restriction(restrict: MaskFunction, sequences: list[Extent], frame: Frame) -> Support:
    """The user's mask over each sequence, as if it were alone. What lies outside the sequences is unspecified."""
    support = functools.cache(lambda q_len, kv_len: user_mask(restrict, q_len, kv_len)._support)
    pieces = []
    for row, start, stop in sequences:
        first_query = max(start, frame.q_offset)
        if first_query < stop:
            corner = first_query - frame.q_offset, start - frame.kv_offset
            pieces.append(Piece(row, *corner, support(stop - first_query, stop - start)))
    return placed(pieces, frame.batch, frame.q_len, frame.kv_len, exact=False)
