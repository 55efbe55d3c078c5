"""What PyTorch's jagged tensors know but do not publish."""

from torch import Tensor


def ragged_dim(jagged: Tensor) -> int:
    return jagged._ragged_idx  # type: ignore[attr-defined]
