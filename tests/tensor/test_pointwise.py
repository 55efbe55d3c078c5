import operator
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.functional.pointwise import RULES
from tests.tensor.examples import assert_holds, example, random_example

SECOND = (
    "add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow atan2 hypot copysign "
)
SECOND += (
    "xlogy logaddexp logical_and logical_or logical_xor maximum minimum fmax fmin clamp clip clamp_min clamp_max eq "
)
SECOND += "ne lt le gt ge not_equal less less_equal greater greater_equal isclose bitwise_and bitwise_or bitwise_xor"
THIRD = ["lerp", "addcmul", "addcdiv"]
TESTED_APART = [
    "where",
    "masked_fill",
    "dropout",
    "zero",
    "fill",
    "normal",
    "uniform",
    "bernoulli",
    "threshold",
    "imag",
]


def assert_same_gradients(result, expected, sparse_inputs, dense_inputs):
    weights = torch.randn_like(expected)
    actual = torch.autograd.grad((result.to_dense() * weights).sum(), sparse_inputs)
    wanted = torch.autograd.grad((expected * weights).sum(), dense_inputs)
    for source, grad, exact in zip(sparse_inputs, actual, wanted, strict=True):
        if isinstance(source, sparsa.SparseTensor):
            assert grad.pattern == source.pattern
            assert_holds(grad, exact.where(source.pattern.to_dense(), 0))
        else:
            torch.testing.assert_close(grad, exact)


@pytest.mark.parametrize("name", sorted(set(RULES) - set(TESTED_APART)))
def test_each_operation_acts_on_stored_entries(name, device):
    function = getattr(torch, name, None) or getattr(F, name)
    integer = name.startswith("bitwise")
    s, dense, stored = example((2,), device=device, dtype=torch.int64 if integer else torch.float64)
    count = 2 if name in SECOND.split() else 3 if name in THIRD else 1
    scale = 1 if integer or name == "acosh" else 1 / 6
    dense_inputs = [(x * scale).requires_grad_(not integer) for x in (dense, dense.flip(0), dense + stored)[:count]]
    sparse_inputs = [s.pattern.sample(x.detach()).requires_grad_(not integer) for x in dense_inputs]
    result, full = function(*sparse_inputs), function(*dense_inputs)
    expected = full.masked_fill(~stored, 0)
    assert_holds(result, expected, stored)
    if expected.requires_grad and name != "floor_divide":
        assert_same_gradients(result, expected, sparse_inputs, dense_inputs)
    if hasattr(torch.Tensor, f"{name}_"):
        target = sparse_inputs[0].detach().clone()
        with torch.no_grad():
            assert getattr(target, f"{name}_")(*sparse_inputs[1:]) is target
        assert_holds(target, expected.to(target.dtype), stored)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "gt", "le", "eq", "ne"])
@pytest.mark.parametrize("block_size", [1, 4])
def test_operators_with_numbers(name, block_size):
    s, dense, stored = example(block_size=block_size)
    function = getattr(operator, name)
    assert_holds(function(s, 2), function(dense, 2).masked_fill(~stored, 0), stored)
    assert_holds(function(2, s), function(2, dense).masked_fill(~stored, 0), stored)
    if hasattr(operator, f"i{name}"):
        assert getattr(operator, f"i{name}")(s, 2) is s
        assert_holds(s, function(dense, 2).masked_fill(~stored, 0), stored)


def test_non_finite_factors_leave_absent_entries_alone():
    s, dense, stored = example()
    for factor in (torch.inf, torch.nan, torch.tensor(torch.inf), torch.full((7, 10), torch.nan)):
        assert_holds(s * factor, (dense * factor).where(stored, 0), stored)
    assert_holds(s / 0, (dense / 0).where(stored, 0), stored)


@pytest.mark.parametrize(
    "call",
    [
        operator.neg,
        lambda x: x * -2,
        lambda x: x * -0.0,
        lambda x: x * 1e300,
        lambda x: x.clone().mul_(-1),
        lambda x: torch.signbit(-x),
        lambda x: torch.signbit((x + 1j).conj().imag),
        lambda x: x.round(decimals=400),
        lambda x: F.leaky_relu(x, torch.inf),
        lambda x: F.elu(x, torch.nan),
        lambda x: F.celu(x, torch.inf),
    ],
)
def test_absent_entries_stay_plain_zeros(call):
    s, dense, stored = example(dtype=torch.float32)
    result, expected = call(s).float(), call(dense).float().where(stored, 0)
    torch.testing.assert_close(result @ torch.ones(10), expected.sum(-1), equal_nan=True)
    everywhere = result.with_pattern(sparsa.Pattern._from_dense(torch.ones_like(stored), 4)).to_dense()
    assert not everywhere[~stored].view(torch.int32).any()


