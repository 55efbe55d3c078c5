"""The backward pass without atomics: one launch whose rows are queries, then one or two whose rows are keys.

Each computes the scores again, so there are seven or eight products in place of five. In return the result is
deterministic, wide heads fit the registers, and no float32 sum is cleared, added to and converted.

The "first" tensors are the queries and keys, whose product is the scores. The "second" ones are the output's gradient
and the values, whose product is the weights' gradient.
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
from sparsa.kernels.attention.triton.features import Scores
from sparsa.kernels.attention.triton.function_parts import BY_KEYS, BY_QUERIES
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import drop, head_state, score, score_gradient, score_terms, weights_again
from sparsa.kernels.attention.triton.walk import (
    FULL,
    column_at,
    full_columns,
    hide_in_tile,
    is_inside,
    kind_at,
    reached_columns,
    row_bounds,
)
from sparsa.kernels.common.gluon import load_tile, sync_group


class Shared(NamedTuple):
    # A tile for each slot and group. An item's gradients leave through them.
    first_rows: gl.tuple
    second_rows: gl.tuple  # empty where only the values' gradient is wanted
    first_columns: gl.tuple
    second_columns: gl.tuple
    statistics: gl.shared_memory_descriptor  # for each tile of queries, the rows of `attn_bwd_preprocess`
    row_ring: Ring
    column_ring: Ring
    notes: gl.shared_memory_descriptor


@gluon.jit
def _load_statistics(
    source: tma.tensor_descriptor,
    at: gl.tuple,
    filled: gl.shared_memory_descriptor,
    shared: Shared,
    index: gl.tensor,
    PARTS: gl.constexpr,
) -> None:
    for part in gl.static_range(PARTS):
        load_tile(source, [at[0], at[1], part, at[2]], filled, shared.statistics.index(PARTS * index + part))


@gluon.jit
def _load(sources: gl.tuple, shared: Shared, walk: Walk, counter: gl.tensor, C: gl.constexpr) -> None:
    first_rows, second_rows, first_columns, second_columns, statistics = sources
    PARTS: gl.constexpr = shared.statistics.shape[0] // (C.stages if C.by_keys else C.residents * C.groups)
    STATISTICS: gl.constexpr = PARTS * statistics.block_type.nbytes
    ROW: gl.constexpr = bytes_of(shared.first_rows) + bytes_of(shared.second_rows)
    COLUMN: gl.constexpr = bytes_of(shared.first_columns) + bytes_of(shared.second_columns)
    item, taken, step = item_for(walk, gl.program_id(0), C), 0, 0
    while item.tiles > 0:
        batch, head, first, end = item.batch, item.head, item.first, item.first + item.tiles
        slot = claim(shared.row_ring, taken)
        write_note(shared.notes, taken, item)
        filled = shared.row_ring.filled.index(slot)
        mbarrier.expect(filled, C.groups * (ROW if C.by_keys else ROW + STATISTICS))
        for group in gl.static_range(gl.constexpr(C.groups)):
            at = batch, head // walk.group if C.by_keys else head, (item.row * C.groups + group) * 64
            load_head(first_rows, at, filled, pick(shared.first_rows, slot * C.groups + group))
            if C.gives_first:
                load_head(second_rows, at, filled, pick(shared.second_rows, slot * C.groups + group))
            if not C.by_keys:
                _load_statistics(statistics, at, filled, shared, slot * C.groups + group, PARTS)
        position, steps = first, item.tiles * walk.packed_heads
        for number in range(steps):
            at = batch, head if C.by_keys else head // walk.group, column_at(walk, position) * C.width
            slot = claim(shared.column_ring, step)
            filled = shared.column_ring.filled.index(slot)
            mbarrier.expect(filled, COLUMN + STATISTICS if C.by_keys else COLUMN)
            load_head(first_columns, at, filled, pick(shared.first_columns, slot))
            load_head(second_columns, at, filled, pick(shared.second_columns, slot))
            if C.by_keys:
                _load_statistics(statistics, at, filled, shared, slot, PARTS)
            if number == gl.maximum(steps - DRAW_AHEAD, 0):
                item = draw(walk, counter, C)
            step += 1
            position += 1
            if position == end:
                position, head = first, head + 1
        taken += 1
    slot = claim(shared.row_ring, taken)
    write_note(shared.notes, taken, item)
    mbarrier.arrive(shared.row_ring.filled.index(slot))


@gluon.jit
def _statistic(shared: Shared, index: gl.tensor, PART: gl.constexpr, F: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """The shift, delta or remainder of some queries, which broadcasts to a tile."""
    AXIS: gl.constexpr = 0 if C.by_keys else 1
    vector = shared.statistics.index(F.statistics * index + min(PART, F.statistics - 1))
    return gl.expand_dims(vector.load(gl.SliceLayout(AXIS, product_layout(C.width))), AXIS)


@gluon.jit
def _hand_back(shared: Shared, slot: gl.tensor) -> gl.tensor:
    """Frees a slot of rows, if there is one, once the gradients have left through it."""
    if slot >= 0:
        tma.store_wait(0)
        sync_group()
        release(shared.row_ring, slot)
    return slot * 0 - 1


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
    first_target, second_target, first_scratch, second_scratch = results
    HEIGHT: gl.constexpr = 64 * C.groups
    WIDTH: gl.constexpr = C.width
    SCORES: gl.constexpr = product_layout(WIDTH)
    PASS: gl.constexpr = BY_KEYS if C.by_keys else BY_QUERIES
    dtype: gl.constexpr = first_target[0].dtype
    down = GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
    across = gl.arange(0, WIDTH, gl.SliceLayout(0, SCORES))
    taken, step, leaving_slot = 0, 0, -1
    row_slot = acquire(shared.row_ring, taken)
    item = read_note(shared.notes, taken)

    while item.tiles > 0:
        rows, own = item.row * HEIGHT + down, row_slot * C.groups + GROUP
        start, stop = row_bounds(walk, item.entry, rows)
        full = full_columns(walk, of_group(item, GROUP, C), 64)
        reached = reached_columns(walk, of_group(item, GROUP, C), 64)
        d_first = zero_sums(shared.first_columns) if C.gives_first else ()
        d_second = zero_sums(shared.second_columns) if C.gives_second else ()
        if not C.by_keys:
            of_rows = (
                _statistic(shared, own, 0, F, C),
                _statistic(shared, own, 1, F, C),
                _statistic(shared, own, 2, F, C),
            )
        for head in range(item.head, item.head + walk.packed_heads):
            state = head_state(s, item.batch, head)
            for position in range(item.first, item.first + item.tiles):
                corner, kind = column_at(walk, position) * WIDTH, kind_at(walk, position, full, WIDTH)
                slot = acquire(shared.column_ring, step)
                if C.groups == 1 or (corner < reached[1]) & (corner + WIDTH > reached[0]):
                    # The shift gives zero, as in the fused kernel.
                    index = own + (step >> 31)
                    firsts, seconds = pick(shared.first_columns, slot), pick(shared.second_columns, slot)
                    pending_products = start_products(pick(shared.first_rows, index), firsts)
                    if C.gives_first:
                        pending_weights = start_products(pick(shared.second_rows, index), seconds)
                    shift = _statistic(shared, slot, 0, F, C) if C.by_keys else of_rows[0]

                    at = tile_spot(state, item.row * HEIGHT, down, corner, across, C.by_keys)
                    terms = score_terms(s, state, at, is_inside(walk, (item.row + 1) * HEIGHT, corner + WIDTH), F)
                    products = warpgroup_mma_wait(len(shared.second_rows), deps=[pending_products])
                    scores = score(products, terms, s, at, F)
                    if kind != FULL:
                        tile = item.entry, item.row * HEIGHT, corner, kind
                        scores = hide_in_tile(scores, walk, tile, (start, stop), down, across, HEIGHT)
                    remainder = _statistic(shared, slot, 2, F, C) if C.by_keys else of_rows[2]
                    weights, derivative = weights_again(scores, shift, remainder, s, F)
                    if not F.learns:
                        derivative = score_gradient(derivative, products, terms, s, at, PASS, F)[0]
                    # As in the forward kernel, its branch keeps the exponentials above the wait.
                    leaving_slot = _hand_back(shared, leaving_slot)
                    d_weights = weights
                    if C.gives_first:
                        d_weights, weights = warpgroup_mma_wait(0, deps=[pending_weights, weights])
                    if s.seed is not None:
                        weights, d_weights = drop(weights, d_weights, s, state, at, F)

                    pending, used = (), ()
                    if C.gives_second:
                        used += (as_operand(weights, dtype),)
                        pending += start_sums(used[-1], seconds, d_second)
                    if C.gives_first:
                        delta = _statistic(shared, slot, 1, F, C) if C.by_keys else of_rows[1]
                        d_scores = derivative * (d_weights * s.gain - delta)
                        if F.learns:
                            d_scores = score_gradient(d_scores, products, terms, s, at, PASS, F)[0]
                        used += (as_operand(d_scores, dtype),)
                        pending += start_sums(used[-1], firsts, d_first)
                    sums = finish_sums(pending, used)[0]
                    d_second, d_first = sums[: len(d_second)], sums[len(d_second) :]
                release(shared.column_ring, slot)
                step += 1

        leaving_slot = _hand_back(shared, leaving_slot)
        item = read_note(shared.notes, taken)
        if item.slot < 0:
            place = item.batch, item.head // walk.packed_heads, item.row * HEIGHT + GROUP * 64
            if C.gives_first:
                store_head(first_target, place, shared.first_rows[0].index(own), scaled(d_first, s.scale))
            if C.gives_second:
                staging = (shared.second_rows if C.gives_first else shared.first_rows)[0].index(own)
                store_head(second_target, place, staging, scaled(d_second, s.gain))
        else:
            first_lane = item.slot.to(gl.int64) * HEIGHT + GROUP * 64
            store_split(first_scratch, first_lane, scaled(d_first, s.scale))
            store_split(second_scratch, first_lane, scaled(d_second, s.gain))
        leaving_slot = _hand_back(shared, row_slot) if C.residents == 1 else row_slot
        taken += 1
        row_slot = acquire(shared.row_ring, taken)
        item = read_note(shared.notes, taken)
    tma.store_wait(0)


@gluon.jit(do_not_specialize_on_alignment=["counter"])
def attn_bwd_pass_hopper(
    first_rows: tma.tensor_descriptor,
    second_rows: tma.tensor_descriptor,
    first_columns: tma.tensor_descriptor,
    second_columns: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    first_target: tma.tensor_descriptor,
    second_target: tma.tensor_descriptor,
    first_scratch: gl.tensor,
    second_scratch: gl.tensor,
    first_rows_grid: tma.tensor_descriptor,
    second_rows_grid: tma.tensor_descriptor,
    first_columns_grid: tma.tensor_descriptor,
    second_columns_grid: tma.tensor_descriptor,
    first_target_grid: tma.tensor_descriptor,
    second_target_grid: tma.tensor_descriptor,
    bricks: gl.tuple,
    counter: gl.tensor,
    walk: Walk,
    s: Scores,
    F: gl.constexpr,
    C: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """The targets are the gradients of the rows. One that is not given is a stand-in."""
    VECTORS: gl.constexpr = F.statistics * (C.stages if C.by_keys else C.residents * C.groups)
    shared = Shared(
        make_heads(first_rows, C.residents * C.groups, 64, K),
        make_heads(second_rows, C.residents * C.groups, 64, V) if C.gives_first else (),
        make_heads(first_columns, C.stages, C.width, K),
        make_heads(second_columns, C.stages, C.width, V),
        gl.allocate_shared_memory(
            gl.float32, [VECTORS, statistics.block_shape[3]], gl.NVMMASharedLayout(0, 32, rank=1)
        ),
        make_ring(C.residents, C.groups),
        make_ring(C.stages, C.groups),
        make_notes(),
    )
    grids = (
        first_rows_grid,
        second_rows_grid,
        first_columns_grid,
        second_columns_grid,
        first_target_grid,
        second_target_grid,
    )
    tensors = operands(
        (first_rows, second_rows, first_columns, second_columns, first_target, second_target), grids, bricks
    )
    sources = tensors[0], tensors[1], tensors[2], tensors[3], statistics
    results = tensors[4], tensors[5], first_scratch, second_scratch
    specialize(_compute, _load, (results, shared, walk, s), (sources, shared, walk, counter), F, C)
