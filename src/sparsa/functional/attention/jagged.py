"""Jagged batches as one packed sequence under a documents mask."""

import torch
from torch import Tensor

from sparsa.functional.attention.masks import AnyMask
from sparsa.kernels.attention.mask_source import MaskSource, window_of
from sparsa.masks import Mask
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.runtime.torch_private.nested import jagged_from, jagged_shape, ragged_dim


def check_jagged(name: str, x: object, dim: int | None = None) -> None:
    """`x` is a jagged tensor with no gaps between its sequences, ragged in `dim` if that is given."""
    if not isinstance(x, Tensor) or x.layout is not torch.jagged:
        raise TypeError(f"{name} must be a nested tensor with layout=torch.jagged, got {getattr(x, 'layout', type(x))}")
    if dim is not None and ragged_dim(x) != dim:
        raise ValueError(f"dimension {dim} of {name} must be the ragged one, got shape {tuple(x.shape)}")
    if x.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(f"{name} has gaps between its sequences; call contiguous() on it first")


def offsets_of(x: Tensor) -> Tensor:
    """Where each sequence of a jagged tensor starts, and the last one ends."""
    return x.offsets()  # type: ignore[attr-defined]


def is_jagged_mask(mask: AnyMask) -> bool:
    """Whether it is of a kind that can apply to each sequence. `window_of` checks that a `Mask` is a band."""
    return mask is None or isinstance(mask, Mask) or (isinstance(mask, str) and mask == "causal")


def check_batch(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask) -> None:
    """The inputs are `(B, H, ragged, D)`, and the mask is one that a jagged batch can have."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_jagged(name, x, 2)
    shapes = [jagged_shape(x) for x in (q, k, v)]
    if any(len(shape) != 4 or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            "jagged q, k and v must be (batch, heads, ragged, head size) with one batch size, "
            f"got shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if not is_jagged_mask(mask):
        found = repr(mask) if isinstance(mask, str) else type(mask).__name__
        raise ValueError(f"the mask of a jagged batch must be None, 'causal' or a band as a Mask, got {found}")


def source_of(mask: AnyMask, offsets: list[Tensor], q: Tensor) -> MaskSource:
    """What the operator takes for a checked mask, applied to each sequence."""
    if not isinstance(mask, Mask):
        return MaskSource("documents" if mask is None else "causal_documents", offsets, [])
    if is_eager(q):
        return MaskSource("windowed_documents", offsets, window_of(mask._support))
    return MaskSource("masked_documents", [*offsets, *mask._tensors], list(mask.shape))


def unpack(packed: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A result `(1, H, tokens, ...)` as the jagged `(B, H, ragged, ...)` with the sequences of `q`."""
    return jagged_from(packed.squeeze(0), offsets_of(q), 2, (q, k, v))
