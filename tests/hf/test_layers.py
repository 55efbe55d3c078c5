"""Which layers get a mask, and which tokens it counts."""

import copy

import pytest
import torch

import sparsa

transformers = pytest.importorskip("transformers")
from tests.hf.small_models import dense_mask, stock_and_sparse, tokens, window, window_and_sinks  # noqa: E402


def _with_dense_masks(stock, functions, ids):
    """The stock model's logits, when each layer gets its function's dense mask."""
    stock = copy.deepcopy(stock)
    for layer, function in zip(stock.model.layers, functions, strict=True):
        given = {"attention_mask": dense_mask(function, ids.shape[1], True, "cpu")} if function else {}
        layer.register_forward_pre_hook(lambda _, args, kwargs, given=given: (args, kwargs | given), with_kwargs=True)
    return stock(ids).logits


@pytest.mark.parametrize(
    ("mask", "include", "functions"),
    [
        (window, "*.1.*", (None, window)),
        (window, lambda name, layer: layer.layer_idx == 0, (window, None)),
        ({"*.0.*": window_and_sinks, "*": window}, None, (window_and_sinks, window)),
        ({"*.0.*": None, "*": window}, None, (None, window)),
        ({"*": window}, ["*.0.self_attn"], (window, None)),
    ],
)
def test_a_mask_for_each_layer(mask, include, functions):
    (stock, sparse), ids = stock_and_sparse("llama", "cpu", window_and_sinks), tokens("cpu", 1, 20)
    sparsa.hf.enable(sparse, mask, include=include)
    torch.testing.assert_close(sparse(ids).logits, _with_dense_masks(stock, functions, ids), atol=1e-4, rtol=1e-4)


def test_a_glob_that_matches_nothing():
    with pytest.raises(ValueError, match=r"'\*.mlp' matches no attention layer; the first few are \['model.layers.0"):
        sparsa.hf.enable(stock_and_sparse("llama", "cpu")[0], {"*.mlp": window})


def test_models_that_share_a_config_keep_their_own_masks():
    stock, ids = stock_and_sparse("llama", "cpu")[0], tokens("cpu", 1, 20)
    teacher = copy.deepcopy(stock)
    student = type(teacher)(teacher.config).eval()
    student.load_state_dict(teacher.state_dict())
    sparsa.hf.enable(student, window)
    for function in None, window_and_sinks:
        if function:
            sparsa.hf.enable(teacher, function)
        for model, own in (teacher, function), (student, window):
            expected = _with_dense_masks(stock, (own, own), ids)
            torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_decoder_alone_leaves_its_encoder():
    stock, ids = stock_and_sparse("bart", "cpu")[0], tokens("cpu", 1, 20)
    before = stock(ids)
    sparsa.hf.enable(stock.model.decoder, window)
    after = stock(ids)
    torch.testing.assert_close(after.encoder_last_hidden_state, before.encoder_last_hidden_state, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(after.logits, before.logits, atol=1e-2)


def test_a_text_mask_on_a_vision_tower_warns():
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = transformers.CLIPVisionConfig(**small, image_size=16, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**small, vocab_size=50)
    )
    model, image = transformers.LlavaForConditionalGeneration(config).eval(), torch.randn(1, 3, 16, 16)
    before = model.model.vision_tower(image).last_hidden_state
    with pytest.warns(UserWarning, match="vision_config.*include="):
        sparsa.hf.enable(model, window)
    sparsa.hf.enable(model, window, include="*.language_model.*")
    torch.testing.assert_close(model.model.vision_tower(image).last_hidden_state, before)


def test_a_model_can_be_loaded_with_the_implementation(tmp_path):
    (stock := stock_and_sparse("llama", "cpu")[0]).save_pretrained(tmp_path)
    sparsa.hf.register()
    model, ids = type(stock).from_pretrained(tmp_path, attn_implementation="sparsa"), tokens("cpu", 1, 20)
    assert model.config._attn_implementation == "sparsa"
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)


def test_flattened_rows_do_not_see_each_other():
    (stock, sparse), rows = stock_and_sparse("llama", "cpu"), [{"input_ids": list(range(3, n))} for n in (9, 14)]
    batch = transformers.DataCollatorWithFlattening()(rows)
    with pytest.raises(NotImplementedError, match="use_cache=False"):
        sparse(**batch)
    alone = stock(torch.tensor([rows[1]["input_ids"]])).logits
    torch.testing.assert_close(sparse(**batch, use_cache=False).logits[:, 6:], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mask", [window, window_and_sinks])
def test_padding_in_the_middle_does_not_count(mask):
    sparse, ids = stock_and_sparse("llama", "cpu", mask)[1], tokens("cpu", 1, 24)
    real = torch.ones(1, 24, dtype=torch.bool)
    real[0, [0, 6, 7, 8, 9, 19]] = False
    positions, expected = real.cumsum(1) - 1, sparse(ids[real][None]).logits[0]
    first = sparse(ids[:, :-1], attention_mask=real[:, :-1], position_ids=positions[:, :-1])
    last = sparse(
        ids[:, -1:], attention_mask=real, position_ids=positions[:, -1:], past_key_values=first.past_key_values
    )
    torch.testing.assert_close(torch.cat([first.logits, last.logits], 1)[real], expected, atol=1e-4, rtol=1e-4)
