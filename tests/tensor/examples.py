"""Random sparse tensors, each with the dense tensor and the entries that it stands for."""

from typing import NamedTuple

import torch

from sparsa import Pattern, SparseTensor


class Example(NamedTuple):
    sparse: SparseTensor
    dense: torch.Tensor
    stored: torch.Tensor


def example(batch=(), lead=(), size=(7, 10), block_size=4, device="cpu", density=0.4, dtype=torch.float64, grad=False):
    """Partial blocks, ragged edges and an empty row. With `grad`, both tensors are leaves."""
    stored = torch.rand(*lead, *size, device=device) < density
    stored[..., 1:2, :] = False
    pattern = Pattern._from_dense(stored, block_size)
    stored = stored.expand(*batch, *lead, *size)
    dense = ((torch.rand(stored.shape, device=device, dtype=torch.float64) * 4 + 1) * stored).to(dtype)
    return Example(pattern.sample(dense).requires_grad_(grad), dense.clone().requires_grad_(grad), stored)


def random_example(rng, shape, device, grad=False):
    """Any block size and division of the leading dimensions, and sometimes a transposed view."""
    split, flip = rng.randint(0, len(shape) - 2), rng.random() < 0.3
    size = shape[-2:][::-1] if flip else shape[-2:]
    block_size, density = rng.choice([1, 1, 2, 4, 8, 32, 128]), rng.choice([0, 0.1, 0.5, 0.5, 1])
    made = example(shape[:split], shape[split:-2], size, block_size, device, density)
    sparse, dense, stored = (x.mT for x in made) if flip else made
    return Example(sparse.detach().requires_grad_(grad), dense.detach().requires_grad_(grad), stored)


def assert_holds(sparse, dense, stored=None, exact=False):
    """The sparse tensor equals `dense`, stores exactly `stored`, and has 0 at absent entries of its values."""
    assert isinstance(sparse, SparseTensor)
    torch.testing.assert_close(sparse.to_dense(), dense, equal_nan=True, **({"atol": 0, "rtol": 0} if exact else {}))
    own = sparse.pattern.to_dense().expand(sparse.shape)
    if stored is not None:
        assert torch.equal(own, stored.expand(sparse.shape))
    assert sparse.values().count_nonzero() == (dense.ne(0) & own).sum()
