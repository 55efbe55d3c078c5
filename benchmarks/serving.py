"""Decoding, with 32 heads over 8 of size 128, and each query's own blocks.

On a CPU only decoding from a cache that grows runs, unless the sizes are `--toy`. On a GPU, FlashAttention-4 and NSA
take part if `flash-attn-4` and `flash-linear-attention` are installed.
"""

import importlib
import itertools
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsa
from benchmarks.attention_checks import Pass, make_checker, refusal
from benchmarks.harness import Call, Options, Row, compare
from benchmarks.workloads.jobs import Setting
from sparsa import masks

KEYS, ROOM, WINDOW, SINKS = 4096, 512, 512, 4


def _growing(case: str, target: float, is_windowed: bool, device: torch.device) -> Row:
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


def _beside(case: str, ours: Call, peers: dict[str, Call], device: torch.device, target: float) -> Row:
    refused = {name: reason for name, call in peers.items() if (reason := refusal(call))}
    row = compare(case, ours, {name: call for name, call in peers.items() if name not in refused}, device, target)
    row.extra |= refused
    return row


def _paged(case: str, target: float, setting: Setting, lengths: list[int], share: float | None = None) -> Row:
    """Shuffled pages of 16. With `share`, each key head chooses that much of its sequence's pages."""
    device, pages = setting.device, -(-setting.scaled(max(lengths)) // 16)
    q = setting.tensors(len(lengths), 1, 32, 8, 128).inputs[0]
    _, k, v = setting.tensors(len(lengths), 16 * pages, 1, 8, 128).inputs
    counts = torch.tensor([setting.scaled(n) for n in lengths], dtype=torch.int32, device=device)
    table = torch.randperm(len(lengths) * pages, dtype=torch.int32, device=device).view(-1, pages)
    pools = [x.new_empty(table.numel(), 16, 8, 128) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = x.transpose(1, 2).unflatten(1, (pages, 16))
    ours = partial(sparsa.attention, q, *(x.transpose(1, 2) for x in pools), kv_lengths=counts, page_table=table)
    is_kept = (16 * torch.arange(pages, device=device) < counts[:, None, None]).expand(-1, 8, -1)

    def flash_4() -> object:
        attend = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
        return attend(q.transpose(1, 2), *pools, seqused_k=counts, page_table=table, num_splits=0)

    def flash_2() -> object:
        packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        return torch.ops.aten._flash_attention_forward(
            *packed, *starts, 1, k.shape[2], 0, False, False, seqused_k=counts
        )

    starts = [torch.arange(len(q) + 1, dtype=torch.int32, device=device) * step for step in (1, k.shape[2])]
    peers = {"FlashAttention-4": flash_4, "FlashAttention-2, without pages": flash_2}
    if share is not None:
        is_kept = is_kept & (torch.rand(is_kept.shape, device=device) < share)
        is_kept[..., 0] = True
        chosen = torch.where(is_kept, torch.arange(pages, device=device), -1).topk(int(is_kept.sum(2).max())).values
        peers, ours = {"unmasked": ours}, partial(ours, masks.selected(chosen[:, :, None], 16 * pages, block_size=16))
    make_checker(Pass((q, k, v), None), lambda b, h, i, j: is_kept[b, h // 4, j // 16] & (j < counts[b]))(
        lambda *_: ours()
    )
    return _beside(case, ours, peers, device, target)


def _own_blocks(case: str, target: float, setting: Setting, tokens: int, key_heads: int, trains: bool) -> Row:
    """Each query has its own block of 64, and up to 15 earlier ones for each key head."""
    tokens, device, group = setting.scaled(tokens), setting.device, 32 // key_heads
    tensors, own = setting.tensors(1, tokens, 32, key_heads, 128, trains), torch.arange(tokens, device=device) // 64
    ranks = torch.rand(1, key_heads, tokens, max(16, tokens // 64), device=device)
    blocks = torch.arange(ranks.shape[3], device=device)
    ranks = ranks.masked_fill_(blocks > own[:, None], -1).masked_fill_(blocks == own[:, None], 2)
    chosen = ranks.topk(16).indices.sort().values.int()
    ours = partial(sparsa.attention, mask=masks.selected(chosen, tokens, block_size=64, causal=True))
    by_tokens = chosen.transpose(1, 2).contiguous()

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (chosen[b, h // group, i] == (j // 64)[:, None]).any(-1) & (j <= i)

    def nsa(*inputs: Tensor) -> Tensor:
        attend = importlib.import_module("fla.ops.nsa").parallel_nsa
        out = attend(*(x.transpose(1, 2) for x in inputs), block_indices=by_tokens, block_counts=16, block_size=64)
        return out.transpose(1, 2)

    make_checker(tensors, keeps)(ours)
    dense = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    peers = {"dense causal": tensors.call(dense)} | ({"NSA": tensors.call(nsa)} if group >= 16 else {})
    return _beside(case, tensors.call(ours), peers, device, target)


def run(options: Options) -> Iterator[Row]:
    setting, ragged = Setting(options.device, 128 if options.toy else 1), torch.linspace(512, 14565, 48).int().tolist()
    cases = {
        "pages, one sequence": (partial(_paged, lengths=[29785]), 1),
        "pages, 48 sequences": (partial(_paged, lengths=ragged), 0.98),
        "pages, a tenth chosen": (partial(_paged, lengths=ragged, share=0.1), 7),
    }
    for tokens, key_heads, targets in (16384, 2, (1, 1.3)), (65536, 32, (3, 3)), (65536, 8, (3, 3)):
        for trains, target in zip((False, True), targets, strict=True):
            case = f"own blocks, {tokens}, 32 over {key_heads}{', f+b' * trains}"
            cases[case] = partial(_own_blocks, tokens=tokens, key_heads=key_heads, trains=trains), target
    if options.device.type == "cuda" or options.toy:
        yield from (row(case, target, setting) for case, (row, target) in cases.items() if options.wants(case))
        return
    for case, target, is_windowed in ("decoding", 1.2, False), ("decoding, window and sinks", 5, True):
        if options.wants(case):
            yield _growing(case, target, is_windowed, options.device)
