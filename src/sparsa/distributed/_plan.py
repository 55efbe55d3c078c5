"""Which rank takes which tokens, and which keys each must be sent."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.distributed._survey import survey
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.pattern.relocation import take_runs
from sparsa.pattern.validate import check_block_size
from sparsa.support.rules.base import Array
from sparsa.support.support import Support

_LARGEST_BLOCK = 128
_BLOCKS_PER_RANK = 32  # at least, where the length allows; fewer could not be balanced
_LARGEST_SHARD = 1.5  # times the mean; beyond that, ranks take tokens from both ends of the sequence


class Step(NamedTuple):
    """One turn of the ring, as one rank sees it."""

    source: int
    received: int  # tokens
    support: Support | None  # of the rank's queries over those tokens
    target: int
    sent: Tensor  # places in the rank's own shard
    positions: Tensor  # of the tokens received, as int32


class Plan:
    """An assignment of a mask's tokens to ranks. Build one with `sparsa.distributed.plan`.

    Attributes:
        world_size: The number of ranks.
        length: The number of tokens.
        block_size: Tokens move in blocks of this many.
        work: For each rank, the mask's entries in its rows.
        lengths: For each rank, its number of tokens.
        received: For each rank, the number of other ranks' tokens whose keys and values it is sent.
    """

    def __init__(self, support: Support, world_size: int, block_size: int) -> None:
        self.world_size, self.length, self.block_size = world_size, int(support.shape[-1]), block_size
        surveyed = survey(support, block_size)
        self._support, self._owners = support, _assign(surveyed.work, world_size)
        self._reads = surveyed.keys_read(self._owners, world_size)
        self._sizes = np.minimum(self.length - np.arange(len(self._owners)) * block_size, block_size)
        own = self._owners == np.arange(world_size)[:, None]
        self.work, self.lengths = tuple((own @ surveyed.work).tolist()), tuple((own @ self._sizes).tolist())
        self.received = tuple(((self._reads & ~own) @ self._sizes).tolist())
        self._steps: dict[tuple[int, torch.device], list[Step]] = {}

    def __repr__(self) -> str:
        mean, gathered = sum(self.work) / self.world_size, self.length * (self.world_size - 1)
        return (
            f"Plan({self.length} tokens on {self.world_size} ranks; "
            f"the busiest has {max(self.work) / (mean or 1):.2f}x the mean work; "
            f"it moves {sum(self.received) / (gathered or 1):.1%} of an all-gather)"
        )

    def positions(self, rank: int) -> Tensor:
        """The rank's tokens, ascending, as int64 on the CPU: the position ids of its shard."""
        if not 0 <= operator.index(rank) < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, got {rank}")
        return torch.from_numpy(np.flatnonzero((self._owners == rank).repeat(self._sizes)))

    def shard(self, x: Tensor, rank: int, dim: int = -2) -> Tensor:
        """The rank's tokens of `x`, whose dimension `dim` runs over all of them. Differentiable."""
        if x.shape[dim] != self.length:
            raise ValueError(f"the plan is for {self.length} tokens, got shape {tuple(x.shape)} with dim={dim}")
        return x.index_select(dim, self.positions(rank).to(x.device))

    def unshard(self, parts: Sequence[Tensor], dim: int = -2) -> Tensor:
        """The whole tensor from every rank's shard, in the order of the ranks. Differentiable."""
        if (found := tuple(part.shape[dim] for part in parts)) != self.lengths:
            raise ValueError(f"the plan's shards have {self.lengths} tokens, got {found} along dim={dim}")
        order = torch.cat([self.positions(rank) for rank in range(self.world_size)]).argsort()
        return torch.cat(list(parts), dim).index_select(dim, order.to(parts[0].device))

    @functools.cached_property
    def _fingerprint(self) -> bytes:
        support = self._support
        digest = hashlib.sha256(
            repr((tuple(support.shape), self.world_size, self.block_size)).encode() + support.program
        )
        for tensor in () if support.explicit is None else support.explicit._tensors:
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.digest()

    def _runs(self, blocks: Array) -> tuple[Tensor, Tensor]:
        """The first token and the length of each run of True."""
        edges = np.minimum(np.flatnonzero(np.diff(blocks, prepend=False, append=False)) * self.block_size, self.length)
        return torch.from_numpy(edges[::2].copy()), torch.from_numpy(edges[1::2] - edges[::2])

    def _steps_of(self, rank: int, device: torch.device) -> list[Step]:
        """The rank's own keys first, and then those of each other rank in turn."""
        if (rank, device) not in self._steps:
            with torch.inference_mode(False):
                self._steps[rank, device] = self._build_steps(rank, device)
        return self._steps[rank, device]

    def _build_steps(self, rank: int, device: torch.device) -> list[Step]:
        own, steps = self._owners == rank, []
        rows = self._rows_of(own) if self.work[rank] else None
        for turn in range(self.world_size):
            source, target = (rank - turn) % self.world_size, (rank + turn) % self.world_size
            keys = (self._owners == source) & self._reads[rank] if turn else own
            support = None
            if rows is not None and keys.any():
                support = Support.of(take_runs(rows, -1, *self._runs(keys)).pattern).to(device)
            sent = np.flatnonzero(self._reads[target, own].repeat(self._sizes[own]) & (turn > 0))
            positions = np.flatnonzero(keys.repeat(self._sizes)).astype(np.int32)
            places = (torch.from_numpy(x).to(device) for x in (sent, positions))
            steps.append(Step(source, len(positions), support, target, *places))
        return steps

    def _rows_of(self, blocks: Array) -> Pattern:
        """The mask's rows in these blocks. No other row's blocks are built."""
        starts, lengths = self._runs(blocks)
        bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        parts = [self._support.rows(start, stop).pattern(self.block_size) for start, stop in bounds]
        return take_runs(functools.reduce(operator.or_, parts), -2, starts, lengths).pattern


