"""What `sparsa.prune` did."""

import collections
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from sparsa.nn.dense import dense_types
from sparsa.nn.linear import SparseLinear
from sparsa.pattern.algebra import count_entries

# The densities above which a dense layer is quicker, by block size: see "Break-even density" in the manual.
_BREAK_EVEN = {
    "a GPU in half precision": {1: 0.006, 2: 0.003, 4: 0.003, 8: 0.015, 16: 0.11, 32: 0.33, 64: 0.76, 128: 0.91},
    "a GPU": {1: 0.13, 2: 0.06, 4: 0.06, 8: 0.13, 16: 0.14, 32: 0.13, 64: 0.25, 128: 0.27},
    "a CPU": {1: 0.33, 2: 0.33, 4: 0.83, 8: 0.76, 16: 0.76, 32: 0.91, 64: 0.91, 128: 0.91},
}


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
        dense: By name, with `*` for layers' numbers, the size of each matrix or kernel that stayed dense, and why.
        notes: What to know about some layers, such as that they are now larger or slower, with their names.
        model_sparsity: The share of all the model's parameters that is gone.
    """

    layers: dict[str, PrunedLayer]
    skipped: dict[str, str]
    dense: dict[str, tuple[int, str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    model_sparsity: float = 0.0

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
        lines.append(f"{self.model_sparsity:.1%} of the whole model's parameters are gone")
        lines += [f"left alone: {name} ({reason})" for name, reason in self.skipped.items()]
        lines += [f"dense: {name}, {size:,} weights ({reason})" for name, (size, reason) in self.dense.items()]
        lines += [f"note: {len(names)} of {len(self.layers)} layers {note}" for note, names in self.notes.items()]
        return "\n".join(lines)


def _summary(layer: SparseLinear) -> PrunedLayer:
    pattern, (rows, columns) = layer.pattern, layer.pattern.shape
    sparse_bytes = layer.values.nbytes + sum(tensor.nbytes for tensor in pattern._tensors)
    dense_bytes = rows * columns * layer.values.element_size()
    return PrunedLayer((rows, columns), pattern.block_size, count_entries(pattern), dense_bytes, sparse_bytes)


def _notes(layer: SparseLinear, summary: PrunedLayer) -> list[str]:
    is_half = layer.values.element_size() == 2
    machine = "a CPU" if layer.values.is_cpu else "a GPU in half precision" if is_half else "a GPU"
    limit = _BREAK_EVEN[machine][summary.block_size]
    notes = {
        "take more bytes than dense ones, because of their indices": summary.sparse_bytes > summary.dense_bytes,
        f"are likely to be slower than dense ones on {machine}, below a sparsity of about {1 - limit:.1%}": (
            1 - summary.sparsity > limit
        ),
    }
    return [note for note, applies in notes.items() if applies]


def report_of(
    model: nn.Module, pruned: dict[str, SparseLinear], skipped: dict[str, str], unreached: list[str]
) -> PruneReport:
    layers, notes = {name: _summary(layer) for name, layer in pruned.items()}, collections.defaultdict(list)
    for name, layer in pruned.items():
        for note in _notes(layer, layers[name]) + ["got no calibration input, and were not refitted"] * (
            name in unreached
        ):
            notes[note].append(name)
    dense: dict[str, tuple[int, str]] = {}
    kept = total = 0
    for name, parameter in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(owner, SparseLinear) and own_name == "values":
            summary = layers.get(path) or _summary(owner)
            kept, total = kept + summary.kept, total + summary.shape[0] * summary.shape[1]
            continue
        size = 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        kept, total = kept + size, total + size
        if size and parameter.dim() > 1 and path not in skipped:
            reason = (
                "not included" if isinstance(owner, dense_types()) else f"{type(owner).__name__} is no linear layer"
            )
            name = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
            dense[name] = dense.get(name, (0,))[0] + size, reason
    return PruneReport(layers, skipped, dense, dict(notes), 1 - kept / total if total else 0.0)
