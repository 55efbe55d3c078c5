"""Small models with random weights, each beside a copy that uses sparsa."""

import copy

import torch
import transformers

import sparsa
from sparsa import masks

VOCABULARY = 50
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,  # Large enough that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = _COMMON | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
_SETTINGS = {
    "gpt2": _COMMON | {"scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 9},
    "gemma2": _GROUPED | {"sliding_window": 9, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": _GROUPED
    | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
    "llama4_text": _GROUPED | {"attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 32},
    "deepseek_v32": _COMMON
    | {"intermediate_size": 32, "num_key_value_heads": 2, "first_k_dense_replace": 2, "q_lora_rank": 16}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "index_topk": 5}
    | {"index_head_dim": 16, "index_n_heads": 8},
    "bert": _COMMON | {"intermediate_size": 32},
    "modernbert": _COMMON | {"intermediate_size": 32, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "bart": _COMMON
    | {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "forced_eos_token_id": None},
    "t5": _COMMON | {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}
_HEADS = {"bert": "MaskedLM", "modernbert": "MaskedLM", "bart": "Seq2SeqLM", "t5": "Seq2SeqLM"}
DECODERS = ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "llama4_text"]
ENCODERS = ["bert", "modernbert"]


def stock_and_sparse(kind, device, mask=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **_SETTINGS[kind] | settings)
    head = getattr(transformers, "AutoModelFor" + _HEADS.get(kind, "CausalLM"))
    stock = head.from_config(config, attn_implementation="eager").to(device).eval()
    return stock, sparsa.hf.enable(copy.deepcopy(stock), mask)


def window(q_len, kv_len):
    return masks.sliding_window(q_len, 5, 3, kv_len=kv_len)


def window_and_sinks(q_len, kv_len):
    return window(q_len, kv_len) | masks.global_tokens(q_len, range(min(2, kv_len)), kv_len=kv_len)


def stripes_per_head(q_len, kv_len):
    def keeps(b, h, i, j):
        return (j % (h + 2) == 0) | (j == i + kv_len - q_len)

    return masks.from_function(keeps, (1, 2, q_len, kv_len))


def tokens(device, *shape):
    return torch.randint(3, VOCABULARY, shape).to(device)


def padding(device, length, *spans):
    positions = torch.arange(length)
    return torch.stack([(start <= positions) & (positions < stop) for start, stop in spans]).long().to(device)


def dense_mask(mask, length, causal, device):
    """What the stock model needs to apply the mask function to one sequence."""
    kept = mask(length, length).to_dense().to(device).reshape(1, -1, length, length)
    return torch.where(kept.tril() if causal else kept, 0, -torch.inf)
