"""Patterns with too many blocks are refused before they are built."""

import pytest
import torch

import sparsa
from sparsa import masks

NODES = 100_000


def test_a_product_through_a_hub():
    star = sparsa.from_edge_index(torch.stack([torch.arange(NODES), torch.zeros(NODES, dtype=torch.int64)]))
    with pytest.raises(ValueError, match=r"about 1e\+10.*pattern="):
        star @ star.mT
    assert (star.mT @ star).values().tolist() == [NODES]


def test_a_product_through_many_hubs():
    nodes = torch.arange(NODES)
    members = sparsa.from_edge_index(torch.stack([nodes % 8, nodes])).pattern
    links = sparsa.from_edge_index(torch.cartesian_prod(nodes, torch.arange(8)).T).pattern
    with pytest.raises(ValueError, match=r"about 1e\+10"):
        links @ members


def test_many_pairs_in_few_blocks_are_not_refused(monkeypatch):
    monkeypatch.setattr("sparsa.pattern.products.INDEX_LIMIT", 400)
    full = sparsa.Pattern._from_dense(torch.ones(20, 20, dtype=torch.bool), 1)
    assert full @ full == full


@pytest.mark.parametrize(
    "build",
    [
        lambda: masks.fixed(2**22),
        lambda: masks.fixed(2**22, causal=True),
        lambda: masks.fixed(2**20, heads=4, global_patterns=4),
        lambda: masks.variable(2**22, global_indices=range(0, 2**18, 4), random_blocks=1),
        lambda: masks.bigbird(2**24, global_blocks=2**16),
    ],
)
def test_layouts_of_whole_blocks(build):
    with pytest.raises(ValueError, match="at most 2147483647 blocks"):
        build()
