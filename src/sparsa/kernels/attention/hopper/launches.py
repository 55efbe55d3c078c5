"""Plans for the Gluon kernels. Importing this imports Gluon."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout

from sparsa.kernels.attention.hopper.backward_kernel import attn_bwd_hopper
from sparsa.kernels.attention.hopper.config import Config, tile_size
from sparsa.kernels.attention.hopper.forward_kernel import attn_fwd_hopper
from sparsa.kernels.attention.hopper.pass_kernel import attn_bwd_pass_hopper
from sparsa.kernels.attention.hopper.query_sums import attn_bwd_postprocess, attn_bwd_preprocess
from sparsa.kernels.attention.problem import Gradients, Order, Problem, Results, alignment
from sparsa.kernels.attention.triton import demands
from sparsa.kernels.attention.triton.arguments import tokens
from sparsa.kernels.attention.triton.combine import combine, scratch_for
from sparsa.kernels.attention.triton.config import HeadShape
from sparsa.kernels.attention.triton.features import describe
from sparsa.kernels.attention.triton.function import summing
from sparsa.kernels.attention.triton.schedule import Schedule
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.counters import counter_for
from sparsa.runtime.env import card_of
from sparsa.runtime.gpu_launch import CannotLaunch, Descriptor, launch
from sparsa.runtime.plan import observed
from sparsa.runtime.symbols import larger, smaller

_ALIGN = 8


def _descriptor(x: Tensor, rows: int, columns: int, swizzle: int) -> Descriptor:
    """For a tensor known to be aligned."""
    strides = x.stride()[:3]
    if (strides[0] | strides[1] | strides[2]) % _ALIGN:  # TMA checks a stride even where the size is 1.
        strides = tuple(stride // _ALIGN * _ALIGN for stride in strides)
    layout = NVMMASharedLayout(swizzle, 8 * x.element_size(), rank=4)
    return Descriptor(x, x.shape, (*strides, 1), (1, 1, rows, columns), layout)


class Bricks(NamedTuple):
    """An `Order` of up to three axes."""

    tokens: Tensor
    positions: int
    volume: int
    height: int
    width: int


class GridTiles(NamedTuple):
    """TMA has five dimensions, so the batch and the heads share one, in steps of these sizes."""

    descriptor: Descriptor | None = None
    steps: tuple[int, int] | None = None


_common_divisor = observed(math.gcd)


def _bricks(order: Order) -> Bricks:
    return Bricks(order.tokens, order.tokens.shape[0], math.prod(order.grid), order.grid[-2], order.grid[-1])


def _grid_tiles(x: Tensor, order: Order, tokens: int, columns: int) -> GridTiles:
    """A box is a brick's first `tokens`."""
    if len(order.grid) > 3:
        raise CannotLaunch("TMA has too few dimensions for this grid")
    (depth, height, width), box = (1, *order.grid)[-3:], [columns]
    for side in reversed((1, *order.brick)[-3:]):
        box.insert(0, min(int(side), tokens))
        tokens //= box[0]
    batch, head, token = (stride * (size > 1) for stride, size in zip(x.stride()[:3], x.shape, strict=False))
    unit = larger(_common_divisor(batch, head), _ALIGN)
    streams = ((x.shape[0] - 1) * batch + (x.shape[1] - 1) * head) // unit + 1
    if streams >= 2**31:
        raise CannotLaunch("the strides of the batch and of the heads have too small a common divisor")
    shape, strides = (
        (streams, depth, height, width, x.shape[3]),
        (unit, height * width * token, width * token, token, 1),
    )
    layout = NVMMASharedLayout(2 * columns, 16, rank=5)
    return GridTiles(Descriptor(x, shape, strides, (1, *box), layout), (batch // unit, head // unit))


class _Launcher:
    """One kernel's launch. It pads the heads to `sizes`: those of the keys, and of the values."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config, self.grids = problem, config, list[GridTiles]()
        self.sizes = [tile_size(int(x.shape[3])) for x in (problem.k, problem.v)]
        if config.gives == "qkv":
            self.sizes = [max(self.sizes)] * 2
        self.tiling = {"height": 64 * config.groups, "width": config.width, "gather": 1, "items": config.items}
        self.tiling["processors"] = card_of(problem.q.device).processors * config.programs

    def tiles(self, x: Tensor, side: int, rows: int = 64) -> Descriptor:
        """`side` is 0 for the keys' width, and 1 for the values'. Ask in the order of the kernel's arguments."""
        columns, order = 32 if self.sizes[side] % 64 else 64, self.problem.order
        if order is not None:
            rows = min(rows, int(math.prod(order.brick)))
        self.grids.append(GridTiles() if order is None else _grid_tiles(x, order, rows, columns))
        return _descriptor(x, rows, columns, 2 * columns)

    def shape(self, side: int) -> HeadShape:
        return HeadShape(
            int((self.problem.k, self.problem.v)[side].shape[3]), 1 << (self.sizes[side] - 1).bit_length(), _ALIGN
        )

    def scratch(self, schedule: Schedule, side: int, placeholder: Tensor) -> Tensor:
        return scratch_for(schedule, self.tiling["height"], self.shape(side), placeholder)

    def launch(self, kernel: object, schedule: Schedule, *arguments: object) -> None:
        problem, order = self.problem, self.problem.order
        grids, steps = zip(*self.grids, strict=True)  # Triton takes no descriptor inside a tuple.
        launch(
            kernel, smaller(schedule.walk.programs, self.tiling["processors"]), *arguments, *grids,
            order and (_bricks(order), *steps), counter_for(problem.q.device), schedule.walk,
            *describe(problem), self.config, *self.sizes, num_warps=4, maxnreg=self.config.registers,
        )  # fmt: skip

    def combine(self, schedule: Schedule, scratch: Tensor, target: Tensor, side: int, *softmax: Tensor | None) -> None:
        combine(schedule, scratch, tokens(target, _ALIGN, self.problem.order), self.shape(side), *softmax)  # type: ignore[arg-type]


def forward(problem: Problem, out: Tensor, lse: Tensor, config: Config) -> None:
    (q, k, v), launcher = problem[:3], _Launcher(problem, config)
    schedule, tiles = demands.by_queries(problem, **launcher.tiling), launcher.tiles
    scratch = launcher.scratch(schedule, 1, lse)
    inputs = tiles(q, 0), tiles(k, 0, config.width), tiles(v, 1, config.width)
    launcher.launch(attn_fwd_hopper, schedule, *inputs, tiles(out, 1), lse[0], lse[1], scratch)
    launcher.combine(schedule, scratch, out, 1, lse, problem.scoring.sinks)


def backward(problem: Problem, results: Results, grads: Gradients, config: Sequence[Config]) -> None:
    """`config` has one for each launch."""
    with summing(problem, grads) as problem:
        _backward(problem, results, grads, config)


def _backward(problem: Problem, results: Results, grads: Gradients, config: Sequence[Config]) -> None:
    q, (out, lse, grad_out, grad_lse), order = problem.q, results, problem.order
    if grad_out.stride(3) != 1 or alignment(grad_out) == 1:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    (batch, heads, _, size), q_len, features = q.shape, problem.lengths[0], describe(problem)[1]
    launchers, tiles = [_Launcher(problem, one) for one in config], ceil_div(q_len, 64)
    statistics, shapes = lse.new_empty((batch, heads, features.statistics, 64 * tiles)), launchers[0].shape
    sums = lse.new_empty((batch, heads, 64 * tiles, size)) if len(config) == 1 else None
    launch(
        attn_bwd_preprocess, batch * heads * tiles, tokens(out, _ALIGN, order), tokens(grad_out, _ALIGN, order), lse[0],
        lse[1], grad_lse, statistics, sums, heads, q_len, features, shapes(0), shapes(1), num_warps=8,
    )  # fmt: skip
    with demands.key_gradients(problem, grads) as targets:
        if sums is not None:
            _fused(launchers[0], grad_out, statistics, sums, targets)
        for launcher in launchers if sums is None else ():
            _one_pass(launcher, grad_out, statistics, targets if launcher.config.by_keys else (grads.q, grads.q))
    if sums is not None:
        launch(
            attn_bwd_postprocess, batch * heads * tiles, tokens(grads.q, _ALIGN, order), sums, problem.scoring.scale,
            heads, q_len, shapes(0), num_warps=8,
        )  # fmt: skip


def _fused(launcher: _Launcher, grad_out: Tensor, statistics: Tensor, sums: Tensor, targets: Sequence[Tensor]) -> None:
    (q, k, v), width, tiles = launcher.problem[:3], launcher.config.width, launcher.tiles
    schedule = demands.by_keys(launcher.problem, True, **launcher.tiling)
    scratches = [launcher.scratch(schedule, side, statistics) for side in range(2)]
    launcher.launch(
        attn_bwd_hopper, schedule, tiles(q, 0, width), tiles(k, 0), tiles(v, 1), tiles(grad_out, 1, width),
        _descriptor(statistics, 1, width, 0), _descriptor(sums, 64, 32, 128), *map(tiles, targets, range(2)),
        *scratches,
    )  # fmt: skip
    for side in range(2):
        launcher.combine(schedule, scratches[side], targets[side], side)


def _one_pass(launcher: _Launcher, grad_out: Tensor, statistics: Tensor, targets: Sequence[Tensor]) -> None:
    problem, config, tiles = launcher.problem, launcher.config, launcher.tiles
    rows, columns = ((problem.q, grad_out), (problem.k, problem.v))[:: -1 if config.by_keys else 1]
    schedule = (demands.by_keys if config.by_keys else demands.by_queries)(problem, **launcher.tiling)  # type: ignore[arg-type]
    given = [side for side, is_given in enumerate((config.gives_first, config.gives_second)) if is_given]
    scratches = [launcher.scratch(schedule, side, statistics) if side in given else statistics for side in range(2)]
    launcher.launch(
        attn_bwd_pass_hopper, schedule, *map(tiles, rows, range(2)), *map(tiles, columns, range(2), [config.width] * 2),
        _descriptor(statistics, 1, config.width if config.by_keys else 64, 0), *map(tiles, targets, range(2)),
        *scratches,
    )  # fmt: skip
    for side in given:
        launcher.combine(schedule, scratches[side], targets[side], side)
