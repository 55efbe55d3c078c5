"""PyTorch's transformer modules with a `Mask`, against themselves with the dense mask."""

import copy
import pickle
import pickletools

import pytest
import torch
from torch import nn

from sparsa import masks
from sparsa.nn import accept_masks

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
SIZES = {"d_model": 16, "nhead": 2, "dim_feedforward": 8, "dropout": 0.0, "dtype": torch.float64}


class Doubled(nn.TransformerEncoderLayer):
    def forward(self, src, *args, **kwargs):
        return 2 * super().forward(src, *args, **kwargs)


def _tokens(length, batch_first=True, device="cpu"):
    x = torch.randn(3, length, 16, dtype=torch.float64, device=device)
    return x if batch_first else x.transpose(0, 1)


def _hidden(argument):
    """A mask in the form that PyTorch takes."""
    if not isinstance(argument, masks.Mask):
        return argument
    dense = ~argument.to_dense()
    return dense.expand(3, 2, -1, -1).flatten(0, 1) if dense.dim() == 4 else dense


def _compare(theirs, *inputs, **options):
    ours = accept_masks(copy.deepcopy(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    out, expected = ours(*inputs, **options), theirs(*inputs, **{name: _hidden(x) for name, x in options.items()})
    torch.testing.assert_close(out, expected)
    grad_out = torch.randn_like(out)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, model.parameters(), grad_out) for y, model in ((out, ours), (expected, theirs)))
    )
    with torch.no_grad():  # PyTorch has a fused path for this.
        torch.testing.assert_close(ours.eval()(*inputs, **options), expected)


@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
def test_a_whole_transformer(device, batch_first, norm_first):
    layers = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    model = nn.Transformer(**SIZES, **layers, batch_first=batch_first, norm_first=norm_first, device=device)
    inputs = _tokens(9, batch_first, device), _tokens(6, batch_first, device)
    options = {
        "src_mask": masks.longformer(9, 2, [0], device=device),
        "tgt_mask": masks.prefix_lm(6, [1, 2, 4], device=device),
        "memory_mask": masks.causal(6, kv_len=9, device=device),
    }
    _compare(model, *inputs, **options)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4], [2]], device=device)
    options |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    _compare(model, *inputs, **options, tgt_key_padding_mask=padding[:, :6])
    options |= {"src_mask": masks.causal(9, device=device), "tgt_mask": masks.causal(6, device=device)}
    _compare(model, *inputs, **options, src_is_causal=True, tgt_is_causal=True)


def test_layers_subclasses_and_mixed_masks():
    x, window = _tokens(9), masks.sliding_window(9, 2, 1)
    _compare(Doubled(**SIZES, batch_first=True), x, src_mask=window)
    _compare(nn.TransformerEncoder(Doubled(**SIZES, batch_first=True), 2), x, mask=window)
    _compare(
        Doubled(**SIZES, batch_first=True), x, src_mask=masks.random_blocks(9, 0.5, block_size=1, heads=6) | window
    )
    decoder = nn.TransformerDecoderLayer(**SIZES, batch_first=True)
    _compare(decoder, x, _tokens(9), tgt_mask=window, memory_mask=~window.mT.to_dense())


def test_a_hint_does_not_replace_the_mask():
    layer, x, window = accept_masks(Doubled(**SIZES, batch_first=True)), _tokens(9), masks.sliding_window(9, 2)
    torch.testing.assert_close(layer(x, window, is_causal=True), layer(x, ~window.to_dense()))


def test_calls_with_no_sparse_mask_do_not_change():
    theirs, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(**SIZES, batch_first=True), 2).eval(), _tokens(9)
    ours, padding = accept_masks(accept_masks(copy.deepcopy(theirs))), torch.arange(9).expand(3, 9) > 5
    with torch.no_grad():
        assert torch.equal(ours(x, None, padding), theirs(x, None, padding))
        assert torch.equal(*(model.layers[0].self_attn(x, x, x)[1] for model in (ours, theirs)))


def test_copies_and_pickles_keep_taking_masks():
    model, x, mask = accept_masks(nn.TransformerEncoder(Doubled(**SIZES), 2)), _tokens(9, False), masks.causal(9)
    saved = pickle.dumps(model, 2)
    assert {word for _, word, _ in pickletools.genops(saved) if "sparsa" in str(word)} == {"sparsa.nn accept_masks"}
    for again in copy.deepcopy(model), pickle.loads(saved):
        assert isinstance(again.layers[0], Doubled) and torch.equal(again(x, mask), model(x, mask))


def test_a_compiled_encoder():
    model, x = accept_masks(nn.TransformerEncoder(nn.TransformerEncoderLayer(**SIZES), 1)), _tokens(9, False)
    mask = masks.sliding_window(9, 2)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x, mask), model(x, mask))


@pytest.mark.parametrize("training", [True, False])
def test_without_the_call_a_mask_is_refused(training):
    model, x, mask = nn.Transformer(**SIZES, batch_first=True).train(training), _tokens(9), masks.causal(9)
    for name in "src_mask", "tgt_mask", "memory_mask":
        with torch.set_grad_enabled(training), pytest.raises(NotImplementedError, match=r"accept_masks.*~mask"):
            model(x, x, **{name: mask})


def test_bad_arguments():
    with pytest.raises(ValueError, match="Linear holds no"):
        accept_masks(nn.Linear(2, 2))
    layer, keys = accept_masks(Doubled(**SIZES, batch_first=True)), masks.causal(3, kv_len=9)
    with pytest.raises(TypeError, match="key_padding_mask must be a dense tensor"):
        layer(_tokens(9), masks.causal(9), keys)
