"""The sequences in a padded or packed batch, and the user's mask over each of them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """Consecutive positions of one sequence, in a row of the batch."""

    row: int
    start: int
    stop: int


def unpadded(real: Array | None, frame: Frame) -> list[list[Extent]]:
    """Each row's runs of real tokens."""
    if real is None:
        return [[Extent(row, 0, frame.filled)] for row in range(frame.batch)]
    edges = (np.flatnonzero(np.diff(row[: frame.filled], prepend=False, append=False)) for row in real)
    return [[Extent(row, *run) for run in found.reshape(-1, 2).tolist()] for row, found in enumerate(edges)]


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


def restriction(restrict: MaskFunction, sequences: list[list[Extent]], frame: Frame) -> Support:
    """The user's mask over each sequence, as if its runs were joined and alone. What lies outside is unspecified."""
    mask_of, pieces = functools.cache(functools.partial(user_mask, restrict)), []
    for keys in sequences:
        queries = [run._replace(start=max(run.start, frame.q_offset)) for run in keys if run.stop > frame.q_offset]
        down, across = ([0, *itertools.accumulate(run.stop - run.start for run in runs)] for runs in (queries, keys))
        for (n, rows), (m, columns) in itertools.product(enumerate(queries), enumerate(keys)):
            mask: Any = mask_of(down[-1], across[-1])
            part = mask if len(keys) == 1 else mask[..., down[n] : down[n + 1], across[m] : across[m + 1]]
            pieces.append(Piece(rows.row, rows.start - frame.q_offset, columns.start - frame.kv_offset, part._support))
    return placed(pieces, frame.batch, frame.q_len, frame.kv_len, exact=False)
