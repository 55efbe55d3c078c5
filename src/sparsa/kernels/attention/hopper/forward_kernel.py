"""The warp-specialised forward kernel.

Programs are persistent. One warp loads tiles; each computing group runs one loop over the tiles of all its items, in
which a tile's scores and softmax overlap the product of the previous tile's weights and values, even across items.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from sparsa.kernels.attention.hopper.heads import (
    as_operand,
    bytes_of,
    finish_sums,
    load_head,
    make_heads,
    operands,
    pick,
    product_layout,
    scaled,
    start_products,
    start_sums,
    store_head,
    store_split,
    tile_spot,
    zero_sums,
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
    of_group,
    read_note,
    release,
    specialize,
    write_note,
)
from sparsa.kernels.attention.triton.combine import store_split_lse
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import drop, head_state, score, score_terms, softmax_result, softmax_step
from sparsa.kernels.attention.triton.walk import (
    FULL,
    HIDDEN,
    Item,
    column_at,
    full_columns,
    hide_in_tile,
    is_inside,
    kind_at,
    row_bounds,
)
from sparsa.kernels.common.gluon import pass_turn, wait_for_turn


class Shared(NamedTuple):
    queries: gl.tuple  # a tile for each slot and group
    key_tiles: gl.tuple
    value_tiles: gl.tuple
    outputs: gl.shared_memory_descriptor  # a tile for each group
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring
    notes: gl.shared_memory_descriptor


@gluon.jit
def _fill(source: gl.tuple, at: gl.tuple, ring: Ring, tiles: gl.tuple, step: gl.tensor) -> None:
    slot = claim(ring, step)
    mbarrier.expect(ring.filled.index(slot), bytes_of(tiles))
    load_head(source, at, ring.filled.index(slot), pick(tiles, slot))


@gluon.jit
def _load(sources: gl.tuple, shared: Shared, walk: Walk, counter: gl.tensor, C: gl.constexpr) -> None:
    q, k, v = sources
    item, taken, step = item_for(walk, gl.program_id(0), C), 0, 0
    while item.tiles > 0:
        slot = claim(shared.query_ring, taken)
        write_note(shared.notes, taken, item)
        filled = shared.query_ring.filled.index(slot)
        mbarrier.expect(filled, C.groups * bytes_of(shared.queries))
        for group in gl.static_range(gl.constexpr(C.groups)):
            top = (item.row * C.groups + group) * 64
            load_head(q, (item.batch, item.head, top), filled, pick(shared.queries, slot * C.groups + group))
        batch, key_head, first, tiles = item.batch, item.head // walk.group, item.first, item.tiles
        for number in range(tiles):
            at = batch, key_head, column_at(walk, first + number) * C.width
            _fill(k, at, shared.key_ring, shared.key_tiles, step)
            _fill(v, at, shared.value_ring, shared.value_tiles, step)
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
    result: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    s: Scores,
    GROUP: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Returns the normalised result, so that the caller need not keep the other in registers too."""
    out, lse, remainders, scratch = results
    lanes = gl.arange(0, 64, row_max.type.layout)
    factor, row_lse, remainder = softmax_result(row_max, row_sum, s.sinks, item.head, item.slot < 0, F.raw)
    result = scaled(result, factor * s.gain)
    if item.slot < 0:
        top = (item.row * C.groups + GROUP) * 64
        store_head(out, (item.batch, item.head, top), staging, result)
        offsets = (item.batch * s.heads.to(gl.int64) + item.head) * s.q_len + top + lanes
        gl.store(lse + offsets, row_lse, top + lanes < s.q_len)
        gl.store(remainders + offsets, remainder, top + lanes < s.q_len)
    else:
        first_lane = (item.slot.to(gl.int64) * C.groups + GROUP) * 64
        store_split(scratch, first_lane, result)
        store_split_lse(scratch, first_lane + lanes, row_lse, remainder, len(result) * result[0].shape[1])
    return result


