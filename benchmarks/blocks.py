"""Block operations on a GPU: 16 x 4096 x 4096, with 10% of 64-blocks and the diagonal, and inner size 64.

The peer is blksprs, if it is installed, with its validation off and its layout cache warm.
"""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import sparsa
import sparsa.compat.blksprs as ours
from benchmarks.harness import Call, Options, Row, compare, gpu_time_ms
from benchmarks.workloads.blocks import STANDARD_BLOCK_SIZE as SIZE
from benchmarks.workloads.blocks import random_layout, standard_layout
from benchmarks.workloads.weights import check_product

# blksprs's call, given the module and a layout cache. It returns compressed values.
Theirs = Callable[[Any, dict], Tensor]


def _first(result: Any) -> Tensor:
    return (result[0] if isinstance(result, tuple) else result).as_subclass(Tensor)


def _cases(device: torch.device) -> Iterator[tuple[str, Call, Theirs, float, list[Tensor] | None]]:
    """The name, both calls, the target and, for operations that only move data, what they read."""
    layout, other = standard_layout(device), random_layout((16, 64, 64), 0.1, device, diagonal=True, seed=1)
    values, others = (torch.randn(int(x.sum()), SIZE, SIZE, device=device) for x in (layout, other))
    half, other_half = values.bfloat16(), others.bfloat16()
    s, h, b = (sparsa.BlockSparseTensor(*pair) for pair in ((values, layout), (half, layout), (other_half, other)))
    q, k = (torch.randn(16, 4096, SIZE, dtype=half.dtype, device=device) for _ in range(2))
    tall, wide = layout.new_ones(16, 64, 1), layout.new_ones(16, 1, 64)
    qb, kb = q.view(-1, SIZE, SIZE), k.view(-1, SIZE, SIZE)
    turned, pattern, reached = kb.mT.contiguous(), s.pattern, (s.pattern @ b.pattern).to_layout()
    # Each row names places among its own stored ones.
    columns = layout.float().repeat_interleave(SIZE, 1).flatten(0, 1).multinomial(4096, replacement=True)
    index = pattern.sample((columns * SIZE + torch.randint_like(columns, SIZE)).int().view(16, 4096, 4096))
    places, dense = index.values(), s.to_dense()
    finer = layout.repeat_interleave(2, 1).repeat_interleave(2, 2)
    del columns

    yield from [
        ("sampled product", lambda: sparsa.masked_matmul(q, k.mT, pattern).values(),
         lambda bs, c: bs.ops.matmul(qb, tall, turned, wide, layout, SIZE, c), 2.5, None),
        ("sparse @ dense", lambda: h @ q, lambda bs, c: bs.ops.matmul(half, layout, qb, tall, tall, SIZE, c), 3, None),
        ("softmax", lambda: s.softmax(-1).values(),
         lambda bs, c: bs.ops.softmax(values, layout, SIZE, True, c), 1.05, [values]),
        ("transpose", lambda: s.mT.values(), lambda bs, c: bs.ops.transpose(values, layout, SIZE, c), 2.5, [values]),
        ("row sum", lambda: s.sum(-1), lambda bs, c: bs.ops.misc.row_wise_sum(values, layout, SIZE, True), 6, None),
        ("fused attention", lambda: sparsa.attention(q[None], k[None], k[None], pattern),
         lambda bs, c: bs.ops.flash_attention(qb, tall, kb, tall, kb, tall, layout, SIZE), 15, None),
        ("sparse @ sparse", lambda: (h @ b).values(),
         lambda bs, c: bs.ops.matmul(half, layout, other_half, other, reached, SIZE, c), 1.5, None),
        ("gather", lambda: s.gather(-1, index).values(),
         lambda bs, c: bs.ops.gather(values, layout, 2, places, layout, SIZE, c), 1.5, [values, places]),
        ("scatter-add", lambda: ours.ops.scatter_reduce(values, layout, 2, places, layout, SIZE),
         lambda bs, c: bs.ops.scatter_reduce(values, layout, 2, places, layout, SIZE, "sum", c), 1.5, [values, places]),
        ("repeat", lambda: s.repeat(1, 2, 2).values(),
         lambda bs, c: bs.ops.repeat(values, layout, (1, 2, 2), SIZE, None, c), 1.5, [values]),
        ("to dense", s.to_dense, lambda bs, c: bs.ops.to_dense(values, layout, SIZE, 0, c), 1.5, [values]),
        ("from dense", lambda: pattern.sample(dense).values(),
         lambda bs, c: bs.ops.to_sparse(dense, layout, SIZE, c), 1.5, [values]),
        ("reblock", lambda: s.reblock(SIZE // 2).values(),
         lambda bs, c: bs.ops.adapt_layout(values, layout, SIZE, SIZE // 2, finer), 1.5, [values]),
    ]  # fmt: skip


def _row(case: str, call: Call, theirs: Theirs, target: float, read: list[Tensor] | None, device: torch.device) -> Row:
    result: Any = call()
    with sparsa.backend("reference"):
        check_product(result, call())
    peers, cache = {}, {}
    if importlib.util.find_spec("blksprs") is not None:
        import blksprs

        blksprs.utils.disable_validation()
        peers["blksprs"] = lambda: theirs(blksprs, cache)
        check_product(_first(peers["blksprs"]()).view(result.shape), result)
    row = compare(case, call, peers, device, target)
    if read is not None:
        source = torch.empty((result.nbytes + sum(x.nbytes for x in read)) // 8, device=device)
        row.extra["times a copy of the bytes moved"] = row.ours / gpu_time_ms(source.clone)
    return row


def run(options: Options) -> Iterator[Row]:
    if options.device.type != "cuda":
        return
    for name, *rest in _cases(options.device):
        if options.wants(case := f"blocks, {name}"):
            yield _row(case, *rest, options.device)
