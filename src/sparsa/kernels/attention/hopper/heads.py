"""The vectors of some tokens as Gluon kernels hold them: a tuple of one or two parts, whose widths are powers of two.

So a head of 96 costs three quarters of one of 128. TMA moves a part in boxes, and pads and clips the last features.

An operand is a descriptor of the tokens in a row, then under an `Order` one of the grid, its steps and the `Bricks`.
Nothing is kept in registers as the left side of many products: CUDA 12.8's assembler can overwrite it inside the loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from sparsa.kernels.attention.triton.addends import Spot
from sparsa.kernels.attention.triton.arguments import NO_TOKEN
from sparsa.kernels.attention.triton.scores import HeadState
from sparsa.kernels.common.gluon import load_tile, reinterpret, start_store, sync_group


@gluon.constexpr_function
def _first_part(size: int) -> int:
    return 1 << size.bit_length() - 1


@gluon.constexpr_function
def product_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def tile_spot(
    state: HeadState, top: gl.tensor, down: gl.tensor, corner: gl.tensor, across: gl.tensor, BY_KEYS: gl.constexpr
) -> Spot:
    """In a product's layout, bit 3 of a row and all but bits 1 and 2 of a column tell a thread's registers apart.

    A distance is then one number plus a constant. Half of those repeat, and the compiler shares what follows from them.
    """
    rows, near_rows = (top + down)[:, None], (top + (down | 8))[:, None]
    columns, near_columns = (corner + across)[None, :], (corner + (across & 6))[None, :]
    offset = ((down & 8) - 8)[:, None] - (across & ~6)[None, :]
    if BY_KEYS:
        return Spot(state.batch, state.head, columns, rows, columns, rows, (near_columns, near_rows, -offset))
    else:
        return Spot(state.batch, state.head, rows, columns, rows, columns, (near_rows, near_columns, offset))


@gluon.jit
def make_heads(source: tma.tensor_descriptor, COUNT: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """`COUNT` tiles for each part."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * source.block_shape[3], 16)
    parts = (gl.allocate_shared_memory(source.dtype, [COUNT, ROWS, _first_part(SIZE)], LAYOUT),)
    if _first_part(SIZE) < SIZE:
        parts += (gl.allocate_shared_memory(source.dtype, [COUNT, ROWS, SIZE - _first_part(SIZE)], LAYOUT),)
    return parts


@gluon.jit
def pick(parts: gl.tuple, index: gl.tensor) -> gl.tuple:
    tiles = ()
    for part in gl.static_range(len(parts)):
        tiles += (parts[part].index(index),)
    return tiles


@gluon.constexpr_function
def bytes_of(parts: gl.tuple) -> int:
    """Of one tile of each."""
    return sum(2 * part.shape[1] * part.shape[2] for part in parts)


@gluon.jit
def operands(descriptors: gl.tuple, grids: gl.tuple, bricks: gl.tuple) -> gl.tuple:
    """`bricks` is None, or the `Bricks` and then each grid's steps."""
    found = ()
    for n in gl.static_range(len(descriptors)):
        found += ((descriptors[n],) if bricks is None else (descriptors[n], grids[n], bricks[1 + n], bricks[0]),)
    return found


