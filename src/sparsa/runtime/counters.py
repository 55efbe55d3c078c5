"""The counters from which persistent programs draw their items. A kernel leaves its counter at zero again.

Kernels that may run at the same time must not share one, so each stream has its own, and so has each captured launch.
"""

import torch
from torch import Tensor

from sparsa.runtime.lifetime import is_capturing
from sparsa.runtime.torch_private.streams import stream_handle

_SPARE = 4096  # zeroed ahead of any capture, to spare a graph the fill

_by_stream: dict[tuple[torch.device, int], Tensor] = {}
_spare: dict[torch.device, tuple[Tensor, list[int]]] = {}


def counter_for(device: torch.device) -> Tensor:
    if is_capturing():
        counters, unused = _spare.get(device, (None, []))
        if counters is None or not unused:
            return torch.zeros(1, dtype=torch.int32, device=device)
        return counters[unused.pop()]
    key = device, stream_handle(device)
    if key not in _by_stream:
        _by_stream[key] = torch.zeros(1, dtype=torch.int32, device=device)
        _spare.setdefault(device, (torch.zeros(_SPARE, dtype=torch.int32, device=device), list(range(_SPARE))))
    return _by_stream[key]