@gluon.jit
def _compute(
    results: gl.tuple,
    shared: Shared,
    walk: Walk,
    s: Scores,
    GROUP: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = C.width
    SCORES: gl.constexpr = product_layout(WIDTH)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    dtype: gl.constexpr = shared.outputs.dtype
    down, across = GROUP * 64 + gl.arange(0, 64, ROWS), gl.arange(0, C.width, gl.SliceLayout(0, SCORES))
    result, operand = zero_sums(shared.value_tiles), as_operand(gl.zeros([64, WIDTH], dtype, SCORES), dtype)
    row_max, row_sum = gl.zeros([64], gl.float32, ROWS), gl.zeros([64], gl.float32, ROWS)
    start, stop, state = down, down, head_state(s, 0, 0)
    taken, step, position, end, query_slot = 0, 0, 0, 0, 0
    running, continuing, full_start, full_stop, entry, top = True, False, 0, 0, 0, 0
    if GROUP == 1:
        pass_turn(0)

    while running:
        fresh = position == end
        if fresh:
            query_slot = acquire(shared.query_ring, taken)
            item = read_note(shared.notes, taken)
            position, end, running = item.first, item.first + item.tiles, item.tiles > 0
            entry, top = item.entry, item.row * (64 * C.groups)
            state = head_state(s, item.batch, item.head)
            start, stop = row_bounds(walk, item.entry, top + down)
            full_start, full_stop = full_columns(walk, of_group(item, GROUP, C), 64)
            taken += 1
        column, kind = column_at(walk, position), kind_at(walk, position, (full_start, full_stop), WIDTH)
        position += 1
        # Starting the products stalls a group until they are nearly done, so the terms' loads must be under way first.
        corner = column * C.width
        at = tile_spot(state, top, down, corner, across, False)
        terms = score_terms(s, state, at, running & is_inside(walk, top + 64 * C.groups, corner + WIDTH), F)

        key_slot = acquire(shared.key_ring, step)
        if C.groups == 2:  # They start their products in turn, so that one's softmax hides under the other's.
            wait_for_turn(GROUP)
        queries = pick(shared.queries, query_slot * C.groups + GROUP)
        pending_products = start_products(queries, pick(shared.key_tiles, key_slot))
        value_slot = acquire(shared.value_ring, step - 1, step > 0)
        pending = start_sums(operand, pick(shared.value_tiles, value_slot), result, continuing)
        if C.groups == 2:
            pass_turn(1 - GROUP)

        products = warpgroup_mma_wait(len(pending), deps=[pending_products])
        release(shared.key_ring, key_slot)
        scores = score(products, terms, s, at, F)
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
        result, named = finish_sums(pending, (operand, weights, row_sum))
        release(shared.value_ring, value_slot, step > 0)
        operand, row_sum = as_operand(named[1], dtype), named[2]
        if fresh & (step > 0):
            finished, staging = read_note(shared.notes, taken - 2), shared.outputs.index(GROUP)
            result = _store(results, staging, finished, result, last_max, last_sum, s, GROUP, F, C)
        else:
            result = scaled(result, decay)
        continuing = not fresh
        step += 1
    if C.groups == 2 and GROUP == 0:
        wait_for_turn(0)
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
    q_grid: tma.tensor_descriptor,
    k_grid: tma.tensor_descriptor,
    v_grid: tma.tensor_descriptor,
    out_grid: tma.tensor_descriptor,
    bricks: gl.tuple,
    counter: gl.tensor,
    walk: Walk,
    s: Scores,
    F: gl.constexpr,
    C: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    shared = Shared(
        make_heads(q, C.residents * C.groups, 64, K),
        make_heads(k, C.stages, C.width, K),
        make_heads(v, C.stages, C.width, V),
        make_heads(out, C.groups, 64, min(V, C.staged))[0],
        make_ring(C.residents, C.groups),
        make_ring(C.stages, C.groups),
        make_ring(C.stages, C.groups),
        make_notes(),
    )
    grids = q_grid, k_grid, v_grid, out_grid
    tensors = operands((q, k, v, out), grids, bricks)
    sources, results = tensors[:3], (tensors[3], lse, remainders, scratch)
    specialize(_compute, _load, (results, shared, walk, s), (sources, shared, walk, counter), F, C)
