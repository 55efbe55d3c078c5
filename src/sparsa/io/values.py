"""Giving a file's values their dtype. A float may be rounded; any other change of a value is an error."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.tensor import SparseTensor, from_scipy, unwrap, wrap
from sparsa.tensor.interop import SIGNED_TYPES

_STAND_INS = SIGNED_TYPES | {"g": "f8", "G": "c16"}  # PyTorch has no extended floats.


def natural_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    if dtype.kind not in "biufc":
        raise ValueError(f"its values are {dtype}, which are no numbers")
    return torch.from_numpy(np.empty(0, _STAND_INS.get(dtype.char, dtype.char))).dtype


def _refuse(values: Any, lost: Any, dtype: object) -> None:
    if lost.any():
        raise ValueError(f"the value {values[lost][0].item()!s} does not fit {dtype}")


def widened(data: np.ndarray[Any, Any], dtype: torch.dtype) -> np.ndarray[Any, Any]:
    """`data` in a type that SciPy and PyTorch both compute in, on its way to `dtype`."""
    kind = data.dtype.kind
    if kind == "b":
        return data
    if kind in "iu" and not (dtype.is_floating_point or dtype.is_complex):
        _refuse(data, (data > 0) & (data.astype(np.int64) < 0), "int64")
        return data.astype(np.int64)
    with np.errstate(over="ignore"):
        wide = data.astype(np.complex128 if kind == "c" else np.float64, copy=False)
    _refuse(data, np.isfinite(data) & ~np.isfinite(wide), wide.dtype)
    return wide


def summed(matrix: Any) -> SparseTensor:
    """A SciPy matrix of widened values, with its repeated entries added up."""
    result, data = from_scipy(matrix), matrix.data
    if data.dtype == np.int64 and np.abs(data, dtype=np.float64).sum() >= 2**62:
        matrix.data = data.astype(np.float64)
        rough = from_scipy(matrix).values()
        _refuse(rough, (rough - result.values()).abs() >= 2**63, "int64")
    return result


def cast(matrix: SparseTensor, dtype: torch.dtype) -> SparseTensor:
    values, pattern = unwrap(matrix)
    if values.is_complex() and not dtype.is_complex:
        raise ValueError(f"its values are complex, and do not fit {dtype}")
    result = values.to(dtype)
    if dtype not in (values.dtype, torch.bool):
        _refuse(values, _lost(values, result), dtype)
    return wrap(result, pattern)


def _lost(values: Tensor, result: Tensor) -> Tensor:
    if result.is_floating_point() or result.is_complex():
        return values.isfinite() & ~result.to(torch.complex128 if result.is_complex() else torch.float64).isfinite()
    limits = torch.iinfo(result.dtype)
    lost = (result.to(values.dtype) != values) | (values.double() < limits.min)
    # The cast of a float that is too large may saturate, and then round back to that float.
    return lost | (values >= float(limits.max + 1)) if values.is_floating_point() else lost
