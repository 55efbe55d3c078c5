import pytest
import torch

from sparsa.kernels.matmul.op import sampled_product
from sparsa.kernels.sampled import dense_route
from sparsa.pattern import Pattern
from sparsa.runtime.plan import Planned
from tests.rows.patterns import random_pattern, values_of, with_gradients
from tests.support.accuracy import assert_accurate

# Block size, shape, inner size, whether blocks are partial, dtype.
CASES = [
    (1, (2, 19, 23), 40, False, torch.float32),
    (1, (37, 21), 131, False, torch.bfloat16),
    (2, (21, 13), 5, True, torch.float32),
    (4, (2, 22, 30), 24, False, torch.float16),
    (8, (40, 37), 17, True, torch.float32),
    (16, (2, 48, 80), 48, False, torch.float16),
    (32, (100, 150), 600, True, torch.bfloat16),
    (32, (2, 70, 900), 21, True, torch.float16),
    (64, (190, 200), 32, True, torch.float16),
    (128, (300, 390), 128, False, torch.float16),
    (128, (300, 384), 40, False, torch.float32),
]


def operands(pattern, inner, dtype, batch=()):
    *lead, height, width = pattern.shape
    sizes = ((height, inner), (inner, width))
    return [torch.randn(*batch, *lead, *size).to(pattern.device, dtype) for size in sizes]


def assert_product(values, a, b, pattern):
    assert values.dtype == a.dtype
    assert_accurate(values, values_of(a.double() @ b.double(), pattern), values_of(a @ b, pattern))


@pytest.mark.parametrize(("size", "shape", "inner", "partial", "dtype"), CASES, ids=str)
def test_equals_dense(target, size, shape, inner, partial, dtype):
    pattern = random_pattern(shape, size, target.device, partial=partial)
    a, b = operands(pattern, inner, dtype if dtype in target.dtypes else torch.float16, batch=(2,))
    assert_product(sampled_product(a, b, pattern, target.backend), a, b, pattern)


@pytest.mark.parametrize("size", [1, 16, 32])
def test_any_strides(target, size):
    pattern = random_pattern((2, 48, 32), size, target.device, density=0.2)
    a, b = operands(pattern, 24, torch.float16, batch=(2,))
    spaced = torch.stack([a, a], -1)[..., 0]
    heads_inside = a.transpose(1, 2).contiguous().transpose(1, 2)
    shifted = torch.cat([b.new_zeros(1), b.flatten()])[1:].view(b.shape)
    shared = b[:1, :1].expand_as(b)
    for x, y in [(a.mT.contiguous().mT, shared), (spaced, b.mT.contiguous().mT), (heads_inside, shifted)]:
        assert_product(sampled_product(x, y, pattern, target.backend), x, y, pattern)


@pytest.mark.parametrize("size", [1, 16])
def test_gradients_equal_dense(target, size):
    pattern = random_pattern((2, 40, 35), size, target.device, density=0.3, partial=True)
    inputs, upstream = operands(pattern, 16, torch.float32), values_of(torch.randn(pattern.shape), pattern)
    actual = with_gradients(
        lambda a, b: sampled_product(a, b, pattern, target.backend), inputs, upstream, torch.float32, target.device
    )
    exact, plain = (
        with_gradients(lambda a, b: values_of(a @ b, pattern), inputs, upstream, dtype, "cpu")
        for dtype in (torch.float64, torch.float32)
    )
    for results in zip(actual, exact, plain, strict=True):
        assert_accurate(*results)


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in the interpreter
@pytest.mark.parametrize(("size", "dtype"), [(16, torch.float32), (32, torch.float16)])
def test_absent_entries_stay_zero_beside_infinities(target, size, dtype):
    pattern = random_pattern((40, 35), size, target.device, partial=True)
    a, b = (x.abs() * torch.inf for x in operands(pattern, 16, dtype))
    assert torch.equal(sampled_product(a, b, pattern, target.backend), values_of(a @ b, pattern))


@pytest.mark.parametrize(("batch", "inner", "stored"), [(0, 3, 1), (2, 0, 1), (2, 3, 0)])
def test_empty_operands(target, batch, inner, stored):
    pattern = Pattern.from_layout(torch.full((2, 2), stored, device=target.device), 4)
    values = sampled_product(*operands(pattern, inner, torch.float32, (batch,)), pattern, target.backend)
    assert values.shape == (batch, 4 * stored, 4, 4) and not values.any()


@pytest.mark.parametrize("slab_bytes", [2**11, 2**14, 2**20])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_dense_route_in_slabs(device, monkeypatch, size, slab_bytes):
    monkeypatch.setattr(dense_route, "SLAB_BYTES", slab_bytes)
    pattern = random_pattern((3, 30, 27), size, device, partial=True)
    a, b = operands(pattern, 9, torch.float32, batch=(2,))
    out = a.new_empty(2, pattern.nnz, size, size)
    Planned(dense_route.sampled_product)(a, b.mT, pattern, out)
    assert_product(out, a, b, pattern)


@pytest.mark.parametrize(("size", "members", "group", "band", "splits"), [(16, 4, 4, 2, 1), (32, 2, 2, 1, 3)])
def test_tiles_of_several_rows(target, size, members, group, band, splits):
    if target.backend != "triton":
        pytest.skip("a launch choice of the Triton kernel")
    from sparsa.kernels.sampled.triton.launches import Config, sample

    pattern = random_pattern((2, 152, 168), size, target.device, density=0.3, partial=True)
    a, b = operands(pattern, 77, torch.float16)
    a, out = a.mT.contiguous().mT, a.new_empty(1, pattern.nnz, size, size)
    config = Config(members, group, 32, band=band, splits=splits)
    Planned(lambda *arguments: sample(*arguments, config))(a[None], b.mT[None], pattern, out)
    assert_product(out[0], a, b, pattern)


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex64])
def test_other_dtypes(device, dtype):
    pattern = random_pattern((9, 11), 4, device, partial=True)
    a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in ((9, 5), (5, 11)))
    assert torch.equal(sampled_product(a.to(device), b.to(device), pattern).cpu(), values_of(a @ b, pattern))


def test_the_op_checks_its_operands():
    pattern = random_pattern((9, 11), 4, "cpu")
    with pytest.raises(ValueError, match=r"\(8, 5\) and \(5, 11\).*\(9, 11\)"):
        sampled_product(torch.ones(8, 5), torch.ones(5, 11), pattern)
    with pytest.raises(TypeError, match=r"float32 and torch\.float64"):
        sampled_product(torch.ones(9, 5), torch.ones(5, 11).double(), pattern)
