import pytest
import torch

from benchmarks.workloads.attention import Documents
from sparsa import masks
from sparsa.distributed import plan

MILLION = 2**20


@pytest.mark.parametrize(
    ("build", "traffic"),
    [
        (lambda: masks.causal(MILLION), 1),
        (lambda: masks.sliding_window(MILLION, 4095), 0.01),
        (lambda: masks.documents(list(Documents.log_normal(MILLION).lengths), causal=True), 0.03),
        (lambda: masks.random_blocks(MILLION, 0.01, block_size=128), 1),
    ],
    ids=["causal", "window", "documents", "random"],
)
def test_a_million_tokens_on_64_ranks(build, traffic):
    made = plan(build(), 64)
    assert max(made.work) <= 1.1 * sum(made.work) / 64
    assert sum(made.received) < traffic * 63 * MILLION
    assert sum(made.lengths) == MILLION


@pytest.mark.parametrize("seed", range(6))
def test_the_counts_are_those_of_the_dense_mask(seed):
    mask = [
        masks.causal(301),
        masks.padding([40, 301], 301) & masks.sliding_window(301, 20),
        masks.bigbird(301, block_size=8),
    ][seed % 3]
    made, dense = plan(mask, 2 + seed, block_size=4), mask.to_dense()
    x = torch.randn(2, 301, 3)
    assert torch.equal(made.unshard([made.shard(x, rank) for rank in range(made.world_size)]), x)
    for rank in range(made.world_size):
        rows, own = made.shard(dense, rank), made.positions(rank)
        blocks = set((rows.flatten(0, -2).any(0).nonzero() // 4).flatten().tolist()) - set((own // 4).tolist())
        assert made.work[rank] == rows.sum()
        assert made.received[rank] == sum(min(4, 301 - 4 * block) for block in blocks)


def test_causal_shards_are_even():
    made = plan(masks.causal(65536), 8)
    assert max(made.lengths) == 8192 and "1.00x" in repr(made)


def test_bad_input():
    made = plan(masks.causal(64), 2)
    for error, message, call in [
        (TypeError, "Tensor", lambda: plan(torch.ones(4, 4), 2)),
        (ValueError, r"\(4, 8\)", lambda: plan(masks.causal(4, kv_len=8), 2)),
        (ValueError, "got 0", lambda: plan(masks.causal(4), 0)),
        (ValueError, r"64 tokens.*\(63, 1\)", lambda: made.shard(torch.ones(63, 1), 0)),
        (ValueError, "got 2", lambda: made.shard(torch.ones(64, 1), 2)),
        (ValueError, r"\(64,\)", lambda: made.unshard([torch.ones(64, 1)])),
    ]:
        with pytest.raises(error, match=message):
            call()
