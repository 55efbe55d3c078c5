"""Run attention over packed documents, check it against dense attention, and time both."""

import argparse
import random
import statistics
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa import masks

_HEAD_SIZE = 64
_DOCUMENTS = 16
_REPEATS = 5
_RESULTS = ("output", "q gradient", "k gradient", "v gradient")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0], help="default: %(default)s")
    parser.add_argument("--tokens", type=_positive, help="default: 16384 on a GPU, 4096 on the CPU")


def run(options: argparse.Namespace) -> int:
    on_gpu = options.device == "cuda"
    tokens, heads = options.tokens or (16384 if on_gpu else 4096), 16 if on_gpu else 4
    dtype = torch.float16 if on_gpu else torch.float32
    lengths = _document_lengths(tokens)
    mask = masks.documents(lengths, causal=True, device=options.device)
    print(
        f"{len(lengths)} documents packed into {tokens} tokens; {heads} heads of size {_HEAD_SIZE}, {dtype}, ", end=""
    )
    print(f"on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}\n\n{mask}\n")
    print("F.scaled_dot_product_attention(q, k, v, attn_mask=mask); the first run builds the kernels", flush=True)

    generator = torch.Generator().manual_seed(0)
    operands = [
        torch.randn(1, heads, tokens, _HEAD_SIZE, generator=generator).to(options.device, dtype) for _ in range(4)
    ]
    exact = _each_alone([x.double() for x in operands], lengths)
    agrees = _compare(_step(operands, mask), _each_alone(operands, lengths), exact)
    sparse_ms, dense_ms = _milliseconds(operands, mask), _milliseconds(operands, mask.to_dense())
    print(f"\nForward and backward: {sparse_ms:.2f} ms, against {dense_ms:.2f} ms with the dense mask")
    print(f"Speed-up: {dense_ms / sparse_ms:.1f}x")
    print("The results match dense attention." if agrees else "The results DIFFER from dense attention.")
    return 0 if agrees else 1


def _document_lengths(tokens: int) -> list[int]:
    cuts = sorted(random.Random(0).sample(range(1, tokens), min(_DOCUMENTS, tokens) - 1))
    return [stop - start for start, stop in zip([0, *cuts], [*cuts, tokens], strict=True)]


def _step(operands: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """The output and the three gradients, from q, k, v and the output's gradient. No mask means causal."""
    q, k, v = (x.detach().requires_grad_() for x in operands[:3])
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), operands[3])]


def _each_alone(operands: Sequence[Tensor], lengths: list[int]) -> list[Tensor]:
    """Dense attention on each document alone."""
    documents = zip(*(x.split(lengths, dim=2) for x in operands), strict=True)
    return [torch.cat(parts, dim=2) for parts in zip(*(_step(document, None) for document in documents), strict=True)]


def _compare(sparse: list[Tensor], dense: list[Tensor], exact: list[Tensor]) -> bool:
    """Prints the largest errors. Each may be twice dense attention's, plus the rounding of the largest element."""
    print(f"\n{'Largest error against float64':<32}{'sparsa':>10}{'dense':>10}")
    agrees, precision = True, torch.finfo(sparse[0].dtype)
    for name, ours, theirs, truth in zip(_RESULTS, sparse, dense, exact, strict=True):
        error, dense_error = ((result - truth).abs().max().item() for result in (ours, theirs))
        rounding = (1 if precision.bits == 16 else 8) * precision.eps * max(1.0, truth.abs().max().item())
        agrees &= error <= 2 * dense_error + rounding
        print(f"  {name:<30}{error:>10.1e}{dense_error:>10.1e}")
    return agrees


def _milliseconds(operands: Sequence[Tensor], mask: Tensor) -> float:
    wait = torch.cuda.synchronize if operands[0].is_cuda else torch.cpu.synchronize
    seconds = []
    for _ in range(1 + _REPEATS):
        wait()
        start = time.perf_counter()
        _step(operands, mask)
        wait()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[1:])
