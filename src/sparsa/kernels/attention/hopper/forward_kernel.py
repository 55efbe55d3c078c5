"""The warp-specialised forward kernel.

Programs are persistent. One warp loads tiles; each computing group runs one loop over the tiles of all its items, in
which a tile's scores and softmax overlap the product of the previous tile's weights and values, even across items.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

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
    store_split,
    store_tile,
    write_note,
)
from sparsa.kernels.attention.triton.addends import Spot
from sparsa.kernels.attention.triton.combine import store_split_lse
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import drop, head_state, score, softmax_result, softmax_step
from sparsa.kernels.attention.triton.walk import (
    FULL,
    HIDDEN,
    Item,
    column_at,
    full_columns,
    hide_in_tile,
    kind_at,
    row_bounds,
)
from sparsa.kernels.common.gluon import load_tile


class Shared(NamedTuple):
    queries: gl.shared_memory_descriptor  # a tile for each slot and group
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    outputs: gl.shared_memory_descriptor  # a tile for each group
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring
    notes: gl.shared_memory_descriptor


@gluon.jit
def _load(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    shared: Shared,
    walk: Walk,
    counter: gl.tensor,
    C: gl.constexpr,
) -> None:
    item, taken, step = item_for(walk, gl.program_id(0), C), 0, 0
    while item.tiles > 0:
        slot = claim(shared.query_ring, taken)
        write_note(shared.notes, taken, item)
        filled = shared.query_ring.filled.index(slot)
        mbarrier.expect(filled, C.groups * q.block_type.nbytes)
        for group in gl.static_range(gl.constexpr(C.groups)):
            top = (item.row * C.groups + group) * 64
            load_tile(q, [item.batch, item.head, top, 0], filled, shared.queries.index(slot * C.groups + group))
        batch, key_head, first, tiles = item.batch, item.head // walk.group, item.first, item.tiles
        for number in range(tiles):
            corner = [batch, key_head, column_at(walk, first + number) * C.width, 0]
            slot = claim(shared.key_ring, step)
            mbarrier.expect(shared.key_ring.filled.index(slot), k.block_type.nbytes)
            load_tile(k, corner, shared.key_ring.filled.index(slot), shared.key_tiles.index(slot))
            slot = claim(shared.value_ring, step)
            mbarrier.expect(shared.value_ring.filled.index(slot), v.block_type.nbytes)
            load_tile(v, corner, shared.value_ring.filled.index(slot), shared.value_tiles.index(slot))
            step += 1
            if number == gl.maximum(tiles - DRAW_AHEAD, 0):
                item = draw(walk, counter, C)
        taken += 1
    # The groups finish their last item under the scores of one more tile, which they take from stale memory and drop.
    slot = claim(shared.query_ring, taken)
    write_note(shared.notes, taken, item)
    mbarrier.arrive(shared.query_ring.filled.index(slot))
    mbarrier.arrive(shared.key_ring.filled.index(claim(shared.key_ring, step)))


@gluon.jit
def _store(
    results: gl.tuple,
    staging: gl.shared_memory_descriptor,
    item: Item,
    result: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    s: Scores,
    GROUP: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Returns the normalised result, so that the caller need not keep the other in registers too."""
    out, lse, remainders, scratch = results
    ROWS: gl.constexpr = gl.SliceLayout(1, result.type.layout)
    SIZE: gl.constexpr = result.shape[1]
    row_max, row_sum = gl.convert_layout(row_max, ROWS), gl.convert_layout(row_sum, ROWS)
    factor, row_lse, remainder = softmax_result(row_max, row_sum, s.sinks, item.head, item.slot < 0, F.raw)
    result *= (factor * s.gain)[:, None]
    if item.slot < 0:
        top = (item.row * C.groups + GROUP) * 64
        if SIZE == 256:
            left, right = result.reshape([64, 2, 128]).permute((0, 2, 1)).split()
            store_tile(out, [item.batch, item.head, top, 0], staging, left)
            store_tile(out, [item.batch, item.head, top, 128], staging, right)
        else:
            store_tile(out, [item.batch, item.head, top, 0], staging, result)
        rows = top + gl.arange(0, 64, ROWS)
        offsets = (item.batch * s.heads.to(gl.int64) + item.head) * s.q_len + rows
        gl.store(lse + offsets, row_lse, rows < s.q_len)
        gl.store(remainders + offsets, remainder, rows < s.q_len)
    else:
        lanes = (item.slot.to(gl.int64) * C.groups + GROUP) * 64 + gl.arange(0, 64, ROWS)
        store_split(scratch, lanes, result)
        store_split_lse(scratch, lanes, row_lse, remainder, SIZE)
    return result


