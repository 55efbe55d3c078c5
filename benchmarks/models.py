"""Fusion and export on a GPU: the step-by-step chain, and a whole transformer stack."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

import sparsa
from benchmarks.attention_peers import block_mask
from benchmarks.harness import Options, Row, compare, peak_bytes, replay_of
from benchmarks.workloads.attention import GPU, Window, Workload
from benchmarks.workloads.weights import check_product, with_gradients

WIDTH, HEADS, HIDDEN, LAYERS, TOKENS = 768, 12, 3072, 12, 16384
_WARM_STEPS = 5


def chain(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    return torch.softmax(sparsa.masked_matmul(q, k.mT, mask) * q.shape[-1] ** -0.5, -1) @ v


def _chain_rows(options: Options) -> Iterator[Row]:
    work, device = GPU["window1024"], options.device
    for case in ("compiled chain, forward", "compiled chain, f+b"):
        if options.wants(case):
            inputs, mask = work.inputs(device), work.mask(device)
            calls = [partial(f, mask=mask) for f in (sparsa.compile(chain, fullgraph=True), sparsa.attention)]
            check_product(*(call(*inputs) for call in calls))
            grad = torch.randn_like(inputs[0])
            ours, fused = (with_gradients(f, inputs, grad) if "f+b" in case else partial(f, *inputs) for f in calls)
            row = compare(case, ours, {"sparsa.attention": fused}, device, 0.91)
            row.extra["peak memory x"] = peak_bytes(ours, device) / peak_bytes(fused, device)
            yield row


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Stack(nn.Module):
    def __init__(self, layers: nn.ModuleList, mask: Any) -> None:
        super().__init__()
        self.layers, self.mask = layers, mask

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if isinstance(self.mask, sparsa.Mask):
            return F.scaled_dot_product_attention(q, k, v, self.mask)
        return flex_attention(q, k, v, block_mask=self.mask)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self.attend)
        return x


def _stacks(device: torch.device) -> tuple[Stack, Stack]:
    """The same function twice: with sparse MLPs and a `Mask`, and with dense ones and FlexAttention."""
    work = Workload(1, HEADS, TOKENS, WIDTH // HEADS, Window(1024))
    dense = nn.ModuleList(Layer() for _ in range(LAYERS)).to(device, torch.bfloat16)
    sparsa.prune(sparse := copy.deepcopy(dense), 0.9, 64, "*.mlp.*")
    for name, layer in sparse.named_modules():
        if isinstance(layer, sparsa.nn.SparseLinear):
            dense.get_submodule(name).weight.data = layer.weight.detach().to_dense()
    return Stack(sparse, work.mask(device)), Stack(dense, block_mask(work, device))


def _check_stack(found: Tensor, expected: Tensor) -> None:
    if not (error := float((found - expected).float().norm() / expected.float().norm())) < 0.03:
        raise AssertionError(f"the stacks differ by {error}")


def _training_step(model: Any, x: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True, capturable=True)

    def step() -> None:
        model(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # It compiles the backward pass, and makes the optimizer's state.
    return step


def _stack_row(case: str, models: tuple[Any, Any], x: Tensor, call_of: Callable[[Any], Any]) -> Row:
    """The results are checked afterwards too, once calls have taken their quickest route."""
    _check_stack(*(model(x).detach() for model in models))
    ours, theirs = map(call_of, models)
    for _ in range(_WARM_STEPS):
        ours(), theirs()
    row = compare(case, ours, {"compiled, with Flex": theirs}, x.device, 1.4)
    _check_stack(*(model(x).detach() for model in models))
    return row


def _stack_rows(options: Options) -> Iterator[Row]:
    forms = "eager", "compiled", "exported", "as a CUDA graph", "training step", "training step as a CUDA graph"
    cases = [f"stack, {form}" for form in forms]
    if not any(map(options.wants, cases)):
        return
    (sparse, dense), device = _stacks(options.device), options.device
    x, peer = torch.randn(1, TOKENS, WIDTH, dtype=torch.bfloat16, device=device), torch.compile(dense, dynamic=False)
    compiled = sparsa.compile(sparse, fullgraph=True, dynamic=False)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for case, model in zip(cases, (sparse, compiled, None), strict=False):
            if options.wants(case):
                if model is None:
                    sparsa.export(sparse, x, Path(folder, "stack"))
                    model = sparsa.load_exported(Path(folder, "stack"))
                yield _stack_row(case, (model, peer), x, lambda model: partial(model, x))
        if options.wants(cases[3]):
            yield _stack_row(cases[3], (compiled, peer), x, lambda model: replay_of(partial(model, x)))
    for case, timed in zip(cases[4:], (lambda step: step, replay_of), strict=True):
        if options.wants(case):
            yield _stack_row(case, (compiled, peer), x, lambda model, timed=timed: timed(_training_step(model, x)))


def run(options: Options) -> Iterator[Row]:
    if options.device.type == "cuda":
        yield from _chain_rows(options)
        yield from _stack_rows(options)
