"""The counters from which persistent programs draw their items. A kernel leaves its counter at zero again.

Kernels that may run at the same time must not share one, so each stream has its own, and so has each captured plan.
"""

import torch
from torch import Tensor

from sparsa.runtime.env import is_capturing
from sparsa.runtime.plan import observed
from sparsa.runtime.torch_private.streams import outside_graph_pool, stream_handle

_SPARE = 4096  # zeroed ahead of any capture, to spare a graph the fill

_by_stream: dict[tuple[int, int], Tensor] = {}
_spare: dict[int, tuple[Tensor, list[int]]] = {}


@observed
def counter_for(device: torch.device) -> Tensor:
    key = index, stream = device.index, stream_handle(device)
    if stream and is_capturing():
        counters, unused = _spare.get(index, (None, []))
        return counters[unused.pop()] if counters is not None and unused else _zeros(1, device)
    if key not in _by_stream:
        _by_stream[key] = outside_graph_pool(lambda: _zeros(1, device))
        if index not in _spare:
            _spare[index] = outside_graph_pool(lambda: _zeros(_SPARE, device)), list(range(_SPARE))
    return _by_stream[key]


def _zeros(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)
