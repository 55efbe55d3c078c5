"""Version counters, which rise when a tensor is written in place."""

from collections.abc import Iterable

from torch import Tensor


def versions(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple([tensor._version for tensor in tensors])
