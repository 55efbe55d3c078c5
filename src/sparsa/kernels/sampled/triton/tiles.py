"""Covers a pattern with tiles: a strip of neighbouring block rows by some of the block columns that they use."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.strips import strips_of
from sparsa.kernels.common.structure import structure_of
from sparsa.pattern import Pattern
from sparsa.pattern.gpu_kernels import count_below
from sparsa.runtime.gpu_launch import launch_now
from sparsa.runtime.tables import derived

_AT_ONCE = tl.constexpr(8)


@derived
def tiles_of(pattern: Pattern, members: int, group: int, band: int) -> Tensor:
    """An int32 record for each tile of `members` block rows by `group` block columns.

    A record holds the strip (counted over all leading entries), the block columns, then for each member row its
    blocks; -1 stands for none. The tiles of `band` neighbouring strips are ordered by column, so that those that run
    together read the same operand rows. The count is an upper bound, so that nothing waits for the device: surplus
    tiles come last in each band, with no strip.
    """
    spans, _, steps, count = strips_of(structure_of(pattern, False), members)
    table = steps.new_full(((pattern.nnz + count * (group - 1)) // group, 1 + group + members * group), -1)
    launch_now(cut_strips, count, spans, steps, table, members, group, band)
    return table


@triton.jit
def cut_strips(
    spans: tl.tensor, steps: tl.tensor, table: tl.tensor, MEMBERS: tl.constexpr, GROUP: tl.constexpr, BAND: tl.constexpr
) -> None:
    strip, slots = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)[None, :]
    first, stop = tl.load(spans + 2 * strip), tl.load(spans + 2 * strip + 1)
    top = strip // BAND * BAND
    others = top + tl.arange(0, BAND)[None, :]
    starts = tl.load(spans + 2 * others, others < tl.num_programs(0), 0)
    lengths = tl.load(spans + 2 * others + 1, others < tl.num_programs(0), 0) - starts
    table += (tl.load(spans + 2 * top) + top * (GROUP - 1)) // GROUP * (1 + GROUP + MEMBERS * GROUP)
    for done in range(0, tl.cdiv(stop - first, GROUP), _AT_ONCE):
        places = first + (done + tl.arange(0, _AT_ONCE)[:, None]).to(tl.int64) * GROUP
        wanted = tl.load(steps + places * (1 + MEMBERS), places < stop, 0) + (others < strip).to(tl.int32)
        before = count_below(steps + starts.to(tl.int64) * (1 + MEMBERS), lengths, wanted, 1 + MEMBERS)
        records = table + tl.sum(tl.cdiv(before, GROUP), 1)[:, None] * (1 + GROUP + MEMBERS * GROUP)
        tl.store(records, strip, places < stop)
        for field in tl.static_range(1 + MEMBERS):
            found = tl.load(steps + (places + slots) * (1 + MEMBERS) + field, places + slots < stop)
            tl.store(records + 1 + field * GROUP + slots, found, places + slots < stop)
