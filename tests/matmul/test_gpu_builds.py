"""The kernels of the tensor operations compile for cards that are not present, within their shared memory."""

import importlib
import pkgutil
import re

import pytest
import torch

import sparsa
from sparsa.kernels.indexed import gpu as indexed
from sparsa.kernels.indexed.problem import Lookup
from sparsa.kernels.matmul import config, gpu, hopper
from sparsa.kernels.matmul.problem import Epilogue, Product, structure_of
from sparsa.kernels.moves import gpu as moves
from sparsa.kernels.paired import gpu as paired
from sparsa.kernels.paired.problem import Factor
from sparsa.kernels.sampled import gpu as sampled
from sparsa.kernels.softmax import gpu as softmax
from sparsa.tensor import entries
from tests.support.offline import barriers_reused_as_memory, compiling_for, run_uninterpreted

pytest.importorskip("triton")


def build(capability, sizes):
    for size in sizes:
        pattern = sparsa.Pattern.from_layout(torch.eye(512 // size), size)
        values, x = torch.zeros(1, pattern.nnz, size, size).bfloat16(), torch.zeros(1, 1, 512, 512).bfloat16()
        product = Product(values, structure_of(pattern, False), x, Epilogue(x[0, 0, 0], "gelu", x))
        with compiling_for(capability) as kernels:
            gpu.multiply_sparse(product, x, config.choose_config(product))
            sampled.sampled_product(x, x, pattern, values, config=sampled.choose_config(pattern, x))
            short = x[..., :128]
            sampled.sampled_product(short, short, pattern, values, config=sampled.choose_config(pattern, short))
            softmax.forward(values, pattern, False, False, values)
            paired.multiply(Factor(values, pattern, False), Factor(values, pattern, True), pattern, values)
            indexed.pick(Lookup(values[0].int(), pattern, -1, pattern), values, torch.zeros(2, dtype=torch.int32))
            if size > 1:
                moves.move(values.view(torch.int16), entries._to_dense_moves(pattern), x.view(torch.int16))
            if capability == 90 and size > 1:
                hopper.multiply_groups(product, x, hopper._CONFIGS[size])
            if capability == 90 and size == 64:
                hopper.multiply_groups(product, x, hopper._NARROW_CONFIG, gates=True)
                plain = product._replace(epilogue=Epilogue(None, "silu"))
                hopper.multiply_groups(plain, x, hopper._NARROW_CONFIG, kept=x)
        assert len(kernels) >= 5
        assert re.search(r"cp\.async\.cg|ld\.global\.v4", kernels[0].asm["ptx"]), f"narrow loads at block size {size}"
        for kernel in kernels:
            assert kernel.metadata.shared <= (227 if capability == 90 else 99) * 1024, (kernel.name, size)
            assert not barriers_reused_as_memory(kernel), (kernel.name, size)


@pytest.mark.parametrize(("capability", "sizes"), [(80, [1, 32, 64, 128]), (90, [32, 64])])
def test_kernels_compile(capability, sizes):
    run_uninterpreted(build, capability, sizes)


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
