"""The warp-specialised backward kernel, which computes each tile's scores once.

An item keeps 64 keys and values for each of its groups, and walks over tiles of queries with the scores transposed.
The two groups pool the gradients of their scores, and each works out half of the step's share of the queries'
gradient, which TMA adds into a float32 sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)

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
    stage,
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
from sparsa.kernels.attention.triton.function_parts import FUSED
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.scores import drop, head_state, score, score_gradient, score_terms, weights_again
from sparsa.kernels.attention.triton.walk import (
    FULL,
    column_at,
    full_columns,
    hide_in_tile,
    is_inside,
    kind_at,
    row_bounds,
)
from sparsa.kernels.common.gluon import add_tile, load_tile, make_barriers, reinterpret, sync_group


class Shared(NamedTuple):
    # Keys and values by turns, a tile for each group. An item's gradients leave through the slot of its values.
    residents: gl.tuple
    queries: gl.tuple
    grad_outputs: gl.tuple
    statistics: gl.shared_memory_descriptor  # for each slot, the rows of `attn_bwd_preprocess`
    d_scores: gl.shared_memory_descriptor  # two tiles for each group, used by turns
    d_queries: gl.shared_memory_descriptor  # a tile for each group
    resident_ring: Ring
    query_ring: Ring
    pooled: gl.shared_memory_descriptor  # the barrier at which the groups exchange `d_scores`
    notes: gl.shared_memory_descriptor


@gluon.jit
def _fill_resident(source: gl.tuple, at: gl.tuple, shared: Shared, slot: gl.tensor, GROUPS: gl.constexpr) -> None:
    filled = shared.resident_ring.filled.index(slot)
    mbarrier.expect(filled, GROUPS * bytes_of(shared.residents))
    for group in gl.static_range(GROUPS):
        tiles = pick(shared.residents, GROUPS * slot + group)
        load_head(source, (at[0], at[1], at[2] + 64 * group), filled, tiles)


@gluon.jit
def _load(sources: gl.tuple, shared: Shared, walk: Walk, counter: gl.tensor, C: gl.constexpr) -> None:
    q, k, v, grad_out, statistics = sources
    PARTS: gl.constexpr = shared.statistics.shape[0] // C.stages
    item, taken, step = item_for(walk, gl.program_id(0), C), 0, 0
    while item.tiles > 0:
        batch, head, first, end = item.batch, item.head, item.first, item.first + item.tiles
        at = batch, head // walk.group, item.row * 64 * C.groups
        slot = claim(shared.resident_ring, 2 * taken)
        write_note(shared.notes, taken, item)
        _fill_resident(k, at, shared, slot, C.groups)
        position, steps = first, item.tiles * walk.packed_heads
        for number in range(steps):
            top = column_at(walk, position) * C.width
            slot = claim(shared.query_ring, step)
            filled = shared.query_ring.filled.index(slot)
            mbarrier.expect(filled, 2 * bytes_of(shared.queries) + PARTS * statistics.block_type.nbytes)
            load_head(q, (batch, head, top), filled, pick(shared.queries, slot))
            for part in gl.static_range(PARTS):
                load_tile(statistics, [batch, head, part, top], filled, shared.statistics.index(PARTS * slot + part))
            load_head(grad_out, (batch, head, top), filled, pick(shared.grad_outputs, slot))
            # The values' slot is the last to come free, so the first queries set out before them.
            if number == 0:
                _fill_resident(v, at, shared, claim(shared.resident_ring, 2 * taken + 1), C.groups)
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
def _add(sums: tma.tensor_descriptor, corner: gl.tuple, room: gl.shared_memory_descriptor, values: gl.tensor) -> None:
    SIZE: gl.constexpr = values.shape[1]
    stage(reinterpret(room, gl.float32, [64 // SIZE, 64, SIZE], room.layout).index(0), values)
    boxes = reinterpret(room, gl.float32, [2, 64, 32], room.layout)
    for box in gl.static_range(SIZE // 32):
        add_tile(sums, [corner[0], corner[1], corner[2], corner[3] + 32 * box], boxes.index(box))


@gluon.jit
def _start_share(
    d_scores: gl.shared_memory_descriptor, keys: gl.tuple, HALF: gl.constexpr, pending: gl.tuple
) -> gl.tuple:
    """Starts some keys' share in one half of the queries' gradient."""
    features = keys[HALF % len(keys)]
    if d_scores.shape[1] == 128:
        d_scores = d_scores.slice(64 * HALF, 64, dim=1)
    elif features.shape[1] == 128:
        features = features.slice(64 * HALF, 64, dim=1)
    sums = zero_sums((features,)) if len(pending) == 0 else pending
    return start_sums(d_scores.permute((1, 0)), (features,), sums, len(pending) > 0)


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
    query_sums, grad_k, grad_v, key_scratch, value_scratch = results
    GROUPS: gl.constexpr = C.groups
    HEIGHT: gl.constexpr = 64 * GROUPS
    WIDTH: gl.constexpr = C.width
    PARTS: gl.constexpr = F.statistics
    dtype: gl.constexpr = shared.d_scores.dtype
    SCORES: gl.constexpr = product_layout(WIDTH)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, SCORES)
    down, across = GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)), gl.arange(0, WIDTH, COLUMNS)
    taken, step, leaving_slot = 0, 0, -1
    key_slot = acquire(shared.resident_ring, taken)
    item = read_note(shared.notes, taken)

    while item.tiles > 0:
        rows = item.row * HEIGHT + down
        start, stop = row_bounds(walk, item.entry, rows)
        full = full_columns(walk, of_group(item, GROUP, C), 64)
        # Keys past the end read as zeros, but their weights could overflow and reach the queries' gradient.
        ragged = (item.row + 1) * HEIGHT > walk.rows
        d_keys, d_values = zero_sums(shared.residents), zero_sums(shared.residents)
        value_slot = acquire(shared.resident_ring, 2 * taken + 1)
        for head in range(item.head, item.head + walk.packed_heads):
            state = head_state(s, item.batch, head)
            for position in range(item.first, item.first + item.tiles):
                column, kind = column_at(walk, position), kind_at(walk, position, full, WIDTH)
                # Zero, but the compiler cannot know. It would keep 24 descriptors across the loop, and spill them.
                zero = step >> 31
                keys = pick(shared.residents, GROUPS * (key_slot + zero) + GROUP)
                values = pick(shared.residents, GROUPS * (value_slot + zero) + GROUP)
                slot = acquire(shared.query_ring, step)
                queries, grad_outputs = pick(shared.queries, slot), pick(shared.grad_outputs, slot)
                pending_products, pending_weights = start_products(keys, queries), start_products(values, grad_outputs)
                shift = shared.statistics.index(PARTS * slot).load(COLUMNS)

                corner = column * WIDTH
                at = tile_spot(state, item.row * HEIGHT, down, corner, across, True)
                terms = score_terms(s, state, at, is_inside(walk, (item.row + 1) * HEIGHT, corner + WIDTH), F)
                products = warpgroup_mma_wait(len(values), deps=[pending_products])
                scores = score(products, terms, s, at, F)
                if (kind != FULL) | ragged:
                    tile = item.entry, item.row * HEIGHT, corner, kind
                    scores = hide_in_tile(scores, walk, tile, (start, stop), down, across, HEIGHT)
                if WIDTH == 128:  # So many would not fit the registers while the tile is masked.
                    shift = shared.statistics.index(PARTS * slot).load(COLUMNS)
                remainder = shared.statistics.index(PARTS * slot + 2).load(COLUMNS) if F.remainder else shift
                weights, derivative = weights_again(scores, shift[None, :], remainder[None, :], s, F)
                if not F.learns:  # The gradient is then a factor, and no score need outlast the wait.
                    derivative = score_gradient(derivative, products, terms, s, at, FUSED, F)[0]
                # As in the forward kernel, a branch here also keeps the exponentials above the wait.
                if leaving_slot >= 0:
                    tma.store_wait(0)
                    sync_group()
                    release(shared.resident_ring, leaving_slot)
                    leaving_slot = -1
                d_weights, weights = warpgroup_mma_wait(0, deps=[pending_weights, weights])
                if s.seed is not None:
                    weights, d_weights = drop(weights, d_weights, s, state, at, F)
                if WIDTH == 64:
                    first_operand = as_operand(weights, dtype)
                    pending_values = start_sums(first_operand, grad_outputs, d_values)
                delta = shared.statistics.index(PARTS * slot + 1).load(COLUMNS)
                d_scores = derivative * (d_weights * s.gain - delta[None, :])
                if F.learns:
                    d_scores = score_gradient(d_scores, products, terms, s, at, FUSED, F)[0]
                d_scores = d_scores.to(dtype)
                if WIDTH == 128:
                    first_operand = as_operand(weights, dtype)
                    pending_values = start_sums(first_operand, grad_outputs, d_values)

                own = shared.d_scores.index(2 * (step & 1) + GROUP)
                own.store(d_scores)
                fence_async_shared()
                sync_group()
                mbarrier.arrive(shared.pooled.index(0))
                pending_queries = _start_share(own, keys, GROUP, ())
                mbarrier.wait(shared.pooled.index(0), step & 1)
                other = shared.d_scores.index(2 * (step & 1) + 1 - GROUP)
                other_keys = pick(shared.residents, 2 * (key_slot + zero) + 1 - GROUP)
                pending_queries = _start_share(other, other_keys, GROUP, pending_queries)
                second_operand = as_operand(d_scores, dtype)
                pending_keys = start_sums(second_operand, queries, d_keys)

                d_values, named = finish_sums(pending_values, (pending_queries[0], first_operand), len(keys))
                lower, further = (64 * GROUP, 0) if WIDTH == 128 else (0, 64 * GROUP)
                _add(query_sums, (item.batch, head, corner + lower, further), shared.d_queries.index(GROUP), named[0])
                d_keys = finish_sums(pending_keys, (second_operand,))[0]
                release(shared.query_ring, slot)
                step += 1

        release(shared.resident_ring, key_slot)
        item = read_note(shared.notes, taken)
        if item.slot < 0:
            place = item.batch, item.head // walk.packed_heads, item.row * HEIGHT + GROUP * 64
            staging = shared.residents[0].index(GROUPS * value_slot + GROUP)
            store_head(grad_v, place, staging, scaled(d_values, s.gain))
            store_head(grad_k, place, staging, scaled(d_keys, s.scale))
        else:
            first_lane = item.slot.to(gl.int64) * HEIGHT + GROUP * 64
            store_split(value_scratch, first_lane, scaled(d_values, s.gain))
            store_split(key_scratch, first_lane, scaled(d_keys, s.scale))
        leaving_slot = value_slot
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
    q_grid: tma.tensor_descriptor,
    k_grid: tma.tensor_descriptor,
    v_grid: tma.tensor_descriptor,
    grad_out_grid: tma.tensor_descriptor,
    grad_k_grid: tma.tensor_descriptor,
    grad_v_grid: tma.tensor_descriptor,
    bricks: gl.tuple,
    counter: gl.tensor,
    walk: Walk,
    s: Scores,
    F: gl.constexpr,
    C: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """There are two groups, and `K` equals `V`. Either that is 96 or 128, or the width is 128."""
    shared = Shared(
        make_heads(k, C.groups * C.residents, 64, K),
        make_heads(q, C.stages, C.width, K),
        make_heads(grad_out, C.stages, C.width, V),
        gl.allocate_shared_memory(gl.float32, [F.statistics * C.stages, C.width], gl.NVMMASharedLayout(0, 32, rank=1)),
        gl.allocate_shared_memory(q.dtype, [4, 64, C.width], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.float32, [2, 64, 64], gl.NVMMASharedLayout(128, 32)),
        make_ring(C.residents, C.groups),
        make_ring(C.stages, C.groups),
        make_barriers(1, 2),
        make_notes(),
    )
    grids = q_grid, k_grid, v_grid, grad_out_grid, grad_k_grid, grad_v_grid
    tensors = operands((q, k, v, grad_out, grad_k, grad_v), grids, bricks)
    sources = tensors[0], tensors[1], tensors[2], tensors[3], statistics
    results = query_sums, tensors[4], tensors[5], key_scratch, value_scratch
    specialize(_compute, _load, (results, shared, walk, s), (sources, shared, walk, counter), F, C)