@gluon.jit
def _move_boxes(
    descriptor: tma.tensor_descriptor,
    place: gl.tuple,
    left: gl.tensor,
    tiles: gl.tuple,
    barrier: gl.tuple,
    RUN: gl.constexpr,
    RUNS: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = descriptor.block_shape[-1]
    for part in gl.static_range(len(tiles)):
        tile = tiles[part]
        boxes = reinterpret(
            tile, tile.dtype, [RUNS * tile.shape[1] // WIDTH, tile.shape[0] // RUNS, WIDTH], tile.layout
        )
        for box in gl.static_range(tile.shape[1] // WIDTH):
            corner = place + (left + part * tiles[0].shape[1] + box * WIDTH,)  # noqa: RUF005
            if len(barrier) == 1:
                load_tile(descriptor, corner, barrier[0], boxes.index(box * RUNS + RUN))
            else:
                start_store(descriptor, corner, boxes.index(box * RUNS + RUN))


@gluon.jit
def _move(operand: gl.tuple, at: gl.tuple, left: gl.tensor, tiles: gl.tuple, barrier: gl.tuple) -> None:
    """Loads if there is a barrier to signal, and else stores. `at` is the batch, the head and the first position."""
    if len(operand) == 1:
        _move_boxes(operand[0], at, left, tiles, barrier, 0, 1)
    else:
        in_row, in_grid, steps, bricks = operand
        batch_step, head_step = steps
        tokens, positions, volume, height, width = bricks
        RUNS: gl.constexpr = tiles[0].shape[0] // in_row.block_shape[2]  # more than one where bricks are small
        for run in gl.static_range(RUNS):
            position = at[2] + run * in_row.block_shape[2]
            token = gl.load(tokens + position, position < positions, NO_TOKEN)
            if token < volume:
                stream, row = at[0] * batch_step + at[1] * head_step, token // width
                place = stream, row // height, row % height, token % width
                _move_boxes(in_grid, place, left, tiles, barrier, run, RUNS)
            else:
                _move_boxes(in_row, (at[0], at[1], token), left, tiles, barrier, run, RUNS)


@gluon.jit
def load_head(source: gl.tuple, at: gl.tuple, barrier: gl.shared_memory_descriptor, tiles: gl.tuple) -> None:
    _move(source, at, 0, tiles, (barrier,))


@gluon.jit
def stage(tile: gl.shared_memory_descriptor, values: gl.tensor) -> None:
    """Puts `values` in shared memory for TMA, once that has read what was there."""
    tma.store_wait(0)
    sync_group()
    tile.store(values.to(tile.dtype))
    fence_async_shared()
    sync_group()


@gluon.jit
def _halves(pieces: gl.tuple, MOST: gl.constexpr) -> gl.tuple:
    halves = ()
    for number in gl.static_range(len(pieces)):
        piece = pieces[number]
        if piece.shape[1] > MOST:
            halves += piece.reshape([64, 2, piece.shape[1] // 2]).permute((0, 2, 1)).split()
        else:
            halves += (piece,)
    return halves


@gluon.jit
def store_head(target: gl.tuple, at: gl.tuple, spare: gl.shared_memory_descriptor, parts: gl.tuple) -> None:
    """Stores 64 tokens by way of the tile `spare`, in as many pieces as its width requires."""
    ROOM: gl.constexpr = spare.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * target[0].block_shape[3], 16)
    pieces, left = _halves(_halves(parts, ROOM), ROOM), 0
    for number in gl.static_range(len(pieces)):
        piece = pieces[number]
        tile = reinterpret(spare, spare.dtype, [ROOM // piece.shape[1], 64, piece.shape[1]], LAYOUT).index(0)
        stage(tile, piece)
        _move(target, at, left, (tile,), ())
        left += piece.shape[1]


@gluon.jit
def store_split(scratch: gl.tensor, first_lane: gl.tensor, parts: gl.tuple) -> None:
    """Writes 64 rows of a split, from an int64 lane of the scratch memory that `combine` reads."""
    for part in gl.static_range(len(parts)):
        values = parts[part]
        lanes = first_lane + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))
        features = part * parts[0].shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
        gl.store(scratch + lanes[:, None] * (len(parts) * parts[0].shape[1] + 4) + features[None, :], values)


@gluon.jit
def zero_sums(parts: gl.tuple) -> gl.tuple:
    """Accumulators for 64 rows, as wide as these parts."""
    sums = ()
    for part in gl.static_range(len(parts)):
        sums += (gl.full([64, parts[part].shape[-1]], 0, gl.float32, product_layout(parts[part].shape[-1])),)
    return sums


@gluon.jit
def scaled(sums: gl.tuple, factor: gl.tensor) -> gl.tuple:
    """By a number, or by one for each row."""
    results = ()
    for part in gl.static_range(len(sums)):
        if len(factor.shape) == 1:
            results += (sums[part] * gl.convert_layout(factor, gl.SliceLayout(1, sums[part].type.layout))[:, None],)
        else:
            results += (sums[part] * factor,)
    return results


@gluon.jit
def as_operand(values: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values.to(dtype), gl.DotOperandLayout(0, values.type.layout, 2))


@gluon.jit
def start_products(rows: gl.tuple, columns: gl.tuple) -> gl.tensor:
    """Starts `rows @ columns.T`, in one step for each part."""
    pending = gl.full([64, columns[0].shape[0]], 0, gl.float32, product_layout(columns[0].shape[0]))
    for part in gl.static_range(len(rows)):
        pending = warpgroup_mma(rows[part], columns[part].permute((1, 0)), pending, use_acc=part > 0, is_async=True)
    return pending


@gluon.jit
def start_sums(weights: gl.tensor, tiles: gl.tuple, sums: gl.tuple, continuing: gl.tensor = True) -> gl.tuple:
    """Starts `sums + weights @ tiles`, in one step for each part."""
    pending = ()
    for part in gl.static_range(len(tiles)):
        pending += (warpgroup_mma(weights, tiles[part], sums[part], use_acc=continuing, is_async=True),)
    return pending


@gluon.jit
def finish_sums(pending: gl.tuple, others: gl.tuple, LEFT: gl.constexpr = 0) -> tuple[gl.tuple, gl.tuple]:
    """Waits until `LEFT` steps are in flight. `others`, at least one, are not computed later or freed sooner."""
    done = warpgroup_mma_wait(LEFT, deps=pending + others)
    return done[: len(pending)], done[len(pending) :]
