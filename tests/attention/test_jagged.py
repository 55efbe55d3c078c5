import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa import jagged, masks
from tests.attention.checking import attend, check
from tests.support.accuracy import assert_accurate


def _jagged(packed, lengths):
    return jagged.from_lengths(packed[0].transpose(0, 1), lengths).transpose(1, 2)


@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize("kv_lengths", [[30, 0, 1, 45], [0, 7, 20, 50]])
def test_it_equals_a_documents_mask(setup, mask, kv_lengths):
    lengths = [30, 0, 1, 45]
    inputs = setup.inputs(sum(lengths), sum(kv_lengths), key_heads=1)
    grad_out = torch.randn_like(inputs[0])
    documents = masks.documents(lengths, kv_lengths=kv_lengths, causal=mask is not None)
    expected = check(*inputs, documents, grad_out=grad_out)
    q, k, v = (x.requires_grad_() for x in inputs)
    out = attend(_jagged(q, lengths), _jagged(k, kv_lengths), _jagged(v, kv_lengths), mask)
    out.values().backward(grad_out[0])
    assert out.offsets().diff().tolist() == lengths
    for name, result in zip(expected, (out.values()[None], q.grad, k.grad, v.grad), strict=True):
        assert_accurate(result, expected[name], name=name)


@pytest.mark.parametrize(
    ("mask", "left", "right"),
    [
        (masks.sliding_window(76, 9, 3), 9, 3),
        (masks.sliding_window(1, 20, 5, kv_len=4) & masks.causal(1, kv_len=4), 20, 0),
        (masks.causal(2).mT, 0, 99),
    ],
    ids=["both sides", "built for other lengths", "no limit"],
)
def test_a_window_applies_to_each_sequence(setup, mask, left, right):
    lengths, kv_lengths = [30, 0, 1, 45], [11, 7, 20, 50]
    inputs = setup.inputs(sum(lengths), sum(kv_lengths), heads=1)
    grad_out = torch.randn_like(inputs[0])
    blocks = [torch.ones(m, n).tril(n - m + right).triu(n - m - left) for m, n in zip(lengths, kv_lengths, strict=True)]
    expected = check(*inputs, masks.from_dense(torch.block_diag(*blocks).bool()), grad_out=grad_out)
    q, k, v = (x.requires_grad_() for x in inputs)
    out = attend(_jagged(q, lengths), _jagged(k, kv_lengths), _jagged(v, kv_lengths), mask)
    out.values().backward(grad_out[0])
    for name, result in zip(expected, (out.values()[None], q.grad, k.grad, v.grad), strict=True):
        assert_accurate(result, expected[name], name=name)


def test_a_compiled_call_takes_a_window(device):
    def both(batch, mask):
        q = batch.transpose(1, 2)
        return sparsa.attention(q, q, q, mask).values() + sparsa.attention(q, q, q, masks.causal(3)).values()

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for left, lengths in (2, [5, 7]), (4, [9, 3]):
        values = torch.randn(12, 3, 16, device=device, requires_grad=True)
        out = compiled(jagged.from_lengths(values, lengths), masks.sliding_window(5, left))
        x, packed = values.transpose(0, 1)[None], masks.documents(lengths, True)
        expected = sum(sparsa.attention(x, x, x, packed & masks.sliding_window(12, reach))[0] for reach in (left, 12))
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), values)[0] for y in (out, expected)))


def test_nothing_leaks_between_sequences(setup):
    def batch(first, second):
        parts = [torch.full((length, 1, setup.width), value) for length, value in ((2, first), (3, second))]
        nested = torch.nested.nested_tensor(parts, layout=torch.jagged, dtype=setup.dtype, device=setup.device)
        return nested.transpose(1, 2)

    out, lse = attend(batch(0, 0), batch(0, 0), batch(1, 5), return_lse=True)
    assert out.values()[0, :, 0].tolist() == pytest.approx([1, 1, 5, 5, 5])
    assert lse.values().exp()[0].tolist() == pytest.approx([2, 2, 3, 3, 3], rel=1e-5)


@pytest.mark.parametrize("written", ["q", "k", "out"])
def test_a_write_before_the_backward_pass_is_an_error(written):
    q = _jagged(torch.randn(1, 2, 12, 8), [5, 7])
    k = q.clone().requires_grad_()
    out = sparsa.attention(q, k, k)
    with torch.no_grad():
        {"q": q, "k": k, "out": out}[written].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.values().sum().backward()


