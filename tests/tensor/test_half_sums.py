"""Gradients that add up thousands of ones. Summed in its own type, bfloat16 stops at 256 and float16 at 2048."""

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa import Pattern

COUNT = 4096


def tall(like, block_size):
    """Ones of shape `(COUNT, 2)`, all stored."""
    ones = like.new_ones(COUNT, 2)
    return Pattern._from_dense(ones.bool(), block_size).sample(ones)


def whole(x, block_size):
    return Pattern._from_dense(torch.ones_like(x, dtype=torch.bool), block_size).sample(x)


def stack(like, block_size):
    """`COUNT` matrices of shape `(2, 2)`, each with its own pattern."""
    return whole(like.new_ones(COUNT, 2, 2), block_size)


# The shape of a leaf of ones, and a result to which each of its elements adds 1, `COUNT` times.
REPEATS = {
    "row": ((2,), lambda x, b: tall(x, b) * x),
    "column of a transpose": ((2, 1), lambda x, b: tall(x, b).mT + x),
    "divisor": ((2,), lambda x, b: -tall(x, b) / x),
    "dense matrix over patterns": ((2, 2), lambda x, b: stack(x, b) * x),
    "sparse matrix over patterns": ((2, 2), lambda x, b: stack(x, b) * whole(x, b)),
    "sample": ((1, 2), lambda x, b: tall(x, b).pattern.sample(x)),
    "with_pattern": ((1, 2, 2), lambda x, b: whole(x, b).with_pattern(stack(x, b).pattern)),
    "expand": ((2, 1, 2, 2), lambda x, b: whole(x, b).expand(2, COUNT, 2, 2)),
    "outer_add": ((2,), lambda x, b: sparsa.outer_add(x.new_ones(COUNT), x, tall(x, b).pattern)),
    "layer_norm's bias": ((2,), lambda x, b: F.layer_norm(tall(x, b), (2,), None, x)),
    "rms_norm's weight": ((2,), lambda x, b: F.rms_norm(tall(x, b), (2,), x, 0.0)),
    "gather from dense": ((1, 2), lambda x, b: x.gather(0, torch.zeros_like(tall(x, b), dtype=torch.int64))),
    "gather from sparse": (
        (1, 2),
        lambda x, b: whole(x, b).gather(0, torch.zeros_like(tall(x, b), dtype=torch.int64)),
    ),
    "linear's bias": ((2,), lambda x, b: F.linear(x.new_ones(COUNT, 2), whole(x.new_ones(2, 2), b), x)),
    "linear's weight": ((2, 2), lambda x, b: F.linear(x.new_ones(COUNT, 2), whole(x, b))),
    "dense factor": ((2, 1), lambda x, b: tall(x, b) @ x),
    "sparse factor": ((2, 1), lambda x, b: tall(x, b) @ whole(x, b)),
    "masked_matmul's addend": (
        (2, 1, 2, 2),
        lambda x, b: sparsa.masked_matmul(x.new_ones(2, COUNT, 2, 1), x.new_ones(1, 2), whole(x, b)),
    ),
}


@pytest.mark.parametrize(("dtype", "block_size"), [(torch.bfloat16, 1), (torch.bfloat16, 2), (torch.float16, 1)])
@pytest.mark.parametrize("name", REPEATS)
def test_a_repeated_operand_counts_every_use(name, dtype, block_size, device):
    shape, call = REPEATS[name]
    leaf = torch.ones(shape, dtype=dtype, device=device, requires_grad=True)
    result = call(leaf, block_size)
    assert result.dtype == dtype
    result.to_dense().sum().backward()
    assert torch.equal(leaf.grad, torch.full_like(leaf, COUNT))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_repeated_places_add_up(dtype, device):
    zeros = torch.zeros(1, 2, dtype=dtype, device=device)
    source = tall(zeros, 1)
    for target in (zeros, whole(zeros, 1)):
        sums = target.scatter_add(0, torch.zeros_like(source, dtype=torch.int64), source)
        assert torch.equal(sums.to_dense(), zeros + COUNT)
    edges = torch.zeros(2, COUNT, dtype=torch.int64, device=device)
    assert sparsa.from_edge_index(edges, zeros.new_ones(COUNT)).values().tolist() == [COUNT]


@pytest.mark.parametrize("term", ["dense bias", "sparse bias", "alibi_slopes", "relative"])
def test_attention_terms_count_every_use(term, device):
    """With the identity as activation and values of 1, each score's gradient is 1."""
    shape = (1,) if term == "alibi_slopes" else (1, 1) if term == "relative" else (2, 2)
    leaf = torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    q, coords = leaf.new_ones(1024, 1, 2, 1), torch.zeros(2, dtype=torch.int64, device=device)
    keywords, expected = {
        "dense bias": lambda: ({"bias": leaf}, 1024),
        "sparse bias": lambda: ({"bias": whole(leaf, 1)}, 1024),
        "alibi_slopes": lambda: ({"alibi_slopes": leaf}, -2048),
        "relative": lambda: ({"relative": [sparsa.Relative(leaf, coords, coords, 0, 0)]}, 4096),
    }[term]()
    sparsa.attention(q, q, q, activation="identity", **keywords).sum().backward()
    assert torch.equal(leaf.grad, torch.full_like(leaf, expected))
