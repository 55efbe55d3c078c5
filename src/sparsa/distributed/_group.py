"""Talking to the other ranks."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")
_HOST = torch.device("cpu")


def _wire_device(group: Any, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be for the group to send it. gloo sends only from the host."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return _HOST if "cpu" in backends else torch.device(next(iter(backends)))


def gather_numbers(numbers: Sequence[int], group: Any, device: torch.device) -> list[list[int]]:
    """Every rank's numbers, of which all must give as many."""
    own = torch.tensor(numbers, dtype=torch.int64, device=_wire_device(group, device))
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group)
    return torch.stack(everyone).tolist()


def agreed(
    check: Callable[[], tuple[Result, str, Sequence[int]]], count: int, group: Any, like: Any
) -> tuple[Result, list[list[int]]]:
    """Runs `check` and raises on every rank if it fails on any, so that none is left waiting for another.

    It returns a result, a description that all ranks must share, and `count` numbers to tell the others.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("call torch.distributed.init_process_group first")
    wire = _wire_device(group, like.device if isinstance(like, Tensor) else _HOST)
    # In a group with two back ends, the ranks must meet on the same one, wherever their inputs are.
    device = _HOST if _wire_device(group, _HOST) == _HOST else wire
    try:
        result, description, numbers = check()
    except (TypeError, ValueError):
        gather_numbers([-1] * (1 + count), group, device)
        raise
    description += f", sent from {wire.type}"
    digest = int.from_bytes(hashlib.sha256(description.encode()).digest()[:7])
    rows = gather_numbers([digest, *numbers], group, device)
    if failed := [rank for rank, row in enumerate(rows) if row[0] < 0]:
        raise ValueError(f"ranks {failed} were given bad input")
    if others := [rank for rank, row in enumerate(rows) if row[0] != digest]:
        raise ValueError(f"ranks {others} disagree with rank {dist.get_rank(group)}, which has {description}")
    if wire != device:  # NCCL's first call needs every rank, and an exchange may leave some out.
        dist.all_reduce(torch.zeros(1, device=wire), group=group)
    return result, [row[1:] for row in rows]


class Exchange:
    """Messages that travel while this rank computes. Two ranks must list those between them in the same order."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._operations: list[dist.P2POp] = []
        self._travelling: tuple[list[Any], list[dist.P2POp]] = [], []  # The operations keep their tensors alive.

    def _add(self, function: Callable[..., Any], tensor: Tensor, peer: int, tag: int) -> None:
        self._operations.append(dist.P2POp(function, tensor, group=self._group, tag=tag, group_peer=peer))

    def send(self, tensor: Tensor, peer: int, tag: int) -> None:
        self._add(dist.isend, tensor.to(_wire_device(self._group, tensor.device)).contiguous(), peer, tag)

    def receive(self, shape: Sequence[int], like: Tensor, peer: int, tag: int) -> Tensor:
        """Read it after `finish`, and move it to `like`'s device."""
        tensor = like.new_empty(shape, device=_wire_device(self._group, like.device))
        self._add(dist.irecv, tensor, peer, tag)
        return tensor

    def start(self) -> None:
        operations, self._operations = self._operations, []
        self._travelling = dist.batch_isend_irecv(operations) if operations else [], operations

    def finish(self) -> None:
        for request in self._travelling[0]:
            request.wait()
        self._travelling = [], []


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """Sends each rank its count of `rows`, in order, and returns those that the ranks sent here."""
    wire = rows.to(_wire_device(group, rows.device)).contiguous()
    result = wire.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, wire, received, sent, group)
    return result.to(rows.device)
