"""Prune-and-regrow: moving a sparse layer's weakest blocks to other places while it trains."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsa.nn import blocks
from sparsa.nn.linear import SparseLinear
from sparsa.nn.parameters import check_state, check_whole, is_distributed, run_to_completion
from sparsa.nn.selection import Include, linear_layers, obstacle, owners
from sparsa.pattern import Pattern

_STRIP_ENTRIES = 1 << 24

Call = tuple[Tensor, Tensor]  # a layer's input, and the gradient of its output


def regrow(
    model: nn.Module,
    fraction: float,
    optimizer: Optimizer | None,
    loss: Callable[[], Tensor] | None = None,
    *,
    include: Include = None,
    process_group: Any = None,
) -> dict[str, int]:
    """Drops the smallest blocks of each trained `SparseLinear` and adds as many elsewhere, with value 0.

    Args:
        model: A sparse layer, or a module that holds some.
        fraction: The share of each layer's stored blocks to move.
        optimizer: The optimizer that trains the model. Kept blocks keep their state; new ones start from 0.
        loss: A function that runs the model and returns its loss. New blocks go where that loss's gradient is
            largest (RigL); without it, to random places (SET). No `.grad` is added to.
        include: Which layers, as in `sparsa.prune`.
        process_group: The data-parallel ranks, which all must call and then agree on the blocks. By default all
            ranks, if `torch.distributed` is initialised.

    Returns:
        By name, the number of blocks that moved in each layer.
    """
    fraction = blocks.checked_share("fraction", fraction)
    names = owners(model) if isinstance(model, nn.Module) else {}
    layers = {
        name: layer
        for name, layer in linear_layers(model, include).items()
        if isinstance(layer, SparseLinear) and layer.values.requires_grad and not obstacle(name, layer, names)
    }
    if not layers:
        raise ValueError(f"found no trainable SparseLinear in {type(model).__name__}; call sparsa.prune first")
    for name, layer in layers.items():
        check_whole(layer._checked_values(), name)
        check_state(optimizer, layer.values, name)
    calls = None if loss is None else _record_calls(layers.values(), loss)

    patterns, moved = {}, {}
    for name, layer in layers.items():
        promise = _random_scores(layer) if calls is None else _gradient_scores(layer, calls.pop(layer))
        if is_distributed():
            dist.all_reduce(promise, group=process_group)
        patterns[name], moved[name] = _exchanged(name, layer, promise, fraction)

    def change() -> None:
        for name, layer in layers.items():
            if moved[name]:
                layer.set_pattern(patterns[name], optimizer)

    run_to_completion(change)
    return moved


def _record_calls(layers: Iterable[SparseLinear], loss: Callable[[], Tensor]) -> dict[SparseLinear, list[Call]]:
    calls: dict[SparseLinear, list[Call]] = {layer: [] for layer in layers}

    def keep(layer: SparseLinear, x: Tensor, grad: Tensor) -> None:
        calls[layer].append((x, grad))

    def watch(layer: SparseLinear, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], out: Tensor) -> Tensor:
        if out.requires_grad:
            out.register_hook(functools.partial(keep, layer, (args[0] if args else kwargs["input"]).detach()))
        # An activation that works in place would detach the hook from a view.
        return out.clone()

    @torch.enable_grad()
    def differentiate() -> None:
        torch.autograd.grad(loss(), [layer.values for layer in calls], allow_unused=True)

    with contextlib.ExitStack() as hooks:
        for layer in calls:
            hooks.enter_context(layer.register_forward_hook(watch, with_kwargs=True, prepend=True))
        # Compiled code does not run hooks that were added after it was compiled.
        torch.compiler.set_stance("force_eager")(differentiate)()
        hooks.close()  # An interrupt can arrive just before a `with` block's exit, and skip it.
    return calls


def _random_scores(layer: SparseLinear) -> Tensor:
    count = blocks.block_count(layer.pattern.shape, layer.pattern.block_size)
    return 1 - torch.rand(count, device=layer.values.device, dtype=torch.float32)


def _gradient_scores(layer: SparseLinear, calls: list[Call]) -> Tensor:
    """The magnitude of every block of the dense gradient, which exists only a strip of rows at a time."""
    size, dtype = layer.pattern.block_size, torch.promote_types(layer.values.dtype, torch.float32)
    flat = [(x.reshape(-1, layer.in_features).to(dtype), grad.reshape(-1, layer.out_features)) for x, grad in calls]
    height = max(1, _STRIP_ENTRIES // (layer.in_features * size)) * size
    scores = []
    for top in range(0, layer.out_features, height):
        strip = layer.values.new_zeros(min(height, layer.out_features - top), layer.in_features, dtype=dtype)
        for x, grad in flat:
            strip.addmm_(grad[:, top : top + height].to(dtype).mT, x)  # Autocast leaves in-place products alone.
        scores.append(blocks.dense_scores(strip, size))
    return torch.cat(scores)


def _exchanged(name: str, layer: SparseLinear, promise: Tensor, fraction: float) -> tuple[Pattern, int]:
    """The layer's pattern with its weakest blocks exchanged for the most promising absent ones, and their number."""
    pattern = layer.pattern.to(promise.device)
    strength = blocks.stored_scores(layer.values.detach(), pattern)
    if not promise.isfinite().all() or strength.isnan().any():
        raise ValueError(f"the weight or the gradient of {name} is not finite, so its blocks cannot be ranked")
    promise[pattern._keys()] = 0
    # A block whose gradient is 0 would never leave 0, so nothing is dropped for it.
    count = min(round(fraction * pattern.nnz), int(promise.count_nonzero()))
    kept = blocks.kept_blocks(pattern, blocks.largest(strength, pattern.nnz - count))
    return kept | blocks.full_blocks(blocks.largest(promise, count), pattern.shape, pattern.block_size), count
