"""`sparsa.nn.MultiheadAttention` against PyTorch's layer, whose weights it loads."""

import pytest
import torch

import sparsa
from sparsa import masks


def _layers(**options):
    theirs = torch.nn.MultiheadAttention(16, 2, dtype=torch.float64, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = sparsa.nn.MultiheadAttention(16, 2, dtype=torch.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def _randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _compare(layers, inputs, ours, theirs):
    outs = [layer(*inputs, **options)[0] for layer, options in zip(layers, (ours, theirs), strict=True)]
    grad_out = torch.randn_like(outs[1])
    pairs = zip(outs, layers, strict=True)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, layer.parameters(), grad_out)) for out, layer in pairs)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"bias": False}, {"add_zero_attn": True}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_self_attention(options):
    x = _randn(*((3, 10) if options.get("batch_first") else (10, 3)), 16)
    mask = masks.sliding_window(10, 3, 1)
    _compare(_layers(**options), (x, x, x), {"attn_mask": mask}, {"attn_mask": ~mask.to_dense()})


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "vdim": 7}, {"add_bias_kv": True}], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cross_attention_with_padding(options, batch):
    inputs = _randn(6, *batch, 16), *(_randn(9, *batch, options.get(name, 16)) for name in ("kdim", "vdim"))
    padding = torch.rand(*batch, 9) < 0.3
    padding[..., 0] = False
    mask = masks.causal(6, kv_len=9)
    ours, theirs = ({"attn_mask": kept, "key_padding_mask": padding} for kept in (mask, ~mask.to_dense()))
    _compare(_layers(**options), inputs, ours, theirs)


def test_a_query_that_sees_only_the_learned_key():
    x, mask = _randn(6, 16), masks.from_dense(torch.ones(6, 6, dtype=torch.bool).tril(-2))
    _compare(_layers(add_bias_kv=True), (x, x, x), {"attn_mask": mask}, {"attn_mask": ~mask.to_dense()})


def test_dense_masks_mean_what_they_do_in_pytorch():
    x, future = _randn(10, 3, 16), torch.ones(10, 10, dtype=torch.bool).triu(1)
    for options in ({"attn_mask": future}, {"attn_mask": _randn(6, 10, 10), "key_padding_mask": _randn(3, 10)}):
        _compare(_layers(), (x, x, x), options, options)
    _compare(_layers(), (x, x, x), {"is_causal": True}, {"attn_mask": future})


def test_a_jagged_batch():
    ours, theirs = _layers(batch_first=True)
    x = sparsa.jagged.from_lengths(_randn(9, 16), [4, 5])
    for actual, item in zip(ours(x, x, x, is_causal=True)[0].unbind(), x.unbind(), strict=True):
        future = torch.ones(len(item), len(item), dtype=torch.bool).triu(1)
        torch.testing.assert_close(actual, theirs(item, item, item, attn_mask=future)[0])


def test_dropout_only_in_training():
    (ours, theirs), x = _layers(dropout=0.5), _randn(10, 16)
    expected = theirs.eval()(x, x, x)[0]
    assert not torch.allclose(ours(x, x, x)[0], expected)
    torch.testing.assert_close(ours.eval()(x, x, x)[0], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"need_weights": True}, "need_weights"),
        ({"key": _randn(10, 3, 8)}, r"\(10, 3, 8\)"),
        ({"key_padding_mask": torch.zeros(10, 3)}, r"\(3, 10\), got \(10, 3\)"),
        ({"attn_mask": torch.zeros(2, 10, 10)}, "6 entries"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        _layers()[0](**dict.fromkeys(("query", "key", "value"), _randn(10, 3, 16)) | changes)
