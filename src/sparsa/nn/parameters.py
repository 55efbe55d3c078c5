"""Changing a Parameter's size while it trains."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version
from torch.optim import Optimizer


def run_to_completion(change: Callable[[], object]) -> None:
    """Makes a change that is harmless to repeat. After an interrupt it is made again, and then that is raised."""
    try:
        change()
    except (KeyboardInterrupt, SystemExit):
        change()
        raise


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(tensor: Tensor) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def check_ranks_agree(mesh: Any, checksum: int) -> None:
    """Ranks that shard one layer must hold one pattern, or they would gather one another's values onto other blocks."""
    extremes = torch.tensor([checksum, -checksum], device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if int(extremes.sum()):
        raise RuntimeError("this SparseLinear has another pattern on some rank; prune the same weights on every rank")


def check_whole(tensor: Tensor, name: str) -> None:
    if is_sharded(tensor):
        raise NotImplementedError(f"{name} is sharded, so its blocks cannot move; change the pattern before sharding")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values")


@torch.inference_mode(False)
def set_data(parameter: nn.Parameter, data: Tensor, grad: Tensor | None) -> None:
    """Gives the same Parameter other memory, so that optimizers and hooks still find it. Earlier graphs then fail."""
    parameter.grad = None
    # DistributedDataParallel has hooks on the node that accumulates the gradient, so that node stays if it can.
    if data.shape != parameter.shape or not is_distributed():
        if parameter.requires_grad and not parameter.is_inference():
            get_gradient_edge(parameter).node.register_prehook(refuse_gradient)
        # Only a change of dtype makes autograd give later graphs a new node.
        parameter.data = data.new_zeros(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data, parameter.grad = data, grad
    increment_version(parameter)


def refuse_gradient(_: object) -> None:
    raise RuntimeError("this SparseLinear's pattern changed between the forward and the backward pass")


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


def moved_state(optimizer: Optimizer | None, parameter: Tensor, move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The optimizer's state for a parameter, passed through `move`."""
    states = {} if optimizer is None else optimizer.state.get(parameter, {})
    return {key: move(state) if isinstance(state, Tensor) and state.dim() else state for key, state in states.items()}


def hand_over(optimizer: Optimizer | None, old: Tensor, new: Tensor, state: dict[str, Any]) -> None:
    """Makes the optimizer train `new`, with this state, in place of `old`."""
    if optimizer is None:
        return
    if state:
        optimizer.state[new] = state
    if new is not old:
        optimizer.state.pop(old, None)
        for group in optimizer.param_groups:
            group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
