"""A pruned model through `save_pretrained`, and back."""

import copy
from pathlib import Path

import pytest
import torch

import sparsa

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

from tests.hf.small_models import stock_and_sparse, tokens, window  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "fixtures"
_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_KINDS = {
    "llama": ("CausalLM", {"vocab_size": 50, "tie_word_embeddings": True}),
    "gpt2": ("CausalLM", {"vocab_size": 50, "n_positions": 16}),
    "gpt_neox": ("CausalLM", {"vocab_size": 50}),
    "mixtral": ("CausalLM", {"vocab_size": 50, "num_key_value_heads": 1, "num_local_experts": 2}),
    "vit": ("ImageClassification", {"image_size": 8, "patch_size": 4, "num_labels": 8}),
}


def _fresh(kind):
    head, settings = _KINDS[kind]
    config = transformers.AutoConfig.for_model(kind, **_SMALL, **settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def _logits(model):
    x = torch.arange(192.0).sin().view(1, 3, 8, 8) if model.config.model_type == "vit" else torch.arange(3, 12)[None]
    return model(x).logits


def _pruned(kind, block_size=4):
    sparsa.prune(model := _fresh(kind), 0.5, block_size)
    return model


@pytest.mark.parametrize("kind", _KINDS)
def test_round_trip(kind, tmp_path):
    model = _pruned(kind, 1 if kind == "llama" else 4)
    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    loaded = sparsa.hf.from_pretrained(tmp_path / "shards")
    assert type(loaded) is type(model) and torch.equal(_logits(loaded), _logits(model))
    assert kind != "llama" or loaded.lm_head.weight is loaded.model.embed_tokens.weight
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path / "shards")

    loaded.save_pretrained(tmp_path / "whole")
    sparsa.load_state_dict(fresh := _fresh(kind), load_file(tmp_path / "whole" / "model.safetensors"))
    assert torch.equal(_logits(fresh), _logits(model))

    sparsa.densify(loaded).save_pretrained(tmp_path / "dense")
    torch.testing.assert_close(_logits(type(model).from_pretrained(tmp_path / "dense")), _logits(model))


def test_keywords_reach_transformers(tmp_path):
    (model := _pruned("llama")).save_pretrained(tmp_path)
    loaded = sparsa.hf.from_pretrained(tmp_path, dtype=torch.float64, attn_implementation="sparsa")
    assert loaded.config._attn_implementation == "sparsa" and all(x.requires_grad for x in loaded.parameters())
    torch.testing.assert_close(_logits(loaded), _logits(model.double()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["pretrained_0.1", "pretrained_v1"])
def test_released_folders(name):
    """The first has renamed keys, and no marker."""
    logits = torch.load(FIXTURES / name / "logits.pt")
    torch.testing.assert_close(_logits(sparsa.hf.from_pretrained(FIXTURES / name)), logits)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("weight", lambda x: x + 1, "format 1, got 2"),
        ("values", lambda x: x[1:], "up_proj.*values must have shape"),
        ("values", None, "up_proj"),
        ("_extra_state", lambda x: x.flip(0), "up_proj"),
    ],
)
def test_a_damaged_file(tmp_path, key, damage, message):
    _pruned("llama").save_pretrained(tmp_path)
    state, key = load_file(tmp_path / "model.safetensors"), f"model.layers.0.mlp.up_proj.{key}"
    saved = state.pop(key)
    save_file(state | ({key: damage(saved)} if damage else {}), tmp_path / "damaged", {"format": "pt"})
    (tmp_path / "damaged").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        sparsa.hf.from_pretrained(tmp_path)


def test_saving_a_masked_model_warns(tmp_path):
    with pytest.warns(UserWarning, match="mask is not saved"):
        stock_and_sparse("llama", "cpu", window)[1].save_pretrained(tmp_path)


def test_trainer_resumes_a_pruned_model_and_refuses_a_dense_one(tmp_path):
    pytest.importorskip("accelerate")
    rows, start = [{"input_ids": row, "labels": row} for row in tokens("cpu", 8, 6)], _pruned("llama")

    def trained(model, **resume):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(**resume)
        return _logits(model.eval())

    whole, halfway = trained(copy.deepcopy(start)), {"resume_from_checkpoint": str(tmp_path / "checkpoint-2")}
    assert not torch.equal(whole, _logits(start))
    torch.testing.assert_close(trained(_pruned("llama"), **halfway), whole, atol=1e-7, rtol=0)
    with pytest.raises(RuntimeError, match="size mismatch"):
        trained(_fresh("llama"), **halfway)


def test_lora_trains_on_a_pruned_model_and_saves(tmp_path):
    peft = pytest.importorskip("peft")
    config, base, ids = (
        peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]),
        _pruned("llama"),
        tokens("cpu", 2, 6),
    )
    config._register_custom_module({sparsa.nn.SparseLinear: peft.tuners.lora.Linear})
    model = peft.get_peft_model(copy.deepcopy(base), config)
    optimizer, first = torch.optim.SGD(model.parameters(), 1.0), model(ids, labels=ids).loss
    first.backward()
    optimizer.step()
    assert model(ids, labels=ids).loss < first
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path, config=config)
    expected = _logits(model)
    assert torch.equal(_logits(loaded), expected)
    torch.testing.assert_close(_logits(sparsa.densify(loaded).merge_and_unload()), expected)


def test_prune_leaves_adapters_alone():
    peft = pytest.importorskip("peft")
    report = sparsa.prune(peft.get_peft_model(_fresh("llama"), peft.LoraConfig(r=4, target_modules=["q_proj"])), 0.5, 2)
    assert sum(reason == "it is an adapter" for reason in report.skipped.values()) == 2
    assert not any("lora" in name for name in report.layers) and any("base_layer" in name for name in report.layers)


def test_the_report_names_what_stayed_dense():
    report = sparsa.prune(model := _fresh("mixtral"), 0.5, 1, include="*.self_attn.*")
    assert report.dense["model.layers.*.mlp.experts.down_proj"] == (512, "MixtralExperts is no linear layer")
    assert report.dense["lm_head.weight"] == (800, "not included")
    assert report.model_sparsity == pytest.approx(1 - model.num_parameters() / _fresh("mixtral").num_parameters())
    assert "4 of 4 layers take more bytes" in str(report) and "slower than dense ones on a CPU" in str(report)
    assert not sparsa.prune(_fresh("mixtral"), 0.5, 4).notes
