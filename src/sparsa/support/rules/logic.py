"""And, or and not."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from sparsa.support.rules.base import Array, Rule, Spans, clamped_spans
from sparsa.support.rules.leaves import Band


def common_spans(first: Spans, second: Spans) -> Spans:
    """The intersection of two intervals per row."""
    start = np.maximum(first[0], second[0])
    return start, np.maximum(start, np.minimum(first[1], second[1]))


@dataclass(eq=False)
class _Combination(Rule):
    parts: tuple[Rule, ...]

    def __post_init__(self) -> None:
        self.leaves = 0
        for part in self.parts:
            self.leaves += part.leaves
            if part.depth >= self.depth:
                self.depth = part.depth + 1
            if part.holds_tensors:
                self.holds_tensors = True

    @functools.cached_property
    def _identity(self) -> Any:
        return type(self), frozenset(map(identity, self.parts))

    def to(self, device: torch.device) -> Rule:
        parts = tuple(part.to(device) for part in self.parts) if self.holds_tensors else self.parts
        return self if parts == self.parts else replace(self, parts=parts)

    @property
    def entries(self) -> int:
        return next((count for part in self.parts if (count := part.entries) != 1), 1)

    def select(self, entries: Array) -> Rule:
        return type(self)(tuple(part.select(entries) for part in self.parts))

    def transposed(self) -> Rule:
        return type(self)(tuple(part.transposed() for part in self.parts))


class AllOf(_Combination):
    """Entries that every part keeps."""

    def spans(self, rows: int, columns: int) -> Spans | None:
        result = clamped_spans(0, columns, rows, columns)
        for part in self.parts:
            if (spans := part.spans(rows, columns)) is None:
                return None
            result = common_spans(result, spans)
        return result

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        words = (part.words(entry, i, j) for part in self.parts)
        return functools.reduce(np.bitwise_and, words, np.full(1, 0xFFFFFFFF, np.uint32))

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        some = every = np.ones(len(top), np.bool_)
        for part in self.parts:
            part_some, part_every = part.covers(entry, top, bottom, left, right)
            some, every = some & part_some, every & part_every
        return some, every


class AnyOf(_Combination):
    """Entries that at least one part keeps."""

    def spans(self, rows: int, columns: int) -> Spans | None:
        start, stop = clamped_spans(0, 0, rows, columns)
        for part in self.parts:
            if (spans := part.spans(rows, columns)) is None:
                return None
            was_empty, adds = start == stop, spans[0] < spans[1]
            if (adds & ~was_empty & ((spans[0] > stop) | (start > spans[1]))).any():
                return None
            start = np.where(adds & (was_empty | (spans[0] < start)), spans[0], start)
            stop = np.where(adds & (was_empty | (spans[1] > stop)), spans[1], stop)
        return start, stop

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        words = (part.words(entry, i, j) for part in self.parts)
        return functools.reduce(np.bitwise_or, words, np.zeros(1, np.uint32))

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        some = every = np.zeros(len(top), np.bool_)
        for part in self.parts:
            part_some, part_every = part.covers(entry, top, bottom, left, right)
            some, every = some | part_some, every | part_every
        return some, every


class Not(_Combination):
    """Entries that its only part does not keep."""

    def spans(self, rows: int, columns: int) -> Spans | None:
        if (spans := self.parts[0].spans(rows, columns)) is None:
            return None
        start, stop = spans
        if ((start > 0) & (start < stop) & (stop < columns)).any():
            return None
        keeps_head = (start > 0) & (start < stop)
        return clamped_spans(np.where(start == 0, stop, 0), np.where(keeps_head, start, columns), rows, columns)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        return ~self.parts[0].words(entry, i, j)

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        some, every = self.parts[0].covers(entry, top, bottom, left, right)
        return ~every, ~some


EVERYTHING: Rule = AllOf(())
NOTHING: Rule = Band(0, -1)


def factors(rule: Rule) -> tuple[Rule, ...]:
    """The rules whose intersection is `rule`; none if it keeps everything."""
    return rule.parts if isinstance(rule, AllOf) else (rule,)


def all_of(rules: Iterable[Rule]) -> Rule:
    """The intersection, with bands merged so that kernels see `causal & window` as one band."""
    parts: list[Rule] = []
    band: Band | None = None
    for part in (factor for rule in rules for factor in factors(rule)):
        if not isinstance(part, Band) or (band is not None and band.step > 1 and part.step > 1):
            parts.append(part)
        elif band is None:
            band = part
        else:
            band = part.within(band.lo, band.hi) if band.step == 1 else band.within(part.lo, part.hi)
    if band is not None:
        parts.insert(0, band)
    return parts[0] if len(parts) == 1 else AllOf(tuple(parts))


def any_of(rules: Iterable[Rule]) -> Rule:
    """The union."""
    parts = tuple(part for rule in rules for part in (rule.parts if isinstance(rule, AnyOf) else (rule,)))
    return parts[0] if len(parts) == 1 else AnyOf(parts)


def negation(rule: Rule) -> Rule:
    """The complement."""
    return rule.parts[0] if isinstance(rule, Not) else Not((rule,))


def identity(rule: Rule) -> Any:
    """Equal only for rules that keep the same entries. It reads no tensor."""
    if isinstance(rule, _Combination):
        return rule._identity
    values = [getattr(rule, field.name) for field in fields(rule)]  # type: ignore[arg-type]
    if not all(isinstance(x, int | np.ndarray) for x in values):
        return rule
    return type(rule), *(x if isinstance(x, int) else (x.shape, x.dtype, x.tobytes()) for x in values)


def simplified(rule: Rule) -> Rule:
    """The rule without the parts that their surroundings decide: in `a & b`, any `a` inside `b` is true."""
    result = _assuming(rule, {})
    return result if isinstance(result, Rule) else EVERYTHING if result else NOTHING


def assuming(rule: Rule, leaf: Rule, value: bool) -> Rule | None:
    """The rule if `leaf` kept everything or nothing. None if it then surely keeps nothing."""
    result = _assuming(rule, {identity(leaf): value})
    return result if isinstance(result, Rule) else EVERYTHING if result else None


def _assuming(rule: Rule, known: dict[Hashable, bool]) -> Rule | bool:
    if (value := known.get(identity(rule))) is not None:
        return value
    if not isinstance(rule, _Combination):
        return rule
    if isinstance(rule, Not):
        part = _assuming(rule.parts[0], known)
        return negation(part) if isinstance(part, Rule) else not part
    known, neutral, parts = dict(known), isinstance(rule, AllOf), []
    for part in sorted(rule.parts, key=lambda part: part.leaves):
        if isinstance(result := _assuming(part, known), Rule):
            parts.append(result)
            known[identity(part.parts[0] if isinstance(part, Not) else part)] = neutral != isinstance(part, Not)
        elif result != neutral:
            return result
    return (all_of if neutral else any_of)(parts) if parts else neutral


def is_made_of(rule: Rule, leaves: tuple[type, ...]) -> bool:
    """Whether the rule combines only leaves of exactly these types."""
    if type(rule) in (AllOf, AnyOf, Not):
        return all(is_made_of(part, leaves) for part in rule.parts)  # type: ignore[attr-defined]
    return type(rule) in leaves
