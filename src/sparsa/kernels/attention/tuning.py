"""What decides which attention problems share a tuned choice."""

from typing import Any

from sparsa.kernels.attention.problem import Problem
from sparsa.runtime.tuning.tuner import bucket


def describe_problem(problem: Problem, *_: Any) -> str:
    q, k, v, support, mask_lead, scoring = problem
    (batch, heads, q_len, size), kv_len = q.shape, k.shape[2]

    def statistics() -> str:
        # Tiles for each row at two sizes: the density, and how much finer tiles would save.
        rows = [max(1, support.entries * q_len // side) for side in (128, 32)]
        counts = (bucket(support.tile_count(side, side) / count) for side, count in zip((128, 32), rows, strict=True))
        return f"block={support.block_size} tiles={'/'.join(counts)}"

    features = [
        name for name in ("softcap", "relative", "alibi_slopes", "bias", "seed") if getattr(scoring, name) is not None
    ]
    return (
        f"{str(q.dtype)[6:]} heads={bucket(batch * heads)} group={heads // k.shape[1]} "
        f"length={bucket(q_len)}x{bucket(kv_len)} size={size}/{v.shape[3]} shared={mask_lead[1] == 1} "
        f"{support.cached('statistics', statistics)} {'+'.join([scoring.activation, *features])}"
    )
