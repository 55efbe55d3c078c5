"""Whether Python may branch on a tensor's values."""

import torch
from torch import Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether it holds data and no tracer would freeze a branch on it. `torch.func`'s transforms freeze nothing."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    return not (tensor.is_meta or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
