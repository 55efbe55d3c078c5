"""An enabled model builds its masks from its tensors, so a graph follows new padding and packing."""

import pytest
import torch
import transformers

from sparsa import masks
from sparsa.hf import model_masks
from sparsa.hf.functions import ignores_length, key_of
from tests.hf.small_models import dense_mask, padding, stock_and_sparse, stripes_per_head, tokens, window_and_sinks
from tests.hf.test_models import assert_same, generated_logits


def _batches(kind, device):
    for cut in 3, 11:
        if kind == "packed":
            yield {"position_ids": torch.cat([torch.arange(cut), torch.arange(20 - cut)]).repeat(2, 1).to(device)}
        else:
            yield {"attention_mask": padding(device, 20, (cut, 20), (0, cut))} if kind == "padded" else {}


@pytest.mark.parametrize(("model", "kind"), [("gemma2", "padded"), ("llama", "packed"), ("bert", "plain")])
def test_one_compiled_or_exported_graph_serves_every_batch(model, kind, device):
    _, sparse = stock_and_sparse(model, device, window_and_sinks, num_hidden_layers=1)
    batches = [{"input_ids": tokens(device, 2, 20), "use_cache": False} | x for x in _batches(kind, device)]
    compiled = torch.compile(sparse, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(sparse, (), batches[0]).module()
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in batches:
            results = [each(**batch).logits for each in (compiled, exported, sparse)]
            assert_same(results[:2], [results[2]] * 2)
            assert_same(*(torch.autograd.grad(x.square().mean(), list(sparse.parameters())) for x in results[::2]))


@pytest.fixture
def target(target):
    if torch.float32 not in target.dtypes:
        pytest.skip("the small models are in float32")
    return target


def test_a_step_builds_its_mask_from_a_static_cache(target):
    device = target.device
    _, sparse = stock_and_sparse("llama", device, window_and_sinks, num_hidden_layers=1)
    ids, real = tokens(device, 2, 15), padding(device, 15, (0, 15), (3, 15))
    torch.compiler.reset()
    cache, step = transformers.StaticCache(sparse.config, 15), torch.compile(sparse, backend="eager", fullgraph=True)
    with torch.no_grad():
        sparse(ids[:, :12], real, past_key_values=cache)
        logits = [
            run(ids[:, n, None], real, past_key_values=cache).logits for n, run in enumerate([sparse, step, step], 12)
        ]
        assert_same(torch.cat(logits, 1), sparse(ids, real).logits[:, 12:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("model", "function"), [("llama", None), ("llama", stripes_per_head), ("gemma2", window_and_sinks)]
)
def test_steps_of_padded_sequences_equal_the_full_pass(target, plans_made, model, function, cache):
    _, sparse = stock_and_sparse(model, target.device, function)
    ids, real = tokens(target.device, 2, 15), padding(target.device, 15, (0, 15), (3, 15))
    real[0, 5:7] = 0
    past = (
        transformers.StaticCache(sparse.config, 17)
        if cache == "static"
        else transformers.DynamicCache(config=sparse.config)
    )
    with torch.no_grad():
        sparse(ids[:, :13], real[:, :13], past_key_values=past)
        logits = [sparse(ids[:, n, None], real[:, : n + 1], past_key_values=past).logits for n in (13, 14)]
        assert_same(torch.cat(logits, 1), sparse(ids, real).logits[:, 13:])
    assert any(step.name == "step_masks" for plan in plans_made for step in plan.steps) == (target.backend == "triton")


@pytest.mark.parametrize("first", [0, 2500])
def test_the_rows_of_a_long_step(target, monkeypatch, first):
    """Several programs share a row, and each takes several turns."""
    if target.backend != "triton":
        pytest.skip("a Triton kernel")
    monkeypatch.setattr("sparsa.hf.steps._MOST_PARTS", 2)
    real, function = torch.rand(2, 8990, device=target.device) < 0.8, transformers.masking_utils.causal_mask_function
    given = {"batch_size": 2, "q_length": 1, "kv_length": 9000 - first, "q_offset": 8980, "kv_offset": first}
    given |= {"mask_function": function, "attention_mask": real, "device": target.device, "allow_is_causal_skip": False}
    found = model_masks.build_masks((key := key_of(stripes_per_head),), **given)
    monkeypatch.setattr(model_masks, "_has_kernel", lambda *_: False)
    expected = model_masks.build_masks((key,), **given)
    assert torch.equal(found.own, expected.own) and torch.equal(found.restricted[key], expected.restricted[key])


@pytest.mark.gpu
def test_a_cuda_graph_decodes_from_a_static_cache():
    _, sparse = stock_and_sparse("llama", "cuda", window_and_sinks)
    ids, real = tokens("cuda", 2, 15), padding("cuda", 15, (0, 15), (3, 15))
    cache, latest, graph = transformers.StaticCache(sparse.config, 15), ids[:, 11:12].clone(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = sparse(ids, real).logits
        for part in ids[:, :11], latest:
            sparse(part, real, past_key_values=cache)
        with torch.cuda.graph(graph):
            logits = sparse(latest, real, past_key_values=cache).logits
        for n in range(12, 15):
            latest.copy_(ids[:, n, None])
            graph.replay()
            assert_same(logits[:, 0], expected[:, n])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_function_is_called_once_a_step_for_all_sequences(cache):
    calls = []

    def counted(q_len, kv_len):
        calls.append(q_len)
        return window_and_sinks(q_len, kv_len)

    _, sparse = stock_and_sparse("llama", "cpu", counted)
    ids, real = tokens("cpu", 3, 9), padding("cpu", 9, (0, 9), (2, 9), (5, 9))
    sparse(ids, real)
    calls.clear()
    logits = generated_logits(sparse, ids, real, cache)[1]
    assert len(calls) == logits.shape[1]


def _dense_while_short(q_len, kv_len):
    return masks.sliding_window(q_len, 11 if kv_len <= 13 else 10, kv_len=kv_len)


DEPENDENT = [
    _dense_while_short,
    lambda q_len, kv_len: masks.sliding_window(q_len, kv_len // 4, kv_len=kv_len),
    lambda q_len, kv_len: masks.sliding_window(q_len, 5 if q_len > 1 else 9, kv_len=kv_len),
    lambda q_len, kv_len: masks.global_tokens(q_len, [kv_len - 1], kv_len=kv_len),
    lambda q_len, kv_len: (
        masks.random_blocks(q_len, 0.5, block_size=4, kv_len=kv_len) | window_and_sinks(q_len, kv_len)
    ),
    lambda q_len, kv_len: masks.from_function(lambda b, h, i, j: j >= i, (q_len, kv_len)),
]


@pytest.mark.parametrize("function", [window_and_sinks, stripes_per_head, *DEPENDENT])
def test_a_function_that_depends_on_the_length_gets_each_sequences_own(function):
    assert ignores_length(key_of(function)) == (function not in DEPENDENT)
    stock, sparse = stock_and_sparse("bert", "cpu", function, num_hidden_layers=1)
    ids = tokens("cpu", 2, 20)
    logits = sparse(ids, padding("cpu", 20, (0, 20), (0, 13))).logits
    for row, length in enumerate([20, 13]):
        kept = dense_mask(function, length, False, "cpu")
        assert_same(logits[row, :length], stock(ids[row, None, :length], attention_mask=kept).logits[0])


def test_an_indexer_picks_keys(device):
    if not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"):
        pytest.skip("in this transformers, indexers compute with the dense mask")
    stock, sparse = stock_and_sparse("deepseek_v32", device)
    ids, real = tokens(device, 2, 19), padding(device, 19, (0, 19), (4, 19))
    results = [model(ids, real).logits[real.bool()] for model in (sparse, stock)]
    assert_same(*results)
    weights = (model.model.layers[0].self_attn.kv_b_proj.weight for model in (sparse, stock))
    assert_same(*(torch.autograd.grad(x.square().mean(), w) for x, w in zip(results, weights, strict=True)))
    assert_same(generated_logits(sparse, ids, real, "dynamic"), generated_logits(stock, ids, real, "dynamic"))
