"""`from_function` and `from_flex`: their meaning, what they cost, and the slow way."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

import sparsa
from sparsa import masks
from sparsa.scores.host import OnHost
from tests.masks.checks import assert_mask
from tests.scores.functions import SHAPE, flex_dense, random_function, traced

pytestmark = pytest.mark.filterwarnings("error:sparsa cannot trace")


def functions(device):
    """Ways to write a function for `SHAPE`."""
    generator = torch.Generator().manual_seed(0)
    xy, ids, grid, lengths = (
        torch.randint(top, shape, generator=generator).to(device)
        for top, shape in ((6, (70, 2)), (3, (2, 70)), (2, (2, 2, 45, 70)), (70, (2,)))
    )
    offsets, reach = torch.tensor([0, 9, 30, 64], device=device), torch.tensor(7, device=device)
    learned = xy.float().requires_grad_()

    def in_place(b, h, i, j):
        kept = i - j < 9 + b * h  # FlexAttention refuses a write that adds an index.
        kept &= ids[b, j] > 0
        kept |= h == 1
        return kept

    def unpacked(b, h, i, j):
        (x, y), (other_x, other_y) = xy[i], xy[j]
        return (x == other_x) | (y < other_y)

    return {
        "coordinates": lambda b, h, i, j: (xy[i] - xy[j]).abs().sum() <= 1,
        "last dimension": lambda b, h, i, j: (xy[i] - xy[j]).abs().amax(-1) <= xy[i][..., 0],
        "norm": lambda b, h, i, j: torch.linalg.norm(learned[i] - learned[j], dim=-1) < 2.5,
        "dot": lambda b, h, i, j: learned[i] @ learned[j] > 9,
        "stack": lambda b, h, i, j: torch.stack([i == j, j < 3, xy[i, 0] == xy[j, 1]]).any(0),
        "isin": lambda b, h, i, j: torch.isin(i - j, offsets),
        "search": lambda b, h, i, j: torch.bucketize(i, offsets) == (j >= offsets).sum(),
        "chained": lambda b, h, i, j: (ids[b][i] == ids[b][j]) & (lengths[h] > j),
        "strided": lambda b, h, i, j: ids.T[i, h] == ids[:, ::2][b, j // 2],
        "both sides": lambda b, h, i, j: grid[b, h, i, j] > grid[0, h].mT[j, -1 - i],
        "expanded": lambda b, h, i, j: ids[:, None].expand(2, 45, 70)[h, i, j].bool(),
        "relative": lambda b, h, i, j: ids[0, j - i] == 1,
        "scalars": lambda b, h, i, j: (reach >= i - j) & (j - i < torch.tensor(5)) & (j < lengths[:1]),
        "numbers first": lambda b, h, i, j: (5 < i) & (100 // (j + 1) > 2**h - b) | (0.5 > F.relu(i - j) / 8),  # noqa: SIM300
        "dtype and device": lambda b, h, i, j: (i / 3).to(j.dtype) > torch.full((), 2, device=i.device) + j,
        "helpers": flex.or_masks(flex.and_masks(flex.noop_mask, in_place), lambda b, h, i, j: i == j),
        "unary": lambda b, h, i, j: ~(i - j < np.int64(3)) ^ (-i // 3 >= (1 << +j % 3) - j),
        "entries alone": lambda b, h, i, j: b == h,
        "constant": lambda b, h, i, j: torch.tensor(False),
        "unpacked": unpacked,
        "looped": lambda b, h, i, j: sum(xy[i]) > j,
        "built in": lambda b, h, i, j: abs(i - j) < pow(j, 2) % 9,
    }


@pytest.mark.parametrize("name", functions("cpu"))
def test_a_function_means_what_it_does_to_flex_attention(name, device):
    expected = flex_dense(functions("cpu")[name], SHAPE)
    assert_mask(masks.from_function(functions(device)[name], SHAPE, device=device), expected)
    if device.type == "cuda":
        assert_mask(masks.from_function(functions("cpu")[name], SHAPE, device=device), expected)
        assert_mask(masks.from_function(functions(device)[name], SHAPE), expected)


@pytest.mark.parametrize("name", functions("cpu"))
def test_a_function_in_a_compiled_graph(name):
    if name == "unpacked" and torch.__version__ < "2.13":
        pytest.skip("this Dynamo raises, where later ones end the graph")
    torch.compiler.reset()
    fn, breaks = functions("cpu")[name], name in ("unpacked", "looped", "built in")
    build = torch.compile(lambda: masks.from_function(fn, SHAPE), backend="aot_eager", fullgraph=not breaks)
    assert torch.equal(build().to_dense(), masks.from_function(fn, SHAPE).to_dense())


def test_a_compiled_graph_takes_new_numbers():
    def build(n):
        return masks.from_function(lambda b, h, i, j: (j == n) | (n < i - j) | (n / (j + 1) > i % n), SHAPE)

    torch.compiler.reset()
    compiled = torch.compile(build, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in 4, 9, 30:
        with torch.compiler.set_stance("default" if n == 4 else "fail_on_recompile"):
            mask = compiled(n)
        assert torch.equal(mask.to_dense(), build(n).to_dense())


def test_random_functions_in_a_compiled_graph():
    for fn in map(random_function, range(1000, 1002)):
        torch.compiler.reset()
        mask = torch.compile(lambda fn: masks.from_function(fn, SHAPE), backend="aot_eager")(fn)
        assert torch.equal(mask.to_dense(), flex_dense(fn, SHAPE))


def test_random_functions(device):
    for seed in range(1000, 1008):
        mask = masks.from_function(random_function(seed, device), SHAPE, device=device)
        assert_mask(mask, flex_dense(random_function(seed), SHAPE))


@pytest.mark.parametrize(
    ("fn", "band"),
    [
        (lambda b, h, i, j: (j <= i) & (i - j < 9), (-8, 0)),
        (lambda b, h, i, j: (i + 3 - j).abs() <= 5, (-2, 8)),
        (lambda b, h, i, j: ~(j > i + 25), (-45, 25)),
        (lambda b, h, i, j: j - 4 == i, (4, 4)),
        (lambda b, h, i, j: (j - i).abs() < 2**40, (-45, 70)),
        (lambda b, h, i, j: (j - i).abs() < 0, (0, -1)),
        (lambda b, h, i, j: j > i + 70, (0, -1)),
        (lambda b, h, i, j: j + (2**63 - 9) >= i + (2**63 - 9), None),
        (lambda b, h, i, j: j.char() + 100 > i + 100, None),
    ],
)
def test_what_only_bounds_the_diagonal_becomes_a_band(fn, band):
    mask = masks.from_function(fn, SHAPE[2:])
    assert mask._support.diagonals() == (band and (*band, 1))
    assert_mask(mask, flex_dense(fn, SHAPE[2:]))


def test_the_mask_keeps_the_values_that_tensors_had(device):
    ids, table, lengths = (torch.randint(3, shape, device=device) for shape in ((70,), (45, 70), (2, 2)))
    number = torch.tensor(20)

    def fn(b, h, i, j):
        return (ids[i] == ids[j]) ^ (table[i, j] > lengths[b, h]) ^ (j < number)

    expected, mask = flex_dense(fn, SHAPE, device), masks.from_function(fn, SHAPE)
    for tensor in ids, table, lengths, number:
        tensor.zero_()
    assert mask.device == ids.device
    assert_mask(mask, expected)


def packed(ids, width):
    return lambda b, h, i, j: (ids[i] == ids[j]) & ((i // width >= j // width) | (j < width * 0.5))


def test_other_tensors_and_numbers_give_the_same_expression():
    first = traced(packed(torch.arange(70) // 9, 4))
    assert traced(packed(torch.arange(900) // 200, 1), shape=(800, 900)).expression is first.expression


def test_attention_and_its_gradients(target):
    if torch.float32 not in target.dtypes:
        pytest.skip("it takes no float32")
    fn = packed(torch.arange(70, device=target.device) // 29, 4)
    mask = masks.from_function(lambda b, h, i, j: fn(b, h, i, j) & (j != h + b) & (j < i + 20), SHAPE)
    dense = flex_dense(lambda b, h, i, j: fn(b, h, i, j) & (j != h + b) & (j < i + 20), SHAPE, target.device)
    given = [torch.randn(2, 2, n, 16, device=target.device, requires_grad=True) for n in (45, 70, 70)]
    exact = [x.detach().double().requires_grad_() for x in given]
    result, expected = sparsa.attention(*given, mask), F.scaled_dot_product_attention(*exact, dense)
    torch.testing.assert_close(result, expected.float())
    gradient = torch.randn_like(result)
    wanted = [x.float() for x in torch.autograd.grad(expected, exact, gradient.double())]
    torch.testing.assert_close(torch.autograd.grad(result, given, gradient), wanted)


def test_only_open_tiles_are_evaluated(monkeypatch):
    evaluated, values, length = [], OnHost.values, 16384
    monkeypatch.setattr(OnHost, "values", lambda *args: evaluated.append((found := values(*args)).size) or found)
    ids = torch.arange(length) // 1000

    def documents(b, h, i, j):
        return ids[i] == ids[j]

    def sliding_tiles(b, h, i, j):
        return ((i // 2048 - j // 2048).abs() <= 1) & ((i // 128 % 16 - j // 128 % 16).abs() <= 1)

    assert masks.from_function(sliding_tiles, (length, length)).density == 22 * 46 / 128**2 and not evaluated
    assert masks.from_function(documents, (length, length)).density == (16 * 1000**2 + 384**2) / length**2
    assert 0 < sum(evaluated) < length**2 / 20


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (lambda b, h, i, j: torch.gcd(i, j) == 1, "gcd"),
        (lambda b, h, i, j: torch.stack([i, j, i - j]).sort().values.sum() % 7 < 3, "sort"),
        (lambda b, h, i, j: torch.stack([i, j]).sum() < 50 if h == 0 else i > j, "`if`"),
        (lambda b, h, i, j: i - j < [3, 9][int(h)], "as a Python number"),
        (lambda b, h, i, j: i - j < [3, 9][h], "list indices"),
    ],
)
def test_what_cannot_be_traced_warns_once_and_works(fn, operation, device):
    with pytest.warns(UserWarning, match=operation) as caught:
        mask = masks.from_function(fn, SHAPE[1:], device=device)
    assert [warning.filename for warning in caught] == [__file__]
    heads = [flex_dense(lambda b, _, i, j: fn(b, torch.tensor(h), i, j), SHAPE[2:]) for h in range(2)]  # noqa: B023
    assert_mask(mask, torch.stack(heads))


TABLE, POINTS = torch.arange(45 * 70).view(45, 70) % 11 < 4, torch.arange(140.0).view(70, 2) % 13


@pytest.mark.parametrize(
    "fn",
    [
        lambda b, h, i, j: TABLE[i[:, 0]][:, j[0]],
        lambda b, h, i, j: TABLE[i.flatten()][:, j.flatten()],
        lambda b, h, i, j: TABLE & (j > 3),
        lambda b, h, i, j: (POINTS[i] - POINTS[j]).abs().sum(2) < 5,
        lambda b, h, i, j: (POINTS[i] - POINTS[j]).abs().sum(-1) < 5,
        lambda b, h, i, j: POINTS[i.squeeze(1)] @ POINTS[j.squeeze(0)].T > 70,
        lambda b, h, i, j: torch.ones(i.numel(), j.numel()).tril().bool() | (j == 60),
        lambda b, h, i, j: (j.T < i.T).T,
        lambda b, h, i, j: i - j < int(h) + len(i) // 9,
    ],
)
def test_functions_that_broadcast_keep_their_result(fn):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sparsa cannot trace")
        mask = masks.from_function(fn, (45, 70))
    zero = torch.zeros(1, 1, dtype=torch.int64)
    assert_mask(mask, fn(zero, zero, torch.arange(45)[:, None], torch.arange(70)[None]))


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda b, h, i, j: TABLE[0, i] == TABLE[j, 0], IndexError),
        (lambda b, h, i, j: TABLE[0, i + j], IndexError),
        (lambda b, h, i, j: TABLE[j, i], IndexError),
        (lambda b, h, i, j: i // j > 1, RuntimeError),
        (lambda b, h, i, j: True if i > j else j == 0, RuntimeError),
        (lambda i, j: i > j, TypeError),
    ],
)
def test_a_faulty_function_raises(fn, error):
    with pytest.raises(error):
        masks.from_function(fn, (45, 70))


def test_from_flex_traces_its_mask_mod(device):
    ids = torch.arange(200, device=device) // 90
    block_mask = flex.create_block_mask(packed(ids, 8), 1, 1, 200, 200, device=device, BLOCK_SIZE=32)
    expected, mask = flex_dense(packed(ids, 8), (1, 1, 200, 200), device), masks.from_flex(block_mask)
    ids.zero_()
    assert mask.pattern._bitmaps.numel() and not mask._support.explicit._bitmaps.numel()
    assert_mask(mask, expected)

    def untraceable(b, h, i, j):
        return (torch.gcd(i, j) == 1) & (j < i)

    with pytest.warns(UserWarning, match="gcd") as caught:
        mask = masks.from_flex(flex.create_block_mask(untraceable, 1, 1, 70, 70, device=device, BLOCK_SIZE=32))
    assert __file__ in [warning.filename for warning in caught]
    assert_mask(mask, flex_dense(untraceable, (1, 1, 70, 70)))
