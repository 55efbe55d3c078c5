"""Pretrained models on real text. They are downloaded once, and skipped where they cannot be."""

import copy

import pytest
import torch

import sparsa

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained
TEXTS = [
    "A sparse matrix is one in which most entries are zero, so that storing only the others saves memory and time.",
    "The kettle had just boiled.",
]


def _load(kind, name, device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device).eval().requires_grad_(False), tokenizer


@pytest.mark.parametrize(
    ("kind", "name"),
    [("AutoModelForCausalLM", "distilbert/distilgpt2"), ("AutoModelForMaskedLM", "google-bert/bert-base-uncased")],
)
def test_logits_match_the_stock_model(kind, name, device):
    model, tokenizer = _load(getattr(transformers, kind), name, device)
    batches = [
        tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(device) for side in ("left", "right")
    ]
    batches.append(tokenizer(TEXTS[:1], return_tensors="pt").to(device))
    expected = [model(**batch).logits[batch.attention_mask.bool()] for batch in batches]
    sparsa.hf.enable(model)
    for batch, logits in zip(batches, expected, strict=True):
        torch.testing.assert_close(model(**batch).logits[batch.attention_mask.bool()], logits, atol=1e-3, rtol=0)


def test_a_pruned_model_is_the_dense_one_with_zeros(device):
    dense, tokenizer = _load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", device)
    report = sparsa.prune(pruned := copy.deepcopy(dense), 0.5)
    assert len(report.layers) == 24 and "tied" in report.skipped["lm_head"]
    for name in report.layers:
        dense.get_submodule(name).weight.mul_(pruned.get_submodule(name).pattern.to_dense().mT)
    batch = tokenizer(TEXTS[:1], return_tensors="pt").to(device)
    torch.testing.assert_close(pruned(**batch).logits, dense(**batch).logits, atol=1e-3, rtol=0)