@pytest.mark.parametrize("name", sorted(name for name, rule in RULES.items() if rule.keeps_zero))
def test_operations_that_skip_clearing_keep_zero(name):
    zeros = torch.zeros(40, dtype=torch.complex64 if name == "imag" else torch.float32)
    result = (getattr(torch, name, None) or getattr(F, name, None) or getattr(torch, f"{name}_"))(
        zeros, *((0.5, True) if name == "dropout" else ())
    )
    assert not result.any() and not result.signbit().any()


@pytest.mark.filterwarnings("ignore:sparsa. .* ignores d")
@pytest.mark.parametrize("seed", range(60))
def test_dense_operands_broadcast(seed, device):
    rng = random.Random(seed)
    shape = (2, 3, rng.choice([8, 9]), rng.choice([5, 16]))
    own = (*[rng.choice([1, size]) for size in shape[:2]][rng.randint(0, 2) :], *shape[2:])
    s, dense, stored = random_example(rng, own, device, grad=True)
    sizes = [rng.choice([1, size]) for size in shape][rng.choice([0, 0, 1, 2, 3, 4]) :]
    full_size = len(sizes) > 1 and 1 not in sizes[-2:]
    function = rng.choice([operator.mul, operator.truediv, torch.pow, *([] if full_size else [torch.add, torch.sub])])
    other = (torch.rand(sizes, dtype=torch.float64, device=device) + 1).requires_grad_()
    order = rng.choice([1, -1])
    result = function(*(s, other)[::order])
    expected = function(*(dense.where(stored, 1), other)[::order]).where(stored, 0)
    assert_holds(result, expected, stored)
    assert_same_gradients(result, expected, (s, other), (dense, other))


@pytest.mark.parametrize("seed", range(60))
def test_two_patterns(seed, device):
    rng = random.Random(seed)
    shapes = [(*rng.choice([(), (3,), (2, 3), (2, 1), (1, 3), (1, 1)]), 9, 12) for _ in range(2)]
    a, b = (random_example(rng, shape, device, grad=True) for shape in shapes)
    for function, join in ((torch.add, operator.or_), (operator.sub, operator.or_), (operator.mul, operator.and_)):
        result, expected = function(a.sparse, b.sparse), function(a.dense, b.dense)
        assert_holds(result, expected, join(a.stored, b.stored))
        assert_same_gradients(result, expected, (a.sparse, b.sparse), (a.dense, b.dense))
    for function in (operator.or_, operator.and_, torch.logical_and):
        assert_holds(
            function(a.sparse > 2, b.sparse > 2), function(a.dense > 2, b.dense > 2), function(a.stored, b.stored)
        )
    assert_holds(a.sparse.masked_fill(b.sparse > 2, -1), a.dense.masked_fill((b.dense > 2) & a.stored, -1), a.stored)
    chosen = torch.where(a.sparse > 2, a.sparse, b.sparse)
    assert_holds(chosen, torch.where(a.dense > 2, a.dense, b.dense), a.stored | b.stored)
    assert torch.equal(a.sparse, b.sparse) == torch.equal(a.dense, b.dense)


def test_patterns_are_compared_by_content():
    s, dense, stored = example()
    twin = sparsa.Pattern._from_dense(stored, 4).sample(dense * 2)
    assert twin.pattern is not s.pattern and (s + twin).pattern is s.pattern
    assert_holds(twin / s, stored.double() * 2, stored)
    with pytest.raises(ValueError, match="with_pattern"):
        s / example().sparse


def test_a_full_size_dense_addend_is_ambiguous():
    s, dense, _ = example()
    for call in (lambda: s + dense, lambda: dense - s, lambda: s.add_(dense), lambda: torch.add(s, other=dense)):
        with pytest.raises(ValueError, match=r"s.to_dense\(\) \+ d.*s.pattern.sample\(d\)"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        operator.ne,
        torch.maximum,
        lambda s, d: d / s,
        lambda s, d: torch.addcmul(d, s, s),
        lambda s, d: torch.lerp(s, weight=0.5, end=d),
        lambda s, d: (s > 2) | (d > 0),
        lambda s, d: torch.where(s > 2, d, s),
    ],
)
def test_dropping_part_of_a_dense_operand_warns(call):
    s, dense, stored = example()
    other = torch.rand_like(dense) + 1
    with pytest.warns(UserWarning, match=r"\(7, 10\).*s.to_dense\(\).*s.pattern.sample\(d\)"):
        result = call(s, other)
    assert_holds(result, call(dense, other).masked_fill(~stored, 0), stored)


