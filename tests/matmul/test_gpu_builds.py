"""The products' kernels compile for cards that are not present, and fit them."""

import importlib
import pkgutil
import re

import pytest
import torch

import sparsa
from sparsa.kernels.matmul.activation_ops import activated_matmul, gated_matmul
from sparsa.kernels.matmul.op import sampled_product, sparse_matmul
from sparsa.pattern import gpu
from tests.support.offline import CARDS, barriers_reused_as_memory, compiling_for, run_uninterpreted

pytest.importorskip("triton")

from sparsa.kernels.matmul.triton import launches, vector

# For each card: a product, a block size, a dtype, and the dense operand's columns or the inner size.
HUNGRIEST = {
    "sm_75": [("spmm", 64, "float16", 16), ("sddmm", 128, "float16", 128)],
    "sm_86": [("spmm", 128, "bfloat16", 512), ("sddmm", 128, "bfloat16", 128)],
    "sm_90": [("spmm", 1, "float32", 64), ("sddmm", 1, "float32", 64), ("sddmm", 64, "bfloat16", 2048)],
    "sm_120": [("spmm", 32, "bfloat16", 16), ("sddmm", 128, "bfloat16", 256)],
    "gfx942": [("spmm", 1, "float32", 4096), ("spmm", 128, "float16", 512), ("sddmm", 128, "float16", 128)],
}


def operands(size, dtype, columns, side=2048):
    blocks = torch.arange(side // size)
    pattern = sparsa.Pattern.from_layout((blocks[:, None] + blocks) % min(12, side // size) == 0, size)
    return torch.empty(pattern.nnz, size, size, dtype=dtype), pattern, torch.empty(side, columns, dtype=dtype)


def build_portable():
    for card, cases in HUNGRIEST.items():
        for product, size, dtype, columns in cases:
            values, pattern, x = operands(size, getattr(torch, dtype), columns, 512 if columns == 64 else 2048)
            with compiling_for(card) as kernels:
                if product == "spmm":
                    sparse_matmul(values, pattern, x, backend="triton")
                else:
                    sampled_product(x, x.T, pattern, "triton")
            main = next(kernel for kernel in kernels if product in kernel.name)
            if card != "gfx942":
                assert re.search(r"cp\.async\.cg|ld\.global\.v4", main.asm["ptx"]), f"narrow loads on {card}"
    CARDS["sm_86"] = CARDS["sm_86"]._replace(shared_bytes=20 * 1024)  # Too little for the rules' tiles at one stage.
    values, pattern, x = operands(128, torch.bfloat16, 128)
    with compiling_for("sm_86") as kernels:
        sampled_product(x, x.T, pattern, "triton")
        sparse_matmul(values, pattern, x, backend="triton")
    assert [kernel.name for kernel in kernels if "bsr" in kernel.name] == ["bsr_sddmm", "bsr_spmm"]


def test_a_configuration_fits_each_card():
    run_uninterpreted(build_portable)


def build_for_new_patterns():
    graph, lines = sparsa.Pattern.from_layout(torch.ones(30, 2000), 1), torch.arange(4)
    vector.FEWEST_ENTRIES, launches.prefers_dense = 0, lambda _: False
    for card in "sm_90", "gfx942":
        with compiling_for(card) as kernels:
            gpu.from_layout(torch.ones(3, 4, dtype=torch.bool))
            gpu.from_coordinates(lines, lines, 9, 9)
            gpu.union(graph, graph), gpu.transpose(graph), gpu.take_rows(graph, lines)
            gpu.pair_keys((lines, lines, lines), graph, (0, 2, 0), lines.int())
            for dtype in torch.float32, torch.complex128:
                values, x = torch.empty(graph.nnz, 1, 1, dtype=dtype), torch.empty(2000, 1, dtype=dtype)
                sparse_matmul(values, graph, x, backend="triton")
        assert len({kernel.name for kernel in kernels if "pattern" in kernel.name or "spmv" in kernel.name}) == 9


def test_the_builders_of_patterns_and_the_product_with_a_vector_compile():
    run_uninterpreted(build_for_new_patterns)


def build_gluon():
    with compiling_for("sm_90", "hopper") as kernels:
        for size in (32, 128):
            values, pattern, x = operands(size, torch.bfloat16, 8192)
            sparse_matmul(values, pattern, x, False, "hopper", bias=x[0, :2048], activation="gelu", residual=x)
        values, pattern, x = operands(64, torch.bfloat16, 128)
        activated_matmul(values, pattern, x, False, None, "silu", "hopper")
        gated_matmul(values, pattern, x, True, x, "gelu", "hopper")
    kernels = [kernel for kernel in kernels if kernel.name != "merge_rows"]
    assert [kernel.name for kernel in kernels] == ["bsr_spmm_hopper"] * 4
    assert not any(map(barriers_reused_as_memory, kernels))


def test_the_gluon_kernel_compiles():
    run_uninterpreted(build_gluon)


def _check_parameters():
    import triton

    names = [found.name for found in pkgutil.walk_packages(sparsa.kernels.__path__, "sparsa.kernels.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    kernels = [member for member in members if isinstance(member, triton.JITFunction)]
    pinned = [
        (kernel.__name__, parameter.name)
        for kernel in kernels
        for parameter in kernel.params
        if parameter.annotation_type
    ]
    assert kernels and not pinned, pinned


def test_no_annotation_fixes_the_type_of_a_parameter():
    """To Triton, `int` means 32 bits, and no kernel for a stride of 1: large strides fail and loads are narrow."""
    run_uninterpreted(_check_parameters)
