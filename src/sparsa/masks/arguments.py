"""Checks on what users pass to builders, and the shapes that those arguments imply."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.masks.mask import Mask
from sparsa.pattern.validate import INDEX_LIMIT, checked_shape
from sparsa.support import transfer
from sparsa.support.rules.base import Array
from sparsa.support.support import DEFAULT_BLOCK_SIZE, Support
from sparsa.tensor.checks import check_dense

Device = torch.device | str | int | None
Integers = Any  # ints in a list, a range, an array or a tensor


def integer(name: str, value: Any, lowest: int = 0, highest: int | None = None) -> int:
    if type(value) is int and lowest <= value and (highest is None or value <= highest):
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {value!r}") from None
    if number < lowest or (highest is not None and number > highest):
        bounds = f"be at least {lowest}" if highest is None else f"lie between {lowest} and {highest}"
        raise ValueError(f"{name} must {bounds}, got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integers(name: str, values: Integers, lowest: int, highest: int, dimensions: int | None = 1) -> Array:
    """A new int64 array. With `dimensions` None it may have any number but 0."""
    # A step passes a few ints, which Python checks in a fraction of NumPy's time.
    is_short = type(values) in (list, tuple, range) and 0 < len(values) <= 256 and dimensions in (1, None)
    if is_short and set(map(type, values)) == {int} and lowest <= min(values) and max(values) <= highest:
        return np.array(values, np.int64)
    if isinstance(values, Tensor) and values.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    try:
        array = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length, got {values!r}") from None
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype} in a {type(values).__name__}")
    if array.ndim != (max(1, array.ndim) if dimensions is None else dimensions):
        raise ValueError(f"{name} must have {dimensions or 'at least 1'} dimension, got shape {array.shape}")
    if array.size:
        least, most = int(array.min()), int(array.max())
        if least < lowest or most > highest:
            raise ValueError(f"{name} must lie between {lowest} and {highest}, got {least if least < lowest else most}")
    return array.astype(np.int64)


def integer_tensor(name: str, values: Integers, device: torch.device, dimensions: tuple[int, ...] | None) -> Tensor:
    """Integers that are not read, as int32 or int64 on `device`. It may be the caller's own tensor."""
    if not isinstance(values, Tensor):
        tensor = transfer.uploaded([integers(name, values, -(2**63), 2**63 - 1, None)], device, torch.int64)[0]
    else:
        check_dense(name, values)
        tensor = values
        if values.dtype not in (torch.int64, torch.int32):
            if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
                raise TypeError(f"{name} must hold integers, got {values.dtype}")
            tensor = values.long()
    if dimensions is not None and tensor.dim() not in dimensions:
        raise ValueError(
            f"{name} must have {' or '.join(map(str, dimensions))} dimensions, got shape {tuple(tensor.shape)}"
        )
    # The copy of a tensor that is pinned already would read it later, when the caller may have written it.
    return tensor if tensor.device == device else transfer.moved(tensor.clone() if tensor.is_cpu else tensor, device)


def both_lengths(q_len: Any, kv_len: Any) -> tuple[int, int]:
    q_len = integer("q_len", q_len, 0, INDEX_LIMIT)
    return q_len, q_len if kv_len is None else integer("kv_len", kv_len, 0, INDEX_LIMIT)


def finished(support: Support, block_size: int | None, device: Device) -> Mask:
    """The mask of a support, on the device that `builder` filled in."""
    assert isinstance(device, torch.device)
    if block_size is not None or len(support.shape) != 2 or max(support.shape) > INDEX_LIMIT:
        checked_shape(support.shape, DEFAULT_BLOCK_SIZE if block_size is None else block_size)
    if block_size is not None:
        support = Support(support.shape, support.rule, support.explicit, block_size)
    return Mask._of(support, device)


def plain_shape(q_len: Any, *_: Any, kv_len: Any = None, heads: Any = None, **__: Any) -> tuple[Any, ...]:
    """The shape of most families."""
    return *(() if heads is None else (heads,)), q_len, q_len if kv_len is None else kv_len


def shape_of_integers(values: Integers) -> tuple[Any, ...]:
    """The shape of a tensor or of nested lists, without reading them."""
    if isinstance(values, list | tuple | range):
        return len(values), *(shape_of_integers(values[0]) if len(values) else ())
    return tuple(getattr(values, "shape", ()))
