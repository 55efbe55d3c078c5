"""Gather and scatter with a sparse index, against loops over its stored entries."""

import random

import pytest
import torch

import sparsa
from sparsa.functional.indexed import scatter_within
from sparsa.tensor import wrap
from tests.support.accuracy import assert_accurate
from tests.tensor.examples import assert_holds, example, random_example
from tests.tensor.test_pointwise import assert_same_gradients


def _case(seed, device, unique=False):
    rng = random.Random(seed)
    shape, dim = [2, 3, 9, 12], rng.randint(-4, 3)
    table = random_example(rng, shape, device, grad=True)
    index_shape = [rng.randint(max(1, size - 2), size) for size in shape]
    source = random_example(rng, index_shape, device, grad=True)
    own, _, stored = random_example(rng, index_shape, device)
    dense = torch.randint(shape[dim], index_shape, device=device)
    if unique:
        dense = torch.rand(shape, device=device).argsort(dim)[tuple(map(slice, index_shape))]
    names = list(stored.nonzero().unbind(1))
    names[dim] = dense[stored]
    return (
        table,
        dim,
        own.pattern.sample(dense.to(rng.choice([torch.int32, torch.int64]))),
        stored,
        tuple(names),
        source,
    )


@pytest.mark.parametrize("seed", range(20))
def test_gather(seed, device):
    (s, dense, _), dim, index, stored, names, _ = _case(seed, device)
    for table in (s, dense):
        expected = dense.new_zeros(stored.shape).index_put((stored,), dense[names])
        result = torch.gather(table, dim, index)
        assert_holds(result, expected, stored, exact=True)
        assert_same_gradients(result, expected, [table], [dense])


@pytest.mark.parametrize("name", ["scatter", "scatter_add"])
@pytest.mark.parametrize("seed", range(20))
def test_scatter(name, seed, device):
    (s, dense, had), dim, index, stored, names, source = _case(seed, device, unique=name == "scatter")
    for table, src in ((s, source.sparse), (s, source.dense), (dense, source.sparse)):
        expected = dense.index_put(names, source.dense[stored], accumulate=name == "scatter_add")
        result = getattr(table, name)(dim, index, src)
        if table is s:
            assert_holds(result, expected, had.clone().index_put_(names, had.new_ones(())))
        torch.testing.assert_close(result.to_dense(), expected)
        assert_same_gradients(result, expected, [table, src], [dense, source.dense])


@pytest.mark.parametrize("block_size", [1, 4, 64])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_kernels(target, block_size, dim):
    s, dense, _ = example((), (2,), (70, 66), block_size, target.device, 0.3, torch.float32, grad=True)
    stored = torch.rand(2, 70, 66, device=target.device) < 0.5
    plain = torch.randint(dense.shape[dim], stored.shape, device=target.device)
    index = sparsa.Pattern._from_dense(stored, 32).sample(plain)
    picked, expected = s.gather(dim, index), dense.gather(dim, plain) * stored
    assert torch.equal(picked.to_dense(), expected)
    assert_same_gradients(picked, expected, [s], [dense])
    torch.testing.assert_close(s.scatter_add(dim, index, picked).to_dense(), dense.scatter_add(dim, plain, expected))
    for wrong in (-1, dense.shape[dim], 2**32):
        with pytest.raises(ValueError, match=f"index {wrong} is out of range"):
            s.gather(dim, index.masked_fill(index == 1, wrong))


def test_every_repeat_of_a_call_checks_its_index(target):
    values = torch.randn(2, 16, 16, device=target.device)
    s = sparsa.BlockSparseTensor(values, [[1, 0, 1]])
    index = sparsa.BlockSparseTensor(torch.zeros_like(values, dtype=torch.int32), s.pattern)
    dense, stored = s.to_dense(), s.pattern.to_dense()
    for named in (0, 1, 2, 3, 48, 20, 47, -1, 5):
        index.values()[1, 3, 3] = named
        if not 0 <= named < 48:
            for call in (lambda: s.gather(1, index), lambda: s.scatter_add(1, index, s)):
                with pytest.raises(ValueError, match=f"index {named} is out of range"):
                    call()
            continue
        plain = index.to_dense().long()
        assert torch.equal(s.gather(1, index).to_dense(), dense.gather(1, plain) * stored)
        torch.testing.assert_close(s.scatter_add(1, index, s).to_dense(), dense.scatter_add(1, plain, dense))


def test_writes_within_whole_blocks_keep_the_pattern():
    s = sparsa.BlockSparseTensor(torch.ones(1, 4, 4), [[1, 0]])
    index = s.pattern.sample(torch.tensor(2))
    assert s.scatter_add(1, index, s).pattern is s.pattern
    assert s.scatter_(1, index + 5, 9.0).to_dense()[0].tolist() == [1, 1, 1, 1, 0, 0, 0, 9]


def test_bad_input():
    s, dense, _ = example()
    index = s.pattern.sample(torch.tensor(10))
    for error, message, call in [
        (ValueError, "index 10 .* size 10", lambda: s.scatter_add_(1, index, s)),
        (ValueError, "index 10 .* size 10", lambda: dense.gather(1, index)),
        (TypeError, "float64", lambda: s.gather(1, s)),
        (ValueError, r"\(10, 7\).*\(7, 10\)", lambda: s.gather(1, index.mT)),
        (ValueError, r"\(7, 5\)", lambda: s.scatter(1, index - 1, dense[:, :5])),
        (NotImplementedError, "dense index", lambda: s.gather(1, dense.long())),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_holds(s, dense)


def test_an_index_may_be_made_of_the_patterns_own_columns(target):
    s, dense, _ = example((), (), (12, 12), 1, target.device, 0.5, torch.float32)
    pattern, stored = s.pattern, s.pattern.to_dense()
    own = pattern.column_indices
    for names in (own, own, own, own, 11 - own, own, own.flip(0)):
        index = wrap(names, pattern)
        assert index.values().data_ptr() == names.data_ptr()
        plain = index.to_dense().long()
        assert torch.equal(s.gather(1, index).to_dense(), dense.gather(1, plain) * stored)
        torch.testing.assert_close(s.scatter_add(1, index, s).to_dense(), dense.scatter_add(1, plain, dense))


def test_scatter_under_function_transforms(target):
    pattern = sparsa.Pattern.from_layout(torch.ones(1, 2, device=target.device), 4)
    index, terms = torch.randint(8, (2, 4, 4), device=target.device), torch.randn(3, 2, 4, 4, device=target.device)

    def ours(x):
        return scatter_within(pattern, 1, index, x, pattern, True).square().sum()

    def dense(x):
        return x.new_zeros(4, 8).scatter_add(1, torch.cat([*index], 1), torch.cat([*x], 1)).square().sum()

    actual, exact = (torch.vmap(torch.func.grad(f))(x) for f, x in ((ours, terms), (dense, terms.double())))
    assert_accurate(actual, exact)
    index[1, 2, 3] = 8
    with pytest.raises(ValueError, match="index 8 is out of range"):
        torch.vmap(torch.func.grad(ours))(terms)
