"""Changing a Parameter's size while it trains."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def is_sharded(tensor: Tensor) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def check_ranks_agree(mesh: Any, checksum: int) -> None:
    """Ranks that shard one layer must hold one pattern, or they would gather one another's values onto other blocks."""
    extremes = torch.tensor([checksum, -checksum], device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    if int(extremes.sum()):
        raise RuntimeError("this SparseLinear has another pattern on some rank; prune the same weights on every rank")


def check_whole(tensor: Tensor, name: str) -> None:
    if is_sharded(tensor):
        raise NotImplementedError(f"{name} is sharded, so its blocks cannot move; change the pattern before sharding")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values")


def set_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Gives the same Parameter other memory, so that optimizers and hooks still find it. Its gradient is dropped."""
    parameter.grad = None
    if data.shape != parameter.shape:
        # Autograd remembers the old shape while any earlier graph lives, and forgets it only when the dtype changes.
        parameter.data = data.new_zeros(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data = data
    # A graph built before now must fail rather than put gradients on the wrong blocks.
    torch.autograd.graph.increment_version(parameter)


def check_state(optimizer: Optimizer | None, parameter: Tensor, name: str) -> None:
    """That each part of the optimizer's state is a number or has one element per weight."""
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    for key, state in optimizer.state.get(parameter, {}).items():
        if isinstance(state, list) or (isinstance(state, Tensor) and state.shape not in ((), parameter.shape)):
            raise ValueError(
                f"{type(optimizer).__name__}'s {key!r} for {name} is not one number per weight, so it cannot follow "
                "the blocks; leave the optimizer out and make a new one afterwards"
            )


def move_state(optimizer: Optimizer | None, old: Tensor, new: Tensor, move: Callable[[Tensor], Tensor]) -> None:
    """Makes the optimizer train `new` in place of `old`, with its state passed through `move`."""
    if optimizer is None:
        return
    for group in optimizer.param_groups:
        group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
    if old in optimizer.state:
        optimizer.state[new] = {
            key: move(state) if isinstance(state, Tensor) and state.dim() else state
            for key, state in optimizer.state.pop(old).items()
        }
