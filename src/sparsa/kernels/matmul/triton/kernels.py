"""Portable Triton kernels of sparse @ dense. launches.py plans them.

Results are `(matrices, height, features)`, where a matrix is a batch entry's leading entry, and `out_row` and
`out_feature` are their strides. Partial results of split rows are contiguous `(batch, slots, block size, features)`.
"""

import triton
import triton.language as tl

from sparsa.kernels.common.triton import aligned, load_parts, widened
from sparsa.kernels.matmul.triton.epilogue import keep_greater, place_tile, store_finished

_SIZES = ["segment_count", "slots", "leads", "height", "depth", "features"]


@triton.jit(do_not_specialize=_SIZES)
def bsr_spmm(
    values: tl.tensor, columns: tl.tensor, order: tl.tensor, segments: tl.tensor, dense: tl.tensor, partials: tl.tensor,
    out: tl.tensor, bias: tl.tensor, residual: tl.tensor, values_batch: tl.tensor, dense_batch: tl.tensor,
    dense_lead: tl.tensor, dense_row: tl.tensor, dense_feature: tl.tensor, out_row: tl.tensor, out_feature: tl.tensor,
    segment_count: tl.tensor, slots: tl.tensor, leads: tl.tensor, height: tl.tensor, depth: tl.tensor,
    features: tl.tensor, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr, RAGGED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, INNER: tl.constexpr, FEATURES: tl.constexpr, BAND: tl.constexpr, SWAP: tl.constexpr,
    DEPTH_ALIGNMENT: tl.constexpr, HEIGHT_ALIGNMENT: tl.constexpr, FEATURE_ALIGNMENT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of ROWS rows of one segment. Each step takes INNER columns: a part of a block, or several blocks."""
    height, depth = aligned(height, HEIGHT_ALIGNMENT), aligned(depth, DEPTH_ALIGNMENT)
    features = aligned(features, FEATURE_ALIGNMENT)
    PARTS: tl.constexpr = BLOCK // ROWS
    batch, row_tile, tile = place_tile(tl.program_id(0), segment_count * PARTS, tl.cdiv(features, FEATURES), BAND)
    batch, segment = batch.to(tl.int64), segments + (row_tile // PARTS).to(tl.int64) * 4
    stacked_row, first, stop = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    if partials is not None:  # noqa: SIM102
        if tl.load(segment + 3) == 0:
            return
    block_rows = tl.cdiv(height, BLOCK)
    lead = (stacked_row // block_rows).to(tl.int64)
    within = row_tile % PARTS * ROWS + tl.arange(0, ROWS)
    feature = tile.to(tl.int64) * FEATURES + tl.arange(0, FEATURES)
    inner = tl.arange(0, INNER)
    values += batch * values_batch + within[:, None] * (1 if TRANSPOSED else BLOCK)
    dense += batch * dense_batch + lead * dense_lead + feature[None, :] * dense_feature

    sums = tl.zeros((FEATURES, ROWS) if SWAP else (ROWS, FEATURES), tl.float32)
    for step in range(tl.cdiv((stop - first) * BLOCK, INNER)):
        if INNER <= BLOCK:
            entry = first + step // (BLOCK // INNER)
            across = step % (BLOCK // INNER) * INNER + inner
            row = tl.load(columns + entry).to(tl.int64) * BLOCK + across
            block = entry if order is None else tl.load(order + entry)
            left = tl.load(values + block.to(tl.int64) * BLOCK * BLOCK + across[None, :] * (BLOCK if TRANSPOSED else 1))
            wanted = (feature < features)[None, :]
        else:
            entries = first + step * (INNER // BLOCK) + inner // BLOCK
            stored = inner // BLOCK + step * (INNER // BLOCK) < stop - first
            row = tl.load(columns + entries, mask=stored, other=0).to(tl.int64) * BLOCK + inner % BLOCK
            blocks = entries if order is None else tl.load(order + entries, mask=stored, other=0)
            offset = blocks.to(tl.int64) * BLOCK * BLOCK + inner % BLOCK * (BLOCK if TRANSPOSED else 1)
            left = tl.load(values + offset[None, :], mask=stored[None, :], other=0.0)
            wanted = (feature < features)[None, :] & stored[:, None]
        if RAGGED:
            wanted &= (row < depth)[:, None]
        right = tl.load(dense + row[:, None] * dense_row, mask=wanted, other=0.0)
        if SWAP:
            sums = tl.dot(tl.trans(right), tl.trans(left), sums, input_precision=PRECISION)
        else:
            sums = tl.dot(left, right, sums, input_precision=PRECISION)
    if SWAP:
        sums = tl.trans(sums)

    inside = (feature < features)[None, :]
    rows = (stacked_row % block_rows * BLOCK + within)[:, None]
    offsets = (batch * leads + lead) * height * features + rows.to(tl.int64) * out_row + feature[None, :] * out_feature
    if partials is not None:
        slot = tl.load(segment + 3)
        if slot >= 0:
            position = ((batch * slots + slot) * BLOCK + within[:, None]) * features + feature[None, :]
            tl.store(partials + position, sums, mask=inside)
        inside &= slot < 0
    store_finished(sums, out, bias, residual, offsets, rows, inside & (rows < height), ACTIVATION, height)


@triton.jit
def _row_of(segments: tl.tensor, fields: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    listed = tl.load(segments + index * 4, mask=(index < count) & (fields > 1), other=0)
    return tl.where((index < count) & (fields == 1), index.to(tl.int32), listed)


@triton.jit(do_not_specialize=[*_SIZES, "fields", "values_batch", "dense_batch", "dense_lead", "dense_row", "pitch"])
def csr_spmm(
    values: tl.tensor, columns: tl.tensor, order: tl.tensor, segments: tl.tensor, dense: tl.tensor, partials: tl.tensor,
    out: tl.tensor, bias: tl.tensor, residual: tl.tensor, partial_winners: tl.tensor, winners: tl.tensor,
    values_batch: tl.tensor, dense_batch: tl.tensor, dense_lead: tl.tensor, dense_row: tl.tensor,
    dense_feature: tl.tensor, segment_count: tl.tensor, fields: tl.tensor, slots: tl.tensor, leads: tl.tensor,
    height: tl.tensor, features: tl.tensor, pitch: tl.tensor, ROWS: tl.constexpr, INNER: tl.constexpr,
    UNROLL: tl.constexpr, FEATURES: tl.constexpr, BAND: tl.constexpr, FEATURE_ALIGNMENT: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr, ACTIVATION: tl.constexpr, COMPLEX: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS segments of single entries, side by side. With `winners`, the maximum instead of the sum (INNER is 1).

    INNER threads share a segment, which keeps index loads coalesced when there are few features. With COMPLEX, dense
    features are real and imaginary parts in turn, and each part of the values has sums of its own.
    """
    features = aligned(features, FEATURE_ALIGNMENT)
    dense_batch, dense_lead = aligned(dense_batch, FEATURE_ALIGNMENT), aligned(dense_lead, FEATURE_ALIGNMENT)
    dense_row = aligned(dense_row, FEATURE_ALIGNMENT)
    row_tiles, feature_tiles = tl.cdiv(segment_count, ROWS), tl.cdiv(features, FEATURES)
    batch, row_tile, tile = place_tile(tl.program_id(0), row_tiles, feature_tiles, BAND)
    batch = batch.to(tl.int64)
    lane = tl.arange(0, ROWS * INNER)
    index = row_tile.to(tl.int64) * ROWS + lane // INNER
    bounds = segments + index * fields + (fields > 1).to(tl.int32)
    first = tl.load(bounds, mask=index < segment_count, other=0) + lane % INNER
    remaining = tl.load(bounds + 1, mask=index < segment_count, other=0) - first
    lead = (_row_of(segments, fields, index, segment_count) // height).to(tl.int64)
    feature = (tile.to(tl.int64) * FEATURES + tl.arange(0, FEATURES))[None, :]
    values += batch * values_batch * (2 if COMPLEX else 1)
    dense += batch * dense_batch + lead[:, None] * dense_lead + feature * dense_feature

    sums = widened(tl.zeros((ROWS * INNER, FEATURES), out.dtype.element_ty))
    turned = sums
    best_entries = tl.full((ROWS * INNER, FEATURES), -1, tl.int32)
    for start in range(0, tl.max(remaining), INNER * UNROLL):
        # With fewer indices than threads, each thread reads its own and none go through shared memory.
        lefts, rights = (), ()
        for unrolled in tl.static_range(UNROLL):
            stored, entries = start + unrolled * INNER < remaining, first + start + unrolled * INNER
            column = tl.load(columns + entries, mask=stored, other=0).to(tl.int64)[:, None]
            blocks = entries if order is None else tl.load(order + entries, mask=stored, other=0)
            lefts += (load_parts(values, blocks.to(tl.int64) if COMPLEX else blocks, stored, COMPLEX),)
            rights += (tl.load(dense + column * dense_row, mask=stored[:, None] & (feature < features), other=0.0),)
        for unrolled in tl.static_range(UNROLL):
            terms = lefts[unrolled][0][:, None] * widened(rights[unrolled])
            if COMPLEX:
                turned += lefts[unrolled][1][:, None] * rights[unrolled]
            if winners is None:
                sums += terms
            else:
                step = start + unrolled * INNER
                entries = tl.where(step < remaining, first + step, -1)
                sums, best_entries = keep_greater(sums, best_entries, terms, entries[:, None])
    if COMPLEX:
        real, imaginary = tl.split(tl.reshape(turned, (ROWS * INNER, FEATURES // 2, 2)))
        sums += tl.reshape(tl.join(-imaginary, real), (ROWS * INNER, FEATURES))
    if INNER > 1:
        sums = tl.sum(tl.reshape(sums, (ROWS, INNER, FEATURES)), 1)

    index = (row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    stacked_rows = _row_of(segments, fields, index, segment_count)
    inside = (index < segment_count) & (feature < features)
    if partials is not None:
        slot = tl.load(segments + index * 4 + 3, mask=index < segment_count, other=-1)
        position = (batch * slots + slot) * features + feature
        tl.store(partials + position, sums, mask=inside & (slot > 0))
        if winners is not None:
            tl.store(partial_winners + position, best_entries, mask=inside & (slot > 0))
        inside &= slot < 0
    rows = stacked_rows % height
    offsets = (batch * leads + stacked_rows // height) * height * features
    offsets += (
        rows + feature * pitch if COLUMN_MAJOR else rows.to(tl.int64) * aligned(pitch, FEATURE_ALIGNMENT) + feature
    )
    store_finished(sums, out, bias, residual, offsets, rows, inside, ACTIVATION, height)
    if winners is not None:
        tl.store(winners + offsets, best_entries, mask=inside)


@triton.jit(do_not_specialize=["split_count", "slots", "leads", "height", "features"])
def spmm_combine(
    partials: tl.tensor, partial_winners: tl.tensor, splits: tl.tensor, out: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, winners: tl.tensor, out_row: tl.tensor, out_feature: tl.tensor, split_count: tl.tensor,
    slots: tl.tensor, leads: tl.tensor, height: tl.tensor, features: tl.tensor, BLOCK: tl.constexpr,
    ELEMENTS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Finish ELEMENTS elements of one split row."""
    slot_size = features.to(tl.int64) * BLOCK
    batch, index, tile = place_tile(tl.program_id(0), split_count, tl.cdiv(slot_size, ELEMENTS).to(tl.int32), 1)
    batch, split = batch.to(tl.int64), splits + index * 3
    if tl.load(split + 2) == 0:
        return
    element = tile.to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    sums, best_entries = tl.zeros((ELEMENTS,), partials.dtype.element_ty), tl.full((ELEMENTS,), -1, tl.int32)
    for slot in tl.range(tl.load(split + 1), tl.load(split + 2), loop_unroll_factor=4):
        position = (batch * slots + slot) * slot_size + element
        partial = tl.load(partials + position, mask=element < slot_size)
        if winners is None:
            sums += partial
        else:
            entries = tl.load(partial_winners + position, mask=element < slot_size)
            sums, best_entries = keep_greater(sums, best_entries, partial, entries)
    stacked_row, block_rows = tl.load(split), tl.cdiv(height, BLOCK)
    rows = stacked_row % block_rows * BLOCK + element // features
    offsets = (batch * leads + stacked_row // block_rows) * height * features
    offsets += rows * out_row + element % features * out_feature
    inside = (element < slot_size) & (rows < height)
    store_finished(sums, out, bias, residual, offsets, rows, inside, ACTIVATION, height)
    if winners is not None:
        tl.store(winners + offsets, best_entries, mask=inside)


@triton.jit(do_not_specialize=["leads", "height", "features"])
def spmm_epilogue(
    source: tl.tensor, out: tl.tensor, bias: tl.tensor, residual: tl.tensor, source_batch: tl.tensor,
    source_lead: tl.tensor, source_row: tl.tensor, source_feature: tl.tensor, out_row: tl.tensor,
    out_feature: tl.tensor, leads: tl.tensor, height: tl.tensor, features: tl.tensor, TILE: tl.constexpr,
    HEIGHT_ALIGNMENT: tl.constexpr, FEATURE_ALIGNMENT: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Copy through the epilogue, into either layout or in place."""
    height, features = aligned(height, HEIGHT_ALIGNMENT), aligned(features, FEATURE_ALIGNMENT)
    matrix, row_tile, tile = place_tile(tl.program_id(0), tl.cdiv(height, TILE), tl.cdiv(features, TILE), 8)
    matrix = matrix.to(tl.int64)
    rows = (row_tile.to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    feature = (tile.to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    inside = (rows < height) & (feature < features)
    source += matrix // leads * source_batch + matrix % leads * source_lead
    sums = tl.load(source + rows * source_row + feature * source_feature, mask=inside).to(tl.float32)
    offsets = matrix * height * features + rows * out_row + feature * out_feature
    store_finished(sums, out, bias, residual, offsets, rows, inside, ACTIVATION, height)


@triton.jit(do_not_specialize=["first_row", "row_count", "height", "width", "chunks"])
def bsr_to_dense(
    values: tl.tensor, cuts: tl.tensor, columns: tl.tensor, order: tl.tensor, panel: tl.tensor, values_batch: tl.tensor,
    first_row: tl.tensor, row_count: tl.tensor, height: tl.tensor, width: tl.tensor, chunks: tl.tensor,
    BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr, CHUNK: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """Write CHUNK columns of one row of blocks into a contiguous panel of `height` by `width` matrices."""
    width = aligned(width, 8)
    batch, chunk, index = place_tile(tl.program_id(0), chunks, row_count, 1)
    batch, block_rows = batch.to(tl.int64), tl.cdiv(height, BLOCK)
    top = index % block_rows * BLOCK
    panel += ((batch * (row_count // block_rows) + index // block_rows) * height + top) * width
    cuts += (first_row + index).to(tl.int64) * chunks + chunk
    first = tl.load(cuts)
    length = tl.load(cuts + 1) - first
    # Zeros first. L2 absorbs those that are then overwritten, which a separate pass would send to memory.
    if length * BLOCK < CHUNK:
        down, column = tl.arange(0, BLOCK)[:, None], chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        tl.store(panel + down * width + column, 0.0, mask=(top + down < height) & (column < width))
    tl.debug_barrier()
    within, across = tl.arange(0, BLOCK)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    values += batch * values_batch + (within + across * BLOCK if TRANSPOSED else within * BLOCK + across)
    for start in range(0, length, ENTRIES):
        position = start + tl.arange(0, ENTRIES)[:, None, None]
        stored, entries = position < length, first + position
        blocks = entries if order is None else tl.load(order + entries, mask=stored)
        block = tl.load(values + blocks.to(tl.int64) * BLOCK * BLOCK, mask=stored)
        target = tl.load(columns + entries, mask=stored) * BLOCK + across
        tl.store(panel + within * width + target, block, mask=stored & (top + within < height) & (target < width))
