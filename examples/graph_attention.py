"""Trains a graph attention network to predict the held-out edges of a Matrix Market graph."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa


class GraphAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, width, bias=False)
        self.scorers = nn.Parameter(0.1 * torch.randn(2, heads, width // heads, 1))

    def forward(self, x: Tensor, graph: sparsa.Pattern) -> Tensor:
        features = sparsa.split_heads(self.project(x), self.heads)
        own, neighbour = (features @ self.scorers).squeeze(-1)
        weights = F.leaky_relu(sparsa.outer_add(own, neighbour, graph), 0.2).softmax(-1)
        return sparsa.merge_heads(F.dropout(weights, 0.3, self.training) @ features)


class Network(nn.Module):
    """The file holds no features, so each node learns its own."""

    def __init__(self, nodes: int, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.features = nn.Parameter(torch.randn(nodes, width))
        self.first, self.second = GraphAttention(width, heads), GraphAttention(width, heads)

    def forward(self, graph: sparsa.Pattern) -> Tensor:
        return F.normalize(self.second(F.elu(self.first(self.features, graph)), graph), dim=-1)


def similarities(nodes: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Of the ends of each edge, and of its first end and a random node."""
    others = torch.randint_like(edges[1], len(nodes))
    return (nodes[edges[0]] * nodes[edges[1]]).sum(-1), (nodes[edges[0]] * nodes[others]).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="a square matrix in a .mtx or .mtx.gz file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)

    matrix = sparsa.io.read(options.graph)
    count = matrix.shape[0]
    edges = matrix.to_torch(torch.sparse_coo).indices().sort(0).values.unique(dim=1)
    edges = edges[:, edges[0] != edges[1]].to(options.device)
    held_out, known = edges[:, torch.randperm(edges.shape[1])].tensor_split([edges.shape[1] // 10], 1)
    loops = torch.arange(count, device=options.device).expand(2, -1)
    graph = sparsa.from_edge_index(torch.cat([known, known.flip(0), loops], 1), shape=(count, count)).pattern
    print(f"{count} nodes, {known.shape[1]} known edges, {held_out.shape[1]} held out")

    network = Network(count).to(options.device)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for step in range(options.steps + 1):
        linked, unlinked = similarities(network.train()(graph), known)
        loss = F.softplus(5 * (unlinked - linked)).mean()
        if step % 20 == 0:
            with torch.no_grad():
                linked, unlinked = similarities(network.eval()(graph), held_out)
            print(f"step {step:>4}  loss {loss:.3f}  held-out AUC {(linked > unlinked).float().mean():.3f}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