@gluon.jit
def _compute(
    results: gl.tuple, shared: Shared, walk: Walk, s: Scores, GROUP: gl.constexpr, F: gl.constexpr, C: gl.constexpr
) -> None:
    SIZE: gl.constexpr = shared.key_tiles.shape[2]
    WIDTH: gl.constexpr = C.width
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.width, 16])
    RESULT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=RESULT, k_width=2)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    down, across = GROUP * 64 + gl.arange(0, 64, ROWS), gl.arange(0, C.width, gl.SliceLayout(0, SCORES))
    unused, result = gl.zeros([64, WIDTH], gl.float32, SCORES), gl.zeros([64, SIZE], gl.float32, RESULT)
    operand = gl.zeros([64, WIDTH], shared.key_tiles.dtype, WEIGHTS)
    row_max, row_sum = gl.zeros([64], gl.float32, ROWS), gl.zeros([64], gl.float32, ROWS)
    rows, start, stop, state = down, down, down, head_state(s, 0, 0)
    taken, step, position, end, query_slot = 0, 0, 0, 0, 0
    running, continuing, full_start, full_stop, entry, top = True, False, 0, 0, 0, 0

    while running:
        fresh = position == end
        if fresh:
            query_slot = acquire(shared.query_ring, taken)
            item = read_note(shared.notes, taken)
            position, end, running = item.first, item.first + item.tiles, item.tiles > 0
            entry, top = item.entry, item.row * (64 * C.groups)
            rows, state = top + down, head_state(s, item.batch, item.head)
            start, stop = row_bounds(walk, item.entry, rows)
            full_start, full_stop = full_columns(walk, item, 64 * C.groups)
            taken += 1
        column, kind = column_at(walk, position), kind_at(walk, position, (full_start, full_stop), WIDTH)
        position += 1
        key_slot = acquire(shared.key_ring, step)
        queries, keys = shared.queries.index(query_slot * C.groups + GROUP), shared.key_tiles.index(key_slot)
        pending_products = warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)
        value_slot = acquire(shared.value_ring, step - 1, step > 0)
        pending = warpgroup_mma(
            operand, shared.value_tiles.index(value_slot), result, use_acc=continuing, is_async=True
        )

        products = warpgroup_mma_wait(1, deps=[pending_products])
        release(shared.key_ring, key_slot)
        corner = column * C.width
        at = Spot(None, None, rows[:, None], (corner + across)[None, :], None, None)
        scores = score(products, s, state, at, F)[0]
        if kind != FULL:
            scores = hide_in_tile(scores, walk, (entry, top, corner, kind), (start, stop), down, across, 64 * C.groups)
        last_max, last_sum = row_max, row_sum
        weights, decay, row_max, row_sum = softmax_step(
            scores, gl.where(fresh, HIDDEN, row_max), gl.where(fresh, 0.0, row_sum), s, F
        )
        if s.seed is not None:
            weights = drop(weights, weights, s, state, at, F)[0]

        # The assembler hoists a wait to the top of its basic block. This branch, and naming the weights, keep the
        # softmax above it.
        if position == end:
            release(shared.query_ring, query_slot)
        result, operand, weights, row_sum = warpgroup_mma_wait(0, deps=[pending, operand, weights, row_sum])
        release(shared.value_ring, value_slot, step > 0)
        operand = gl.convert_layout(weights.to(shared.key_tiles.dtype), WEIGHTS)
        if fresh & (step > 0):
            finished = read_note(shared.notes, taken - 2)
            staging = shared.outputs.index(GROUP)
            result = _store(results, staging, finished, result, last_max, last_sum, s, GROUP, F, C)
        else:
            result *= gl.convert_layout(decay, gl.SliceLayout(1, RESULT))[:, None]
        continuing = not fresh
        step += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize_on_alignment=["lse", "remainders", "counter"])
def attn_fwd_hopper(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    remainders: gl.tensor,
    scratch: gl.tensor,
    counter: gl.tensor,
    walk: Walk,
    s: Scores,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = q.block_shape[3]
    shared = Shared(
        make_tiles(q.dtype, C.residents * C.groups, 64, SIZE),
        make_tiles(q.dtype, C.stages, C.width, SIZE),
        make_tiles(q.dtype, C.stages, C.width, SIZE),
        make_tiles(q.dtype, C.groups, 64, out.block_shape[3]),
        make_ring(C.residents, C.groups),
        make_ring(C.stages, C.groups),
        make_ring(C.stages, C.groups),
        make_notes(),
    )
    results = out, lse, remainders, scratch
    if C.groups == 1:
        gl.warp_specialize(
            [(_compute, (results, shared, walk, s, 0, F, C)), (_load, (q, k, v, shared, walk, counter, C))], [1], [32]
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (results, shared, walk, s, 0, F, C)),
                (_compute, (results, shared, walk, s, 1, F, C)),
                (_load, (q, k, v, shared, walk, counter, C)),
            ],
            [4, 1],
            [232, 40],
        )
