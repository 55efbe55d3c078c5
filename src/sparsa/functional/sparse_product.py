"""The product of two sparse tensors."""

import torch

from sparsa.kernels.paired.op import paired_product
from sparsa.kernels.paired.problem import Factor
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.runtime.backend import forced_backend
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap
from sparsa.tensor.base import leading_shape
from sparsa.tensor.tracing import require_indices

__all__: list[str] = []


def sparse_product(a: SparseTensor, b: SparseTensor, pattern: Pattern | None) -> SparseTensor:
    """``a @ b`` on `pattern`, or on every entry that the factors' patterns can reach. The shapes are known to fit."""
    if a.device != b.device:
        raise ValueError(f"the operands of a product must be on one device, got {a.device} and {b.device}")
    stored = [unwrap_stored(x) for x in (a, b)]
    cast = autocast(stored[0][0], stored[1][0])
    if cast[0].dtype != cast[1].dtype or cast[0].dtype == torch.bool:
        raise TypeError(f"a product needs one numeric dtype, got {cast[0].dtype} and {cast[1].dtype}")
    leading = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    patterns = [own for _, own, _ in stored]
    if pattern is None:
        require_indices(a, "sparse @ sparse without pattern=")
    else:
        leading = leading_shape(pattern, (*leading, a.shape[-2], b.shape[-1]))
        patterns.append(pattern := pattern.to(a.device))
    lead_count, size = max(len(one.shape) for one in patterns) - 2, min(one.block_size for one in patterns)

    factors = []
    for values, (_, own, transposed) in zip(cast, stored, strict=True):
        values, own = entries.broadcast(values, own, leading, lead_count)
        fine = own.reblock(size)
        factors.append(Factor(entries.to_blocks(entries.resample(values, own, fine), fine), fine, transposed))
    left, right = factors
    if pattern is None:
        key = ("product", left.transposed, right.transposed)
        pattern = left.stored._cached_with(right.stored, key, lambda: left.pattern @ right.pattern)
    pattern = entries.broadcast_pattern(pattern, leading, lead_count)[0]
    fine = pattern.reblock(size)
    values = entries.from_blocks(paired_product(left, right, fine, forced_backend()), fine)
    return wrap(entries.resample(values, fine, pattern), pattern)
