"""The quickest attention kernels on Hopper: FlashAttention-4 and cuDNN's. Each takes part if it can be imported.

`pip install flash-attn-4 nvidia-cudnn-frontend`. Their plans and block lists are made ahead, and not timed.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.attention_peers import Attend, listed
from benchmarks.workloads.attention import Documents, RandomBlocks, Window, Workload

Inputs = tuple[Tensor, ...]


def _by_tokens(attend: Callable[..., Any]) -> Attend:
    """For a function of `(B, L, H, D)` tensors, which may also return `lse`."""

    def transposing(*inputs: Tensor) -> Tensor:
        out = attend(*(x.transpose(1, 2) for x in inputs))
        return (out if isinstance(out, Tensor) else out[0]).transpose(1, 2)

    return transposing


def _offsets(documents: Documents, device: torch.device) -> Tensor:
    return torch.tensor([0, *documents.lengths], device=device).cumsum(0, dtype=torch.int32)


def _flash(work: Workload, inputs: Inputs) -> Attend:
    flash, structure, device = importlib.import_module("flash_attn.cute"), work.structure, inputs[0].device
    if isinstance(structure, Window):
        return _by_tokens(partial(flash.flash_attn_func, causal=True, window_size=(structure.width - 1, 0)))
    if isinstance(structure, Documents):
        offsets, longest = _offsets(structure, device), max(structure.lengths)
        sizes = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
        varlen = partial(flash.flash_attn_varlen_func, **sizes, causal=True)
        return _by_tokens(lambda *packed: varlen(*(x.squeeze(0) for x in packed))[0].unsqueeze(0))
    lists = importlib.import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    layout = structure.layout(work).to(device)
    forward, backward = (
        lists(*listed(torch.zeros_like(full)), *listed(full), block_size=(structure.size,) * 2)
        for full in (layout, layout.mT.contiguous())
    )
    return _by_tokens(partial(flash.flash_attn_func, block_sparse_tensors=forward, block_sparse_tensors_bwd=backward))


def _cudnn_intervals(work: Workload, inputs: Inputs) -> Attend:
    flex, structure, device = importlib.import_module("cudnn.flex_attention"), work.structure, inputs[0].device
    stops = torch.arange(1, work.length + 1, device=device)
    if isinstance(structure, Window):
        starts = (stops - structure.width).clamp(min=0)
    else:
        starts = _offsets(structure, device)[:-1].repeat_interleave(torch.tensor(structure.lengths, device=device))
    ends = torch.stack([0 * stops, starts, stops])[None].int()
    plan = flex.create_mask_plan(ends, *(x.transpose(1, 2) for x in inputs))
    return _by_tokens(partial(flex.flex_attn_func, mask_plan=plan))


def _cudnn_blocks(work: Workload, inputs: Inputs) -> Attend:
    api, size = importlib.import_module("cudnn.block_sparse_attention.api"), work.structure.size
    counts, order = listed(work.structure.layout(work).to(inputs[0].device))
    order = order[..., : int(counts.max())].contiguous()
    blocks = {"q2k_block_index": order, "q2k_block_nums": counts, "sparse_block_size": size}
    ahead = {}
    if size == 64 and inputs[0].requires_grad:
        ahead["metadata"] = api.block_sparse_attention_backward_metadata(
            **blocks, seqlen_q=work.length, seqlen_k=work.length
        )

    class Blocks(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Tensor:
            out, lse = api.block_sparse_attention_forward(*tensors, **blocks, layout="bshd").values()
            ctx.save_for_backward(*tensors, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            saved = [x.detach() for x in ctx.saved_tensors]
            return tuple(api.block_sparse_attention_backward(grad, *saved, **blocks, **ahead, layout="bshd").values())

    return _by_tokens(Blocks.apply)


def installed(work: Workload) -> dict[str, Callable[[Workload, Inputs], Attend]]:
    """For each peer that is here and has this kind of mask, what prepares its call."""
    if not isinstance(work.structure, Window | Documents | RandomBlocks):
        return {}
    cudnn = _cudnn_blocks if isinstance(work.structure, RandomBlocks) else _cudnn_intervals
    peers = {"FlashAttention-4": ("flash_attn", _flash), "cuDNN": ("cudnn", cudnn)}
    return {name: prepare for name, (package, prepare) in peers.items() if importlib.util.find_spec(package)}
