"""A decoding step on a CPU, in float32: 32 heads over 8, of size 128, with a cache that grows."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsa
from benchmarks.harness import Options, Row, compare
from sparsa import masks

KEYS, ROOM, WINDOW, SINKS = 4096, 512, 512, 4


def _row(case: str, target: float, is_windowed: bool, device: torch.device) -> Row:
    q, (k, v) = torch.randn(1, 32, 1, 128), torch.randn(2, 1, KEYS + ROOM, 8, 128).transpose(2, 3)
    mask = masks.sliding_window(KEYS + ROOM, WINDOW - 1) | masks.global_tokens(KEYS + ROOM, range(SINKS))
    lengths = itertools.cycle(range(KEYS, KEYS + ROOM))

    def ours(length: int) -> Tensor:
        return sparsa.attention(q, k, v, mask if is_windowed else None, kv_lengths=torch.tensor([length]))

    def dense(length: int, kept: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k[:, :, :length], v[:, :, :length], kept, enable_gqa=True)

    def packed(length: int) -> Tensor:
        """The query heads of one key head become its queries, and so share each read."""
        return F.scaled_dot_product_attention(q.view(1, 8, 4, 128), k[:, :, :length], v[:, :, :length])

    torch.testing.assert_close(
        ours(KEYS), dense(KEYS, mask[KEYS - 1 : KEYS, :KEYS].to_dense() if is_windowed else None)
    )
    peers = {"dense SDPA": lambda: dense(KEYS + 50), "the same, heads as queries": lambda: packed(KEYS + 50)}
    return compare(case, lambda: ours(next(lengths)), peers, device, target)


def run(options: Options) -> Iterator[Row]:
    for case, target, is_windowed in ("decoding", 1.2, False), ("decoding, window and sinks", 5, True):
        if options.device.type == "cpu" and options.wants(case):
            yield _row(case, target, is_windowed, options.device)
