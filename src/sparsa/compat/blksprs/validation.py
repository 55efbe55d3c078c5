"""blksprs's `utils.validation`: checks for programs to call, which raise `ValueError` unless they are turned off."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = [
    "validate_contiguous",
    "validate_device",
    "validate_dimensions",
    "validate_divisible",
    "validate_dtype_float",
    "validate_dtype_int",
    "validate_positive_integer",
    "validate_positive_integer_tuple",
    "validate_shape",
    "validate_sparsity",
    "validate_sparsity_block_size",
    "validate_sparsity_dense",
    "validate_sparsity_layout",
]


class _Switch(threading.local):
    on = True


switch = _Switch()


def _require(holds: object, what: str, found: object) -> None:
    if switch.on and not holds:
        raise ValueError(f"{what}, got {found}")


def check_divides(shape: Sequence[int], block_size: int) -> None:
    if len(shape) != 3 or block_size < 1 or shape[1] % block_size or shape[2] % block_size:
        raise ValueError(f"expected 3 dimensions, the last two divisible by {block_size}, got {tuple(shape)}")


def validate_dimensions(*tensors: Tensor, dims: int = 3) -> None:
    _require(all(x.dim() == dims for x in tensors), f"tensors need {dims} dimensions", [x.shape for x in tensors])


def validate_contiguous(*tensors: Tensor) -> None:
    _require(all(x.is_contiguous() for x in tensors), "tensors must be contiguous", [x.stride() for x in tensors])


def validate_dtype_float(*tensors: Tensor) -> None:
    dtypes = {x.dtype for x in tensors}
    is_served = dtypes <= {torch.float16, torch.bfloat16, torch.float32}
    _require(is_served and len(dtypes) < 2, "tensors need one of float16, bfloat16 and float32", dtypes)


def validate_dtype_int(*tensors: Tensor) -> None:
    dtypes = {x.dtype for x in tensors}
    _require(dtypes <= {torch.int32, torch.int64}, "tensors must be int32 or int64", dtypes)


def validate_device(*tensors: Tensor) -> None:
    devices = {x.device for x in tensors}
    _require(len(devices) < 2, "tensors must be on one device", devices)


def validate_shape(tensor: Tensor, expected_shape: Sequence[int], name: str = "Tensor") -> None:
    _require(tensor.shape == tuple(expected_shape), f"{name} needs shape {tuple(expected_shape)}", tuple(tensor.shape))


def validate_positive_integer(value: int, name: str) -> None:
    _require(value > 0, f"{name} must be positive", value)


def validate_positive_integer_tuple(values: tuple[int, ...], length: int, name: str) -> None:
    _require(len(values) == length and all(x > 0 for x in values), f"{name} must be {length} positive numbers", values)


def validate_divisible(value: int, divisor: int, value_name: str, divisor_name: str) -> None:
    _require(value % divisor == 0, f"{value_name} must be divisible by {divisor_name}, {divisor}", value)


def validate_sparsity_layout(*sparsity_layouts: Tensor) -> None:
    validate_dimensions(*sparsity_layouts)
    for layout in sparsity_layouts if switch.on else ():
        others = layout[(layout != 0) & (layout != 1)]
        _require(not len(others), "a sparsity layout holds only 0 and 1", others[:3].tolist())


def validate_sparsity(sparsity_block_size: int, *tensor_sparsity_layout_tuples: tuple[Tensor, Tensor]) -> None:
    for x, layout in tensor_sparsity_layout_tuples if switch.on else ():
        validate_sparsity_layout(layout)
        validate_shape(x, (int(layout.count_nonzero()), sparsity_block_size, sparsity_block_size))


def validate_sparsity_dense(sparsity_block_size: int, *tensor_sparsity_layout_tuples: tuple[Tensor, Tensor]) -> None:
    for x, layout in tensor_sparsity_layout_tuples:
        validate_sparsity_layout(layout)
        validate_shape(x, (*x.shape[:-2], *(size * sparsity_block_size for size in layout.shape[-2:])))


def validate_sparsity_block_size(sparsity_block_size: int, *values: Tensor | Sequence[int]) -> None:
    is_power = sparsity_block_size >= 16 and sparsity_block_size.bit_count() == 1
    _require(is_power, "the block size must be a power of two from 16 up", sparsity_block_size)
    for value in values:
        for size in (value.shape if isinstance(value, Tensor) else value)[-2:]:
            validate_divisible(size, sparsity_block_size, "a tensor's size", "the block size")
