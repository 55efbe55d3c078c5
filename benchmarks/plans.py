"""Context-parallel plans for 1,048,576 tokens on 64 ranks. These are counts, which no device affects."""

from collections.abc import Iterator

import sparsa
from benchmarks.harness import Options, Row
from benchmarks.workloads.attention import Documents
from sparsa import masks

TOKENS, RANKS = 2**20, 64
MASKS = {
    "causal": lambda: masks.causal(TOKENS),
    "window of 4096": lambda: masks.sliding_window(TOKENS, 4095),
    "documents": lambda: masks.documents(list(Documents.log_normal(TOKENS).lengths), causal=True),
    "1% of 128-blocks": lambda: masks.random_blocks(TOKENS, 0.01, block_size=128),
}


def run(options: Options) -> Iterator[Row]:
    for name, build in MASKS.items():
        if options.wants(case := f"plan, {name}"):
            plan = sparsa.distributed.plan(build(), RANKS)
            traffic = 100 * sum(plan.received) / ((RANKS - 1) * TOKENS)
            busiest = max(plan.work) * RANKS / sum(plan.work)
            yield Row(case, busiest, unit="x the mean work", extra={"% of an all-gather's bytes": traffic})
