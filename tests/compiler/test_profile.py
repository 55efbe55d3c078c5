import pytest
import torch

import sparsa
from tests.compiler.test_passes import Block


def test_each_module_gets_its_own_work(device):
    model = torch.nn.ModuleDict(
        {"block": Block(device), "norm": torch.nn.BatchNorm1d(20), "head": torch.nn.Linear(32, 7)}
    )
    model.forward = lambda x, mask: model.head(model.norm(model.block(x, mask)))
    mask = sparsa.masks.causal(20, block_size=4, device=device)
    report = sparsa.profile(model.to(device), torch.randn(3, 20, 32, device=device), mask, repeats=1)
    rows = {row.name: row for row in report.rows}
    assert rows["head"].flops == 2 * 60 * 32 * 7 and rows["head"].bytes == 4 * (60 * 39 + 33 * 7)
    assert rows["block.up"].flops == 2 * 60 * 32 * 16
    assert rows["block"].flops == 2 * (2 * 6 * 15 * 16 * 16)  # two products over 15 blocks, in 6 heads
    assert rows[""].flops == 0 and sum(row.share for row in report.rows) == pytest.approx(1)
    assert "block.up (SparseLinear)" in str(report) and model.norm.num_batches_tracked == 0


def test_fused_attention_counts_its_entries():
    model, x = torch.nn.Module(), torch.randn(2, 3, 10, 8)
    model.forward = lambda x: sparsa.attention(x, x, x, "causal")
    assert sparsa.profile(model, x, repeats=1).rows[0].flops == 4 * 8 * 55 * 6
    with pytest.raises(TypeError, match="function"):
        sparsa.profile(lambda x: x, x)
