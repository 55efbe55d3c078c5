"""Strips of neighbouring block rows, which share their loads of a dense operand. One launch finds them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.structure import Structure
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch_now
from sparsa.runtime.tables import derived

_LANES, _RANKED, _BEYOND = tl.constexpr(64), tl.constexpr(2048), tl.constexpr(2**31 - 1)


class Strips(NamedTuple):
    """A strip walks the union of its members' columns, one step for each. Its steps start where its blocks do."""

    spans: Tensor  # int32 (strips, 2): first step, stop step
    ranked: Tensor  # int32 (strips, 2 + members), longest first among neighbours: the span, then each member's row
    steps: Tensor  # int32 (nnz + 1, 1 + members): the block column, then each member's block of values or -1
    strip_count: int


@derived
def strips_of(structure: Structure, members: int) -> Strips:
    """No strip has rows of two leading entries. The spare last step lets kernels read one ahead."""
    offsets, height = structure.offsets, structure.block_rows
    count = structure.stacked_rows // height * ceil_div(height, members)
    steps = offsets.new_full((structure.nnz + 1, 1 + members), -1)
    strips = Strips(offsets.new_empty((count, 2)), offsets.new_empty((count, 2 + members)), steps, count)
    rows, share = (offsets, height), _LANES.value >> (members - 1).bit_length()
    launch_now(merge_rows, count, rows, structure.columns, structure.order, *strips[:3], members, share)
    return strips


@triton.jit
def _start(rows: tl.tuple, strip: tl.tensor, member: tl.tensor, MEMBERS: tl.constexpr) -> tl.tensor:
    """Where a member's blocks start. One past a strip's last stands for its end."""
    offsets, height = rows
    per_lead = (height - 1) // MEMBERS + 1
    row = strip % per_lead * MEMBERS
    return tl.load(offsets + strip // per_lead * height + row + tl.minimum(tl.minimum(member, MEMBERS), height - row))


@triton.jit
def _pairs(chosen: tl.tensor) -> tl.tensor:
    return tl.sum(chosen.to(tl.int32), 1)


@triton.jit
def merge_rows(
    rows: tl.tuple, columns: tl.tensor, order: tl.tensor, spans: tl.tensor, ranked: tl.tensor, steps: tl.tensor,
    MEMBERS: tl.constexpr, SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """Each turn looks at each member's next SHARE columns, and takes those that no later column can come before."""
    strip, lanes = tl.program_id(0), tl.arange(0, _LANES)
    member, ahead = lanes // SHARE, lanes % SHARE
    at, stop = _start(rows, strip, member, MEMBERS), _start(rows, strip, member + 1, MEMBERS)
    first = _start(rows, strip, 0, MEMBERS)
    step = first
    while tl.max(stop - at) > 0:
        column = tl.load(columns + at + ahead, ahead < stop - at, _BEYOND)
        taken = (ahead < stop - at) & (column <= tl.min(tl.where(ahead == SHARE - 1, column, _BEYOND)))
        is_new = taken & (_pairs((column[None, :] == column[:, None]) & (lanes[None, :] < lanes[:, None])) == 0)
        record = steps + (step + _pairs(is_new[None, :] & (column[None, :] < column[:, None]))).to(tl.int64) * (
            1 + MEMBERS
        )
        tl.store(record, column, is_new)
        tl.store(record + 1 + member, at + ahead if order is None else tl.load(order + at + ahead, taken), taken)
        at += _pairs(taken[None, :] & (member[None, :] == member[:, None]))
        step += tl.sum(is_new.to(tl.int32))

    others = strip // _RANKED * _RANKED + tl.arange(0, _RANKED)
    known, own = tl.minimum(others, tl.num_programs(0) - 1), _start(rows, strip, MEMBERS, MEMBERS) - first
    lengths = _start(rows, known, MEMBERS, MEMBERS) - _start(rows, known, 0, MEMBERS)
    is_before = (others == known) & ((lengths > own) | ((lengths == own) & (others < strip)))
    place = (strip // _RANKED * _RANKED + tl.sum(is_before.to(tl.int32))).to(tl.int64)
    fields = tl.where(lanes == 0, first, tl.where(lanes == 1, step, strip * MEMBERS + lanes - 2))
    tl.store(spans + 2 * strip.to(tl.int64) + lanes, fields, lanes < 2)
    tl.store(ranked + place * (2 + MEMBERS) + lanes, fields, lanes < 2 + MEMBERS)
