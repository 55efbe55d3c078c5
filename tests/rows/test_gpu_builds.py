"""The kernels of lines, sparse @ sparse, gather, moves and wide types compile for cards that are not present."""

import pytest
import torch

import sparsa
from sparsa.kernels.indexed.op import Checked
from sparsa.kernels.indexed.problem import Lookup
from sparsa.kernels.lines.op import reduce_lines, softmax_lines, spread_lines
from sparsa.kernels.matmul.op import sampled_product, sparse_matmul
from sparsa.kernels.moves.op import move_tiles
from sparsa.kernels.paired.op import paired_product
from sparsa.kernels.paired.problem import Factor
from sparsa.tensor import entries
from tests.support.offline import CARDS, compiling_for, run_uninterpreted

pytest.importorskip("triton")


def square_by_both_walks(values, pattern, onto):
    for deterministic in True, False:
        torch.use_deterministic_algorithms(deterministic)
        paired_product(Factor(values, pattern, False), Factor(values, pattern, True), onto, "triton")


def build():
    blocks, long_row = sparsa.Pattern.from_layout(torch.eye(2), 128), sparsa.Pattern.from_layout(torch.eye(99), 1)
    long_row |= sparsa.Pattern.from_layout((torch.arange(99) == 0)[:, None].expand(99, 99), 1)
    values, numbers = torch.zeros(2, 128, 128, dtype=torch.float16), torch.zeros(long_row.nnz, 1, 1)
    for card in CARDS:
        with compiling_for(card) as kernels:
            softmax_lines(values, blocks, False, True, "triton")
            reduce_lines(numbers, long_row, "logsumexp", False, "triton")
            spread_lines(torch.zeros(99), long_row, True, "triton")
            for x, pattern in ((values, blocks), (values.float(), blocks), (numbers, long_row)):
                square_by_both_walks(x, pattern, pattern)
            with Checked(Lookup(values.int(), blocks, -1, blocks), "triton") as lookup:
                lookup.add(values)
            move_tiles(values[None], entries._to_dense_moves(blocks))
        assert {kernel.name for kernel in kernels} == {
            "softmax_lines_kernel", "line_partials_kernel", "reduce_lines_kernel", "spread_lines_kernel",
            "paired_dot_kernel", "paired_rows_kernel", "paired_search_kernel", "gather_scatter_kernel",
            "move_tiles_kernel",
        }, card  # fmt: skip
    for card, dtype in ("sm_86", torch.float64), ("gfx942", torch.complex64), ("sm_90", torch.complex128):
        row = sparsa.Pattern.from_layout(torch.ones(1, 5000), 1)
        numbers, x = torch.zeros(5000, 1, 1, dtype=dtype), torch.zeros(5000, 3, dtype=dtype)
        with compiling_for(card) as kernels:
            sparse_matmul(numbers, row, x, backend="triton")
            sampled_product(x[:1], x.T, row, "triton")
            square_by_both_walks(numbers, row, row @ row.mT)
            reduce_lines(numbers, row, "sum" if dtype.is_complex else "logsumexp", True, "triton")
        found = {kernel.name: kernel for kernel in kernels}
        assert {"spmm_combine", "csr_sddmm_wide", "paired_search_kernel", "paired_rows_kernel"} < set(found)
        assert card != "sm_90" or "ld.global.v2.b64" in found["csr_spmm"].asm["ptx"]


def test_kernels_fit_every_card():
    run_uninterpreted(build)
