"""What a model's own inputs say about its linear layers, and the weights that best keep each layer's output."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sparsa.nn.selection import shape_of

MOST_BYTES = 1 << 30  # of the Gram matrices that one pass over the inputs gathers
_STEPS, _CHOOSING_STEPS = 20, 15
_DAMPING = 0.1  # pulls the weights towards their old values, which keeps them from fitting a few inputs too closely


def checked_inputs(calibration: Iterable[Any]) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration must be an iterable of model inputs, such as a list, got one {type(calibration).__name__}"
        )
    inputs = list(calibration)
    if not inputs:
        raise ValueError("calibration has no inputs")
    for item in inputs:
        if not isinstance(item, Tensor | tuple | list | Mapping):
            raise TypeError(f"each calibration input must be a tensor, a tuple or a dict, got {type(item).__name__}")
    return inputs


def _sums_over_inputs(
    model: nn.Module, layers: Mapping[str, nn.Module], inputs: list[Any], statistic: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """For each layer that the inputs reach: the sum of `statistic(rows)` over its calls."""
    sums: dict[str, Tensor] = {}
    last: list[Any] = [None, None]  # Projections often share their input.

    def note(name: str, x: Tensor) -> None:
        if x is not last[0]:
            rows = torch.cat([part.reshape(-1, part.shape[-1]) for part in (x.unbind() if x.is_nested else [x])])
            with torch.autocast(x.device.type, enabled=False):
                last[:] = x, statistic(rows.to(torch.promote_types(x.dtype, torch.float32)))
        sums[name] = sums[name].add_(last[1]) if name in sums else last[1].clone()

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for name, layer in layers.items():
            hook = lambda _, args, kwargs, name=name: note(name, (*args, *kwargs.values())[0])  # noqa: E731
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for item in tqdm(inputs, "Reading inputs", leave=False):
            model(**item) if isinstance(item, Mapping) else model(item) if isinstance(item, Tensor) else model(*item)
    for name, total in sums.items():
        if not total.isfinite().all():
            raise ValueError(f"the calibration inputs give {name} an input that is not finite")
    return sums


def input_norms(model: nn.Module, layers: Mapping[str, nn.Module], inputs: list[Any]) -> dict[str, Tensor]:
    squares = _sums_over_inputs(model, layers, inputs, lambda rows: rows.square().sum(0))
    return {name: total.sqrt() for name, total in squares.items()}


def grams(model: nn.Module, layers: Mapping[str, nn.Module], inputs: list[Any]) -> Iterator[tuple[str, Tensor | None]]:
    """Each layer's name and `X.T @ X`, or None if no input reaches it. The model runs again whenever memory is full."""
    groups: list[dict[str, nn.Module]] = []
    room = 0
    for name, layer in layers.items():
        if (room := room - (size := 4 * shape_of(layer)[1] ** 2)) < 0 or not groups:
            groups.append({})
            room = MOST_BYTES - size
        groups[-1][name] = layer
    with tqdm(total=len(layers), desc="Pruning layers") as progress:
        for group in groups:
            sums = _sums_over_inputs(model, group, inputs, lambda rows: rows.T @ rows)
            for name in group:
                yield name, sums.pop(name, None)
                progress.update()


def refitted(weight: Tensor, gram: Tensor, choose: Callable[[Tensor, float], Tensor]) -> Tensor:
    """The weights on a mask that change `X @ weight.T` least, by the ADMM of Boža (2024).

    `choose(importance, progress)` gives the mask, which thins as `progress` goes to 1, so that the weights that stay
    take over before the next ones go. Inputs are scaled to one norm, so a weight's size is its effect on the output.
    """
    energy = gram.diagonal()
    norms = (energy + 1e-4 * energy.median() + 1e-12 * energy.max()).sqrt().clamp(min=1e-15)
    gram, weight = gram / norms / norms[:, None], weight.to(gram.dtype) * norms
    gram.diagonal().add_(_DAMPING)
    target, excess = weight @ gram, torch.zeros_like(weight)
    gram.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    for step in range(1, _STEPS + 1):
        weight = weight + excess
        if step <= _CHOOSING_STEPS:
            kept = choose(weight, (step / _CHOOSING_STEPS) ** 3)
        excess = weight.masked_fill(kept, 0)
        weight = (target + weight - 2 * excess) @ inverse
    return (weight + excess).mul_(kept).div_(norms)
