"""Which blocks of a layer stay: by magnitude, by the user's scores, or by their effect on its output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsa.nn import blocks, calibration
from sparsa.nn.dense import as_out_by_in
from sparsa.nn.linear import SparseLinear
from sparsa.nn.selection import shape_of
from sparsa.pattern.pattern import as_blocks

_SAMPLED_BLOCKS = 1 << 15  # are enough to find a threshold on the way


def dense_weight(layer: Any) -> Tensor:
    return layer.weight.to_dense() if isinstance(layer, SparseLinear) else as_out_by_in(layer, layer.weight)


def _of_present(layer: nn.Module, of_all: Tensor) -> Tensor:
    """From one number for each block of the grid, those of the blocks that the layer has."""
    return of_all[layer.pattern._keys()] if isinstance(layer, SparseLinear) else of_all


def checked_scores(scores: Any, layers: Mapping[str, Any], block_size: int) -> dict[str, Tensor]:
    """The mean of the user's scores in each block."""
    if not isinstance(scores, Mapping):
        raise TypeError(f"scores must map layers' names to tensors, got {type(scores).__name__}")
    found = {}
    for name, given in scores.items():
        if (layer := layers.get(name)) is None:
            raise ValueError(f"scores names {name!r}, which is not being pruned; the first few are {list(layers)[:4]}")
        if not isinstance(given, Tensor) or given.is_complex():
            raise TypeError(f"the scores of {name} must be a real tensor, got {getattr(given, 'dtype', type(given))}")
        if given.shape != layer.weight.shape:
            raise ValueError(
                f"the scores of {name} must have shape {tuple(layer.weight.shape)}, got {tuple(given.shape)}"
            )
        given = given.detach().to_dense().to(layer.weight.device, torch.promote_types(given.dtype, torch.float32))
        given = given if isinstance(layer, SparseLinear) else as_out_by_in(layer, given)
        sums, counts = (as_blocks(x, block_size).sum((1, 3)) for x in (given, torch.ones_like(given)))
        found[name] = _of_present(layer, (sums / counts).flatten())
        if found[name].isnan().any():
            raise ValueError(f"the scores of {name} hold NaN, so its blocks cannot be ranked")
    return found


def shares_of_output(layer: nn.Module, norms: Tensor | None, block_size: int) -> Tensor:
    """Each block's part in the layer's output, which can be compared between layers."""
    weight = dense_weight(layer).float()
    effects = blocks.dense_scores(weight if norms is None else weight * norms, block_size)
    return _of_present(layer, effects / effects.norm().clamp(min=1e-30))


def refit(layer: Any, gram: Tensor, chosen: Tensor, block_size: int, may_choose: bool) -> tuple[Tensor, Tensor]:
    """The `chosen` blocks, or with `may_choose` the best as many, and the weight refitted to them."""
    (rows, columns), count = shape_of(layer), int(chosen.sum())
    allowed = layer.pattern.to_dense() if isinstance(layer, SparseLinear) else None
    grid = -(-rows // block_size), -(-columns // block_size)

    def choose(importance: Tensor, progress: float) -> Tensor:
        nonlocal chosen
        if may_choose and len(chosen):
            scores = importance.abs().flatten() if block_size == 1 else blocks.dense_scores(importance, block_size)
            scores = _of_present(layer, scores)
            if progress == 1:
                chosen = blocks.largest(scores, count)
            else:
                sample = scores[:: len(scores) // _SAMPLED_BLOCKS | 1]
                chosen = scores >= sample.quantile(progress * (1 - count / len(scores)))
        layout = chosen
        if allowed is not None:
            layout = chosen.new_zeros(grid[0] * grid[1]).index_put_((layer.pattern._keys(),), chosen)
        kept = layout.view(grid[0], 1, grid[1], 1).expand(-1, block_size, -1, block_size).flatten(2).flatten(0, 1)
        return kept[:rows, :columns] if allowed is None else kept[:rows, :columns] & allowed

    weight = calibration.refitted(dense_weight(layer), gram, choose)
    return chosen, weight
