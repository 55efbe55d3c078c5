import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import sparsa
from tests.hf.small_models import (
    DECODERS,
    ENCODERS,
    dense_mask,
    padding,
    stock_and_sparse,
    stripes_per_head,
    tokens,
    window,
    window_and_sinks,
)

MASKS = [window, window_and_sinks, stripes_per_head]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same_gradients(sparse, stock):
    gradients = ({name: p.grad for name, p in model.named_parameters()} for model in (sparse, stock))
    assert_same(*gradients)


@pytest.mark.parametrize("kind", DECODERS + ENCODERS)
def test_logits_and_gradients_match_eager_attention(kind, device):
    stock, sparse = stock_and_sparse(kind, device)
    ids, real = tokens(device, 4, 37), padding(device, 37, (0, 37), (11, 37), (0, 20), (3, 30))
    real[3, 9:14] = 0
    assert_same(sparse(ids).logits, stock(ids).logits)
    logits = [model(ids, attention_mask=real).logits[real.bool()] for model in (sparse, stock)]
    assert_same(*logits)
    for each in logits:
        each.logsumexp(-1).mean().backward()
    assert_same_gradients(sparse, stock)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_mask_counts_from_each_sequences_first_real_token(kind, mask, device):
    stock, sparse = stock_and_sparse(kind, device, mask)
    spans = [(0, 70), (37, 70), (0, 20), (3, 66), (5, 6), (0, 0)]
    ids, real = tokens(device, len(spans), 70), padding(device, 70, *spans)
    logits = sparse(ids, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits
    assert logits.isfinite().all()
    for row, (start, stop) in enumerate(spans[:-1]):
        alone = ids[row : row + 1, start:stop]
        expected = stock(alone, attention_mask=dense_mask(mask, stop - start, kind == "llama", device)).logits
        assert_same(logits[row : row + 1, start:stop], expected)
        assert_same(sparse(alone).logits, expected)


@pytest.mark.parametrize("mask", [None, window, window_and_sinks])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("rows", [[[33, 2, 15]], [[50], [7, 40, 3]]], ids=["one row", "two rows"])
def test_packed_sequences_do_not_see_each_other(rows, kind, mask, device):
    stock, sparse = stock_and_sparse(kind, device, mask)
    ids = tokens(device, len(rows), 50)
    positions = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in rows]).to(device)
    logits = sparse(ids, position_ids=positions, use_cache=False).logits
    for row, lengths in enumerate(rows):
        alone = [(sparse if mask else stock)(document[None]).logits[0] for document in ids[row].split(lengths)]
        assert_same(logits[row], torch.cat(alone))


