"""Inductor's own CUDA graphs leave sparsa's operators outside, and give what eager code gives."""

import json

import pytest
import torch

import sparsa
from sparsa import masks
from tests.compiler.test_export import FIXTURES
from tests.compiler.test_passes import Block, assert_same
from tests.matmul.operands import random_sparse


def test_every_operator_stays_outside_compiled_graphs():
    for name in json.loads((FIXTURES / "operator_schemas.json").read_text()):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.sparsa, name).default.tags, name


@pytest.mark.gpu
def test_a_block_compiles_and_trains_with_reduced_overhead():
    block = Block("cuda")
    compiled = sparsa.compile(block, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        mask = masks.documents([60 - step, 10 + step], causal=True, device="cuda")
        assert_same(compiled, block, (torch.randn(3, 70, 32, device="cuda"), mask), list(block.parameters()))


@pytest.mark.gpu
def test_a_compiled_graph_follows_a_new_pattern_of_the_same_size():
    def product(weight, x):
        return (weight @ x.sin()).tanh()

    compiled, weight = torch.compile(product, mode="reduce-overhead"), random_sparse((512, 512), 64, device="cuda")
    for step in range(5):
        layout = weight.pattern.to_layout().roll(step, 0)
        other = sparsa.BlockSparseTensor(weight.values().half() / 8, layout)
        x = torch.randn(512, 300, dtype=torch.float16, device="cuda")
        torch.testing.assert_close(compiled(other, x), product(other, x), atol=1e-2, rtol=0)
