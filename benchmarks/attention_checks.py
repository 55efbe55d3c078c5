"""Checks an attention call against float64, at any length."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.attention_peers import Attend, ScoreMod
from benchmarks.harness import Call
from benchmarks.workloads.attention import Predicate

_CHECKED_QUERIES = 96
_TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 2e-5}


class WrongResult(AssertionError):
    pass


@dataclass
class Pass:
    """Attention's inputs, for forward alone or, with `grad_out`, for both passes."""

    inputs: tuple[Tensor, ...]
    grad_out: Tensor | None

    def run(self, attend: Attend, grad_out: Tensor | None = None) -> tuple[Tensor, ...]:
        out = attend(*self.inputs)
        if self.grad_out is None:
            return (out,)
        return out.detach(), *torch.autograd.grad(out, self.inputs, self.grad_out if grad_out is None else grad_out)

    def call(self, attend: Attend) -> Call:
        return partial(self.run, attend)


def make_checker(step: Pass, keeps: Predicate, score_mod: ScoreMod | None = None) -> Callable[[Attend], None]:
    """Compares with float64 on a sample of queries. Only those get a gradient, so k's and v's are known in full."""
    (batch, heads, q_len, dim), (_, kv_heads, length, _) = step.inputs[0].shape, step.inputs[1].shape
    device, dtype = step.inputs[0].device, step.inputs[0].dtype
    rows = torch.cat([torch.tensor([0, q_len - 1]), torch.randint(q_len, (_CHECKED_QUERIES,))]).unique()
    rows, keys = rows.to(device), torch.arange(length, device=device)
    indices = torch.tensor(batch - 1), torch.arange(heads, device=device)[:, None, None], rows[:, None], keys
    q, k, v = (x.detach()[-1].double().requires_grad_() for x in (step.inputs[0][:, :, rows], *step.inputs[1:]))
    scores = (q.reshape(kv_heads, -1, dim) @ k.mT).view(heads, len(rows), -1) / math.sqrt(dim)
    scores = scores if score_mod is None else score_mod(scores, *indices)
    weights = scores.masked_fill(~keeps(*indices), -math.inf).softmax(-1)
    out = (weights.view(kv_heads, -1, length) @ v).view(heads, len(rows), -1)
    exact, grad_out = [out.detach()], None
    if step.grad_out is not None:
        exact += torch.autograd.grad(out, (q, k, v), step.grad_out[-1][:, rows].double())
        grad_out = torch.zeros_like(step.grad_out).index_copy_(2, rows, step.grad_out[:, :, rows])

    def check(attend: Attend) -> None:
        for name, result, wanted in zip(("out", "dq", "dk", "dv"), step.run(attend, grad_out), exact, strict=False):
            sample = result[-1][:, rows] if name in ("out", "dq") else result[-1]
            error = ((sample - wanted).norm() / wanted.norm()).item()
            if not (error <= _TOLERANCE[dtype] and result.isfinite().all()):
                raise WrongResult(f"{name} has a relative error of {error:.3g}, or is not finite")

    return check


def refusal(attempt: Call) -> str | None:
    """Why a peer cannot take part. Peers fail in many ways, and none of them should end the run."""
    try:
        attempt()
    except Exception as error:
        inner = re.search(r"\w+Error[:(].*", str(error))  # The compiler wraps the first error in its own.
        reason = inner[0] if inner else f"{type(error).__name__}: {error}".splitlines()[0]
        return f"refused ({reason[:120].replace('|', '/')})"
    return None
