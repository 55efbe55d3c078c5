"""What `sparsa.prune` did."""

from dataclasses import dataclass
from typing import NamedTuple


class PrunedLayer(NamedTuple):
    """One layer after pruning. Bytes count values and indices."""

    shape: tuple[int, int]
    block_size: int
    kept: int
    dense_bytes: int
    sparse_bytes: int

    @property
    def sparsity(self) -> float:
        return 1 - self.kept / max(1, self.shape[0] * self.shape[1])


@dataclass(frozen=True, repr=False)
class PruneReport:
    """The result of `sparsa.prune`. It prints as a table.

    Attributes:
        layers: By name, each pruned layer's `shape`, `block_size`, `kept` weights, `sparsity`, `dense_bytes` and
            `sparse_bytes`.
        skipped: By name, why a linear layer was left alone.
    """

    layers: dict[str, PrunedLayer]
    skipped: dict[str, str]

    @property
    def sparsity(self) -> float:
        """The share of the pruned layers' weights that is gone."""
        total = sum(layer.shape[0] * layer.shape[1] for layer in self.layers.values())
        return 1 - sum(layer.kept for layer in self.layers.values()) / total if total else 0.0

    @property
    def dense_bytes(self) -> int:
        return sum(layer.dense_bytes for layer in self.layers.values())

    @property
    def sparse_bytes(self) -> int:
        return sum(layer.sparse_bytes for layer in self.layers.values())

    def __repr__(self) -> str:
        def figures(of: PrunedLayer | PruneReport) -> list[str]:
            return [f"{of.sparsity:.1%}", f"{of.dense_bytes / 1e6:.2f}", f"{of.sparse_bytes / 1e6:.2f}"]

        rows = [["layer", "shape", "block", "sparsity", "dense MB", "sparse MB"]]
        for name, layer in self.layers.items():
            rows.append([name, "{} x {}".format(*layer.shape), str(layer.block_size), *figures(layer)])
        rows.append(["total", "", "", *figures(self)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, *(f"left alone: {name} ({reason})" for name, reason in self.skipped.items())])
