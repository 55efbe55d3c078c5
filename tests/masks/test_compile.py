"""Masks as inputs of compiled functions, and built inside them."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from sparsa import masks
from tests.masks.checks import assert_mask


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def test_one_graph_serves_every_family_and_length(device, counter):
    def step(mask, x):
        return (~mask).mT[None].to_dense() * x, F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for length, build in enumerate(
        [
            masks.causal,
            lambda n: masks.documents([7, 0, n - 7], causal=True),
            lambda n: masks.from_dense(torch.rand(n, n) < 0.5),
            lambda n: masks.random_blocks(n, 0.0),
            lambda n: masks.bigbird(n, causal=True),
        ],
        start=40,
    ):
        mask, x = build(length).to(device), torch.randn(1, 2, length, length, device=device)
        torch.testing.assert_close(compiled(mask, x), step(mask, x))
    assert counter.frame_count == 1


def test_building_inside_the_graph(device, counter):
    def step(q, lengths):
        n = q.shape[2]
        mask = masks.documents(lengths, causal=True, q_len=n) & masks.sliding_window(n, 9, device=q.device)
        mask |= masks.top_blocks(q, q, 2, block_size=8) & (torch.arange(n, device=q.device) > 2)
        return mask, F.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for lengths in [20, 13, 7], [5, 5, 5, 26], [11, 44]:
        q, lengths = torch.randn(1, 2, sum(lengths), 16, device=device, requires_grad=True), torch.tensor(lengths)
        (mask, out), (expected_mask, expected) = compiled(q, lengths), step(q, lengths)
        assert_mask(mask, expected_mask.to_dense())
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), q) for y in (out, expected)))
    assert counter.frame_count == 1


def test_every_traceable_family_states_its_shape(counter):
    def build(x, counts):
        n = x.shape[0]
        built = [
            masks.causal(n, kv_len=n + 3),
            masks.dilated(n, 9, step=2),
            masks.documents([3, n - 3], kv_lengths=[n, 2]),
            masks.padding(counts, n),
            masks.prefix_lm(n, 3),
            masks.prefix_lm(n, counts),
            masks.global_tokens(n, [0, 2]),
            masks.longformer(n, 2, counts[:, None]),
            masks.vertical_slash(n, counts[:, None], [0, 1]),
            masks.neighborhood((2, n), 3),
            masks.axial((n, 2)),
            masks.swin(n, 4, 2),
            masks.random_blocks(n, 0.5, block_size=4, heads=2),
            masks.bigbird(n, block_size=2),
            masks.fixed(n, block_size=2, heads=3),
            masks.variable(n, block_size=2, local_blocks=[1, 2]),
            masks.from_layout(x, 2),
            masks.from_dense(x).expand(2, -1, -1).unsqueeze(0),
        ]
        return [mask.to_dense() for mask in built]

    compiled = torch.compile(build, backend=counter, fullgraph=True, dynamic=True)
    for n, counts in (17, [3, 9]), (22, [1, 2, 3]):
        arguments = torch.rand(n, n) < 0.5, torch.tensor(counts)
        torch.testing.assert_close(compiled(*arguments), build(*arguments))
    assert counter.frame_count == 1


def test_what_cannot_be_traced_runs_between_graphs(counter):
    def step(x, lengths):
        mask = masks.from_function(lambda b, h, i, j: i >= j, x.shape) & masks.documents(lengths)
        mask = mask | masks.global_tokens(x.shape[0], range(2))
        return x * mask.to_dense() * mask.density

    compiled = torch.compile(step, backend=counter)
    for lengths in [4, 5], [7, 2]:
        arguments = torch.randn(9, 9), torch.tensor(lengths)
        torch.testing.assert_close(compiled(*arguments), step(*arguments))


def test_a_mask_and_its_transpose_stay_apart_in_one_graph():
    def both(x, mask):
        return mask.pattern.sample(x) @ x, mask.mT.pattern.sample(x) @ x

    compiled, x = torch.compile(both, backend="aot_eager"), torch.randn(40, 40)
    for mask in (masks.causal(40), masks.sliding_window(40, 3, 9)):
        dense = mask.to_dense()
        torch.testing.assert_close(compiled(x, mask), ((x * dense) @ x, (x * dense.mT) @ x))
