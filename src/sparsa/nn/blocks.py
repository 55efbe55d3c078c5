"""The values of a 2-D weight, block by block: reading, scoring, choosing and moving them."""

import numbers
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.algebra import locate
from sparsa.pattern.pattern import as_blocks
from sparsa.pattern.validate import ceil_div


def checked_share(name: str, share: float) -> float:
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"{name} must be a number, got {share!r}")
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {share}")
    return float(share)


def values_shape(pattern: Pattern) -> tuple[int, ...]:
    size = pattern.block_size
    return (pattern.nnz,) if size == 1 else (pattern.nnz, size, size)


def zero_values(like: Tensor, pattern: Pattern) -> Tensor:
    """Zeros on the pattern. Under inference mode too they can be trained, if `like` can."""
    return torch.inference_mode(like.is_inference())(like.new_zeros)(values_shape(pattern))


def block_count(shape: Sequence[int], block_size: int) -> int:
    return ceil_div(shape[0], block_size) * ceil_div(shape[1], block_size)


def without_absent(values: Tensor, pattern: Pattern) -> Tensor:
    """The values with 0 wherever a stored block has no entry."""
    present = pattern._present()
    return values if present is None else values.masked_fill(~present.to(values.device), 0)


def sampled(dense: Tensor, pattern: Pattern) -> Tensor:
    """A dense matrix's entries on the pattern."""
    _, rows, columns = pattern.to(dense.device)._coordinates()
    blocks = as_blocks(dense, pattern.block_size)[rows, :, columns]
    return without_absent(blocks.reshape(values_shape(pattern)).contiguous(), pattern)


def mover(source: Pattern, target: Pattern) -> Callable[[Tensor], Tensor]:
    """A function from values on `source` to values on `target`, with 0 for the entries that are new."""
    origins = locate(source.to(target.device), target)
    shared, present = (origins >= 0).nonzero().flatten(), target._present()

    def move(values: Tensor) -> Tensor:
        moved = zero_values(values, target)
        moved[shared.to(values.device)] = without_absent(values.detach(), source)[origins[shared].to(values.device)]
        return moved if present is None else moved.masked_fill_(~present.to(moved.device), 0)

    return move


def _magnitudes(blocks: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(blocks, dim=dims, dtype=torch.promote_types(blocks.dtype, torch.float32))


def dense_scores(dense: Tensor, block_size: int) -> Tensor:
    """The root mean square of every block's entries, flat. Blocks cut by an edge compete on equal terms."""
    heights, widths = (
        (size - torch.arange(0, size, block_size, device=dense.device)).clamp(max=block_size) for size in dense.shape
    )
    return (_magnitudes(as_blocks(dense, block_size), (1, 3)) / torch.outer(heights, widths).sqrt()).flatten()


def stored_scores(values: Tensor, pattern: Pattern) -> Tensor:
    """The root mean square of each stored block's entries."""
    size, present = pattern.block_size, pattern._present()
    norms = _magnitudes(without_absent(values, pattern).reshape(pattern.nnz, size, size), (1, 2))
    return norms / (size if present is None else present.sum((1, 2)).sqrt().to(norms.device))


def largest(scores: Tensor, count: int) -> Tensor:
    """Bool, True at exactly `count` of the highest scores. Ties go to the earliest, on every device."""
    if count <= 0 or count >= len(scores):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    threshold = scores.topk(count, sorted=False).values.min()
    chosen = scores > threshold
    chosen[(scores == threshold).nonzero().flatten()[: count - int(chosen.sum())]] = True
    return chosen


def survivors(scores: dict[str, Tensor], total: int, sparsity: float) -> Sequence[Tensor]:
    """Which blocks of these layers, ranked together, stay when the share `sparsity` of `total` is gone.

    Below a sparsity of 1 each keeps its best block, because a layer with none ignores its input.
    """
    parts, count = list(scores.values()), round((1 - sparsity) * total)
    pooled, lengths = torch.cat([part.to(parts[0].device) for part in parts]), [len(part) for part in parts]
    chosen = largest(pooled, count).split(lengths)
    emptied = [name for name, kept in zip(scores, chosen, strict=True) if len(kept) and not kept.any()]
    if sparsity == 1 or not emptied:
        return chosen
    warnings.warn(
        f"sparsa: a sparsity of {sparsity:g} would leave no block in {', '.join(emptied)}, so one is kept; "
        "use smaller blocks, or leave such a layer dense",
        stacklevel=2,
    )
    occupied = [part for part in pooled.split(lengths) if len(part)]
    for part in occupied:
        part[part.argmax()] = torch.inf
    return largest(pooled, max(count, len(occupied))).split(lengths)


def full_blocks(chosen: Tensor, shape: Sequence[int], block_size: int) -> Pattern:
    """The pattern of a flat bool layout."""
    return Pattern.from_layout(chosen.view([ceil_div(size, block_size) for size in shape]), block_size, shape)


def kept_blocks(pattern: Pattern, chosen: Tensor) -> Pattern:
    """The pattern with only the stored blocks that are `chosen`."""
    blocks = chosen.to(pattern.device).nonzero().flatten()
    _, rows, columns = pattern._coordinates()
    words = (lambda part: pattern._words()(blocks[part])) if len(pattern._bitmaps) else None
    return Pattern._from_blocks(rows[blocks], columns[blocks], pattern.shape, pattern.block_size, words)
