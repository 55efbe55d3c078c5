"""The persistent Gluon kernel of one block-sparse matrix @ dense, in half precision. launches.py plans it.

One warp claims tiles from a counter and loads them with TMA. Each of the other warp groups computes UNIT rows of the
tile, UNIT being the block size or 64 if less. They share the dense operand's loads: the two halves of a 128-block
always, and smaller block rows wherever their columns coincide (see common/strips.py).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sparsa.kernels.common.gluon import load_tile, make_barriers, start_store, sync_group
from sparsa.kernels.matmul.triton.epilogue import activate, place_tile, through_activation

_SIDES = (16, 32, 64, 128, 256, 512)
# For each shape of a tile. Only the width of the element type matters.
SHARED_LAYOUTS = {(m, n): gl.NVMMASharedLayout.get_default_for([m, n], gl.float16) for m in _SIDES for n in _SIDES}


@gluon.jit
def _buffers(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, descriptor.block_shape[0], descriptor.block_shape[1]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _oriented(buffer: gl.shared_memory_descriptor, FLIPPED: gl.constexpr) -> gl.shared_memory_descriptor:
    if FLIPPED:
        return buffer.permute((1, 0))
    else:
        return buffer


@gluon.jit
def _coordinates(row: gl.tensor, column: gl.tensor, FLIPPED: gl.constexpr) -> gl.tuple:
    if FLIPPED:
        return column, row
    else:
        return row, column


@gluon.jit
def _announce(mail: gl.tuple, count: gl.tensor, tile: gl.tensor) -> None:
    slots, filled, free = mail
    mbarrier.wait(free.index(count & 1), (count >> 1 & 1) ^ 1)
    slots.index(count & 1).store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    mbarrier.arrive(filled.index(count & 1))


@gluon.jit
def _receive(mail: gl.tuple, count: gl.tensor) -> gl.tensor:
    slots, filled, free = mail
    mbarrier.wait(filled.index(count & 1), count >> 1 & 1)
    tile = gl.max(slots.index(count & 1).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    sync_group()
    mbarrier.arrive(free.index(count & 1))
    return tile


@gluon.jit
def _read_step(steps: gl.tensor, step: gl.tensor, MEMBERS: gl.constexpr) -> gl.tuple:
    record = ()
    for field in gl.static_range(1 + MEMBERS):
        record = record + (gl.load(steps + step * (1 + MEMBERS) + field),)  # noqa: RUF005
    return record


@gluon.jit
def _load(loads: gl.tuple, F: gl.constexpr) -> None:
    Values, Dense, ring, mail, schedule, counter = loads
    BLOCK: gl.constexpr = F.block
    CONSUMERS: gl.constexpr = F.consumers
    TRANSPOSED: gl.constexpr = F.transposed
    DENSE_FLIPPED: gl.constexpr = F.dense_flipped
    value_tiles, dense_tiles, filled, free = ring
    groups, steps, group_count, feature_tiles = schedule
    STAGES: gl.constexpr = dense_tiles.shape[0]
    UNIT: gl.constexpr = Values.block_shape[0]
    FEATURES: gl.constexpr = Dense.block_shape[0 if DENSE_FLIPPED else 1]
    HALVES: gl.constexpr = BLOCK // UNIT
    MEMBERS: gl.constexpr = CONSUMERS // HALVES
    tile, tiles_done, slot, phase = gl.program_id(0), 0, 0, 1
    while tile < group_count * feature_tiles:
        _announce(mail, tiles_done, tile)
        _, group, feature_tile = place_tile(tile, group_count, feature_tiles, F.band)
        first = gl.load(groups + group * (2 + MEMBERS))
        record = _read_step(steps, first, MEMBERS)
        for step in range(first, gl.load(groups + group * (2 + MEMBERS) + 1)):
            upcoming = _read_step(steps, step + 1, MEMBERS)
            users = 0
            for member in gl.static_range(MEMBERS):
                users += (record[1 + member] >= 0).to(gl.int32)
            for half in gl.static_range(HALVES):
                barrier = filled.index(slot)
                mbarrier.wait(free.index(slot), phase)
                for count in gl.static_range(1, MEMBERS + 1):
                    mbarrier.expect(
                        barrier, Dense.block_type.nbytes + count * HALVES * Values.block_type.nbytes, users == count
                    )
                place = _coordinates(record[0] * BLOCK + half * UNIT, feature_tile * FEATURES, DENSE_FLIPPED)
                load_tile(Dense, place, barrier, dense_tiles.index(slot))
                for consumer in gl.static_range(CONSUMERS):
                    block = record[1 + consumer // HALVES]
                    row = block * BLOCK + (half if TRANSPOSED else consumer % HALVES) * UNIT
                    column = (consumer % HALVES if TRANSPOSED else half) * UNIT
                    target = value_tiles.index(slot * CONSUMERS + consumer)
                    load_tile(Values, [row, column], barrier, target, block >= 0)
                phase ^= (slot == STAGES - 1).to(gl.int32)
                slot = gl.where(slot == STAGES - 1, 0, slot + 1)
            record = upcoming
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, drawn == group_count * feature_tiles - 1)
        tile = drawn + gl.num_programs(0)
        tiles_done += 1
    _announce(mail, tiles_done, tile)


@gluon.jit
def _fetch_residual(
    row: gl.tensor, feature: gl.tensor, output: gl.tuple, CONSUMER: gl.constexpr, F: gl.constexpr
) -> None:
    """Into the staging buffer, once the last store has read that."""
    Out, residual, _, staging = output
    if len(residual) > 0:
        tma.store_wait(0)
        sync_group()
        barrier = residual[1].index(CONSUMER)
        mbarrier.expect(barrier, Out.block_type.nbytes)
        load_tile(residual[0], _coordinates(row, feature, F.out_flipped), barrier, staging.index(CONSUMER))


@gluon.jit
def _send(
    sums: gl.tensor, Target: tma.tensor_descriptor, place: gl.tuple, buffer: gl.shared_memory_descriptor,
    WAITS: gl.constexpr, FLIPPED: gl.constexpr,
) -> None:  # fmt: skip
    if WAITS:
        tma.store_wait(0)
        sync_group()
    _oriented(buffer, FLIPPED).store(sums.to(Target.dtype))
    fence_async_shared()
    sync_group()
    start_store(Target, place, buffer)


@gluon.jit
def _store(
    sums: gl.tensor, row: gl.tensor, feature: gl.tensor, output: gl.tuple, stores_done: gl.tensor,
    CONSUMER: gl.constexpr, F: gl.constexpr,
) -> None:  # fmt: skip
    """Finish `sums`, which are (rows, features), and send them out through shared memory. Fetch the residual first."""
    Out, residual, Kept, staging = output
    buffer, place = staging.index(CONSUMER), _coordinates(row, feature, F.out_flipped)
    if len(Kept) > 0:
        _send(sums, Kept[0], place, buffer, True, F.out_flipped)
    if not F.gates:
        sums = activate(sums, F.activation)
    if len(residual) > 0:
        mbarrier.wait(residual[1].index(CONSUMER), stores_done & 1)
        fetched = _oriented(buffer, F.out_flipped).load(sums.type.layout).to(gl.float32)
        sums = through_activation(sums, fetched, F.activation) if F.gates else sums + fetched
    _send(sums, Out, place, buffer, len(residual) == 0, F.out_flipped)


@gluon.jit
def _compute(work: gl.tuple, CONSUMER: gl.constexpr, F: gl.constexpr) -> None:
    ring, mail, schedule, output, bias, height = work
    BLOCK: gl.constexpr = F.block
    CONSUMERS: gl.constexpr = F.consumers
    TRANSPOSED: gl.constexpr = F.transposed
    DENSE_FLIPPED: gl.constexpr = F.dense_flipped
    OUT_FLIPPED: gl.constexpr = F.out_flipped
    value_tiles, dense_tiles, filled, free = ring
    groups, steps, group_count, feature_tiles = schedule
    STAGES: gl.constexpr = dense_tiles.shape[0]
    UNIT: gl.constexpr = value_tiles.shape[1]
    FEATURES: gl.constexpr = dense_tiles.shape[1 if DENSE_FLIPPED else 2]
    STORED: gl.constexpr = output[3].shape[1 if OUT_FLIPPED else 2]
    HALVES: gl.constexpr = BLOCK // UNIT
    MEMBERS: gl.constexpr = CONSUMERS // HALVES
    # The instruction needs 64 rows, so smaller blocks compute the transposed tile.
    SWAP: gl.constexpr = UNIT < 64
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, UNIT if SWAP else FEATURES if CONSUMERS == 2 else 128, 16]
    )
    tiles_done, slot, phase = 0, 0, 0
    tile = _receive(mail, tiles_done)
    while tile < group_count * feature_tiles:
        _, group, feature_tile = place_tile(tile, group_count, feature_tiles, F.band)
        record = groups + group * (2 + MEMBERS)
        first = gl.load(record)
        row = gl.load(record + 2 + CONSUMER // HALVES) * BLOCK + CONSUMER % HALVES * UNIT
        sums = gl.zeros([FEATURES, UNIT] if SWAP else [UNIT, FEATURES], gl.float32, SUMS)
        if len(bias) > 0:
            rows = row + gl.arange(0, UNIT, gl.SliceLayout(0 if SWAP else 1, SUMS))
            sums += gl.expand_dims(gl.load(bias[0] + rows, mask=rows < height).to(gl.float32), 0 if SWAP else 1)
        block = gl.load(steps + first * (1 + MEMBERS) + 1 + CONSUMER // HALVES)
        feature = feature_tile * FEATURES
        _fetch_residual(row, feature, output, CONSUMER, F)
        for step in range(first * HALVES, gl.load(record + 1) * HALVES):
            wanted = block >= 0
            if MEMBERS > 1:
                block = gl.load(steps + (step + 1) * (1 + MEMBERS) + 1 + CONSUMER)
            mbarrier.wait(filled.index(slot), phase)
            if MEMBERS == 1 or wanted:
                values = value_tiles.index(slot * CONSUMERS + CONSUMER)
                left = _oriented(values, TRANSPOSED != SWAP)
                right = _oriented(dense_tiles.index(slot), DENSE_FLIPPED != SWAP)
                if SWAP:
                    pending = warpgroup_mma(right, left, sums, is_async=True)
                else:
                    pending = warpgroup_mma(left, right, sums, is_async=True)
                sums = warpgroup_mma_wait(0, deps=[pending])
            mbarrier.arrive(free.index(slot))
            phase ^= (slot == STAGES - 1).to(gl.int32)
            slot = gl.where(slot == STAGES - 1, 0, slot + 1)

        finished = gl.permute(sums, (1, 0)) if SWAP else sums
        if STORED == FEATURES:
            _store(finished, row, feature, output, tiles_done, CONSUMER, F)
        else:  # Staging half a tile at a time leaves room for one more stage of loads.
            early, late = gl.split(gl.permute(gl.reshape(finished, (UNIT, 2, STORED)), (0, 2, 1)))
            _store(early, row, feature, output, 0, CONSUMER, F)
            _fetch_residual(row, feature + STORED, output, CONSUMER, F)
            _store(late, row, feature + STORED, output, 1, CONSUMER, F)
        tiles_done += 1
        tile = _receive(mail, tiles_done)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["group_count", "feature_tiles", "height"], do_not_specialize_on_alignment=["counter"])
def bsr_spmm_hopper(
    Values: tma.tensor_descriptor, Dense: tma.tensor_descriptor, Out: tma.tensor_descriptor,
    Residual: tma.tensor_descriptor, Kept: tma.tensor_descriptor, bias: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    counter: gl.tensor, group_count: gl.tensor, feature_tiles: gl.tensor, height: gl.tensor, F: gl.constexpr,
) -> None:  # fmt: skip
    """`F` is a `Form`, and `counter` starts and ends at 0. `Kept` excludes `Residual`."""
    CONSUMERS: gl.constexpr = F.consumers
    STAGES: gl.constexpr = F.stages
    ring = (
        _buffers(Values, STAGES * CONSUMERS),
        _buffers(Dense, STAGES),
        make_barriers(STAGES, 1),
        make_barriers(STAGES, CONSUMERS),
    )
    slots = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    mail = (slots, make_barriers(2, 1), make_barriers(2, CONSUMERS))
    schedule = (groups, steps, group_count, feature_tiles)
    # None cannot cross into a partition, so an absent operand travels as an empty tuple.
    residual = () if Residual is None else (Residual, make_barriers(CONSUMERS, 1))
    output = (Out, residual, () if Kept is None else (Kept,), _buffers(Out, CONSUMERS))
    biases = () if bias is None else (bias,)
    fence_async_shared()
    work = ring, mail, schedule, output, biases, height
    loads = Values, Dense, ring, mail, schedule, counter
    if CONSUMERS == 2:
        gl.warp_specialize([(_compute, (work, 0, F)), (_compute, (work, 1, F)), (_load, (loads, F))], [4, 1], [232, 40])
    elif CONSUMERS == 3:
        gl.warp_specialize(
            [(_compute, (work, 0, F)), (_compute, (work, 1, F)), (_compute, (work, 2, F)), (_load, (loads, F))],
            [4, 4, 1], [160, 160, 32],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [(_compute, (work, 0, F)), (_compute, (work, 1, F)), (_compute, (work, 2, F)), (_compute, (work, 3, F)),
             (_load, (loads, F))],
            [4, 4, 4, 1], [104, 104, 104, 48],
        )  # fmt: skip
