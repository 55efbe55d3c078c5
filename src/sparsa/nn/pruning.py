"""Pruning, at once or over the course of training."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsa.nn import blocks, ranking
from sparsa.nn.calibration import checked_inputs, grams, input_norms
from sparsa.nn.dense import as_out_by_in
from sparsa.nn.linear import SparseLinear
from sparsa.nn.parameters import check_state, check_whole, hand_over, moved_state, run_to_completion
from sparsa.nn.report import PruneReport, report_of
from sparsa.nn.selection import Include, adapters, linear_layers, obstacle, owners, places, put, shape_of
from sparsa.pattern import Pattern
from sparsa.pattern.validate import check_block_size

Scope = Literal["layer", "global"]


@torch.no_grad()
def prune(
    model: nn.Module,
    sparsity: float,
    block_size: int = 32,
    include: Include = None,
    *,
    scope: Scope = "layer",
    optimizer: Optimizer | None = None,
    calibration: Iterable[Any] | None = None,
    scores: Mapping[str, Tensor] | None = None,
) -> PruneReport:
    """Removes blocks from a model's linear layers, which become `SparseLinear`, in place. By default the smallest go.

    Args:
        model: Any module that holds `nn.Linear`, transformers' `Conv1D` or `SparseLinear` layers.
        sparsity: The share of blocks that is absent afterwards. A layer that is sparser already stays so. Below 1,
            every layer keeps a block.
        block_size: A power of two up to 128; 1 prunes single weights.
        include: Which layers: globs on their names, or a function of `(name, layer)`. All by default.
        scope: `"layer"` prunes each layer by that share; `"global"` ranks the blocks of all layers together.
        optimizer: An optimizer that already trains the model. It gets the new parameters, with their state.
        calibration: Inputs of the model, each a tensor, a tuple or a dict. Blocks are then ranked by their effect on
            each layer's output, and the weights that stay are refitted. A trained model needs this, or more training.
        scores: By a layer's name, a tensor shaped like its weight. Its blocks of the lowest mean go.

    Returns:
        A printable report, which also says what stayed dense, and why.
    """
    sparsity = _check_settings(sparsity, block_size, scope)
    layers, names = linear_layers(model, include), owners(model)
    if not layers:
        raise ValueError(f"found no linear layer to prune in {type(model).__name__}")
    skipped = {name: reason for name, layer in layers.items() if (reason := obstacle(name, layer, names))}
    adapting = adapters(model)
    skipped |= {name: "it is an adapter" for name, layer in layers.items() if layer in adapting}
    layers = {name: layer for name, layer in layers.items() if name not in skipped}
    given = {} if scores is None else ranking.checked_scores(scores, layers, block_size)
    inputs = None if calibration is None else checked_inputs(calibration)
    if scope == "global" and given and len(given) < len(layers):
        raise ValueError(f"with scope='global', scores must name every layer, and lacks {layers.keys() - given.keys()}")
    norms = input_norms(model, layers, inputs) if inputs and scope == "global" and not given else None

    def ranked(name: str) -> Tensor:
        magnitudes = _scores(name, layers[name], block_size, optimizer)
        if norms is not None:
            return ranking.shares_of_output(layers[name], norms.get(name), block_size)
        return given.get(name, magnitudes)

    chosen: dict[str, Tensor] = {}
    for group in [list(layers)] if scope == "global" and layers else [[name] for name in layers]:
        total = sum(blocks.block_count(shape_of(layers[name]), block_size) for name in group)
        survivors = blocks.survivors({f"layer {name!r}": ranked(name) for name in group}, total, sparsity)
        chosen.update(zip(group, survivors, strict=True))

    where, pruned, changes, unreached = places(model), {}, [], []
    for name, gram in dict.fromkeys(layers).items() if inputs is None else grams(model, layers, inputs):
        layer, kept, weight = layers[name], chosen.pop(name), None
        if gram is not None:
            kept, weight = ranking.refit(layer, gram, kept, block_size, name not in given)
        elif inputs is not None:
            unreached.append(name)
        pruned[name], change = _plan(layer, kept, weight, block_size, optimizer, where[layer])
        changes.append(change)
    run_to_completion(lambda: [change() for change in changes])
    return report_of(model, pruned, skipped, unreached)


def _check_settings(sparsity: float, block_size: int, scope: str) -> float:
    check_block_size(block_size)
    if scope not in ("layer", "global"):
        raise ValueError(f"scope must be 'layer' or 'global', got {scope!r}")
    return blocks.checked_share("sparsity", sparsity)


def _scores(name: str, layer: Any, block_size: int, optimizer: Optimizer | None) -> Tensor:
    """The magnitude of each block that the layer has. Whatever could stop its pruning raises here."""
    parameter = layer._checked_values() if isinstance(layer, SparseLinear) else layer.weight
    check_whole(parameter, name)
    check_state(optimizer, parameter, name)
    if not isinstance(layer, SparseLinear):
        scores = blocks.dense_scores(as_out_by_in(layer, parameter), block_size)
    elif layer.pattern.block_size == block_size:
        scores = blocks.stored_scores(parameter, layer.pattern)
    else:
        raise ValueError(f"{name} already has blocks of {layer.pattern.block_size}, got block_size={block_size}")
    if scores.isnan().any():
        raise ValueError(f"the weight of {name} holds NaN, so its blocks cannot be ranked")
    return scores


def _plan(
    layer: Any,
    chosen: Tensor,
    weight: Tensor | None,
    block_size: int,
    optimizer: Optimizer | None,
    at: list[tuple[nn.Module, str]],
) -> tuple[SparseLinear, Callable[[], object]]:
    """The layer that keeps the chosen blocks of `weight` or its own, and the change to it, which is safe to repeat."""
    if isinstance(layer, SparseLinear):
        pattern = layer.pattern if chosen.all() else blocks.kept_blocks(layer.pattern, chosen)
        values = None if weight is None else blocks.sampled(weight, pattern).to(layer.values.dtype)
        return layer, functools.partial(_thin, layer, pattern, values, optimizer)
    sparse = SparseLinear._replacing(layer, blocks.full_blocks(chosen, shape_of(layer), block_size))
    if weight is not None:
        sparse.values.copy_(blocks.sampled(weight, sparse.pattern))

    def sample(tensor: Tensor) -> Tensor:
        return blocks.sampled(as_out_by_in(layer, tensor), sparse.pattern)

    def change() -> None:
        hand_over(optimizer, layer.weight, sparse.values, moved_state(optimizer, layer.weight, sample))
        put(sparse, at)

    if layer.weight.grad is not None:
        sparse.values.grad = sample(layer.weight.grad)
    return sparse, change


def _thin(layer: SparseLinear, pattern: Pattern, values: Tensor | None, optimizer: Optimizer | None) -> None:
    layer.set_pattern(pattern, optimizer)
    if values is not None:
        layer.values.copy_(values)


@dataclass(frozen=True, eq=False)
class GradualPruning:
    """Prunes a model every `every` steps from `start` to `end`: quickly at first, then ever more slowly.

    The sparsity at a step is `sparsity * (1 - (1 - progress) ** 3)`. The schedule has no state, so training can resume
    from any step. The other arguments are those of `sparsa.prune`.
    """

    model: nn.Module
    optimizer: Optimizer
    sparsity: float
    _: KW_ONLY
    end: int
    start: int = 0
    every: int = 100
    block_size: int = 32
    include: Include = None
    scope: Scope = "layer"

    def __post_init__(self) -> None:
        _check_settings(self.sparsity, self.block_size, self.scope)
        linear_layers(self.model, self.include)
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(self.optimizer).__name__}")
        if not 0 <= self.start < self.end or self.every < 1:
            raise ValueError(
                f"expected 0 <= start < end and every >= 1, got start={self.start}, end={self.end}, every={self.every}"
            )

    def sparsity_at(self, step: int) -> float:
        progress = min(1.0, max(0.0, (step - self.start) / (self.end - self.start)))
        return self.sparsity * (1 - (1 - progress) ** 3)

    def step(self, step: int) -> PruneReport | None:
        """Call it after each optimizer step. Returns a report if it pruned."""
        if not self.start < step <= self.end or (step != self.end and (step - self.start) % self.every):
            return None
        sparsity = self.sparsity_at(step)
        return prune(self.model, sparsity, self.block_size, self.include, scope=self.scope, optimizer=self.optimizer)
