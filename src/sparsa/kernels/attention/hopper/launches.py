"""Plans for the Gluon kernels. Importing this imports Gluon."""

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout

from sparsa.kernels.attention.hopper.backward_kernel import attn_bwd_hopper
from sparsa.kernels.attention.hopper.config import Config
from sparsa.kernels.attention.hopper.forward_kernel import attn_fwd_hopper
from sparsa.kernels.attention.hopper.query_sums import attn_bwd_postprocess, attn_bwd_preprocess
from sparsa.kernels.attention.problem import Gradients, Problem, Results, alignment
from sparsa.kernels.attention.triton import demands
from sparsa.kernels.attention.triton.arguments import tokens
from sparsa.kernels.attention.triton.combine import combine, scratch_for
from sparsa.kernels.attention.triton.config import head_shape
from sparsa.kernels.attention.triton.features import describe
from sparsa.kernels.attention.triton.schedule import Schedule
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.counters import counter_for
from sparsa.runtime.env import card_of
from sparsa.runtime.gpu_launch import Descriptor, launch
from sparsa.runtime.symbols import smaller

_HALF_TILES, _FLOAT_TILES = NVMMASharedLayout(128, 16, rank=4), NVMMASharedLayout(128, 32, rank=4)
_FLOAT_VECTORS = NVMMASharedLayout(0, 32, rank=4)
_ALIGN = 8


def _descriptor(x: Tensor, rows: int, columns: int, layout: NVMMASharedLayout = _HALF_TILES) -> Descriptor:
    """For a tensor known to be aligned."""
    strides = x.stride()[:3]
    if (strides[0] | strides[1] | strides[2]) % _ALIGN:  # TMA checks a stride even where the size is 1.
        strides = tuple(stride // _ALIGN * _ALIGN for stride in strides)
    return Descriptor(x, x.shape, (*strides, 1), (1, 1, rows, columns), layout)


def _tiling(config: Config, q: Tensor) -> dict[str, int]:
    processors = card_of(q.device).processors * config.programs
    return {
        "height": 64 * config.groups,
        "width": config.width,
        "gather": 1,
        "processors": processors,
        "items": config.items,
    }


def _launch(kernel: object, schedule: Schedule, config: Config, problem: Problem, *arguments: object) -> None:
    launch(
        kernel, smaller(schedule.walk.programs, _tiling(config, problem.q)["processors"]), *arguments,
        counter_for(problem.q.device), schedule.walk, *describe(problem), config, num_warps=4, maxnreg=config.registers,
    )  # fmt: skip


def forward(problem: Problem, out: Tensor, lse: Tensor, config: Config) -> None:
    (q, k, v), shape = problem[:3], head_shape(out.shape[3], _ALIGN)
    schedule = demands.by_queries(problem, **_tiling(config, q))
    scratch = scratch_for(schedule, 64 * config.groups, shape, lse)
    _launch(
        attn_fwd_hopper, schedule, config, problem, _descriptor(q, 64, shape.size),
        *(_descriptor(x, config.width, shape.size) for x in (k, v)), _descriptor(out, 64, min(shape.size, 128)),
        lse[0], lse[1], scratch,
    )  # fmt: skip
    combine(schedule, scratch, tokens(out, _ALIGN), shape, lse, problem.scoring.sinks)


def backward(problem: Problem, results: Results, grads: Gradients, config: Config) -> None:
    (q, k, v), (out, lse, grad_out, grad_lse) = problem[:3], results
    if grad_out.stride(3) != 1 or alignment(grad_out) == 1:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    (batch, heads, q_len, _), shape, features = q.shape, head_shape(q.shape[3], _ALIGN), describe(problem)[1]
    tiles = ceil_div(q_len, 64)
    statistics = lse.new_empty((batch, heads, features.statistics, 64 * tiles))
    sums = lse.new_empty((batch, heads, 64 * tiles, shape.size))
    launch(
        attn_bwd_preprocess, batch * heads * tiles, tokens(out, _ALIGN), tokens(grad_out, _ALIGN), lse[0], lse[1],
        grad_lse, statistics, sums, heads, q_len, features, shape, num_warps=8,
    )  # fmt: skip
    schedule = demands.by_keys(problem, sums_queries=True, **_tiling(config, q))
    scratches = [scratch_for(schedule, 64 * config.groups, shape, statistics) for _ in range(2)]
    with demands.key_gradients(problem, grads) as targets:
        _launch(
            attn_bwd_hopper, schedule, config, problem, *(_descriptor(x, 64, shape.size) for x in (q, k, v, grad_out)),
            _descriptor(statistics, 1, 64, _FLOAT_VECTORS), _descriptor(sums, 64, 64, _FLOAT_TILES),
            *(_descriptor(target, 64, shape.size) for target in targets), *scratches,
        )  # fmt: skip
        for scratch, target in zip(scratches, targets, strict=True):
            combine(schedule, scratch, tokens(target, _ALIGN), shape)
    launch(
        attn_bwd_postprocess, batch * heads * tiles, tokens(grads.q, _ALIGN), sums, problem.scoring.scale, heads, q_len,
        shape, num_warps=8,
    )  # fmt: skip
