"""Attention beside FlexAttention and dense attention.

Each workload gives the rows `<name>/forward` and `<name>/both` (forward plus backward). `--only` takes either, or the
workload's name for the two. `first-call` times fresh processes. See `flex_effort` for shorter runs.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import sparsa
from benchmarks import attention_peers as peers
from benchmarks.attention_checks import Pass, WrongResult, make_checker, refusal
from benchmarks.attention_peers import Attend, ScoreMod
from benchmarks.harness import Call, Options, Row, gpu_time_ms, host_time_us, time_calls
from benchmarks.workloads import attention as workloads
from benchmarks.workloads.attention import Documents, Scattered, Workload

SOFTCAP = 30.0
DROPOUT_P = 0.1
DECODING_TARGET = 5  # against dense attention


def _check_dropout(attend: Attend, step: Pass) -> None:
    """With values of 1, each output is the sum of its row's weights: 1 on average, and only on average."""
    q, k, v = (x.detach() for x in step.inputs)
    totals = attend(q, k, torch.ones_like(v)).float()
    if not (abs(totals.mean().item() - 1) < 0.01 and totals.std().item() > 0.01):
        raise WrongResult(f"under dropout, weights sum to {totals.mean():.4f} +- {totals.std():.4f}")


def _nesting(work: Workload, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Turns packed documents into a jagged batch, with no copy."""
    assert isinstance(work.structure, Documents)
    offsets = torch.tensor([0, *work.structure.lengths], device=device).cumsum(0)
    return lambda x: torch.nested.nested_tensor_from_jagged(x[0].transpose(0, 1), offsets).transpose(1, 2)


def _jagged_call(work: Workload, step: Pass, check: Callable[[Attend], None]) -> Call:
    """The call on ready jagged tensors, as in a model that holds them."""
    nest, attend = _nesting(work, step.inputs[0].device), partial(sparsa.attention, mask="causal")
    check(lambda *packed: attend(*map(nest, packed)).values()[None])
    inputs = tuple(nest(x.detach()).requires_grad_(x.requires_grad) for x in step.inputs)
    return Pass(inputs, None if step.grad_out is None else nest(step.grad_out)).call(attend)


def _with_feature(work: Workload, plain: Attend, device: torch.device) -> tuple[Attend, ScoreMod | None]:
    """sparsa's call, and the same feature as FlexAttention spells it."""
    if work.feature == "alibi":
        slopes = torch.exp2(-8 * torch.arange(1, work.heads + 1, device=device) / work.heads)
        return partial(plain, alibi_slopes=slopes), lambda score, b, h, i, j: score - slopes[h] * (i - j).abs()
    if work.feature == "softcap":
        return partial(plain, softcap=SOFTCAP), lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP)
    if work.feature == "dropout":
        return partial(plain, dropout_p=DROPOUT_P), None
    return plain, None


