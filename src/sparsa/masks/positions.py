"""A mask over one whole sequence, read at each token's position in it. Nothing here waits for a GPU."""

import math

import torch
from torch import Tensor

from sparsa.masks.arguments import Device
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.runtime.tables import derived
from sparsa.scores.expression import Node, interned
from sparsa.support.banded import banded
from sparsa.support.formulas import predicate_of
from sparsa.support.rules import Band, Predicate
from sparsa.support.rules.logic import AllOf
from sparsa.support.support import Support


def as_predicate(mask: Mask, device: torch.device) -> Predicate:
    return _predicate(mask._support, device)


@derived
def _predicate(support: Support, device: torch.device) -> Predicate:
    lo, hi, rest = banded(support, device)
    rule = Band(lo, hi) if rest is None else AllOf((Band(lo, hi), rest))
    return predicate_of(rule, support.shape[-2], support.shape[-1], device)


def _shape(mask: Mask, rows: Tensor, columns: Tensor) -> tuple[int, ...]:
    return rows.shape[0], math.prod(mask.shape[:-2]), rows.shape[1], columns.shape[1]


@builder(_shape)
def at_positions(mask: Mask, rows: Tensor, columns: Tensor, *, device: Device = None) -> Mask:
    """Entry `(b, h, i, j)` is `mask[h, rows[b, i], columns[b, j]]`. The positions must be in range."""
    whole, shape = as_predicate(mask, rows.device), _shape(mask, rows, columns)

    def moved(terms: tuple[Tensor, ...], positions: Tensor) -> tuple[Tensor, ...]:
        by_head = *(term[:, positions] for term in terms), positions[None].to(torch.int32, copy=True)
        return tuple(x.transpose(0, 1).expand(*shape[:2], -1).flatten(0, 1).contiguous() for x in by_head)

    terms = {"i": Node("query", torch.int32, (), len(whole.of_queries))}
    terms["j"] = Node("key", torch.int32, (), len(whole.of_keys))
    expression = interned(tuple(terms.get(node.op, node) for node in whole.expression.nodes))
    tables = tuple(
        x.repeat(shape[0]) if slot in expression.scalars and len(x) > 1 else x for slot, x in enumerate(whole.tables)
    )
    rule = Predicate(expression, moved(whole.of_queries, rows), moved(whole.of_keys, columns), tables, whole.numbers)
    return Mask._of(Support(shape, rule), rows.device)
