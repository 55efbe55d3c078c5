"""Slices, repeats, concatenation and heads, against dense tensors."""

import random

import pytest
import torch

import sparsa
from tests.tensor.examples import assert_holds, example, random_example
from tests.tensor.test_pointwise import assert_same_gradients

CALLS = {
    "rows": lambda x: x[..., 8:20, :],
    "unaligned": lambda x: x[..., 3:, 5:-2],
    "steps": lambda x: x[1, ..., ::3, 1::2],
    "empty": lambda x: x[..., 5:5, :],
    "listed": lambda x: x[..., [9, 2, 3, 4, -1, 2], :],
    "index_select": lambda x: x.index_select(-1, torch.tensor([4, 5, 6, 7, 0, 1], device=x.device)),
    "narrow": lambda x: x.narrow(-1, -8, 5),
    "repeat": lambda x: x.repeat(2, 1, 2, 3),
    "repeat, new dimension": lambda x: x.repeat(2, 1, 2, 1, 1),
    "no repeats": lambda x: x.repeat(1, 1, 0, 1),
    "interleave leading": lambda x: x.repeat_interleave(2, 1),
    "interleave unevenly": lambda x: x.repeat_interleave(torch.tensor([2, 0, 1], device=x.device), 1),
    "interleave columns": lambda x: torch.repeat_interleave(x, 2, dim=-1),
    "split": lambda x: x.split(8, -1)[1],
    "split by sizes": lambda x: torch.split(x, [4, 17], dim=-2)[1],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "tensor_split": lambda x: x.tensor_split(3, dim=-1)[2],
    "split_heads": lambda x: sparsa.split_heads(x, 3),
    "split_heads, unaligned": lambda x: sparsa.split_heads(x, 8),
    "one head": lambda x: sparsa.split_heads(x.mT, 1),
    "merge_heads": sparsa.merge_heads,
    "merge_heads, ragged": lambda x: sparsa.merge_heads(x.mT),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_equals_dense(name, device):
    rng = random.Random(name)
    for _ in range(8):
        s, dense, stored = random_example(rng, (2, 3, 21, 24), device, grad=True)
        result, expected = CALLS[name](s), CALLS[name](dense)
        assert_holds(result, expected, CALLS[name](stored), exact=True)
        assert result.pattern.block_size == s.pattern.block_size
        assert_same_gradients(result, expected, [s], [dense])


@pytest.mark.parametrize("seed", range(40))
def test_cat_and_stack(seed, device):
    rng = random.Random(seed)
    dim, join = rng.choice(
        [(0, torch.cat), (1, torch.cat), (2, torch.cat), (-1, torch.cat), (rng.randint(0, 2), torch.stack)]
    )
    parts = []
    for _ in range(rng.randint(1, 3)):
        shape = [2, 3, 8, 9]
        if join is torch.cat:
            shape[dim] = rng.choice([1, 3, 8, 16])
        parts.append(random_example(rng, shape, device, grad=True))
    sparse, dense, stored = map(list, zip(*parts, strict=True))
    result, expected = join(sparse, dim), join(dense, dim)
    assert_holds(result, expected, join(stored, dim), exact=True)
    assert_same_gradients(result, expected, sparse, dense)


def test_stacking_one_pattern_shares_it():
    s = example().sparse
    assert torch.stack([s, s * 2]).pattern is s.pattern


def test_one_row_or_column_is_dense():
    s, dense, _ = example(batch=(2,))
    for index in [(0, 3), (..., -1), (1, 2, 5), (slice(None), 4, slice(2, 7))]:
        assert type(s[index]) is torch.Tensor and torch.equal(s[index], dense[index])


def test_repeats_copy():
    s, dense, _ = example(batch=(2,))
    for copy in (s.repeat(1, 1, 1), s.repeat_interleave(1, 0), torch.cat([s]), s.repeat_interleave(1, -1)):
        copy.zero_()
    assert_holds(s, dense)


def test_huge_shapes_cost_only_their_entries():
    size = 2**22
    s = sparsa.from_edge_index([[0, size - 1], [size - 1, 5]], torch.tensor([2.0, 3.0]))
    assert torch.cat([s, s], 1)[1:, 4:].repeat(1, 2).values().tolist() == [3.0] * 4


def test_compiled_code_runs_them_between_graphs():
    s, dense, _ = example(batch=(2,), grad=True)

    def step(x):
        return torch.cat([(x * 2)[..., 3:], x], -1).sum(-1)

    torch.compiler.reset()
    result = torch.compile(step, backend="aot_eager")(s)
    torch.testing.assert_close(result, step(dense))
    assert_same_gradients(result, step(dense), [s], [dense])


def test_bad_input():
    s, dense, _ = example(batch=(2,))
    for error, message, call in [
        (IndexError, "index 10 .* size 10", lambda: s[..., [1, 10]]),
        (ValueError, "step", lambda: s[..., ::-1]),
        (ValueError, r"\(2, 7, 10\).*\(2, 10, 7\)", lambda: torch.cat([s, s.mT])),
        (NotImplementedError, "to_dense", lambda: torch.cat([s, dense])),
        (NotImplementedError, "to_dense", lambda: s[[0], [1], [2]]),
        (NotImplementedError, "to_dense", lambda: torch.stack([s, s], -1)),
        (ValueError, r"\(2, 2\)", lambda: s.repeat(2, 2)),
        (ValueError, "limit", lambda: s.repeat(1, 2**40, 1)),
        (ValueError, "3 heads", lambda: sparsa.split_heads(s, 3)),
        (ValueError, "size is 7", lambda: s.narrow(1, 5, 3)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("size", "other"), [(4, 16), (32, 8), (128, 64), (16, 16)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_conversion_kernels(target, size, other, dtype):
    if target.interpreted and (dtype is torch.float16) != (size in (4, 16)):
        pytest.skip("the interpreter is slow, so it takes one dtype for each size")
    s, dense, stored = example((2,), (2,), (150, 70), size, target.device, 0.01, dtype, grad=True)
    odd = dense.mT.contiguous().mT[..., ::2]
    assert torch.equal(s.to_dense(fill_value=-3), dense.where(stored, -3))
    assert torch.equal(s.mT.to_dense(), dense.mT)
    assert torch.equal(s.reblock(other).to_dense(), dense)
    assert torch.equal(sparsa.BlockSparseTensor.from_dense(odd, size).to_dense(), odd)
    pattern = sparsa.Pattern._from_dense(kept := torch.rand(150, 70, device=target.device) < 0.3, other)
    moved, weights = s.mT.with_pattern(pattern.mT).to_dense(), torch.randn_like(dense).mT
    assert torch.equal(moved, (dense * kept).mT)
    assert torch.equal(torch.autograd.grad(moved, s, weights)[0].to_dense(), weights.mT * kept * stored)