def generated_logits(model, ids, real, cache, **settings):
    out = model.generate(
        ids,
        attention_mask=real,
        max_new_tokens=6,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | settings,
    )
    return out.sequences, torch.stack(out.logits, dim=1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_matches_eager_attention(kind, cache, device):
    stock, sparse = stock_and_sparse(kind, device)
    ids, real = tokens(device, 2, 7), padding(device, 7, (0, 7), (3, 7))
    assert_same(generated_logits(sparse, ids, real, cache), generated_logits(stock, ids, real, cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", MASKS)
def test_generate_applies_the_mask_as_one_pass_does(mask, cache, device):
    _, sparse = stock_and_sparse("gemma2", device, mask)
    starts = [0, 9]
    ids, real = tokens(device, 2, 14), padding(device, 14, *((start, 14) for start in starts))
    sequences, logits = generated_logits(sparse, ids, real, cache)
    for row, start in enumerate(starts):
        assert_same(logits[row], sparse(sequences[row : row + 1, start:-1]).logits[0, -6:])


def test_generate_compiles_one_graph_for_a_static_cache(device):
    _, sparse = stock_and_sparse("llama", device, window_and_sinks, num_hidden_layers=1)
    ids, real = tokens(device, 2, 12), padding(device, 12, (0, 12), (3, 12))
    expected = generated_logits(sparse, ids, real, "dynamic")
    # On a GPU these are transformers' own defaults, with CUDA graphs.
    config = transformers.CompileConfig(
        fullgraph=True, **({"backend": "aot_eager", "mode": None} if ids.is_cpu else {})
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        actual = generated_logits(sparse, ids, real, "static", disable_compile=False, compile_config=config)
    assert hasattr(sparse, "_compiled_call")
    assert_same(actual, expected)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_encoder_decoder_matches_eager_attention(kind, device):
    stock, sparse = stock_and_sparse(kind, device)
    ids, real, labels = tokens(device, 2, 21), padding(device, 21, (0, 21), (0, 12)), tokens(device, 2, 8)
    losses = [model(ids, attention_mask=real, labels=labels).loss for model in (sparse, stock)]
    assert_same(*losses)
    sum(losses).backward()
    assert_same_gradients(sparse, stock)
    assert_same(generated_logits(sparse, ids, real, "dynamic"), generated_logits(stock, ids, real, "dynamic"))


def test_a_mask_leaves_cross_attention_alone(device):
    stock, sparse = stock_and_sparse("bart", device, window)
    ids, targets = tokens(device, 1, 20), tokens(device, 1, 20)
    encoded = stock.get_encoder()(ids, attention_mask=dense_mask(window, 20, False, device))
    expected = stock(
        encoder_outputs=encoded, decoder_input_ids=targets, decoder_attention_mask=dense_mask(window, 20, True, device)
    )
    assert_same(sparse(ids, decoder_input_ids=targets).logits, expected.logits)


def test_a_vision_model_takes_a_mask(device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    stock = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **sizes))
    sparse, images = sparsa.hf.enable(copy.deepcopy(stock.to(device)), window), torch.randn(2, 3, 16, 16, device=device)
    expected = stock(images, attention_mask=dense_mask(window, 17, False, device))
    assert_same(sparse(images).last_hidden_state, expected.last_hidden_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_seeded_and_survives_checkpointing(reentrant, device):
    _, sparse = stock_and_sparse("llama", device, window, attention_dropout=0.5)
    ids, checkpointed = tokens(device, 2, 20), copy.deepcopy(sparse)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    without_dropout, losses = sparse(ids, labels=ids).loss, []
    for model in sparse, checkpointed:
        torch.manual_seed(1)
        losses.append(model.train()(ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
    assert abs(losses[0] - without_dropout) > 1e-3
    assert_same(*losses)
    assert_same_gradients(checkpointed, sparse)


def test_a_ready_4d_mask_is_used_as_it_is(device):
    stock, sparse = stock_and_sparse("llama", device)
    ids, dense = tokens(device, 1, 20), dense_mask(window, 20, True, device)
    expected = stock(ids, attention_mask=dense).logits
    for mask in dense, dense == 0, (window(20, 20) & sparsa.masks.causal(20))[None, None]:
        assert_same(sparse(ids, attention_mask=mask).logits, expected)


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_is_as_large_as_the_scores():
    length = 2048
    _, sparse = stock_and_sparse("gemma2", "cpu", window_and_sinks, max_position_embeddings=length)
    with LargestResult() as largest:
        sparse(tokens("cpu", 2, length), attention_mask=padding("cpu", length, (0, length), (77, length)))
    assert length < largest.elements < length * length / 4


def test_models_keep_their_own_masks_and_can_go_back(tmp_path):
    stock, windowed = stock_and_sparse("llama", "cpu", window)
    ids, plain = tokens("cpu", 1, 20), sparsa.hf.enable(copy.deepcopy(stock))
    expected = stock(ids, attention_mask=dense_mask(window, 20, True, "cpu")).logits
    assert_same(copy.deepcopy(windowed)(ids).logits, expected)
    assert_same(plain(ids).logits, stock(ids).logits)
    windowed.save_pretrained(tmp_path)
    assert "sparsa" not in (tmp_path / "config.json").read_text()
    windowed.set_attn_implementation("sdpa")
    assert_same(windowed(ids).logits, stock(ids).logits)
