"""A traced function on the host: its entries, and its bounds over any rectangle."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsa.scores.bounds import bounds_of
from sparsa.scores.evaluation import run
from sparsa.scores.expression import BOTH, KEYS, QUERIES, Traced

Integers = NDArray[np.integer]
_GROUP = 16  # tokens


class _Extremes:
    """The least and the greatest value of a vector over any range, widened outwards to whole groups of tokens.

    Level `k` holds them for the `2**k` groups from each group on, so two of its items cover a range.
    """

    def __init__(self, values: Tensor) -> None:
        self._dtype = values.dtype
        vectors = (values.float() if values.dtype is torch.bfloat16 else values).numpy()
        starts, self._levels = np.arange(0, values.shape[1], _GROUP), []
        for extreme in np.minimum, np.maximum:  # Both pass NaN on.
            levels = np.repeat(extreme.reduceat(vectors, starts, axis=1)[None], len(starts).bit_length(), 0)
            for k in range(1, len(levels)):
                half = 1 << (k - 1)
                extreme(levels[k - 1, :, :-half], levels[k - 1, :, half:], out=levels[k, :, :-half])
            self._levels.append((extreme, levels))

    def over(self, entry: Integers, first: Integers, last: Integers) -> list[Tensor]:
        _, entries, groups = self._levels[0][1].shape
        first, last = first // _GROUP, last // _GROUP
        level = np.frexp(last - first + 1)[1].astype(np.int64) - 1
        origin = (level * entries + (entry if entries > 1 else 0)) * groups
        left, right = origin + first, origin + last + 1 - (1 << level)
        return [torch.from_numpy(extreme(x.take(left), x.take(right))).to(self._dtype) for extreme, x in self._levels]


class OnHost:
    """What depends on one side alone is computed as a vector here, which bounds it better than intervals do."""

    def __init__(self, traced: Traced, entries: int) -> None:
        expression, *tensors, numbers = traced
        of_queries, of_keys, tables = (tuple(tensor.cpu() for tensor in group) for group in tensors)  # type: ignore[attr-defined]
        self._traced, self._entries = Traced(expression, of_queries, of_keys, tables, numbers), entries  # type: ignore[arg-type]
        nodes, sides = traced.expression.nodes, traced.expression.sides
        joined = {arg for node, side in zip(nodes, sides, strict=True) if side == BOTH for arg in node.args}
        self._vectors = frozenset(n for n in joined | {len(nodes) - 1} if sides[n] in (QUERIES, KEYS))
        self._extremes: dict[int, tuple[int, dict[int, _Extremes]]] = {}

    def values(self, entry: Integers, i: Integers, j: Integers) -> NDArray[np.bool_]:
        """The result, which broadcasts to the indices. An index past the end of the terms repeats the last."""
        nodes = self._traced.expression.nodes
        at = [torch.tensor(x, device="cpu") for x in (entry, self._within(QUERIES, i), self._within(KEYS, j))]
        return run(nodes, [len(nodes) - 1], self._traced, at[0], at[1], at[2])[0].numpy()

    def covers(self, entry: Integers, *corners: Integers) -> list[NDArray[np.bool_]]:
        """See `Rule.covers`."""
        expression, ends = self._traced.expression, {}
        for side, (first, last) in (QUERIES, corners[:2]), (KEYS, corners[2:]):
            first = self._within(side, first)
            last = np.maximum(first, self._within(side, last))  # The caller drops rectangles that are empty.
            extremes = self._extremes_of(side, int(last.max(initial=0)) + 1)
            for n in self._vectors:
                if n in extremes:
                    ends[n] = extremes[n].over(entry, first, last)
                elif expression.sides[n] == side:
                    ends[n] = [torch.from_numpy(x.astype(np.int32)) for x in (first, last)]
        nodes, some, every = bounds_of(expression, self._vectors)
        leaves = ((at, *node.slot) for at, node in enumerate(nodes) if node.op == "bound")
        given = {at: ends[n][end] for at, n, end in leaves if n in ends}
        results = run(nodes, [some, every], self._traced, torch.tensor(entry, device="cpu"), given=given)
        return [np.broadcast_to(x.numpy(), corners[0].shape).copy() for x in results]

    def _length(self, side: int) -> int | None:
        terms = self._traced.of_queries if side == QUERIES else self._traced.of_keys
        return terms[0].shape[1] if terms else None

    def _within(self, side: int, index: Integers) -> Integers:
        return np.clip(index, 0, (self._length(side) or 2**31) - 1, dtype=np.int64)

    def _extremes_of(self, side: int, needed: int) -> dict[int, _Extremes]:
        length, extremes = self._extremes.get(side, (0, {}))
        if length < needed:
            length, expression = self._length(side) or max(needed, 2 * length), self._traced.expression
            nodes = expression.nodes
            if wanted := [n for n in self._vectors if expression.sides[n] == side and nodes[n].op not in ("i", "j")]:
                entry, index = torch.arange(self._entries, device="cpu")[:, None], torch.arange(length, device="cpu")
                vectors = run(nodes, wanted, self._traced, entry, index, index)
                extremes = {n: _Extremes(x.reshape(-1, length)) for n, x in zip(wanted, vectors, strict=True)}
            self._extremes[side] = length, extremes
        return extremes
