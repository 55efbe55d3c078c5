"""Whole jobs. Each is an endless series of steps, and each step has a pattern that none had before."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention_checks import Pass
from benchmarks.attention_peers import Attend, flex_effort
from benchmarks.workloads.attention import Documents, Predicate
from sparsa import Mask, masks


class Peer(NamedTuple):
    attend: Attend  # builds whatever it needs from the step's pattern
    backend: SDPBackend | None = None
    exact: bool = True  # False for dense attention that ignores the pattern


@dataclass
class Step:
    tensors: Pass
    build: Callable[[], Mask | None]
    keeps: Callable[[], Predicate]  # the same pattern in plain PyTorch, for the check
    peers: dict[str, Peer] = field(default_factory=dict)
    keywords: dict[str, Tensor] = field(default_factory=dict)  # of `sparsa.attention`


@dataclass(frozen=True)
class Setting:
    device: torch.device
    shrink: int = 1  # divides every length

    def scaled(self, length: int) -> int:
        return max(1, length // self.shrink)

    def tensors(self, batch: int, length: int, heads: int, kv_heads: int, size: int, trains: bool = False) -> Pass:
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        q, k, v = (
            torch.randn(batch, length, count, size, dtype=dtype, device=self.device).transpose(1, 2)
            for count in (heads, kv_heads, kv_heads)
        )
        return Pass(tuple(x.requires_grad_(trains) for x in (q, k, v)), torch.randn_like(q) if trains else None)


def _draw_lengths(total: int, mean: int) -> list[int]:
    draws = (torch.empty(4 * total // mean + 16).exponential_(1 / mean) + 1).long().tolist()
    return list(Documents.filling(total, [*draws, total]).lengths)


def _ids(lengths: list[int], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: list[int] | Tensor, longest: int) -> Tensor:
    """The operator behind `varlen_attn`, which takes less host time than that wrapper."""
    if isinstance(lengths, Tensor):
        offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    else:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(q.device, non_blocking=True)
    # Indexing in place of `squeeze` would add a copy to the backward pass.
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    out = torch.ops.aten._flash_attention_forward(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0]
    return out.transpose(0, 1).unsqueeze(0)


def _dense_causal() -> dict[str, Peer]:
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return {
        "dense causal cuDNN": Peer(attend, SDPBackend.CUDNN_ATTENTION, exact=False),
        "dense causal FlashAttention-2": Peer(attend, SDPBackend.FLASH_ATTENTION, exact=False),
    }


def documents(
    setting: Setting, source: str, tokens: int, mean: int, heads: int = 24, kv_heads: int = 8
) -> Iterator[Step]:
    """`source` is "list" for lengths on the host, "tensor" for lengths on the device, or "segments" for ids there."""
    tokens, device = setting.scaled(tokens), setting.device
    tensors = setting.tensors(1, tokens, heads, kv_heads, 128, trains=True)

    def step(lengths: list[int]) -> Step:
        ids, on_device = _ids(lengths, device), torch.tensor(lengths, dtype=torch.int32, device=device)
        builders = {
            "list": lambda: masks.documents(lengths, causal=True, device=device),
            "tensor": lambda: masks.documents(on_device, causal=True, q_len=tokens, check=False),
            "segments": lambda: masks.segments(ids, causal=True),
        }
        flash = partial(_flash_varlen, lengths=lengths if source == "list" else on_device, longest=max(lengths))
        return Step(
            tensors,
            builders[source],
            lambda: lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i),
            {"FlashAttention-2": Peer(flash)},
        )

    while True:
        yield step(_draw_lengths(tokens, setting.scaled(mean)))


def padding(setting: Setting, source: str, batch: int = 32, heads: int = 12) -> Iterator[Step]:
    tokens, device = setting.scaled(512), setting.device
    tensors, keys = setting.tensors(batch, tokens, heads, heads, 64, trains=True), torch.arange(tokens, device=device)

    def step(lengths: list[int]) -> Step:
        on_device = torch.tensor(lengths, device=device)
        builders = {
            "list": lambda: masks.padding(lengths, tokens, device=device),
            "tensor": lambda: masks.padding(on_device, tokens, check=False),
        }

        def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            counts = torch.tensor(lengths).to(device, non_blocking=True) if source == "list" else on_device
            return F.scaled_dot_product_attention(q, k, v, keys < counts.view(-1, 1, 1, 1))

        peers = {
            "SDPA cuDNN": Peer(sdpa, SDPBackend.CUDNN_ATTENTION),
            "SDPA efficient": Peer(sdpa, SDPBackend.EFFICIENT_ATTENTION),
        }
        return Step(tensors, builders[source], lambda: lambda b, h, i, j: j < on_device[b], peers)

    while True:
        # With one key, dq is 0 and has no relative error to check.
        yield step(torch.randint(max(2, 1 + tokens // 8), tokens + 1, (batch,)).tolist())


def _function_step(tensors: Pass, keeps: Predicate) -> Step:
    q = tensors.inputs[0]
    return Step(tensors, lambda: masks.from_function(keeps, (q.shape[2], q.shape[2]), device=q.device), lambda: keeps)


def users_function(setting: Setting) -> Iterator[Step]:
    """Within its document, a query sees the blocks of 64 up to its own, and one key in a hundred beyond them."""
    tokens, device = setting.scaled(32768), setting.device
    tensors, (make_mask, attend) = setting.tensors(1, tokens, 16, 16, 128), (create_block_mask, flex_attention)
    if device.type == "cuda":
        make_mask, attend = torch.compile(make_mask, dynamic=False), torch.compile(attend, dynamic=False)

    def step(ids: Tensor, marked: Tensor) -> Step:
        def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (ids[i] == ids[j]) & ((j // 64 <= i // 64) | marked[j])

        def flex(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(q, k, v, block_mask=make_mask(keeps, None, None, tokens, tokens, device=device))

        result = _function_step(tensors, keeps)
        result.peers = {} if flex_effort() == "off" else {"flex": Peer(flex)}
        return result

    while True:
        yield step(_ids(_draw_lengths(tokens, setting.scaled(2000)), device), torch.rand(tokens, device=device) < 0.01)


def long_function(setting: Setting, family: str) -> Iterator[Step]:
    """One head of 1,048,576 tokens on a GPU, and of 32,768 on a CPU."""
    tokens = setting.scaled(2**20 if setting.device.type == "cuda" else 2**15)
    tensors = setting.tensors(1, tokens, 1, 1, 64, trains=True)

    def window(turn: int) -> Predicate:
        width = setting.scaled(1024) + turn
        return lambda b, h, i, j: (j <= i) & (i - j < width)

    def packed(turn: int) -> Predicate:
        ids = _ids(_draw_lengths(tokens, setting.scaled(1000)), setting.device)
        return lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)

    def sliding_tiles(turn: int) -> Predicate:
        """Tokens come in tiles of 128, on a grid `across` tiles wide. Each tile sees the 3 x 3 around it."""
        size, across = setting.scaled(128), 16 + turn

        def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            mine, other = i // size, j // size
            return ((mine // across - other // across).abs() <= 1) & ((mine % across - other % across).abs() <= 1)

        return keeps

    draw = {"window": window, "documents": packed, "sliding tiles": sliding_tiles}[family]
    return (_function_step(tensors, draw(turn)) for turn in itertools.count())


def top_blocks(setting: Setting) -> Iterator[Step]:
    """The choice is made again at each step. Nothing remembers it, so the same inputs serve."""
    size, count, keep = setting.scaled(128), 384, 24
    tensors = setting.tensors(1, count * size, 16, 4, 128)
    q, k, _ = tensors.inputs

    def keeps() -> Predicate:
        queries, keys = (x[0].unflatten(1, (count, size)).mean(2, dtype=torch.float32) for x in (q, k))
        scores = queries @ keys.repeat_interleave(4, 0).mT
        best = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).topk(keep).indices
        layout = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, best, True)
        return lambda b, h, i, j: layout[h, i // size, j // size] & (j <= i)

    build = partial(masks.top_blocks, q, k, keep, block_size=size, causal=True)
    return itertools.repeat(Step(tensors, build, keeps, _dense_causal()))


def vertical_slash(setting: Setting) -> Iterator[Step]:
    """500 columns, the 700 nearest diagonals, and 100 more within 8,700, for all heads."""
    tokens, columns, near, far, reach = map(setting.scaled, (49152, 500, 700, 100, 8700))
    tensors, device = setting.tensors(1, tokens, 16, 16, 128), setting.device

    def step(verticals: Tensor, slashes: Tensor) -> Step:
        return Step(
            tensors,
            partial(masks.vertical_slash, tokens, verticals, slashes, device=device),
            lambda: (
                lambda b, h, i, j: (
                    (torch.isin(j, verticals.to(device)) | torch.isin(i - j, slashes.to(device))) & (j <= i)
                )
            ),
            _dense_causal(),
        )

    while True:
        slashes = torch.cat([torch.arange(near), near + torch.randperm(reach - near)[:far]])
        yield step(torch.randperm(tokens)[:columns], slashes)


def decoding(setting: Setting, batch: int, keys: int, window: int | None) -> Iterator[Step]:
    """The cache grows by a key at each step. With `window`, a query sees that many keys and 4 sinks."""
    keys, room, device = setting.scaled(keys), max(16, setting.scaled(1024)), setting.device
    window = window and setting.scaled(window)
    q = setting.tensors(batch, 1, 32, 8, 128).inputs[0]
    _, k, v = setting.tensors(batch, keys + room, 1, 8, 128).inputs
    flash = partial(F.scaled_dot_product_attention, enable_gqa=True)
    peers = {"FlashAttention-2": Peer(flash, SDPBackend.FLASH_ATTENTION, exact=window is None)}

    def step(length: int) -> Step:
        def build() -> Mask | None:
            if window is None:
                return None
            recent = masks.sliding_window(1, window - 1, kv_len=length, device=device)
            return recent | masks.global_tokens(1, [0, 1, 2, 3], kv_len=length, device=device)

        tensors, first = Pass((q, k[:, :, :length], v[:, :, :length]), None), length - (window or length)
        return Step(tensors, build, lambda: lambda b, h, i, j: (j >= first) | (j < 4), peers)

    return map(step, range(keys, keys + room + 1))


def cached_decoding(setting: Setting, batch: int, keys: int) -> Iterator[Step]:
    """As `decoding` with a window, but with `kv_lengths` and one mask for the whole sequence."""
    keys, room, window, device = (
        setting.scaled(keys),
        max(16, setting.scaled(1024)),
        setting.scaled(1024),
        setting.device,
    )
    q = setting.tensors(batch, 1, 32, 8, 128).inputs[0]
    _, k, v = setting.tensors(batch, keys + room, 1, 8, 128).inputs
    mask = masks.sliding_window(keys + room, window - 1, device=device)
    mask |= masks.global_tokens(keys + room, [0, 1, 2, 3], device=device)

    def step(length: int) -> Step:
        filled = k[:, :, :length], v[:, :, :length]
        flash = Peer(
            lambda q, *_: F.scaled_dot_product_attention(q, *filled, enable_gqa=True), SDPBackend.FLASH_ATTENTION, False
        )
        return Step(
            Pass((q, k, v), None),
            lambda: mask,
            lambda: lambda b, h, i, j: ((j >= length - window) & (j < length)) | (j < 4),
            {"FlashAttention-2": flash},
            {"kv_lengths": torch.full((batch,), length, dtype=torch.int32, device=device)},
        )

    return map(step, range(keys, keys + room + 1))


def own_keys(setting: Setting, tokens: int) -> Iterator[Step]:
    """Each query chooses 512 keys anywhere, with repeats, for all its heads."""
    tokens, count, device = setting.scaled(tokens), setting.scaled(512), setting.device
    tensors = setting.tensors(1, tokens, 32, 2, 128, trains=True)
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    peers = {"dense cuDNN": Peer(attend, SDPBackend.CUDNN_ATTENTION, exact=False)}

    def step(indices: Tensor) -> Step:
        def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return j.new_zeros(len(i), len(j), dtype=torch.bool).scatter_(1, indices[i[:, 0]].long(), True)

        return Step(tensors, lambda: masks.selected(indices, tokens), lambda: keeps, peers)

    while True:
        yield step(torch.randint(tokens, (tokens, count), dtype=torch.int32, device=device))
