"""Launching the Gluon kernels. Importing this imports Gluon."""

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparsa.kernels.attention.gpu import demands
from sparsa.kernels.attention.gpu.arguments import alignment, opaque, tokens
from sparsa.kernels.attention.gpu.config import head_shape
from sparsa.kernels.attention.gpu.features import describe
from sparsa.kernels.attention.gpu.merge import merge, scratch_for
from sparsa.kernels.attention.hopper import query_sums
from sparsa.kernels.attention.hopper.backward_kernel import differentiate
from sparsa.kernels.attention.hopper.config import Config
from sparsa.kernels.attention.hopper.forward_kernel import attend
from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.counters import counter_for
from sparsa.runtime.launch import launch_known, multiprocessors

_HALF_TILES, _FLOAT_TILES = NVMMASharedLayout(128, 16, rank=4), NVMMASharedLayout(128, 32, rank=4)
_FLOAT_VECTORS = NVMMASharedLayout(0, 32, rank=4)
_ALIGN = 8


def _descriptor(x: Tensor, rows: int, columns: int, layout: NVMMASharedLayout = _HALF_TILES) -> TensorDescriptor:
    """For a tensor known to be aligned. The class's own checks would take as long as the launch."""
    descriptor, shape, strides = object.__new__(TensorDescriptor), x.shape, x.stride()
    if 1 in shape:  # The stride of such a dimension may be anything, but the copy engine checks it.
        strides = (*(stride if size > 1 else _ALIGN for size, stride in zip(shape[:3], strides, strict=False)), 1)
    descriptor.__dict__.update(base=x, shape=shape, strides=strides, block_shape=[1, 1, rows, columns], layout=layout)
    return descriptor


def forward(problem: Problem, out: Tensor, lse: Tensor, config: Config) -> None:
    q, k, v = problem[:3]
    device, size, height = q.device, q.shape[3], 64 * config.groups
    processors, shape = multiprocessors(device) * config.programs, head_shape(size, _ALIGN)
    schedule = demands.by_queries(problem, height, config.width, 1, processors, config.pieces)
    scores, features, key = describe(problem)
    scratch = scratch_for(schedule, height, shape, lse)
    launch_known(
        attend, (key, config, size, lse.data_ptr() % 16), device, min(processors, schedule.programs),
        _descriptor(q, 64, size), _descriptor(k, config.width, size), _descriptor(v, config.width, size),
        _descriptor(out, 64, min(size, 128)), lse, scratch, counter_for(device),
        schedule.walk, scores, features, config, num_warps=4, maxnreg=config.registers,
    )  # fmt: skip
    if schedule.merges:
        merge(schedule, scratch, tokens(out, _ALIGN), shape, lse, scores.sinks)


def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grads: Gradients,
    config: Config,
) -> None:
    q, k, v = problem[:3]
    if grad_out.stride(3) != 1 or alignment(grad_out) == 1:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    (batch, heads, q_len, size), device = q.shape, q.device
    processors, height = multiprocessors(device) * config.programs, 64 * config.groups
    shape, tiles = head_shape(size, _ALIGN), ceil_div(q_len, 64)
    scores, features, key = describe(problem)
    sizes, tile_count = opaque(heads, q_len), batch * heads * tiles
    statistics = torch.empty((batch, heads, 2, 64 * tiles), dtype=torch.float32, device=device)
    sums = torch.empty((batch, heads, 64 * tiles, size), dtype=torch.float32, device=device)
    launch_known(
        query_sums.prepare, (q.dtype, size, features.raw, grad_lse is None), device, tile_count,
        tokens(out, _ALIGN), tokens(grad_out, _ALIGN), lse, grad_lse, statistics, sums, *sizes, features.raw, shape,
        num_warps=8,
    )  # fmt: skip
    schedule = demands.by_keys(problem, height, 64, 1, processors, config.pieces, True)
    scratches = [scratch_for(schedule, height, shape, statistics) for _ in range(2)]
    with demands.key_gradients(problem, grads) as targets:
        launch_known(
            differentiate, (key, config, size), device, min(processors, schedule.programs),
            *(_descriptor(x, 64, size) for x in (q, k, v, grad_out)),
            _descriptor(statistics, 1, 64, _FLOAT_VECTORS), _descriptor(sums, 64, 64, _FLOAT_TILES),
            *(_descriptor(target, 64, size) for target in targets), *scratches,
            counter_for(device), schedule.walk, scores, features, config, num_warps=4, maxnreg=config.registers,
        )  # fmt: skip
        if schedule.merges:
            for scratch, target in zip(scratches, targets, strict=True):
                merge(schedule, scratch, tokens(target, _ALIGN), shape)
    arguments = tokens(grads.q, _ALIGN), sums, scores.scale, *sizes, shape
    launch_known(query_sums.finish, (q.dtype, size), device, tile_count, *arguments, num_warps=8)
