"""What is not served raises."""

import pytest
import torch
import transformers

import sparsa
from sparsa import masks
from tests.hf.small_models import stock_and_sparse, tokens, window


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"block_indices": torch.zeros(1)}, "block_indices"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 8])}, "cu_seq_lens_q"),
        ({"attention_mask": torch.zeros(1, 1, 8, 8)}, "ready attention mask"),
    ],
)
def test_unserved_keywords(keywords, message):
    _, sparse = stock_and_sparse("llama", "cpu", window)
    with pytest.raises(NotImplementedError, match=message):
        sparse(tokens("cpu", 1, 8), **keywords)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (lambda q_len, kv_len: torch.ones(q_len, kv_len, dtype=torch.bool), TypeError, "got Tensor"),
        (lambda q_len, kv_len: masks.causal(16), ValueError, r"\(8, 8\).*got shape \(16, 16\)"),
        (lambda q_len, kv_len: masks.padding([3, 4], 8), ValueError, "one sequence"),
    ],
)
def test_bad_mask_functions(mask, error, message):
    _, sparse = stock_and_sparse("llama", "cpu", mask)
    with pytest.raises(error, match=message):
        sparse(tokens("cpu", 2, 8))


def test_bad_arguments():
    stock, _ = stock_and_sparse("bart", "cpu")
    with pytest.raises(TypeError, match="got Linear"):
        sparsa.hf.enable(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="must be a function"):
        sparsa.hf.enable(stock, masks.causal(8))
    with pytest.raises(NotImplementedError, match="whole encoder-decoder"):
        sparsa.hf.enable(stock.get_encoder(), window)
    assert stock.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("bloom", {"n_layer": 1, "n_head": 2, "hidden_size": 8, "vocab_size": 8}),
        ("resnet", {"depths": [1], "hidden_sizes": [8]}),
    ],
)
def test_models_whose_attention_cannot_be_replaced(kind, sizes):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    with pytest.raises(NotImplementedError, match=type(model).__name__):
        sparsa.hf.enable(model, window)


def test_a_model_that_computes_with_its_mask():
    _, sparse = stock_and_sparse("llama", "cpu")

    def add_a_bias(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] + torch.ones(1, 1, 8, 8)}

    sparse.model.layers[0].self_attn.register_forward_pre_hook(add_a_bias, with_kwargs=True)
    with pytest.raises(NotImplementedError, match="applies add to its attention mask"):
        sparse(tokens("cpu", 1, 8))
