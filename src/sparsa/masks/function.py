"""Masks given by a function of the indices."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.masks.arguments import Device, finished
from sparsa.masks.explicit import scanned
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import CPU, builder, placed
from sparsa.pattern.validate import checked_shape
from sparsa.runtime.torch_private.subclass import eager_after_breaks, in_fake_mode
from sparsa.scores.bands import without_band
from sparsa.scores.recording import played, recorded
from sparsa.scores.scalars import Scalar, Untraceable
from sparsa.scores.tracer import Trace
from sparsa.scores.values import NeedsBroadcasting
from sparsa.support.rules import Band, Predicate, Rule, all_of
from sparsa.support.support import DEFAULT_BLOCK_SIZE, Support

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@eager_after_breaks
def from_function(
    fn: MaskFunction, shape: Sequence[int], *, block_size: int | None = None, device: Device = None
) -> Mask:
    """Keeps the entries where `fn(b, h, i, j)` is True. `shape` is `(M, N)`, `(H, M, N)` or `(B, H, M, N)`.

    `fn` is a `mask_mod` of FlexAttention: it gets raw indices as int64 scalars, and returns one bool. The mask has its
    own copy of the tensors that `fn` reads, and by default lies on their device. Nothing waits for the GPU, unless `fn`
    cannot be traced: it is then evaluated for every entry, with a warning.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    if torch.compiler.is_dynamo_compiling() or in_fake_mode():
        record, tensors = recorded(fn, CPU if device is None else torch.device(device))
        return from_record(record, tuple(shape), *tensors, block_size=block_size, device=device)
    return _built(fn, shape, block_size, None if device is None else placed(device))


@builder(lambda record, shape, *_, **__: shape)
def from_record(record: Any, shape: Any, *tensors: Tensor, block_size: int | None = None, device: Any = None) -> Mask:
    return _built(functools.partial(played, record, tensors), shape, block_size, device)


def _built(fn: MaskFunction, shape: Sequence[int], block_size: int | None, device: torch.device | None) -> Mask:
    shape = checked_shape(shape, size := DEFAULT_BLOCK_SIZE if block_size is None else block_size)
    if len(shape) > 4:
        raise ValueError(f"shape must have two to four dimensions, got {tuple(shape)}")
    if math.prod(shape) == 0:
        return finished(Support(shape), size, device or CPU)
    trace = Trace(shape, device)
    try:
        rule = rule_of(trace, trace.follow(fn))
    except Exception as error:  # If the fault is the function's own, evaluating it raises again.
        failure = reason_of(error), isinstance(error, NeedsBroadcasting)
    else:
        trace.check()
        return Mask._of(Support(shape, rule, storage=size), trace.device)
    support = _evaluated(fn, shape, size, trace.device, failure[1])
    warn_untraced(failure[0], "every entry", 3)
    return finished(support, size, trace.device)


def rule_of(trace: Trace, result: Scalar) -> Rule:
    """What only bounds `j - i` becomes a band, which kernels test without a plan."""
    rows, columns = trace.counts[2:]
    lo, hi, rest = without_band(result)
    parts: list[Rule] = [] if rest is None else [Predicate(*trace.finish(rest))]
    if lo > -rows or hi < columns:
        parts.append(Band(-rows, columns).within(lo, hi))
    return all_of(parts)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"something that raised {error!r}"


def warn_untraced(reason: str, extent: str, stacklevel: int) -> None:
    message = f"sparsa cannot trace this mask function, and evaluates {extent} instead. It uses {reason}."
    warnings.warn(message, stacklevel=stacklevel + 1)


def _evaluated(fn: MaskFunction, shape: Sequence[int], size: int, device: torch.device, broadcasts: bool) -> Support:
    """With scalar indices if the function takes them, and else with a column of rows and a row of columns."""
    from torch.nn.attention.flex_attention import create_mask

    def on_scalars(entry: tuple[int, ...], rows: slice, columns: slice) -> Tensor:
        b, h = (torch.full((), index, device=device) for index in (0, 0, *entry)[-2:])
        sizes = rows.stop - rows.start, columns.stop - columns.start
        kept = create_mask(lambda _, __, i, j: fn(b, h, i + rows.start, j + columns.start), 1, 1, *sizes, device)
        if kept.dtype != torch.bool or kept.numel() != math.prod(sizes) or kept.dim() == 6:
            raise NeedsBroadcasting
        return kept.reshape(sizes)

    def on_vectors(entry: tuple[int, ...], rows: slice, columns: slice) -> Tensor:
        b, h = (torch.full((1, 1), index, device=device) for index in (0, 0, *entry)[-2:])
        i, j = (torch.arange(part.start, part.stop, device=device) for part in (rows, columns))
        kept = fn(b, h, i[:, None], j[None, :])
        if not isinstance(kept, Tensor) or kept.dtype != torch.bool:
            raise TypeError(f"fn must return a bool tensor, got {getattr(kept, 'dtype', type(kept).__name__)}")
        try:
            return kept.expand(len(i), len(j))
        except RuntimeError:
            raise ValueError(f"fn returned shape {tuple(kept.shape)} for {len(i)} x {len(j)} indices") from None

    try:
        on_scalars((), slice(0, min(shape[-2], 2)), slice(0, min(shape[-1], 2)))
    except Exception:
        broadcasts = True
    return scanned(on_vectors if broadcasts else on_scalars, shape, size)
