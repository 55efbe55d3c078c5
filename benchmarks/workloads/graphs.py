"""Random graphs whose degrees follow a power law."""

from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    """An adjacency structure in CSR form, with int32 indices and sorted, unique columns."""

    row_offsets: Tensor
    column_indices: Tensor
    nodes: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.nodes, self.nodes

    @property
    def edges(self) -> int:
        return self.column_indices.numel()

    def to_torch(self, values: Tensor) -> Tensor:
        """PyTorch's CSR tensor of this graph, with one value per edge."""
        return torch.sparse_csr_tensor(
            self.row_offsets, self.column_indices, values, self.shape, check_invariants=False
        )


def power_law_graph(nodes: int, edges: int, device: torch.device | str, seed: int = 0) -> Graph:
    """Each end of an edge is ``floor(nodes * u**3)`` for uniform ``u``; nodes are shuffled and duplicates merged."""
    generator = torch.Generator(device).manual_seed(seed)
    uniform = torch.rand(2, edges, dtype=torch.float64, device=device, generator=generator)
    names = torch.randperm(nodes, device=device, generator=generator)
    sources, targets = names[(nodes * uniform**3).long()]
    keys = torch.unique(sources * nodes + targets)
    row_offsets = torch.searchsorted(keys, torch.arange(nodes + 1, device=device) * nodes)
    return Graph(row_offsets.int(), (keys % nodes).int(), nodes)


def standard_graph(device: torch.device | str) -> tuple[Graph, int]:
    """The graph and the number of features on which the targets for this kind of device are set."""
    if torch.device(device).type == "cpu":
        return power_law_graph(100_000, 1_000_000, device), 64
    return power_law_graph(1_000_000, 16_000_000, device), 128