def _cuts(work: Array, parts: int) -> Array:
    """The part of each item, in order, such that the heaviest part is as light as it can be."""
    totals = np.concatenate([[0], work.cumsum()])

    def ends_under(limit: int) -> list[int]:
        ends = [0]
        for _ in range(parts):
            ends.append(int(np.searchsorted(totals, totals[ends[-1]] + limit, "right")) - 1)
        return ends

    low, high = 0, int(totals[-1])
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ends_under(middle)[-1] == len(work) else (middle + 1, high)
    return np.arange(parts).repeat(np.diff(ends_under(low)))


def _assign(work: Array, world_size: int) -> Array:
    """The rank of each block: one run each, which needs the fewest keys, or else one run from each end."""
    work = work + 1  # Rows without work still take memory.
    runs = _cuts(work, world_size)
    if np.bincount(runs).max() <= _LARGEST_SHARD * len(work) / world_size:
        return runs
    pair = np.minimum(np.arange(len(work)), np.arange(len(work))[::-1])
    pairs = np.zeros(pair.max() + 1, np.int64)
    np.add.at(pairs, pair, work)
    folded = _cuts(pairs, world_size)[pair]
    is_balanced = np.bincount(folded, work).max() <= 1.03 * np.bincount(runs, work).max()
    return folded if is_balanced and np.bincount(folded).max() < np.bincount(runs).max() else runs


def plan(mask: Mask | Pattern, world_size: int, *, block_size: int | None = None) -> Plan:
    """Shares the tokens of a self-attention mask among ranks, so that each has about as many of its entries.

    It needs no process group, and gives every rank the same answer. `block_size` is a power of two up to 128.
    """
    if not isinstance(mask, Mask | Pattern):
        raise TypeError(f"mask must be a Mask or a Pattern, got {type(mask).__name__}")
    if mask.shape[-2] != mask.shape[-1] or len(mask.shape) > 4 or 0 in mask.shape:
        raise ValueError(
            f"the mask must be (..., L, L), not empty and of at most 4 dimensions, got {tuple(mask.shape)}"
        )
    if operator.index(world_size) < 1:
        raise ValueError(f"world_size must be at least 1, got {world_size}")
    if block_size is None:
        share = max(1, mask.shape[-1] // (world_size * _BLOCKS_PER_RANK))
        block_size = min(_LARGEST_BLOCK, max(16, 1 << share.bit_length() - 1))
    check_block_size(block_size)
    return Plan(mask._support if isinstance(mask, Mask) else Support.of(mask), world_size, block_size)
