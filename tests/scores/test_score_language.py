"""What a score function may say, what it means, and what is refused."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import sparsa
from sparsa.scores.mods import evaluation, program
from sparsa.scores.mods.tracer import ScoreTrace
from tests.attention.checking import check

SIZES = 2, 3, 7, 9
UNARY = (
    "exp exp2 expm1 tanh sin cos tan sinh cosh erf erfc sigmoid abs neg square floor ceil round trunc sign relu detach"
)
POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal"
SPELLINGS = [
    *(f"s.{name}() * t[h, j]" for name in UNARY.split()),
    *(f"torch.{name}(s * s + t[h, j].abs())" for name in POSITIVE.split()),
    *(f"F.{name}(s * t[h, i])" for name in ("gelu", "silu", "softplus", "logsigmoid", "elu", "leaky_relu", "relu")),
    "F.gelu(s, approximate='tanh') + F.softplus(s * 30, beta=2) + torch.sigmoid(s * 1000)",
    "s.abs() ** 1.5 + s ** 4 + 1.5 ** s + (i - j) ** 2 + (s * s + 1) ** t[h, j] + s ** (i % 3)",
    "s % 0.7 + s.detach() // 0.3 + torch.fmod(s, 0.7) + torch.div(s, 0.3, rounding_mode='trunc')",
    "s.clamp(-0.5, 1).clamp(max=t[h, j].abs()) + (s * 0).clamp(min=0)",
    "torch.maximum(s * 0, t[h, j] * 0) + s.minimum(t[0, i])",
    "torch.logaddexp(s, t[h, j]) + torch.lerp(s, t[h, i], 0.3) + torch.add(s, t[h, j], alpha=2)",
    "s + t[h, i - j] + t[-1, (j - i) // 2] + t[h][(i * j) % 5] + t[..., j][b] + t[h, :4].sum() + t[h, i].exp()",
    "s + torch.dot(t[:, i], t[:, j]) + (t[:, i] - t[:, j]).abs().amax() + t.cumsum(1)[h, j]",
    "s + (i - j) // -2 + (i - j) % -3 + (i - j) // (h + 1) + ((i ^ j) >> 1) + (i - j) * 2**31 / 2**33",
    "torch.where(i >= j, s, torch.tensor(-3.0)).masked_fill(j == 2, 1.0) + torch.full_like(s, 2) + s.new_ones(())",
    "s * t[0, 0] / (t[1, 1] * t[1, 1] + 1) * t[0, 0] + torch.exp2(-(h + 1) * 8.0 / 4) * (j - i)",
    "s + t[h, 0].abs() ** (i - j).abs().double() + (-1) ** (i + j) + (-1.5) ** (i - j).double()",
    "s + torch.pow(t[b, i], exponent=(i + j) % 2 + 0.0)",
    "s + (t[:, i] - t[:, j]).norm() + (s.erfc() + (s.abs() + 2).erfc()).log() + (s.abs() * 5).erfc().log()",
    "torch.logaddexp(*[torch.where(i < j, -torch.inf, x) for x in (s, t[h, j])]).detach().clamp(min=-3) * s",
    "s + (i - j) % 0.1 + (i - j) // 0.1 + torch.fmod(i * j, 0.3) + (i * j).div(0.2, rounding_mode='floor')",
    "F.relu(s * 2, inplace=True) + F.silu(t[h, j] * 2, inplace=True)",
    "t[h, j]",
    "s",
]


def _function(spelling, t):
    return eval(f"lambda s, b, h, i, j: {spelling}", {"torch": torch, "F": F, "t": t})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_values_and_derivatives_are_pytorchs(spelling):
    grid = torch.meshgrid(*map(torch.arange, SIZES), indexing="ij")
    scores, seed = torch.randn(2, *SIZES, dtype=torch.float64)
    t, scores = torch.randn(3, 9, dtype=torch.float64, requires_grad=True), scores.requires_grad_()
    fn, arguments = _function(spelling, t), [x.flatten() for x in (scores, *grid)]
    is_mixed = any(x in spelling for x in (":", "[0, i", ".clamp("))  # `vmap` takes none of these.
    expected = (torch.stack(list(map(fn, *arguments))) if is_mixed else torch.vmap(fn)(*arguments)).view(SIZES)
    expected_grads = torch.autograd.grad(expected, (scores, t), seed, materialize_grads=True)

    # The second trace finds its operations remembered.
    ScoreTrace(SIZES, torch.float64, scores.device).run(_function(spelling, t + 1))
    function = ScoreTrace(SIZES, torch.float64, scores.device).run(fn)
    assert program.restored(*program.flattened(program.Score(*function[:2]))) == function[:2]
    grads = [torch.zeros_like(x) if x.requires_grad else None for x in function.tables]
    with torch.no_grad():
        torch.testing.assert_close(evaluation.modified(function, grid, scores, None), expected)
        of_scores = evaluation.propagated(function, grid, scores, None, seed, grads)[0]
    learned = [(x, grad) for x, grad in zip(function.tables, grads, strict=True) if grad is not None]
    of_t = torch.autograd.grad(sum(((x * grad).sum() for x, grad in learned), t.sum() * 0), t)[0]
    torch.testing.assert_close((of_scores, of_t), expected_grads)


def _random_integer(rng, depth):
    if depth == 0:
        return rng.choice(["i", "j", "(i - j)", "h", "b", "n[j]", "n[i]"])
    a, b, number = _random_integer(rng, depth - 1), _random_integer(rng, depth - 1), rng.choice([1, 2, 3, 8, -5])
    forms = [f"({a} {sign} {b})" for sign in "+-*^&|"] + [f"({a} {sign} {number})" for sign in ("//", "%", "*")]
    forms += [f"{a}.abs()", f"({a} >> 1)", f"({a} << 33)", f"torch.minimum({a}, {b})", f"({a} // ({b} % 3 + 1))"]
    return rng.choice(forms)


def _random_float(rng, depth):
    """Smooth in the score, and of moderate size."""
    n, m = _random_integer(rng, 2), _random_integer(rng, 1)
    if depth == 0:
        return rng.choice(["s", "s", "t[h, j]", "t[b, i]", "t[h, 0]", f"t[h, {n} % 11 - 5]", f"({n} % 7 * 0.25)"])
    a, b = _random_float(rng, depth - 1), _random_float(rng, depth - 1)
    forms = [f"({a} + {b})", f"({a} - {b} * 0.5)", f"({a} * {b}.tanh())", f"({a} / ({b}.square() + 1))"]
    forms += [f"torch.where({n} {rng.choice(['<', '>=', '==', '!='])} {m}, {a}, {b})", f"F.softplus({a})"]
    forms += [f"{a}.{name}()" for name in ("sin", "cos", "erf", "sigmoid")] + [f"({a}.square() + 1).sqrt().log2()"]
    return rng.choice(forms)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSA_TEST_CASES", 1))))
def test_random_expressions(target, seed):
    rng, length = random.Random(seed), 20 if target.interpreted else 150
    spelling = f"s + {_random_float(rng, 3)} + {_random_float(rng, 2)} * t[h, j]"
    integers = torch.randint(-9, 9, (length,)).to(target.device)

    def make(t):
        return eval(f"lambda s, b, h, i, j: {spelling}", {"torch": torch, "F": F, "t": t, "n": integers})

    q, k, v = torch.randn(3, 2, 2, length, 64).to(target.device, target.dtypes[0])
    check(q, k, v, "causal", score_mod=(make, [torch.randn(2, length).to(target.device) * 0.5]))


def test_functions_with_hard_places(target):
    """Quotients that are nearly whole, a norm of 0 on the diagonal, and a tail that `1 - erf` would lose."""
    length = 20 if target.interpreted else 70

    def make(places, decay):
        return lambda s, b, h, i, j: (
            s
            + (i - j) % 0.1 * 9
            - (places[i] - places[j]).norm()
            + (s.tanh() + 4).erfc().log() * 0.1
            + decay[h] ** (i - j).abs()
        )

    q, k, v = torch.randn(3, 1, 2, length, 64).to(target.device, target.dtypes[0])
    learned = [torch.randn(length, 2).to(target.device), torch.tensor([0.5, 0.9]).to(target.device)]
    check(q, k, v, "causal", score_mod=(make, learned))


def test_a_table_that_is_too_short_for_a_jagged_batch():
    q = sparsa.jagged.from_lengths(torch.ones(9, 1, 4), [3, 6]).transpose(1, 2)
    for table in torch.ones(1, 6, 6), torch.ones(2, 5, 6), torch.ones(2, 6, 5):
        with pytest.raises(IndexError, match="out of bounds"):
            sparsa.attention(q, q, q, score_mod=lambda s, b, h, i, j, table=table: s + table[b, i, j])


def test_captured_tensors_of_every_dtype(target):
    length = 20 if target.interpreted else 70
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64
    tables = [(torch.rand(length, length) * 5 - 2).to(torch.int64).to(target.device, dtype).mT for dtype in dtypes]

    def fn(s, b, h, i, j):
        wide = (tables[7][j, 0] * 0.1 + s).exp().clamp(max=4) + (i * j).to(torch.int8) * 0.01
        return wide + sum(x[i, j].float() * 0.01 for x in tables) + ((i - j) * 0.1).half() + tables[0][i, 1]

    q, k, v = torch.randn(3, 1, 2, length, 64).to(target.device, target.dtypes[0])
    check(q, k, v, "causal", score_mod=(lambda: fn, []))


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 8, 641, 2**30 + 1, 2**31 - 1])
def test_division_by_a_number_is_exact(divisor):
    x = torch.cat(
        [torch.tensor([0, -1, 2**31 - 1, -(2**31), divisor, -divisor]), torch.randint(-(2**31), 2**31, (999,))]
    )
    table = x.int()
    function = ScoreTrace((1, 1, 1, len(x)), torch.float64, x.device).run(
        lambda s, b, h, i, j: table[j + 0 * i] // divisor
    )
    assert "quotient" in function.program.text
    found = evaluation.modified(function, [x[0], x[0], x[0], torch.arange(len(x))], x.double(), None)
    assert torch.equal(found.long(), x // divisor)


def _branches(s, b, h, i, j):
    return s if i > j else -s


def _writes_in_place(s, b, h, i, j):
    F.relu(s, inplace=True)
    return s


def _writes_through_an_alias(s, b, h, i, j):
    alias = s.contiguous()
    alias += 1
    return s


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, r"lgamma.*test_score_language.py:\d+: .*lgamma"),
        (_branches, NotImplementedError, r"`if`.*return s if i > j"),
        (_writes_in_place, NotImplementedError, "written through another name"),
        (_writes_through_an_alias, NotImplementedError, "written through another name"),
        (lambda s, b, h, i, j: s * math.exp(h), NotImplementedError, "Python number"),
        (lambda s, b, h, i, j: None, TypeError, "one element, got NoneType"),
        (lambda s, b, h, i, j: s * torch.ones(2), TypeError, r"got shape \(2,\)"),
        (lambda s, b, h, i, j: s + torch.ones(4)[j], IndexError, "size 4"),
        (lambda s, b, h, i, j: s + torch.ones(4, 5)[4, j], IndexError, "index 4"),
        (lambda s, b, h, i, j: s + torch.ones(5, device="meta")[j], ValueError, "on meta, but q is on cpu"),
        (lambda s, b, h, i, j: s + sum(torch.ones(5)[j] * s for _ in range(17)), NotImplementedError, "17 tensors"),
        (3, TypeError, "callable, got int"),
    ],
)
def test_errors(fn, error, message):
    q = torch.ones(1, 1, 5, 4)
    with pytest.raises(error, match=message):
        sparsa.attention(q, q, q, score_mod=fn)


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '[["abort", 3, [], 0]]',
        '[["constant", 3, [], "abort()"]]',
        '[["lookup", 3, [], ["x", 0]]]',
        '[["score", 3, [], 0], ["add", 3, [0, 1], 0]]',
        '[["number", 3, [], 5]]',
    ],
)
def test_a_damaged_program_is_refused(text):
    with pytest.raises(ValueError, match="invalid program"):
        program.restored(text, [])
