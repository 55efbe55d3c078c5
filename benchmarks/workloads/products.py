"""Whole jobs of products, with a new pattern at every step. Each function of a step returns a result and gradients."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsa
from benchmarks.workloads.jobs import Setting
from examples.mixture_of_experts import MixtureOfExperts

Step = dict[str, Callable[[], tuple[Tensor, ...]]]  # sparsa's comes first


def _trained(function: Callable[[], Tensor], leaves: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return (out := function()).detach(), *torch.autograd.grad(out, leaves, grad)


def experts(setting: Setting) -> Iterator[Step]:
    """32 experts of 2048 x 1024, and 2 for each of 8,192 tokens. The peer holds its weights in its own layout."""
    width, hidden, device = setting.scaled(2048), setting.scaled(1024), setting.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    layer = MixtureOfExperts(width, hidden, 32, block_size=min(128, hidden)).to(device, dtype)
    up = layer.up.detach().view(width, 32, hidden).transpose(0, 1).contiguous().requires_grad_()

    def grouped(x: Tensor) -> Tensor:
        gates, choices, _ = layer.route(x)
        owners, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(32, device=device), right=True, out_int32=True)
        inner = F.gelu(torch._grouped_mm(x.index_select(0, order // 2), up, ends))
        results = torch._grouped_mm(inner, layer.down.view(32, hidden, width), ends)
        return (torch.empty_like(results).index_copy_(0, order, results).view(-1, 2, width) * gates[..., None]).sum(1)

    def step(x: Tensor, grad: Tensor) -> Step:
        shared = [x.requires_grad_(), layer.down, layer.router.weight]
        return {
            "sparsa": lambda: _trained(lambda: layer(x)[0], [*shared, layer.up], grad)[:-1],
            "torch._grouped_mm": lambda: _trained(partial(grouped, x), [*shared, up], grad)[:-1],
        }

    while True:
        yield step(*torch.randn(2, setting.scaled(8192), width, device=device, dtype=dtype))


def graphs(setting: Setting) -> Iterator[Step]:
    """60,000 nodes and 400,000 edges in any order, and 3 products of 128 float32 features."""
    nodes, device = setting.scaled(60_000), setting.device
    x, grad = torch.randn(2, nodes, 128, device=device)
    x.requires_grad_()

    def propagated(build: Callable[..., Tensor], edges: Tensor, weights: Tensor) -> Tensor:
        adjacency = build(edges, weights, (nodes, nodes))
        return adjacency @ (adjacency @ (adjacency @ x))

    def torch_csr(*given: object) -> Tensor:
        return torch.sparse_coo_tensor(*given, check_invariants=False).coalesce().to_sparse_csr()

    while True:
        edges = torch.randint(nodes, (2, setting.scaled(400_000)), device=device)
        weights = torch.rand(edges.shape[1], device=device)
        yield {
            name: partial(_trained, partial(propagated, build, edges, weights), [x], grad)
            for name, build in (("sparsa", sparsa.from_edge_index), ("torch CSR", torch_csr))
        }
