"""Checking and timing the candidates of one problem."""

import logging
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.streams import keep_busy
from sparsa.runtime.tuning.choices import RULE
from sparsa.runtime.tuning.pool import Pool, tensors_in

Candidate = Callable[..., None]
log = logging.getLogger("sparsa.tuning")

_ROUNDS = 5
_SECONDS_PER_SAMPLE = 0.002
_MOST_CALLS_PER_SAMPLE = 12
_BUSY_CYCLES_PER_CALL = 500_000  # longer than the host takes to queue one
_HOPELESS = 1.5  # times the quickest, after the first round
MARGIN = 1.03  # A smaller gain over the rule may be noise.


def _agrees(found: Tensor, expected: Tensor, precision: float) -> bool:
    if not found.is_floating_point():
        return torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    return torch.allclose(found, expected, rtol=0, atol=precision * largest, equal_nan=True)


def _precision(outputs: Sequence[Tensor]) -> float:
    """Far more than rounding moves a result by, relative to its largest element, and far less than a fault does."""
    eps = max((torch.finfo(x.dtype).eps for x in outputs if x.is_floating_point()), default=0.0)
    uses_tf32 = outputs[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(4 * eps, 1e-2 if uses_tf32 else 1e-4)


def _seconds_per_call(candidate: Candidate, pool: Pool, calls: int, device: torch.device) -> float:
    turns = [pool.next() for _ in range(calls)]
    if device.type != "cuda":
        start = time.perf_counter()
        for arguments in turns:
            candidate(*arguments)
        return (time.perf_counter() - start) / calls
    with torch.cuda.device(device):
        first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        keep_busy(calls * _BUSY_CYCLES_PER_CALL)
        first.record()
        for arguments in turns:
            candidate(*arguments)
        last.record()
        last.synchronize()
        return first.elapsed_time(last) / 1e3 / calls


def _show_progress(label: str, done: int, total: int) -> None:
    filled = 20 * done // total
    print(f"\r{label} [{'#' * filled:<20}] {done}/{total}", end="", file=sys.stderr, flush=True)


def compete(
    label: str, candidates: Mapping[str, Candidate], arguments: tuple[Any, ...], written: Sequence[int], progress: bool
) -> tuple[str, float]:
    """The winner's name and its speed-up over the rule, which is the first candidate. No argument is written to."""
    originals = tensors_in(tuple(arguments[place] for place in written))
    device, precision = originals[0].device, _precision(originals)
    pool = Pool(arguments, device)

    def result_of(candidate: Candidate) -> list[Tensor]:
        copies = pool.next()
        outputs = tensors_in(tuple(copies[place] for place in written))
        for output, original in zip(outputs, originals, strict=True):
            output.copy_(original)  # Some kernels add to what is there.
        candidate(*copies)
        return outputs

    expected, samples = [x.clone() for x in result_of(candidates[RULE])], {}
    for done, (name, candidate) in enumerate(candidates.items()):
        if progress:
            _show_progress(label, done, len(candidates))
        try:
            agrees = name == RULE or all(
                _agrees(*pair, precision) for pair in zip(result_of(candidate), expected, strict=True)
            )
        except torch.AcceleratorError:
            raise
        except Exception as error:  # It may not compile, or not fit this device.
            log.info("%s: %s cannot run (%s)", label, name, type(error).__name__)
            continue
        if agrees:
            samples[name] = [min(_seconds_per_call(candidate, pool, 1, device) for _ in range(2))]
        else:
            log.warning("%s: %s disagrees with the rule's result, and is rejected", label, name)

    quickest = min(first for (first,) in samples.values())
    calls = max(1, min(_MOST_CALLS_PER_SAMPLE, round(_SECONDS_PER_SAMPLE / max(quickest, 1e-7))))
    finalists: dict[str, list[float]] = {
        name: [] for name, (first,) in samples.items() if name == RULE or first < _HOPELESS * quickest
    }
    for _ in range(_ROUNDS):
        for name, times in finalists.items():
            times.append(_seconds_per_call(candidates[name], pool, calls, device))
    medians = {name: statistics.median(times) for name, times in finalists.items()}
    winner = min(medians, key=medians.__getitem__)
    speedup = medians[RULE] / medians[winner]
    winner, speedup = (winner, speedup) if speedup > MARGIN else (RULE, 1.0)
    if progress:
        _show_progress(label, len(candidates), len(candidates))
        print(f" {winner}" + (f", {speedup:.2f}x the rule" if winner != RULE else ""), file=sys.stderr)
    return winner, speedup
