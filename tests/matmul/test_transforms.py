"""`torch.func` through the products' operators, against dense float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, jvp, vmap

from sparsa.functional.linear import linear_from_values
from sparsa.kernels.matmul.amax_op import sparse_matmul_amax
from sparsa.kernels.matmul.op import sampled_product, sparse_matmul
from tests.matmul.operands import random_pattern
from tests.support.accuracy import assert_accurate

HEIGHT, DEPTH, FEATURES = 12, 8, 3


def products(name, device):
    """A product of two operands, its dense twin, and the operands' shapes."""
    size = 1 if name == "amax" else 4
    pattern = random_pattern((HEIGHT, DEPTH), size).to(device)
    keys, stored, blocks = pattern._keys(), pattern.to_dense(), (pattern.nnz, size, size)

    def expanded(values):
        grid = values.new_zeros(HEIGHT * DEPTH // size**2, size, size).index_add(0, keys, values)
        return grid.view(HEIGHT // size, -1, size, size).transpose(1, 2).reshape(HEIGHT, DEPTH)

    def greatest(values, x):
        terms = (expanded(values)[..., None] * x).masked_fill(~stored[..., None], -torch.inf)
        return terms.amax(1).masked_fill(~stored.any(1, keepdim=True), 0)

    return {
        "matmul": (lambda v, x: sparse_matmul(v, pattern, x), lambda v, x: expanded(v) @ x, blocks, (DEPTH, FEATURES)),
        "amax": (lambda v, x: sparse_matmul_amax(v, pattern, x), greatest, blocks, (DEPTH, FEATURES)),
        "linear": (
            lambda v, x: linear_from_values(x, v, pattern, x[0, 0], "gelu", x[:, :1]),
            lambda v, x: F.gelu(x @ expanded(v).T + x[0, 0]) + x[:, :1],
            blocks,
            (FEATURES, DEPTH),
        ),
        "sampled": (
            lambda a, b: sampled_product(a, b, pattern),
            lambda a, b: (a @ b).view(HEIGHT // size, size, -1, size).transpose(1, 2).flatten(0, 1)[keys],
            (HEIGHT, FEATURES),
            (FEATURES, DEPTH),
        ),
    }[name]


def gradients(f):
    return grad(lambda a, b: f(a, b).square().sum(), (0, 1))


# Each takes a function, and batches of its two operands.
TRANSFORMS = {
    "grad": lambda f, a, b: gradients(f)(a[0], b[0]),
    "vmap": lambda f, a, b: [vmap(f, (0, 1))(a, b.movedim(0, 1)), vmap(f, (0, None))(a, b[0])],
    "jacrev": lambda f, a, b: jacrev(f, (0, 1))(a[0], b[0]),
    "per-sample gradients": lambda f, a, b: vmap(gradients(f), (None, 0))(a[0], b),
    "grad of vmap": lambda f, a, b: gradients(vmap(f, (None, 0)))(a[0], b),
    "grad of grad": lambda f, a, b: gradients(lambda a, b: gradients(f)(a, b)[0])(a[0], b[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["matmul", "amax", "linear", "sampled"])
def test_transforms_equal_dense(name, transform, device):
    product, twin, *shapes = products(name, device)
    a, b = (torch.randn(5, *shape, device=device) for shape in shapes)
    runs = (product, a, b), (twin, a.double(), b.double()), (twin, a, b)
    for results in zip(*(TRANSFORMS[transform](*run) for run in runs), strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize("name", ["matmul", "amax", "linear", "sampled"])
def test_forward_mode_is_refused(name):
    product, _, *shapes = products(name, "cpu")
    operands = tuple(torch.randn(shape) for shape in shapes)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(product, operands, operands)
