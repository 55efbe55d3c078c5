"""What attention is timed against: FlexAttention, PyTorch's dense kernels, and hand-written PyTorch."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.workloads.attention import Documents, RandomBlocks, Scattered, Window, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
_FLEX_BLOCK = 128
_FLEX_EFFORTS = ("off", "default", "tuned")


def flex_effort() -> str:
    """`SPARSA_BENCH_FLEX`: "tuned" for published figures, "default" to skip max-autotune, "off" to skip Flex."""
    effort = os.environ.get("SPARSA_BENCH_FLEX", "tuned")
    if effort not in _FLEX_EFFORTS:
        raise ValueError(f"SPARSA_BENCH_FLEX must be one of {_FLEX_EFFORTS}, got {effort!r}")
    return effort


def listed(layout: Tensor) -> tuple[Tensor, Tensor]:
    order = layout.int().argsort(dim=-1, descending=True, stable=True)
    return layout.sum(-1, dtype=torch.int32), order.int().contiguous()


def block_mask(work: Workload, device: torch.device, size: int = _FLEX_BLOCK) -> BlockMask:
    """What `create_block_mask` gives, without its L x L temporaries or its compile time."""
    if isinstance(work.structure, RandomBlocks):
        full, size, predicate = work.structure.layout(work).to(device), work.structure.size, None
        partly = torch.zeros_like(full)
    else:
        predicate = work.predicate(device)
        tokens, counts = torch.arange(work.length, dtype=torch.int32, device=device), []
        for queries in tokens.split(8 * size):
            kept = predicate(tokens[0], tokens[0], queries[:, None], tokens)
            kept = F.pad(kept, (0, -work.length % size, 0, -len(queries) % size))
            counts.append(kept.view(len(kept) // size, size, -1, size).sum((1, 3), dtype=torch.int32))
        count = torch.cat(counts)[None, None]
        full, partly = count == size * size, (count > 0) & (count < size * size)
    lengths = (work.group if work.decoding else work.length, work.length)
    return BlockMask.from_kv_blocks(*listed(partly), *listed(full), size, predicate, seq_lengths=lengths)


def _heads_as_queries(attend: Attend) -> Attend:
    """Decoding at its quickest: the query heads of one key head become its queries, and so share each read."""
    return lambda q, k, v: attend(q.view(*k.shape[:2], -1, q.shape[-1]), k, v).reshape(q.shape)


def flex_variants(work: Workload, device: torch.device, score_mod: ScoreMod | None = None) -> dict[str, Attend]:
    """Compiled FlexAttention, in each setting that may be its best."""
    effort = flex_effort()
    if effort == "off" or isinstance(work.structure, Scattered):
        return {}
    mask, on_gpu = block_mask(work, device), device.type == "cuda"
    size = mask.BLOCK_SIZE[0]

    def compiled(mode: str | None = None, mask: BlockMask = mask, **tiles: int) -> Attend:
        keywords: dict[str, Any] = {"enable_gqa": work.group > 1 and not work.decoding}
        if tiles:
            keywords["kernel_options"] = {f"fwd_{name}": value for name, value in tiles.items()}
        function = torch.compile(flex_attention, mode=mode, dynamic=False, fullgraph=True)
        attend = partial(function, score_mod=score_mod, block_mask=mask, **keywords)
        return _heads_as_queries(attend) if work.decoding else attend

    # Flex's own tiles do not divide small blocks. Its backward pass ignores hand-set ones, and has tiles of 32 and 64
    # only under max-autotune.
    tiles = {"BLOCK_M": size, "BLOCK_N": size} if on_gpu and size < _FLEX_BLOCK else {}
    warps = {64: (4,), 32: (2, 1, 4), 16: (1, 2)}[size] if tiles else ()
    variants = {f"flex ({count} warps)": compiled(**tiles, num_warps=count) for count in warps} or {"flex": compiled()}
    if effort == "default":
        return dict([next(iter(variants.items()))])
    if on_gpu and work.tune_flex:
        forward_tiles = {**tiles, "num_warps": warps[0]} if size < 64 else {}
        variants["flex (max-autotune)"] = compiled("max-autotune-no-cudagraphs", **forward_tiles)
    if not on_gpu and size == _FLEX_BLOCK:
        variants["flex (64-blocks)"] = compiled(mask=block_mask(work, device, 64))
    return variants


def _dense(work: Workload, backend: SDPBackend, causal: bool = False) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    return _heads_as_queries(attend) if work.decoding else attend


def unmasked(work: Workload) -> dict[str, Attend]:
    """Dense attention with no mask, on a GPU. It computes something else, and shows the rate that can be reached."""
    if work.dtype == torch.float32:
        return {"unmasked SDPA": _dense(work, SDPBackend.EFFICIENT_ATTENTION)}
    peers = {"unmasked cuDNN": _dense(work, SDPBackend.CUDNN_ATTENTION)}
    if work.decoding:
        peers["unmasked flash"] = _dense(work, SDPBackend.FLASH_ATTENTION)
    return peers


def _each_document(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    documents = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*document, is_causal=True) for document in documents], 2)


def _gathered(q: Tensor, k: Tensor, v: Tensor, columns: Tensor) -> Tensor:
    keys, values = (x.index_select(2, columns.flatten()).unflatten(2, columns.shape) for x in (k, v))
    scores = (q.unsqueeze(-2) * keys).sum(-1, dtype=torch.float32) * q.shape[-1] ** -0.5
    return (scores.softmax(-1).to(v.dtype).unsqueeze(-1) * values).sum(-2)


def plain_pytorch(work: Workload, device: torch.device) -> dict[str, Attend]:
    """The same attention with no compiler."""
    structure = work.structure
    if isinstance(structure, Scattered):
        return {"gather": partial(_gathered, columns=structure.columns(work, device))}
    if device.type == "cuda":
        return {"cuDNN": _dense(work, SDPBackend.CUDNN_ATTENTION, causal=True)} if structure == Window() else {}
    if structure == Window():
        return {"SDPA": partial(F.scaled_dot_product_attention, is_causal=True)}
    if isinstance(structure, Documents):
        return {"SDPA per document": partial(_each_document, lengths=structure.lengths)}
    # Any mask costs the dense kernel more than none.
    return {"unmasked SDPA": F.scaled_dot_product_attention}
