"""`torch.compile` gives eager's results. `SPARSA_TEST_CASES` sets the number of random programs."""

import os

import pytest
import torch

import sparsa
from tests.tensor import chains
from tests.tensor.examples import assert_holds, example

CASES = int(os.environ.get("SPARSA_TEST_CASES", "3"))


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("seed", range(CASES))
def test_random_chains(seed, device):
    chains.check(seed, "inductor" if seed % 50 == 49 else "aot_eager", device)


def _compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def _gradient(result, leaf):
    return torch.autograd.grad(result.to_dense().sin().sum(), leaf)[0].to_dense()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_results_may_be_transposed_or_unused(backend, device):
    s, dense, stored = example(block_size=1, device=device, grad=True)
    step = torch.compile(lambda p, x: (p.sample(x).mT, p.sample(2 * x)), backend=backend, fullgraph=True)
    used, unused = step(s.pattern, dense)
    assert_holds(used, dense.mT, stored.mT)
    assert unused.pattern is s.pattern
    torch.testing.assert_close(_gradient(used, dense), dense.cos() * stored)


@pytest.mark.parametrize("write", ["add_", "copy_"])
def test_a_write_may_turn_batch_dimensions_into_the_patterns_own(write):
    def step(pattern, x, mask, other):
        return getattr((pattern.sample(x) * mask).mT, write)(other)

    pattern, x = example(block_size=1).sparse.pattern, torch.randn(2, 7, 10, dtype=torch.float64, requires_grad=True)
    arguments = pattern, x, sparsa.masks.causal(7, kv_len=10), example(lead=(2,)).sparse.mT
    found, expected = _compiled(step)(*arguments), step(*arguments)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(_gradient(found, x), _gradient(expected, x))


def test_a_results_gradient_may_have_another_pattern():
    (s, _, stored), other = example(block_size=1, grad=True), example(block_size=2, density=0.8)
    _compiled(lambda s: s * 2)(s).backward(other.sparse)
    assert_holds(s.grad, 2 * other.dense * stored, stored)


def test_results_stay_aliases_of_each_other_and_of_inputs():
    s, dense, stored = example(block_size=1, grad=True)
    flipped, doubled, view, detached = _compiled(lambda s: (s.mT, (t := s * 2), t.mT, t.detach()))(s)
    view.mul_(3)
    assert_holds(detached, 6 * dense.detach(), stored)
    torch.testing.assert_close(_gradient(doubled, s), 6 * (6 * dense).cos() * stored)
    s.detach().mul_(5)
    assert_holds(flipped, 5 * dense.mT, stored.mT)


def test_a_write_may_bring_new_entries():
    first, second = example(block_size=1), example(block_size=1)
    made = _compiled(lambda a, b: (a * 2).add_(b), fullgraph=True)(first.sparse, second.sparse)
    assert_holds(made, 2 * first.dense + second.dense, first.stored | second.stored)
    _compiled(lambda a, b: a.add_(b))(first.sparse, second.sparse)
    assert_holds(first.sparse, first.dense + second.dense, first.stored | second.stored)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s[0:1],
        lambda s: s[[1, 0]],
        lambda s: s.reblock(16),
        lambda s: s.mT.with_pattern((s * 2).mT.pattern),
        lambda s: sparsa.from_torch(s[0].to_torch()),
    ],
)
def test_what_reads_the_indices_runs_between_graphs(function):
    s = example(lead=(2,)).sparse
    expected = function(s)  # This fills the pattern's tables.
    assert_holds(_compiled(function)(s), expected.to_dense(), expected.pattern.to_dense())


def test_the_block_size_of_a_pattern_may_vary():
    (s, dense, _), move = example(block_size=1), _compiled(lambda s, p: s.with_pattern(p))
    for target in (example(block_size=2), example(block_size=4)):
        assert_holds(move(s, target.sparse.pattern), dense * target.stored, target.stored)


def test_inputs_that_share_a_pattern_stack_in_one_graph():
    s, dense, stored = example(block_size=1)
    stacked = _compiled(lambda a, b: torch.stack([a, b]), fullgraph=True)(s, s * 2)
    assert_holds(stacked, torch.stack([dense, dense * 2]), stored)


def test_a_mask_need_not_reach_the_result():
    (s, dense, stored), mask = example(size=(8, 8), block_size=1), sparsa.masks.causal(8)
    filled = _compiled(lambda s, mask: s.masked_fill(mask, 0.5), fullgraph=True)(s, mask)
    assert_holds(filled, dense.masked_fill(mask.to_dense() & stored, 0.5), stored)


@pytest.mark.parametrize("block_size", [1, 4])
def test_attention_on_the_pattern_of_an_input_is_fused(block_size):
    def attend(q, a):
        return sparsa.masked_matmul(q, q.mT, a.pattern).softmax(-1) @ q

    explanation = sparsa.explain(attend, torch.randn(8, 4), example(size=(8, 8), block_size=block_size).sparse)
    assert explanation.graphs == 1 and [decision.name for decision in explanation.fused] == ["attention"]


@pytest.mark.parametrize(
    "function",
    [
        lambda s, n: s.reblock(n),
        lambda s, n: sparsa.split_heads(s, n),
        lambda s, n: s.repeat_interleave(n, 0),
        lambda s, n: s[:, :n],
        lambda s, n: s[n - 2],
    ],
)
def test_an_integer_may_be_symbolic(function):
    s = example((3,), (3,), size=(4, 4), block_size=1).sparse
    expected = function(s, 2)
    assert_holds(_compiled(function, dynamic=True)(s, 2), expected.to_dense(), expected.pattern.to_dense())


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_joining_tensors_of_symbolic_sizes(join):
    s, dense, _ = example(block_size=1)
    batch = torch.stack([s, s])
    joined = _compiled(lambda x: join([x, 2 * x]), dynamic=True)(batch)
    assert torch.equal(joined.to_dense(), join([dense.expand(2, -1, -1), 2 * dense.expand(2, -1, -1)]))


def test_transposing_a_pattern_whose_size_the_graph_cannot_know():
    def step(s, pattern, x):
        moved = s.with_pattern(pattern).mul_(2)
        return (moved + moved.pattern.sample(x)).mT.to_dense()

    (s, dense, _), (other, x, stored) = example(block_size=4), example(block_size=1)
    torch.testing.assert_close(_compiled(step)(s, other.pattern, x), (2 * dense * stored + x).mT)