def test_gradients_reach_jagged_leaves_through_a_checkpoint_and_a_reduction():
    x = torch.randn(1, 2, 12, 8, requires_grad=True)
    q = _jagged(x.detach(), [5, 7]).requires_grad_()
    out, lse = checkpoint(lambda q: sparsa.attention(q, q, q, "causal", return_lse=True), q, use_reentrant=False)
    (out.sum() + lse.values().sum()).backward()
    sum(y.sum() for y in sparsa.attention(x, x, x, masks.documents([5, 7], causal=True), return_lse=True)).backward()
    torch.testing.assert_close(q.grad.values(), x.grad[0])


def test_positions_count_within_a_sequence():
    lengths, slopes, table = [4, 0, 6], torch.rand(2), torch.randn(5, 8)
    q = jagged.from_padded(torch.randn(3, 6, 2, 8), lengths).transpose(1, 2)
    coords = jagged.from_padded(torch.randint(9, (3, 6)), lengths)

    def run(x, at):
        return sparsa.attention(
            x, x, x, "causal", alibi_slopes=slopes, relative=[sparsa.Relative(table, at, at, -2, 2)]
        )

    out = run(q, coords)
    assert out.shape == q.shape
    for actual, x, at in zip(out.unbind(), q.unbind(), coords.unbind(), strict=True):
        torch.testing.assert_close(actual, run(x[None], at)[0])


def test_the_same_queries_over_other_keys():
    q = _jagged(torch.zeros(1, 1, 2, 1), [1, 1])
    for lengths, expected in (([1, 2], [0, 1.5]), ([2, 1], [0.5, 2])):
        v = _jagged(torch.arange(3.0).view(1, 1, 3, 1), lengths)
        assert sparsa.attention(q, v, v).values().flatten().tolist() == expected


@pytest.mark.parametrize("lengths", [[2, 0, 4], [0, 0, 0], torch.tensor([1, 4, 3])], ids=str)
def test_padding_round_trip(device, lengths):
    x = torch.randn(3, 5, 2, 4, device=device, requires_grad=True)
    real = (torch.arange(5) < torch.as_tensor(lengths)[:, None]).to(device)[..., None, None]
    batch = jagged.from_padded(x, lengths)
    assert [len(item) for item in batch.unbind()] == list(lengths)
    padded = jagged.to_padded(batch, -7)
    assert torch.equal(padded, torch.where(real, x, -7)[:, : max(lengths)])
    assert torch.equal(jagged.to_padded(batch.transpose(1, 2), -7), padded.transpose(1, 2))
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], real.expand_as(x).float())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jagged.from_lengths(x, [6, -1]), ValueError, "negative, got -1"),
        (lambda x: jagged.from_lengths(x, [2, 2]), ValueError, r"add up to 4.*\(5, 2, 4\)"),
        (lambda x: jagged.from_lengths(x, torch.tensor([2.0, 3.0])), TypeError, "integers"),
        (lambda x: jagged.from_padded(x, [1, 1, 1, 1, 3]), ValueError, "up to 3"),
        (lambda x: jagged.from_padded(x, [1]), ValueError, "1 sequences"),
        (lambda x: jagged.to_padded(x), TypeError, "jagged"),
    ],
)
def test_bad_conversions(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(5, 2, 4))


def test_bad_batches():
    values = torch.zeros(5, 2, 4)
    good, other, falling = (
        torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets)).transpose(1, 2)
        for offsets in ([0, 1, 2, 5], [0, 1, 3, 5], [0, 3, 2, 5])
    )
    for arguments, options, error, message in [
        ((falling, good, good), {}, ValueError, r"must rise.*\[0, 3, 2, 5\]"),
        ((good, good, other), {}, ValueError, "k and v must have the same offsets"),
        ((good, other, other), {"alibi_slopes": torch.ones(2)}, ValueError, "q and k must have the same offsets"),
        ((good, good, good, masks.documents([5])), {}, ValueError, "must be a plain band"),
        ((good, good, good, masks.dilated(1, 4, step=2)), {}, ValueError, "must be a plain band"),
        ((good, good, good, masks.causal(5).to_dense()), {}, ValueError, "band as a Mask, got Tensor"),
        ((good.transpose(1, 2), good, good), {}, ValueError, "dimension 2 of q"),
        ((good, values[None], values[None]), {}, TypeError, "k must be a nested tensor"),
        ((values[None], good, good), {}, TypeError, "k must be a dense tensor"),
    ]:
        with pytest.raises(error, match=message):
            sparsa.attention(*arguments, **options)
