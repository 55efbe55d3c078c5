"""Attention kernels beside FlashAttention-4, cuDNN and FlexAttention: the GPU's time, with a ready mask and a cold L2.

Each workload gives the rows `<name>/forward` and `<name>/both`. Grids are timed against dense attention.
"deterministic x" is the backward pass under `torch.use_deterministic_algorithms` over the usual one.
"""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

import sparsa
from benchmarks import attention_peers, hopper_peers
from benchmarks.attention_checks import Pass, make_checker, refusal
from benchmarks.harness import Call, Options, Row, gpu_time_ms
from benchmarks.workloads.attention import KERNELS, Neighborhood, Workload

_ROUNDS = 3


def _deterministically(call: Call) -> object:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def checked_calls(work: Workload, backward: bool, device: torch.device) -> tuple[dict[str, Call], dict[str, str]]:
    """Each call that gives the right result, and for other peers the reason."""
    inputs = tuple(x.requires_grad_(backward) for x in work.inputs(device))
    ours = partial(sparsa.attention, mask=work.mask(device))
    step = Pass(inputs, torch.randn_like(ours(*inputs)) if backward else None)
    check, calls, notes = make_checker(step, work.predicate(device)), {"sparsa": step.call(ours)}, {}
    check(ours)
    if isinstance(work.structure, Neighborhood):
        return calls | {name: step.call(attend) for name, attend in attention_peers.unmasked(work).items()}, notes
    if backward:
        _deterministically(partial(check, ours))
        calls["deterministic"] = partial(_deterministically, calls["sparsa"])

    def admit(name: str, prepare: Call) -> None:
        check(attend := prepare())
        calls[name] = step.call(attend)

    peers = {name: partial(prepare, work, inputs) for name, prepare in hopper_peers.installed(work).items()}
    peers |= {name: lambda x=attend: x for name, attend in attention_peers.flex_variants(work, device).items()}
    for name, prepare in peers.items():
        if reason := refusal(partial(admit, name, prepare)):
            notes[name] = reason
    return calls, notes


def timed(name: str, backward: bool, calls: dict[str, Call], notes: dict[str, str], forward_ms: float = 0) -> Row:
    """The calls take turns, because the card slows as it warms."""
    rounds = [{who: gpu_time_ms(call, 10) for who, call in calls.items()} for _ in range(_ROUNDS)]
    times, work = {who: statistics.median(one[who] for one in rounds) for who in calls}, KERNELS[name]
    ours, deterministic = times.pop("sparsa"), times.pop("deterministic", None)
    row = Row(f"{name}/{'both' if backward else 'forward'}", ours, times, work.targets[backward], extra=dict(notes))
    row.extra["TFLOP/s"] = work.flops(backward) / ours / 1e9
    if deterministic:
        row.extra["deterministic x"] = (deterministic - forward_ms) / (ours - forward_ms)
    return row


def run(options: Options) -> Iterator[Row]:
    for name, work in KERNELS.items():
        if options.device.type == "cuda" and options.wants(name):
            torch.compiler.reset()  # Dynamo compiles one function at most eight times.
            yield (forward := timed(name, False, *checked_calls(work, False, options.device)))
            yield timed(name, True, *checked_calls(work, True, options.device), forward.ours)
