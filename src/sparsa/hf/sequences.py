"""The sequences in a padded or packed batch, found on the host, for a mask function that depends on their lengths."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.hf.functions import user_mask
from sparsa.hf.placement import Piece, placed
from sparsa.masks import Mask
from sparsa.support.rules.base import Array
from sparsa.tensor.tracing import untraced


class Frame(NamedTuple):
    """The scores of one call, and the positions of their first query and key among all the tokens so far."""

    batch: int
    q_len: int
    kv_len: int
    q_offset: Any  # A static cache keeps it in a tensor.
    kv_offset: int

    @property
    def filled(self) -> int:
        return self.q_offset + self.q_len

    @property
    def positions(self) -> int:
        return self.kv_offset + self.kv_len


class Extent(NamedTuple):
    """Consecutive positions of one sequence, in a row of the batch."""

    row: int
    start: int
    stop: int


def _unpadded(real: Array | None, frame: Frame) -> list[list[Extent]]:
    """Each row's runs of real tokens."""
    if real is None:
        return [[Extent(row, 0, frame.filled)] for row in range(frame.batch)]
    edges = (np.flatnonzero(np.diff(row[: frame.filled], prepend=False, append=False)) for row in real)
    return [[Extent(row, *run) for run in found.reshape(-1, 2).tolist()] for row, found in enumerate(edges)]


def _documents(labels: Array) -> list[Extent]:
    """The runs of equal labels in each row."""
    return [
        Extent(row, start, stop)
        for row, line in enumerate(labels)
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(line)) + 1).tolist(), len(line)])
    ]


@untraced
def by_sequence(key: str, real: Tensor | None, labels: Tensor | None, frame: Frame, device: torch.device) -> Mask:
    """The user's mask over each sequence, as if its runs were joined and alone. What lies outside is unspecified."""
    frame, mask_of, pieces = frame._replace(q_offset=int(frame.q_offset)), functools.cache(user_mask), []
    if labels is None:
        sequences = _unpadded(None if real is None else real.cpu().numpy(), frame)
    else:
        sequences = [[document] for document in _documents(labels.cpu().numpy())]
    for keys in sequences:
        queries = [run._replace(start=max(run.start, frame.q_offset)) for run in keys if run.stop > frame.q_offset]
        down, across = ([0, *itertools.accumulate(run.stop - run.start for run in runs)] for runs in (queries, keys))
        for (n, rows), (m, columns) in itertools.product(enumerate(queries), enumerate(keys)):
            mask: Any = mask_of(key, down[-1], across[-1])
            part = mask if len(keys) == 1 else mask[..., down[n] : down[n + 1], across[m] : across[m + 1]]
            pieces.append(Piece(rows.row, rows.start - frame.q_offset, columns.start - frame.kv_offset, part._support))
    return Mask._of(placed(pieces, frame.batch, frame.q_len, frame.kv_len, exact=False), device)
