"""Jagged batches as one packed sequence under a documents mask."""

import torch
from torch import Tensor

from sparsa.functional.attention_masks import AnyMask, Entries, remembered
from sparsa.kernels.attention.mask_source import MaskSource
from sparsa.kernels.attention.op import is_traced
from sparsa.runtime.torch_private.versions import versions


def is_ragged(size: object) -> bool:
    """Whether this is the size of a jagged tensor's ragged dimension."""
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


def check_jagged(name: str, x: object, ragged_dim: int) -> None:
    """`x` is a jagged tensor with no gaps between its sequences."""
    if not isinstance(x, Tensor) or x.layout is not torch.jagged:
        raise TypeError(f"{name} must be a nested tensor with layout=torch.jagged, got {getattr(x, 'layout', type(x))}")
    if x.dim() <= ragged_dim or not is_ragged(x.shape[ragged_dim]):
        raise ValueError(f"dimension {ragged_dim} of {name} must be the ragged one, got shape {tuple(x.shape)}")
    if x.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(f"{name} has gaps between its sequences; call contiguous() on it first")


def offsets_of(x: Tensor) -> Tensor:
    """Where each sequence of a jagged tensor starts, and the last one ends."""
    return x.offsets()  # type: ignore[attr-defined]


def pack(q: Tensor, k: Tensor, v: Tensor, mask: AnyMask, aligned: bool) -> tuple[Tensor, Tensor, Tensor, Entries]:
    """`(B, H, ragged, D)` inputs as views `(1, H, tokens, D)`, and the entries that keep the sequences apart.

    With `aligned`, scores depend on positions, which packing keeps only if queries and keys are packed alike.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_jagged(name, x, 2)
    if not (q.dim() == k.dim() == v.dim() == 4 and q.shape[0] == k.shape[0] == v.shape[0]):
        raise ValueError(
            "jagged q, k and v must be (batch, heads, ragged, head size) with one batch size, "
            f"got shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if mask is not None and not (isinstance(mask, str) and mask == "causal"):
        found = repr(mask) if isinstance(mask, str) else type(mask).__name__
        raise ValueError(f"the mask of a jagged batch must be None or 'causal', got {found}")
    jagged = (q, k, v, q) if aligned else (q, k, v)
    offsets = [offsets_of(x) for x in jagged]
    source = MaskSource("documents" if mask is None else "causal_documents", offsets, [])
    q, k, v = q.values().unsqueeze(0), k.values().unsqueeze(0), v.values().unsqueeze(0)
    if is_traced(q):
        return q, k, v, Entries(source)
    lengths = q.shape[2], k.shape[2]
    # A ragged size stands for one offsets tensor, and is never used for another.
    question = source.kind, lengths, *(str(x.shape[2]) for x in jagged)
    state = versions(x for x in offsets if not x.is_inference())
    return q, k, v, Entries(remembered(offsets[0], question, state, lambda: source.support(*lengths)))


def unpack(packed: Tensor, like: Tensor) -> Tensor:
    """`(1, H, tokens, ...)` as the jagged `(B, H, ragged, ...)` with the sequences of `like`."""
    return torch.nested.nested_tensor_from_jagged(packed.squeeze(0).transpose(0, 1), offsets_of(like)).transpose(1, 2)
