"""The element types that kernels are built for."""

import torch

from sparsa.runtime.env import card_of, uses_tf32

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ELEMENT_NAMES = {torch.float32: "float", torch.float16: "float16", torch.bfloat16: "bfloat16"}  # as in simd.h
SCALAR_NAMES = {  # as in scalars.h, whose kernels take block size 1
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "complex64",
    torch.complex128: "complex128",
}


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on `dtype` is done in."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


def has_half_dots(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `tl.dot` takes 16-bit tiles to tensor cores. Before sm_80 it needs float32's small tiles."""
    return dtype.itemsize == 2 and not 0 < card_of(device).capability < 80


def dot_precision(dtype: torch.dtype, device: torch.device) -> str:
    """How `tl.dot` is to multiply: float32 is exact unless the user allows TF32."""
    return "tf32" if uses_tf32(dtype, device) else "ieee"
