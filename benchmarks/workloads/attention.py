"""Attention workloads by name: `GPU["window1024"].mask(device)`, `.inputs(device)`, `.flops()`."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsa
from benchmarks.workloads.blocks import random_layout

# Says whether (batch, head, query, key) takes part, on index tensors: FlexAttention's `mask_mod`.
Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Device = torch.device | str


@dataclass(frozen=True)
class Window:
    """`0 <= i - j < width` on every `step`th diagonal. With no width, causal."""

    width: int | None = None
    step: int = 1

    def mask(self, work: "Workload", device: Device) -> Tensor:
        if self.width is None:
            return sparsa.masks.causal(work.length, device=device)
        if self.step == 1:
            return sparsa.masks.sliding_window(work.length, self.width - 1, device=device)
        return sparsa.masks.dilated(work.length, self.width - 1, step=self.step, device=device)

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        width, step = self.width, self.step
        if width is None:
            return lambda b, h, i, j: j <= i
        if step == 1:
            return lambda b, h, i, j: (j <= i) & (i - j < width)
        return lambda b, h, i, j: (j <= i) & (i - j < width) & ((i - j) % step == 0)

    def kept_per_head(self, work: "Workload") -> float:
        return int((torch.arange(work.length).clamp(max=(self.width or work.length) - 1) // self.step + 1).sum())


@dataclass(frozen=True)
class GlobalTokens:
    """`abs(i - j) <= radius`, or either is among the first `count` tokens."""

    radius: int
    count: int

    def mask(self, work: "Workload", device: Device) -> Tensor:
        window = sparsa.masks.sliding_window(work.length, self.radius, self.radius, device=device)
        return window | sparsa.masks.global_tokens(work.length, list(range(self.count)), device=device)

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        radius, count = self.radius, self.count
        return lambda b, h, i, j: ((i - j).abs() <= radius) | (i < count) | (j < count)

    def kept_per_head(self, work: "Workload") -> float:
        i = torch.arange(self.count, work.length)
        near = (i + self.radius + 1).clamp(max=work.length) - (i - self.radius).clamp(min=self.count)
        return self.count * work.length + int((near + self.count).sum())


@dataclass(frozen=True)
class Documents:
    """Packed causal documents."""

    lengths: tuple[int, ...]

    @staticmethod
    def filling(total: int, lengths: Sequence[int]) -> "Documents":
        """The first of `lengths`, with the last one cut so that they add up to `total`."""
        ends = torch.tensor([0, *lengths]).cumsum(0).clamp(max=total)
        return Documents(tuple(length for length in ends.diff().tolist() if length))

    @staticmethod
    def log_normal(total: int) -> "Documents":
        draws = torch.randn(total // 16, generator=torch.Generator().manual_seed(0))
        return Documents.filling(total, (draws + 6.5).exp().clamp(16, 8192).long().tolist())

    @staticmethod
    def cut_at_random(total: int, count: int) -> "Documents":
        cuts = torch.randperm(total - 1, generator=torch.Generator().manual_seed(0))[: count - 1] + 1
        return Documents(tuple(torch.tensor([0, *sorted(cuts.tolist()), total]).diff().tolist()))

    @staticmethod
    def exponential(total: int, mean: int) -> "Documents":
        draws = torch.empty(4 * total // mean).exponential_(1 / mean, generator=torch.Generator().manual_seed(0))
        return Documents.filling(total, (draws + 1).long().tolist())

    def mask(self, work: "Workload", device: Device) -> Tensor:
        return sparsa.masks.documents(list(self.lengths), causal=True, device=device)

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        document = torch.repeat_interleave(torch.tensor(self.lengths)).to(device, torch.int32)
        return lambda b, h, i, j: (j <= i) & (document[i] == document[j])

    def kept_per_head(self, work: "Workload") -> float:
        return sum(length * (length + 1) // 2 for length in self.lengths)


@dataclass(frozen=True)
class RandomBlocks:
    """For each key head, a share of the blocks, and the diagonal if the mask is square."""

    size: int
    density: float = 0.1

    def layout(self, work: "Workload") -> Tensor:
        """Bool `(1, key heads, block rows, block columns)`, drawn on the CPU so that every device gets the same."""
        shape = (1, work.kv_heads, -(-work.q_len // self.size), work.length // self.size)
        return random_layout(shape, self.density, "cpu", diagonal=work.q_len == work.length)

    def mask(self, work: "Workload", device: Device) -> Tensor | sparsa.Pattern:
        layout = self.layout(work).to(device)
        if work.q_len % self.size:
            return sparsa.Pattern.from_layout(layout, self.size, (1, work.kv_heads, work.q_len, work.length))
        return sparsa.masks.from_layout(layout, self.size)

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        layout, size, group = self.layout(work)[0].to(device), self.size, work.heads // work.kv_heads
        return lambda b, h, i, j: layout[h // group, i // size, j // size]

    def kept_per_head(self, work: "Workload") -> float:
        return int(self.layout(work).sum()) * min(self.size, work.q_len) * self.size / work.kv_heads


@dataclass(frozen=True)
class Neighborhood:
    """A box around each token of a grid. Any tokens after the grid are text, which sees and is seen by all."""

    grid: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]

    def mask(self, work: "Workload", device: Device) -> Tensor:
        mask = sparsa.masks.neighborhood(self.grid, self.window, stride=self.stride, device=device)
        return F.pad(mask, (0, work.length - len(mask)) * 2, value=True)

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            is_text, is_near = torch.maximum(i, j) >= math.prod(self.grid), True
            for size, window, stride in reversed(list(zip(self.grid, self.window, self.stride, strict=True))):
                start = (i % size // stride * stride + stride // 2 - window // 2).clamp(0, size - window)
                is_near, i, j = is_near & (start <= j % size) & (j % size < start + window), i // size, j // size
            return is_near | is_text

        return keeps

    def kept_per_head(self, work: "Workload") -> float:
        tokens = math.prod(self.grid)
        return tokens * math.prod(self.window) + work.length**2 - tokens**2


@dataclass(frozen=True)
class Scattered:
    """A CSR mask: each query sees one random key in each of `degree` equal ranges."""

    degree: int

    def columns(self, work: "Workload", device: Device) -> Tensor:
        stride = work.length // self.degree
        within = torch.randint(stride, (work.length, self.degree), generator=torch.Generator().manual_seed(0))
        return (within + torch.arange(self.degree) * stride).to(device)

    def mask(self, work: "Workload", device: Device) -> sparsa.Pattern:
        columns = self.columns(work, device).flatten()
        offsets = torch.arange(work.length + 1, device=device) * self.degree
        values = torch.ones(len(columns), device=device)
        return sparsa.SparseCSRTensor(offsets, columns, values, (work.length, work.length)).pattern

    def predicate(self, work: "Workload", device: Device) -> Predicate:
        columns, stride = self.columns(work, device), work.length // self.degree
        return lambda b, h, i, j: columns[i, j // stride] == j

    def kept_per_head(self, work: "Workload") -> float:
        return work.length * self.degree


@dataclass(frozen=True)
class Workload:
    """Shapes and a mask. `targets` are the wanted ratios to the best peer: forward, then forward plus backward."""

    batch: int
    heads: int
    length: int
    dim: int
    structure: Window | GlobalTokens | Documents | RandomBlocks | Neighborhood | Scattered
    targets: tuple[float | None, float | None] = (None, None)
    dtype: torch.dtype = torch.bfloat16
    group: int = 1  # query heads for each key head
    decoding: bool = False  # one query, and no backward pass
    feature: str | None = None  # "alibi", "softcap", "dropout" or "jagged"
    tune_flex: bool = False
    value_dim: int | None = None  # if not `dim`
    by_tokens: bool = False  # laid out (B, L, H, D), as models make them

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def q_len(self) -> int:
        return 1 if self.decoding else self.length

    def inputs(self, device: Device) -> tuple[Tensor, Tensor, Tensor]:
        """Random q, k and v."""
        generator = torch.Generator(device).manual_seed(0)

        def draw(heads: int, length: int, dim: int) -> Tensor:
            x = torch.randn(self.batch, heads, length, dim, dtype=self.dtype, device=device, generator=generator)
            return x.transpose(1, 2).contiguous().transpose(1, 2) if self.by_tokens else x

        q = draw(self.heads, self.q_len, self.dim)
        k, v = (draw(self.kv_heads, self.length, dim) for dim in (self.dim, self.value_dim or self.dim))
        return q, k, v

    def mask(self, device: Device) -> Tensor | sparsa.Pattern:
        return self.structure.mask(self, device)

    def predicate(self, device: Device) -> Predicate:
        return self.structure.predicate(self, device)

    @property
    def kept(self) -> int:
        """Entries that take part, over all batch entries and heads."""
        return round(self.batch * self.heads * self.structure.kept_per_head(self))

    @property
    def density(self) -> float:
        return self.kept / (self.batch * self.heads * self.q_len * self.length)

    def flops(self, backward: bool = False) -> int:
        """Useful work: two products forward, and five more backward."""
        values = self.value_dim or self.dim
        return 2 * self.kept * (4 * self.dim + 3 * values if backward else self.dim + values)


_WINDOW = Workload(1, 16, 16384, 128, Window(1024), (1.4, 1.25))
_DOCUMENTS = Workload(1, 16, 32768, 128, Documents.log_normal(32768), (1.4, 1.3))

GPU = {
    "causal": Workload(2, 16, 8192, 128, Window(), (0.97, 0.97)),
    "window1024": replace(_WINDOW, tune_flex=True),
    "window256": Workload(1, 16, 16384, 64, Window(256), (1.3, 1.5)),
    "documents": _DOCUMENTS,
    "global": Workload(1, 16, 16384, 64, GlobalTokens(256, 64), (2.5, 1.8)),
    "dilated": Workload(1, 16, 16384, 64, Window(4096, 8), (4, 4)),
    "random128": Workload(1, 16, 16384, 128, RandomBlocks(128), (1.4, 1.25), tune_flex=True),
    "random64": Workload(1, 16, 16384, 128, RandomBlocks(64), (1.0, 1.2), tune_flex=True),
    "random32": Workload(8, 8, 4096, 32, RandomBlocks(32), (1.1, 4), tune_flex=True),
    "random16": Workload(8, 8, 4096, 64, RandomBlocks(16), (1.05, 2)),
    "grouped": replace(_WINDOW, heads=32, group=4),
    "decoding": Workload(8, 32, 65536, 128, RandomBlocks(128), group=4, decoding=True),
    "float16": replace(_WINDOW, dtype=torch.float16),
    "float32": replace(_WINDOW, dtype=torch.float32, targets=(None, None)),
    "window1000": replace(_WINDOW, length=16001, structure=Window(1000)),
    "window300": Workload(1, 16, 15000, 64, Window(300), (1.3, 1.5)),
    "documents30011": replace(_DOCUMENTS, length=30011, structure=Documents.log_normal(30011)),
    "random128-13pc": Workload(1, 16, 15232, 128, RandomBlocks(128, 0.13), (1.4, 1.25)),
    "alibi": replace(_DOCUMENTS, feature="alibi", targets=(1.2, 1.2)),
    "softcap": replace(_DOCUMENTS, feature="softcap", targets=(1.2, 1.2)),
    "dropout": replace(_DOCUMENTS, feature="dropout", targets=(0.77, 0.77)),
    "jagged": replace(_DOCUMENTS, feature="jagged", targets=(0.91, 0.91)),
    "csr32k": Workload(1, 2, 32768, 64, Scattered(16)),
    "csr256k": Workload(1, 2, 262144, 64, Scattered(16)),
}


def _kernel(length: int, dim: int, structure: Any, heads: int = 16, **more: Any) -> Workload:
    return Workload(
        more.pop("batch", 1), heads, length, dim, structure, more.pop("targets", (0.97, 0.97)), by_tokens=True, **more
    )


_VIDEO, _TILES = (24, 32, 48), Neighborhood((24, 32, 48), (12, 12, 24), (4, 4, 8))
KERNELS = {
    "window1024-128": _kernel(15360, 128, Window(1024)),
    "window4096-128": _kernel(15360, 128, Window(4096)),
    "window256-64": _kernel(15360, 64, Window(256)),
    "window2048-64": _kernel(15360, 64, Window(2048)),
    "window2048-96": _kernel(15360, 96, Window(2048)),
    "window2048-192": _kernel(15360, 192, Window(2048), value_dim=128),
    "window2048-256": _kernel(15360, 256, Window(2048)),
    "documents1000-128": _kernel(30720, 128, Documents.exponential(30720, 1000)),
    "documents1000-grouped": _kernel(30720, 128, Documents.exponential(30720, 1000), group=4),
    "documents150-128": _kernel(30720, 128, Documents.exponential(30720, 150)),
    "documents1000-64": _kernel(30720, 64, Documents.exponential(30720, 1000)),
    "blocks128": _kernel(15360, 128, RandomBlocks(128, 0.12)),
    "blocks64": _kernel(15360, 128, RandomBlocks(64, 0.12)),
    "blocks64-long": _kernel(147456, 128, RandomBlocks(64, 0.05), 4),
    # Near the rows above, to show that nothing is fitted to those.
    "near-window": _kernel(14001, 128, Window(1500)),
    "near-documents": _kernel(27003, 64, Documents.exponential(27003, 600)),
    "near-blocks": _kernel(12800, 128, RandomBlocks(128, 0.2)),
    "video": _kernel(36864, 128, Neighborhood(_VIDEO, (12, 16, 16), (1, 1, 1)), 12, targets=(5, None)),
    "video-tiles": _kernel(36864, 128, _TILES, 12, targets=(8.5, None)),
    "video-tiles-text": _kernel(36864 + 77, 128, _TILES, 12, targets=(None, None)),
    "image17": _kernel(16384, 64, Neighborhood((128, 128), (17, 17), (1, 1)), 8, batch=4, targets=(14, None)),
    "image7": _kernel(3136, 32, Neighborhood((56, 56), (7, 7), (1, 1)), 4, batch=32, targets=(6, None)),
}

CPU = {
    "causal": Workload(1, 8, 4096, 64, Window(), (2, 2), torch.float32),
    "window256": Workload(1, 8, 4096, 64, Window(256), (2, 15), torch.float32),
    "random64": Workload(1, 8, 4096, 64, RandomBlocks(64), (2, 12), torch.float32),
    "documents": Workload(1, 8, 4096, 64, Documents.cut_at_random(4096, 8), (2, 2), torch.float32),
}


def openchat(data: Path) -> Workload:
    """The documents workload with real lengths, from `openchat_v1_lengths.json` in the folder `data`."""
    lengths = json.loads((data / "openchat_v1_lengths.json").read_text())
    return replace(_DOCUMENTS, structure=Documents.filling(_DOCUMENTS.length, lengths))
