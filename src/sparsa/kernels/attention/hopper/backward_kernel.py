"""The warp-specialised backward kernel, which computes each tile's scores once.

An item keeps 64 keys and values for each of its groups, and walks over tiles of 64 queries with the scores
transposed. TMA adds each step's share of the queries' gradient into a float32 sum. At head size 128 the
groups pool the gradients of their scores and take half of the features each, which halves that traffic.

Blocks of 64 have one group to a program and two programs to a multiprocessor. That leaves no shared memory to stage
the queries' gradient in, so it leaves through the slot that brought the queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparsa.kernels.attention.hopper.rings import (
    DRAW_AHEAD,
    Ring,
    acquire,
    claim,
    draw,
    item_for,
    make_notes,
    make_ring,
    make_tiles,
    read_note,
    release,
    stage,
    store_split,
    store_tile,
    write_note,
)
from sparsa.kernels.attention.triton.addends import Spot
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import drop, head_state, score, weights_again
from sparsa.kernels.attention.triton.walk import (
    FULL,
    column_at,
    full_columns,
    hide_in_tile,
    kind_at,
    row_bounds,
)
from sparsa.kernels.common.gluon import add_tile, load_tile, make_barriers, reinterpret, sync_group


class Shared(NamedTuple):
    # Keys and values by turns, a tile for each group. An item's gradients leave through the slot of its values.
    residents: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    grad_outputs: gl.shared_memory_descriptor
    statistics: gl.shared_memory_descriptor  # for each slot, the rows of `attn_bwd_preprocess`
    d_scores: gl.shared_memory_descriptor  # two tiles for each group, used by turns
    d_queries: gl.shared_memory_descriptor  # a tile for each group
    resident_ring: Ring
    query_ring: Ring
    pooled: gl.shared_memory_descriptor  # where two groups share the queries' gradient; otherwise ()
    notes: gl.shared_memory_descriptor


@gluon.jit
def _fill_resident(source: tma.tensor_descriptor, corner: gl.tuple, shared: Shared, slot: gl.tensor) -> None:
    GROUPS: gl.constexpr = shared.residents.shape[0] // shared.resident_ring.filled.shape[0]
    filled = shared.resident_ring.filled.index(slot)
    mbarrier.expect(filled, GROUPS * source.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        load_tile(
            source,
            [corner[0], corner[1], corner[2] + 64 * group, 0],
            filled,
            shared.residents.index(GROUPS * slot + group),
        )


@gluon.jit
def _load(sources: gl.tuple, shared: Shared, walk: Walk, counter: gl.tensor, C: gl.constexpr) -> None:
    q, k, v, grad_out, statistics = sources
    PARTS: gl.constexpr = shared.statistics.shape[0] // C.stages
    item, taken, step = item_for(walk, gl.program_id(0), C), 0, 0
    while item.tiles > 0:
        batch, head, first, end = item.batch, item.head, item.first, item.first + item.tiles
        corner = [batch, head // walk.group, item.row * 64 * C.groups, 0]
        slot = claim(shared.resident_ring, 2 * taken)
        write_note(shared.notes, taken, item)
        _fill_resident(k, corner, shared, slot)
        position, steps = first, item.tiles * walk.packed_heads
        for number in range(steps):
            top = column_at(walk, position) * 64
            slot = claim(shared.query_ring, step)
            filled = shared.query_ring.filled.index(slot)
            mbarrier.expect(filled, 2 * q.block_type.nbytes + PARTS * statistics.block_type.nbytes)
            load_tile(q, [batch, head, top, 0], filled, shared.queries.index(slot))
            for part in gl.static_range(PARTS):
                load_tile(statistics, [batch, head, part, top], filled, shared.statistics.index(PARTS * slot + part))
            load_tile(grad_out, [batch, head, top, 0], filled, shared.grad_outputs.index(slot))
            # The values' slot is the last to come free, so the first queries set out before them.
            if number == 0:
                _fill_resident(v, corner, shared, claim(shared.resident_ring, 2 * taken + 1))
            if number == gl.maximum(steps - DRAW_AHEAD, 0):
                item = draw(walk, counter, C)
            step += 1
            position += 1
            if position == end:
                position, head = first, head + 1
        taken += 1
    slot = claim(shared.resident_ring, 2 * taken)
    write_note(shared.notes, taken, item)
    mbarrier.arrive(shared.resident_ring.filled.index(slot))


@gluon.jit
def _add_through(
    spent: gl.shared_memory_descriptor, sums: tma.tensor_descriptor, corner: gl.tuple, values: gl.tensor
) -> None:
    """Adds float32 `values` to `sums`, by way of a half-precision tile that is no longer needed."""
    tile = reinterpret(spent, gl.float32, [64, 64], gl.NVMMASharedLayout(128, 32))
    sync_group()
    tile.store(values)
    fence_async_shared()
    sync_group()
    add_tile(sums, corner, tile)


@gluon.jit
def _compute(
    results: gl.tuple, shared: Shared, walk: Walk, s: Scores, GROUP: gl.constexpr, F: gl.constexpr, C: gl.constexpr
) -> None:
    query_sums, grad_k, grad_v, key_scratch, value_scratch = results
    SIZE: gl.constexpr = shared.residents.shape[2]
    GROUPS: gl.constexpr = C.groups
    HEIGHT: gl.constexpr = 64 * GROUPS
    PARTS: gl.constexpr = F.statistics
    dtype: gl.constexpr = shared.residents.dtype
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    RESULT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=RESULT, k_width=2)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, SCORES)
    down, across = GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)), gl.arange(0, 64, COLUMNS)
    unused = gl.zeros([64, 64], gl.float32, SCORES)
    taken, step, leaving_slot = 0, 0, -1
    key_slot = acquire(shared.resident_ring, taken)
    item = read_note(shared.notes, taken)

    while item.tiles > 0:
        rows = item.row * HEIGHT + down
        start, stop = row_bounds(walk, item.entry, rows)
        full = full_columns(walk, item, HEIGHT)
        # Keys past the end read as zeros, but their weights could overflow and reach the queries' gradient.
        ragged = (item.row + 1) * HEIGHT > walk.rows
        d_keys, d_values = gl.zeros([64, SIZE], gl.float32, RESULT), gl.zeros([64, SIZE], gl.float32, RESULT)
        value_slot = acquire(shared.resident_ring, 2 * taken + 1)
        for head in range(item.head, item.head + walk.packed_heads):
            state = head_state(s, item.batch, head)
            for position in range(item.first, item.first + item.tiles):
                column, kind = column_at(walk, position), kind_at(walk, position, full, 64)
                # Zero, but the compiler cannot know. It would keep 24 descriptors across the loop, and spill them.
                zero = step >> 31
                keys = shared.residents.index(GROUPS * (key_slot + zero) + GROUP)
                values = shared.residents.index(GROUPS * (value_slot + zero) + GROUP)
                slot = acquire(shared.query_ring, step)
                queries, grad_outputs = shared.queries.index(slot), shared.grad_outputs.index(slot)
                pending_products = warpgroup_mma(keys, queries.permute((1, 0)), unused, use_acc=False, is_async=True)
                pending_weights = warpgroup_mma(
                    values, grad_outputs.permute((1, 0)), unused, use_acc=False, is_async=True
                )
                shift = shared.statistics.index(PARTS * slot).load(COLUMNS)

                corner = column * 64
                at = Spot(None, None, (corner + across)[None, :], rows[:, None], None, None)
                scores, squashed = score(warpgroup_mma_wait(1, deps=[pending_products]), s, state, at, F)
                if (kind != FULL) | ragged:
                    tile = item.entry, item.row * HEIGHT, corner, kind
                    scores = hide_in_tile(scores, walk, tile, (start, stop), down, across, HEIGHT)
                remainder = shared.statistics.index(PARTS * slot + 2).load(COLUMNS) if F.remainder else shift
                weights, derivative = weights_again(scores, shift[None, :], remainder[None, :], s, F)
                if s.softcap is not None:
                    derivative *= 1 - squashed * squashed
                # As in the forward kernel, a branch here also keeps the exponentials above the wait.
                if leaving_slot >= 0:
                    tma.store_wait(0)
                    sync_group()
                    release(shared.resident_ring if GROUPS == 2 else shared.query_ring, leaving_slot)
                    leaving_slot = -1
                d_weights, weights = warpgroup_mma_wait(0, deps=[pending_weights, weights])
                if s.seed is not None:
                    weights, d_weights = drop(weights, d_weights, s, state, at, F)
                first_operand = gl.convert_layout(weights.to(dtype), OPERAND)
                pending_values = warpgroup_mma(first_operand, grad_outputs, d_values, is_async=True)

                delta = shared.statistics.index(PARTS * slot + 1).load(COLUMNS)
                d_scores = (derivative * (d_weights * s.gain - delta[None, :])).to(dtype)
                own = shared.d_scores.index((GROUPS - 1) * 2 * (step & 1) + GROUP)
                own.store(d_scores)
                fence_async_shared()
                sync_group()
                if SIZE == 128 and GROUPS == 2:
                    mbarrier.arrive(shared.pooled.index(0))
                features = keys.slice(GROUP * (SIZE - 64), 64, dim=1)
                pending_queries = warpgroup_mma(own.permute((1, 0)), features, unused, use_acc=False, is_async=True)
                if SIZE == 128 and GROUPS == 2:
                    mbarrier.wait(shared.pooled.index(0), step & 1)
                    other = shared.d_scores.index(2 * (step & 1) + 1 - GROUP).permute((1, 0))
                    features = shared.residents.index(2 * (key_slot + zero) + 1 - GROUP).slice(GROUP * 64, 64, dim=1)
                    pending_queries = warpgroup_mma(other, features, pending_queries, is_async=True)
                second_operand = gl.convert_layout(d_scores, OPERAND)
                pending_keys = warpgroup_mma(second_operand, queries, d_keys, is_async=True)

                d_queries, d_values, first_operand = warpgroup_mma_wait(
                    1, deps=[pending_queries, pending_values, first_operand]
                )
                if GROUPS == 2:
                    stage(shared.d_queries.index(GROUP), d_queries)
                    add_tile(query_sums, [item.batch, head, corner, GROUP * (SIZE - 64)], shared.d_queries.index(GROUP))
                    d_keys, second_operand = warpgroup_mma_wait(0, deps=[pending_keys, second_operand])
                    release(shared.query_ring, slot)
                else:
                    d_keys, second_operand = warpgroup_mma_wait(0, deps=[pending_keys, second_operand])
                    features = keys.slice(64, 64, dim=1)
                    pending_rest = warpgroup_mma(own.permute((1, 0)), features, unused, use_acc=False, is_async=True)
                    _add_through(grad_outputs, query_sums, [item.batch, head, corner, 0], d_queries)
                    rest = warpgroup_mma_wait(0, deps=[pending_rest])
                    _add_through(queries, query_sums, [item.batch, head, corner, 64], rest)
                    leaving_slot = slot
                step += 1

        release(shared.resident_ring, key_slot)
        item = read_note(shared.notes, taken)
        if item.slot < 0:
            place = [item.batch, item.head // walk.packed_heads, item.row * HEIGHT + GROUP * 64, 0]
            staging = shared.residents.index(GROUPS * value_slot + GROUP)
            store_tile(grad_v, place, staging, d_values * s.gain)
            store_tile(grad_k, place, staging, d_keys * s.scale)
        else:
            lanes = item.slot.to(gl.int64) * HEIGHT + GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, RESULT))
            store_split(value_scratch, lanes, d_values * s.gain)
            store_split(key_scratch, lanes, d_keys * s.scale)
        if GROUPS == 2:
            leaving_slot = value_slot
        else:
            tma.store_wait(0)
            sync_group()
            release(shared.query_ring, leaving_slot)
            release(shared.resident_ring, value_slot)
            leaving_slot = -1
        taken += 1
        key_slot = acquire(shared.resident_ring, 2 * taken)
        item = read_note(shared.notes, taken)
    tma.store_wait(0)


@gluon.jit(do_not_specialize_on_alignment=["counter"])
def attn_bwd_hopper(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    query_sums: tma.tensor_descriptor,
    grad_k: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    key_scratch: gl.tensor,
    value_scratch: gl.tensor,
    counter: gl.tensor,
    walk: Walk,
    s: Scores,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = q.block_shape[3]
    shared = Shared(
        make_tiles(q.dtype, C.groups * C.residents, 64, SIZE),
        make_tiles(q.dtype, C.stages, 64, SIZE),
        make_tiles(q.dtype, C.stages, 64, SIZE),
        gl.allocate_shared_memory(gl.float32, [F.statistics * C.stages, 64], gl.NVMMASharedLayout(0, 32, rank=1)),
        make_tiles(q.dtype, 4 if C.groups == 2 else 1, 64, 64),
        make_tiles(gl.float32, C.groups, 64 if C.groups == 2 else 8, 64 if C.groups == 2 else 32),
        make_ring(C.residents, C.groups),
        make_ring(C.stages, C.groups),
        make_barriers(1, 2) if SIZE == 128 and C.groups == 2 else (),
        make_notes(),
    )
    results = query_sums, grad_k, grad_v, key_scratch, value_scratch
    sources = q, k, v, grad_out, statistics
    if C.groups == 1:
        gl.warp_specialize(
            [(_compute, (results, shared, walk, s, 0, F, C)), (_load, (sources, shared, walk, counter, C))], [1], [24]
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (results, shared, walk, s, 0, F, C)),
                (_compute, (results, shared, walk, s, 1, F, C)),
                (_load, (sources, shared, walk, counter, C)),
            ],
            [4, 1],
            [240, 24],
        )
