"""What decides which attention problems share a tuned choice."""

import hashlib
from typing import Any

from sparsa.kernels.attention.problem import Problem
from sparsa.runtime.symbols import larger, smaller
from sparsa.runtime.tables import derived
from sparsa.runtime.tuning.tuner import bucket
from sparsa.support.support import Support


def describe_problem(problem: Problem, *_: Any) -> str:
    q, k, v, support, mask_lead, scoring = problem[:6]
    (batch, heads, q_len, size), kv_len = q.shape, k.shape[2]
    if support.rule.holds_tensors:  # Counting its tiles would wait for the GPU.
        mask = "unread"
    elif (band := support.diagonals()) is not None and band[2] == 1:
        mask = f"band={bucket(smaller(band[1], kv_len) - larger(band[0], -q_len) + 1)}"
    else:
        mask = _describe_tiles(support)
    features = [name for name in ("relative", "bias", "seed") if getattr(scoring, name) is not None]
    if scoring.function is not None:
        features.append(hashlib.sha256(scoring.function.program.text.encode()).hexdigest()[:12])
    return (
        f"{str(q.dtype)[6:]} heads={bucket(batch * heads)} group={heads // k.shape[1]} "
        f"length={bucket(q_len)}x{bucket(kv_len)} size={size}/{v.shape[3]} shared={mask_lead[1] == 1} "
        f"{mask} {'+'.join([scoring.activation, *features])}"
    )


@derived
def _describe_tiles(support: Support) -> str:
    """Tiles for each row at two sizes: the density, and how much finer tiles would save."""
    counts = (
        support.tile_count(side, side) / max(1, support.entries * support.shape[-2] // side) for side in (128, 32)
    )
    return f"block={support.block_size} tiles={'/'.join(map(bucket, counts))}"
