"""blksprs's `utils.validation`: checks for programs to call, which raise unless they are turned off.

Programs match these errors by phrases such as "same dtype", "at least 16" and "0 or 1".
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "ensure_contiguous",
    "validate_binary",
    "validate_contiguous",
    "validate_device",
    "validate_dimension",
    "validate_dimensions",
    "validate_distribution_shape",
    "validate_divisible",
    "validate_dtype_float",
    "validate_dtype_float_32",
    "validate_dtype_int",
    "validate_dtype_integral",
    "validate_dtype_supported",
    "validate_indices",
    "validate_non_negative_integer",
    "validate_non_negative_integer_tuple",
    "validate_positive_integer",
    "validate_positive_integer_tuple",
    "validate_same_dtype",
    "validate_shape",
    "validate_sparsity",
    "validate_sparsity_block_size",
    "validate_sparsity_dense",
    "validate_sparsity_layout",
]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class _Switch(threading.local):
    on = True
    contiguous = True


switch = _Switch()


def disable_validation() -> None:
    """Turns the functions of `validation` off on this thread. The operations always check their input."""
    switch.on = False


def enable_validation() -> None:
    switch.on = True


def disable_contiguous() -> None:
    """Turns `ensure_contiguous` off on this thread. The operations take any strides."""
    switch.contiguous = False


def enable_contiguous() -> None:
    switch.contiguous = True


def ensure_contiguous(*tensors: Tensor) -> Any:
    results = tuple(x.contiguous() for x in tensors) if switch.contiguous else tensors
    return results[0] if len(results) == 1 else results


def _require(holds: object, what: str, found: object, error: type[Exception] = ValueError) -> None:
    if switch.on and not holds:
        raise error(f"{what}, got {found}")


def _require_dtypes(tensors: Sequence[Tensor], *allowed: torch.dtype) -> None:
    dtypes = {x.dtype for x in tensors}
    _require(dtypes <= set(allowed), f"other dtypes than {' or '.join(map(str, allowed))} are not supported", dtypes)


def check_divides(shape: Sequence[int], block_size: int, dims: int = 3) -> None:
    """For the operations, so it is never off. With `dims=2`, `shape` is that of a batch of slices."""
    if len(shape) != dims or block_size < 1 or any(size % block_size for size in shape[1:]):
        raise ValueError(f"expected {dims} dimensions, all but the first divisible by {block_size}, got {tuple(shape)}")


def validate_dimensions(*tensors: Tensor, dims: int = 3) -> None:
    _require(all(x.dim() == dims for x in tensors), f"tensors need {dims} dimensions", [x.shape for x in tensors])


def validate_contiguous(*tensors: Tensor) -> None:
    _require(all(x.is_contiguous() for x in tensors), "tensors must be contiguous", [x.stride() for x in tensors])


def validate_dtype_float(*tensors: Tensor) -> None:
    _require_dtypes(tensors, *_FLOATS)
    validate_same_dtype(*tensors)


def validate_dtype_float_32(*tensors: Tensor) -> None:
    _require_dtypes(tensors, torch.float32)


def validate_dtype_int(*tensors: Tensor) -> None:
    _require_dtypes(tensors, torch.int32, torch.int64)


def validate_dtype_integral(*tensors: Tensor) -> None:
    _require_dtypes(tensors, *_INTEGERS)


def validate_dtype_supported(*tensors: Tensor) -> None:
    _require_dtypes(tensors, torch.bool, *_INTEGERS, *_FLOATS, torch.float64)


def validate_same_dtype(*tensors: Tensor) -> None:
    dtypes = {x.dtype for x in tensors}
    _require(len(dtypes) < 2, "expected the same dtype throughout", dtypes)


def validate_binary(*tensors: Tensor) -> None:
    for x in tensors if switch.on else ():
        others = x[(x != 0) & (x != 1)]
        _require(not len(others), "each value must be 0 or 1", others[:3].tolist())


def validate_device(*tensors: Tensor) -> None:
    devices = {x.device for x in tensors}
    _require(len(devices) < 2, "expected the same device throughout", devices)


def validate_shape(tensor: Tensor, expected_shape: Sequence[int], name: str = "Tensor") -> None:
    _require(tensor.shape == tuple(expected_shape), f"{name} needs shape {tuple(expected_shape)}", tuple(tensor.shape))


def validate_positive_integer(value: int, name: str) -> None:
    _require(value > 0, f"{name} must be a positive integer", value)


def validate_positive_integer_tuple(values: tuple[int, ...], length: int, name: str) -> None:
    _require(len(values) == length and all(x > 0 for x in values), f"{name} must be {length} positive integers", values)


def validate_non_negative_integer(value: int, name: str) -> None:
    _require(value >= 0, f"{name} must be a non-negative integer", value)


def validate_non_negative_integer_tuple(values: tuple[int, ...], length: int, name: str) -> None:
    holds = len(values) == length and all(x >= 0 for x in values)
    _require(holds, f"{name} must be {length} non-negative integers", values)


def validate_dimension(dim: int, dimensions: int = 3) -> int:
    """`dim`, counted from the front."""
    _require(-dimensions <= dim < dimensions, f"dim is out of range for {dimensions} dimensions", dim, IndexError)
    return dim % dimensions


def validate_indices(indices: Tensor, dim: int, target_size: Sequence[int]) -> None:
    if switch.on:
        others, size = indices[(indices < 0) | (indices >= target_size[dim])], target_size[dim]
        _require(not len(others), f"an index is out of bounds for size {size}", others[:3].tolist(), IndexError)


def validate_distribution_shape(index_size: Sequence[int], target_size: Sequence[int], dim: int) -> None:
    fits = len(index_size) == len(target_size) == 3 and all(
        at == dim or index_size[at] <= target_size[at] for at in range(3)
    )
    _require(fits, f"the index must not exceed {tuple(target_size)}, except along {dim}", tuple(index_size))


def validate_divisible(value: int, divisor: int, value_name: str, divisor_name: str) -> None:
    _require(value % divisor == 0, f"{value_name} must be divisible by {divisor_name}, {divisor}", value)


def validate_sparsity_layout(*sparsity_layouts: Tensor) -> None:
    validate_dimensions(*sparsity_layouts)
    validate_binary(*sparsity_layouts)


def validate_sparsity(sparsity_block_size: int, *tensor_sparsity_layout_tuples: tuple[Tensor, Tensor]) -> None:
    for x, layout in tensor_sparsity_layout_tuples if switch.on else ():
        validate_sparsity_layout(layout)
        validate_shape(x, (int(layout.count_nonzero()), sparsity_block_size, sparsity_block_size))


def _require_whole_blocks(shape: Sequence[int], block_size: int) -> None:
    for size in shape[-2:]:
        validate_divisible(size, block_size, "a tensor's size", "the block size")


def validate_sparsity_dense(sparsity_block_size: int, *tensor_sparsity_layout_tuples: tuple[Tensor, Tensor]) -> None:
    for x, layout in tensor_sparsity_layout_tuples:
        validate_sparsity_layout(layout)
        _require_whole_blocks(x.shape, sparsity_block_size)
        validate_shape(x, (*x.shape[:-2], *(size * sparsity_block_size for size in layout.shape[-2:])))


def validate_sparsity_block_size(sparsity_block_size: int, *values: Tensor | Sequence[int]) -> None:
    is_power = sparsity_block_size >= 16 and sparsity_block_size.bit_count() == 1
    _require(is_power, "the block size must be a power of 2 and at least 16", sparsity_block_size)
    for value in values:
        _require_whole_blocks(value.shape if isinstance(value, Tensor) else value, sparsity_block_size)
