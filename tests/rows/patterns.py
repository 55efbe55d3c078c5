"""Random patterns, and conversions between values and dense tensors that share no code with the kernels."""

import torch
import torch.nn.functional as F

from sparsa.pattern import Pattern


def random_pattern(shape, size, device, density=0.5, partial=False):
    """Random blocks, none in the second block row or column. With `partial`, every other block row has holes."""
    *lead, height, width = shape
    layout = torch.rand(*lead, -(-height // size), -(-width // size)) < density
    layout[..., 0, 0] = layout[..., -1, -1] = True
    layout[..., 1:2, :] = layout[..., 1:2] = False
    present = layout.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :height, :width]
    if partial:
        present = present & ((torch.rand(shape) < 0.6) | (torch.arange(height)[:, None] // size % 4 == 2))
    return Pattern._from_dense(present.to(device), size)


def values_of(dense, pattern):
    """The values ``(*batch, nnz, b, b)`` of a dense tensor ``(*batch, *pattern.shape)``, 0 where absent."""
    size, (height, width) = pattern.block_size, pattern.shape[-2:]
    dense = torch.where(pattern.to_dense().to(dense.device), dense, torch.zeros_like(dense))
    blocks = F.pad(dense, (0, -width % size, 0, -height % size)).unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    return blocks.transpose(-2, -3)[..., pattern.to_layout().to(dense.device), :, :]


def with_gradients(function, inputs, upstream, dtype, device):
    """The result of `function` and the gradients of its inputs, with everything first moved to `dtype` and `device`."""
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, upstream.to(device, result.dtype))
