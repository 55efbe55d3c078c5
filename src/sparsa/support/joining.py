"""Supports laid end to end. Rules that differ only in their data become one rule with more entries."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern import Pattern, relocation
from sparsa.pattern.validate import checked_shape
from sparsa.support import covering
from sparsa.support.rules import Blocks, Box, Documents, Lines, Rule, Sequences, all_of, any_of, factors
from sparsa.support.rules.logic import AllOf, AnyOf, Not, identity
from sparsa.support.rules.predicate import Predicate
from sparsa.support.slicing import Slice, as_sequences, sliced
from sparsa.support.support import Support, combined_block_size


def concatenated(parts: Sequence[Support], dim: int) -> Support:
    """Along `dim`, counted from the end. The parts agree in the other dimensions, and are on one device."""
    storage = functools.reduce(combined_block_size, (part.storage_block_size for part in parts))
    sizes = list(parts[0].shape)
    sizes[dim] = sum(part.shape[dim] for part in parts)
    shape, parts = checked_shape(sizes, storage), [part for part in parts if part.shape[dim]]
    if 0 in shape:
        return Support(shape, storage=storage)
    if dim >= -2:
        starts = np.cumsum([0, *(part.shape[dim] for part in parts)]).tolist()
        placed = []
        for part, start in zip(parts, starts, strict=False):
            sides = [Slice(-start * (side == dim), 1, shape[side], part.shape[side]) for side in (-2, -1)]
            placed.append(sliced(part, sides[0], sides[1]))
        while len(placed) > 1:  # In pairs, so that no pattern is copied once for each part.
            placed = [functools.reduce(operator.or_, placed[n : n + 2]) for n in range(0, len(placed), 2)]
        joined = placed[0]
    else:
        starts = np.cumsum([0, *(part.entries for part in parts)]).tolist()
        entries = [np.arange(x.entries).reshape(x.shape[:-2]) + start for x, start in zip(parts, starts, strict=False)]
        joined = _end_to_end(parts).select(np.concatenate(entries, dim + 2))
    return Support(shape, joined.rule, joined.explicit, storage).bounded()


def _end_to_end(parts: Sequence[Support]) -> Support:
    """All entries in one leading dimension."""
    counts, (rows, columns) = [part.entries for part in parts], parts[0].shape[-2:]
    patterns, explicit = [part.explicit for part in parts if part.explicit is not None], None
    if len(patterns) == len(parts):
        shared = all(x is patterns[0] for x in patterns) and covering.stacked(patterns[0]).shape[0] == 1
        rules, explicit = [part.rule for part in parts], patterns[0] if shared else _patterns(patterns, counts)
    else:
        rules = [part.as_rule() for part in parts]
    groups: dict[Hashable, list[int]] = {}
    for n, rule in enumerate(rules):
        groups.setdefault(_form(rule), []).append(n)
    owners, alternatives = np.arange(len(parts)).repeat(counts), []
    for members in groups.values():
        rule = _merged([rules[n] for n in members], [counts[n] for n in members])
        if len(groups) > 1:
            is_member = np.isin(owners, members)
            chosen = Box(np.outer(is_member, [0, rows, 0, columns]))
            rule = all_of([chosen, rule.select(np.maximum(is_member.cumsum() - 1, 0))])
        alternatives.append(rule)
    return Support((len(owners), rows, columns), any_of(alternatives), explicit)


def _form(rule: Rule) -> Any:
    """Equal for rules that can be merged."""
    if isinstance(rule, AllOf | AnyOf | Not):
        return type(rule), *map(_form, rule.parts)
    if isinstance(rule, Documents):
        return _form(as_sequences(rule))
    if isinstance(rule, Sequences):
        return Sequences, rule.lo, rule.hi
    if isinstance(rule, Predicate):
        lookups = [id(x) for slot, x in enumerate(rule.tables) if slot not in rule.expression.scalars]
        return rule.expression, repr(rule.numbers), *lookups
    if isinstance(rule, Lines):
        return Lines, rule.direction
    return type(rule) if isinstance(rule, Box | Blocks) else identity(rule)


def _merged(rules: Sequence[Any], counts: Sequence[int]) -> Rule:
    """Rules of one form, each standing for a count of entries."""
    first = rules[0]
    if len(rules) == 1 or not factors(first):
        return first
    if isinstance(first, AllOf | AnyOf | Not):
        return type(first)(tuple(_merged(parts, counts) for parts in zip(*(x.parts for x in rules), strict=True)))
    if first.entries == 1 and all(identity(rule) == identity(first) for rule in rules):
        return first
    if isinstance(first, Blocks):
        return Blocks(_patterns([rule.pattern for rule in rules], counts))
    if isinstance(first, Box):
        return Box(_tables([torch.tensor(rule.bounds, device="cpu") for rule in rules], counts).numpy())
    if isinstance(first, Lines):
        indices = _tables([torch.tensor(rule.indices, device="cpu") for rule in rules], counts)
        return Lines(indices.numpy(), first.direction)
    if isinstance(first, Predicate):
        lookups = {id(x) for slot, x in enumerate(first.tables) if slot not in first.expression.scalars}
        fields = (
            tuple(x[0] if id(x[0]) in lookups else _tables(x, counts) for x in zip(*tensors, strict=True))
            for tensors in zip(*((rule.of_queries, rule.of_keys, rule.tables) for rule in rules), strict=True)
        )
        return Predicate(first.expression, next(fields), next(fields), next(fields), first.numbers, first.grain)
    device = next((rule.row_offsets.device for rule in rules if isinstance(rule, Sequences)), torch.device("cpu"))
    rules = [(as_sequences(rule) if isinstance(rule, Documents) else rule).to(device) for rule in rules]
    down = across = _tables([rule.row_offsets for rule in rules], counts)
    if any(rule.row_offsets is not rule.column_offsets for rule in rules):
        across = _tables([rule.column_offsets for rule in rules], counts)
    return Sequences(down, across, rules[0].lo, rules[0].hi)


def _tables(tables: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """A row for each entry. Short rows repeat their last number, which adds no line and only empty sequences."""
    if tables[0].dim() == 2:
        width = max(x.shape[1] for x in tables)
        tables = [
            x if x.shape[1] == width else torch.cat([x, x[:, -1:].expand(-1, width - x.shape[1])], 1) for x in tables
        ]
    return torch.cat([x.expand(count, *x.shape[1:]) for x, count in zip(tables, counts, strict=True)]).contiguous()


def _patterns(patterns: Sequence[Pattern], counts: Sequence[int]) -> Pattern:
    copies, device = [covering.planning_copy(pattern) for pattern in patterns], patterns[0].device
    if len({copy.device for copy in copies}) > 1:
        copies = list(patterns)
    size = min(pattern.block_size for pattern in patterns)
    full = [covering.stacked(x.reblock(size))._expanded((count,)) for x, count in zip(copies, counts, strict=True)]
    joined = covering.moved(relocation.concatenate(full, -3).pattern, device)
    return covering.never_waiting(joined) if any(pattern._never_waits for pattern in patterns) else joined