def test_the_warning_names_the_caller():
    s, dense, _ = example()
    with pytest.warns(UserWarning, match="ignores d") as caught:
        torch.addcmul(dense, s, s)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_dense_operand_that_loses_nothing_does_not_warn():
    s, dense, stored = example()
    other = torch.rand_like(dense) + 1
    for call in (
        lambda x: other * x,
        lambda x: x / other,
        lambda x: x**other,
        lambda x: (other > 1.5) & (x > 2),
        lambda x: torch.addcmul(x, other, x),
        lambda x: torch.addcdiv(x, tensor2=other, tensor1=x),
        lambda x: torch.where(x > 2, other, 0),
        lambda x: torch.where(other > 1.5, x, 2 * x),
        lambda x: x.masked_fill(other > 1.5, 0),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert_holds(call(s), call(dense), stored)


@pytest.mark.parametrize("block_size", [1, 4])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: x.masked_fill(x > 2, w),
        lambda x, w: x.clone().masked_fill_(torch.arange(10, device=x.device) > 4, w),
        lambda x, w: x.clone().fill_(w),
        lambda x, w: torch.where(x > 2, x, w),
        lambda x, w: x.clamp(min=w),
        lambda x, w: torch.lerp(x, 2 * x, w),
    ],
)
def test_a_learned_scalar(call, block_size, device):
    s, dense, stored = example(block_size=block_size, device=device, dtype=torch.float32, grad=True)
    learned = torch.tensor(2.5, dtype=torch.float64, device=device, requires_grad=True)
    result, expected = call(s, learned), call(dense, learned).where(stored, 0)
    assert_holds(result, expected, stored)
    weights = torch.randint_like(expected, 1, 4)
    grads = [torch.autograd.grad((x * weights).sum(), learned)[0].float() for x in (result.to_dense(), expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_torch_sparse_operand_points_to_from_torch(layout):
    s = example(size=(8, 8)).sparse
    theirs, index = s.to_torch(layout), torch.zeros_like(s, dtype=torch.int64)
    for call in (
        lambda: torch.equal(s, theirs),
        lambda: s @ theirs,
        lambda: theirs @ s,
        lambda: F.linear(theirs, s),
        lambda: F.layer_norm(s, (8, 8), theirs),
        lambda: torch.gather(theirs, 1, index),
        lambda: torch.scatter_add(s, 1, index, theirs),
    ):
        with pytest.raises(TypeError, match="from_torch"):
            call()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_pointwise_operations_take_torch_sparse_operands(layout):
    a, b = example(grad=True), example(grad=True)
    for function, join in ((operator.add, operator.or_), (operator.mul, operator.and_)):
        for order in (1, -1):
            result, expected = function(*(a.sparse, b.sparse.to_torch(layout))[::order]), function(a.dense, b.dense)
            assert_holds(result, expected, join(a.stored, b.stored))
            assert_same_gradients(result, expected, (a.sparse, b.sparse), (a.dense, b.dense))


def test_masks_as_operands(device):
    s, dense, stored = example((2,), size=(9, 9), device=device)
    mask = sparsa.masks.causal(9)
    kept = mask.to_dense().to(device)
    assert_holds(s * mask, dense * kept, stored & kept)
    assert_holds(mask & (s > 2), kept & (dense > 2), stored & kept)
    assert_holds(s.masked_fill(~mask, 9), dense.masked_fill(~kept & stored, 9), stored)


@pytest.mark.filterwarnings("ignore:sparsa. where .* ignores d")
def test_where_and_masked_fill_keep_the_pattern(device):
    s, dense, stored = example(lead=(2,), device=device, grad=True)
    condition, other = torch.rand(7, 10, device=device) < 0.5, torch.randn_like(dense)
    for call in (
        lambda x: torch.where(condition, x, other),
        lambda x: torch.where(x > 2, 1.0, x),
        lambda x: x.where(x > 2, other),
        lambda x: x.where(condition=x > 2, other=3),
        lambda x: x.masked_fill(condition[0], -3),
        lambda x: x.clone().masked_fill_(mask=x > 2, value=5),
        lambda x: F.threshold(x, 2, 8),
    ):
        assert_holds(call(s), call(dense).where(stored, 0), stored)
        assert_same_gradients(call(s), call(dense), [s], [dense])


def test_dropout(device):
    s, dense, stored = example(size=(64, 64), device=device, grad=True)
    dropped = torch.nn.Dropout(0.25)(s)
    kept = dropped.to_dense() != 0
    assert 0.7 < kept.sum() / stored.sum() < 0.8
    assert_holds(dropped, dense * kept / 0.75, stored)
    assert_same_gradients(dropped, dense * kept / 0.75, [s], [dense])
    assert_holds(F.dropout(s, 0.25, training=False), dense, stored)


def test_filling_touches_only_stored_entries():
    s, _, stored = example()
    for fill in (torch.ones_like, torch.rand_like, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_):
        filled = fill(s.clone())
        assert torch.equal(filled.to_dense() != 0, stored) and filled.values().count_nonzero() == stored.sum()
    assert_holds(s.fill_(3), stored.double() * 3, stored)
    assert_holds(s.bernoulli_(1), stored.double(), stored)
    assert_holds(s.zero_(), stored.double() * 0, stored)


def test_complex_parts():
    s, dense, _ = example(dtype=torch.complex128)
    s, dense = s * (1 + 2j), dense * (1 + 2j)
    for name in ("real", "imag", "mH", "T"):
        torch.testing.assert_close(getattr(s, name).to_dense(), getattr(dense, name).resolve_conj())


def test_type_promotion_is_pytorchs():
    s, dense, _ = example(dtype=torch.float16)
    for other in (2.5, torch.tensor(2.0, requires_grad=True), torch.ones(1), torch.ones(7, 1, dtype=torch.int32)):
        assert (s / other).dtype == (dense / other).dtype


def test_in_place_operations_under_autograd():
    s, dense, stored = example(grad=True)
    other = example(grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        s.mul_(2)
    assert_holds(s, dense)

    def steps(x, y):
        x = x.sin()
        x *= x.clone()
        x += y
        return F.relu(x.mul_(2), inplace=True)

    result, expected = steps(s, other.sparse), F.relu(2 * (dense.sin() ** 2 + other.dense))
    assert_holds(result, expected, stored | other.stored)
    assert_same_gradients(result, expected, (s, other.sparse), (dense, other.dense))


def test_writing_under_autograd_spares_the_plain_values():
    values = torch.ones(1, 2, 2, requires_grad=True)
    s = sparsa.BlockSparseTensor(values, [[1]]).mul_(3)
    assert values.eq(1).all() and torch.autograd.grad(s.values().sum(), values)[0].eq(3).all()


@pytest.mark.parametrize("write", [lambda s: s.mul_(2), lambda s: s.copy_(s * 2), lambda s: s.mT.zero_()])
def test_a_write_between_forward_and_backward_is_noticed(write):
    s = example(grad=True).sparse
    loss = s.sin().values().sum()
    with torch.no_grad():
        write(s)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_transpose_is_a_view():
    s, dense, stored = example()
    view, scale = s.mT, torch.rand(10, 1, dtype=torch.float64)
    view *= scale
    s += 1
    assert_holds(view, (dense.mT * scale + 1) * stored.mT, stored.mT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.cumsum(-1), NotImplementedError, r"cumsum.*to_dense\(\)"),
        (lambda s: s.all(), NotImplementedError, "all"),
        (lambda s: s.view(-1), NotImplementedError, "view"),
        (lambda s: ~(s > 2), NotImplementedError, "ambiguous"),
        (lambda s: torch.ones(7, 10).mul_(s), NotImplementedError, "in place"),
        (lambda s: torch.ones(7, 10).copy_(s), NotImplementedError, "copy_"),
        (lambda s: torch.ones(7, 10).masked_fill(s > 2, 0), NotImplementedError, "masked_fill"),
        (lambda s: torch.exp(s, out=torch.ones(7, 10).double()), NotImplementedError, r"to_dense\(\)"),
        (lambda s: s.copy_(torch.ones(7, 10)), TypeError, "sample"),
        (lambda s: s * torch.ones(3), ValueError, r"\(7, 10\) and \(3,\)"),
        (lambda s: s * example(size=(7, 1)).sparse, ValueError, "broadcast"),
    ],
)
def test_what_cannot_be_done_raises(call, error, message):
    s = example(size=(7, 10)).sparse
    with pytest.raises(error, match=message):
        call(s)


def test_summaries_match_dense(device):
    s, dense, _ = example((2,), device=device)
    for call in (
        torch.any,
        torch.count_nonzero,
        torch.norm,
        lambda x: torch.linalg.vector_norm(x, torch.inf, keepdim=True),
    ):
        torch.testing.assert_close(call(s), call(dense))
    assert torch.equal(s, dense) and torch.equal(dense.mT, s.mT) and s.equal(s.reblock(1))
    assert not torch.equal(s, dense + (dense == 0)) and not torch.equal(s, s * 2) and not torch.equal(s, s[0])
    assert torch.allclose(s, s + 1e-12) and not torch.allclose(s, s + 1)