def _extra_memory(step: Pass, call: Call) -> float:
    """Peak memory beyond q, k, v, the output and their gradients, as a share of those."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    results = step.inputs[0].nbytes + sum(x.nbytes for x in step.inputs)
    return (torch.cuda.max_memory_allocated() - before - results) / (2 * results)


def _add_gpu_figures(row: Row, work: Workload, step: Pass, ours: Call) -> None:
    flops = work.flops(step.grad_out is not None)
    row.extra["TFLOP/s"] = flops / row.ours / 1e9
    if isinstance(work.structure, Scattered):
        row.extra["ns per entry"] = row.ours * 1e6 / work.kept
    elif work.feature is None:
        dense = {}
        for name, attend in peers.unmasked(work).items():
            if reason := refusal(step.call(attend)):
                row.extra[name] = reason
            else:
                dense[name] = gpu_time_ms(step.call(attend))
        row.peers.update(dense)
        if dense and work.decoding:
            row.extra.update({"x dense": min(dense.values()) / row.ours, "target x dense": DECODING_TARGET})
        elif dense:
            row.extra["share of dense rate"] = work.density * min(dense.values()) / row.ours
    row.extra["host us"] = host_time_us(ours, repeats=10)
    if step.grad_out is not None:
        row.extra["extra memory x"] = _extra_memory(step, ours)


def measure(case: str, work: Workload, backward: bool, device: torch.device) -> Row:
    inputs = tuple(x.requires_grad_(backward) for x in work.inputs(device))
    step = Pass(inputs, torch.randn_like(inputs[0]) if backward else None)
    plain = partial(sparsa.attention, mask=work.mask(device))
    ours, score_mod = _with_feature(work, plain, device)
    check = make_checker(step, work.predicate(device), score_mod)
    check(plain if work.feature == "dropout" else ours)
    if work.feature == "dropout":
        _check_dropout(ours, step)

    if work.feature in ("dropout", "jagged"):
        rivals: dict[str, Attend] = {"sparsa without it": plain}
    else:
        torch.compiler.reset()  # Dynamo compiles one function at most eight times.
        rivals = {**peers.flex_variants(work, device, score_mod), **peers.plain_pytorch(work, device)}
    calls, notes = {"sparsa": _jagged_call(work, step, check) if work.feature == "jagged" else step.call(ours)}, {}
    for name, attend in rivals.items():
        if reason := refusal(step.call(attend) if name.startswith("unmasked") else partial(check, attend)):
            notes[name] = reason
        else:
            calls[name] = step.call(attend)
    times = time_calls(calls, device)
    row = Row(case, times.pop("sparsa"), times, work.targets[backward])
    if device.type == "cuda":
        _add_gpu_figures(row, work, step, calls["sparsa"])
    else:
        row.extra["GFLOP/s"] = work.flops(backward) / row.ours / 1e6
    row.extra.update(notes)
    return row


def first_call_seconds(library: str, device: torch.device) -> float:
    """Building the window256 mask and running one forward pass, in a process that has run nothing yet."""
    work = (workloads.GPU if device.type == "cuda" else workloads.CPU)["window256"]
    inputs = work.inputs(device)
    inputs[0].sum().item()  # Starting the device is not the library's cost.
    start = time.perf_counter()
    if library == "sparsa":
        out = sparsa.attention(*inputs, work.mask(device))
    else:
        out = peers.flex_variants(work, device)["flex"](*inputs)
    out.sum().item()
    return time.perf_counter() - start


def _first_calls(device: torch.device) -> Iterator[Row]:
    cold, warm = {}, {}
    for library in ("sparsa",) if peers.flex_effort() == "off" else ("sparsa", "flex"):
        with tempfile.TemporaryDirectory() as folder:
            caches = {f"{name}_CACHE_DIR": str(Path(folder, name)) for name in ("SPARSA", "TRITON", "TORCHINDUCTOR")}
            command = [sys.executable, "-m", "benchmarks.attention", library, str(device)]
            for times in (cold, warm):
                printed = subprocess.check_output(command, env=os.environ | caches, cwd=Path(__file__).parents[1])
                times[library] = float(printed.split()[-1])
    for name, times, limit in (("cold", cold, 5), ("warm", warm, 1)):
        yield Row(f"first-call/{name}", times.pop("sparsa"), times, unit="s", extra={"target s": limit})


def run(options: Options) -> Iterator[Row]:
    on_gpu = options.device.type == "cuda"
    cases = dict(workloads.GPU if on_gpu else workloads.CPU)
    if on_gpu and options.data is not None:
        cases["openchat"] = workloads.openchat(options.data)
    for name, work in cases.items():
        for backward in (False,) if work.decoding else (False, True):
            case = f"{name}/{'both' if backward else 'forward'}"
            if options.wants(name) or options.wants(case):
                yield measure(case, work, backward, options.device)
    if on_gpu and options.wants("first-call"):
        yield from _first_calls(options.device)


if __name__ == "__main__":
    print(first_call_seconds(sys.argv[1], torch.device(sys.argv[2])))
