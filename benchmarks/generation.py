"""transformers' `generate`, by the wall clock, beside the same random Llama with PyTorch's attention.

On a CPU only the rows with a dynamic cache run, with a model an eighth as wide.
"""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import sparsa
from benchmarks.harness import Options, Row
from sparsa import masks

_NEW_TOKENS, _ROUNDS = 24, 3
_TOLERANCE = {torch.bfloat16: 0.03, torch.float32: 1e-4}


def window_with_sinks(q_len: int, kv_len: int) -> sparsa.Mask:
    sinks = masks.global_tokens(q_len, range(min(4, kv_len)), kv_len=kv_len)
    return masks.sliding_window(q_len, 1023, kv_len=kv_len) | sinks


class _Clock:
    """A streamer, which is handed the prompt and then each new token once the host has it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _llama(device: torch.device, width: int, layers: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=4 * width, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=max(4, width // 128), num_key_value_heads=max(1, width // 512), eos_token_id=None,
        pad_token_id=0, max_position_embeddings=1 << 17,
    )  # fmt: skip
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=dtype).to(device).eval()


@torch.no_grad()
def _check(ours: Any, stock: Any, mask: Any, ids: Tensor, real: Tensor, settings: dict[str, Any]) -> None:
    """The last logits against a full pass: stock's with a dense mask, or sparsa's where that is too large."""
    out = ours.generate(ids, attention_mask=real, output_logits=True, return_dict_in_generate=True, **settings)
    alone = out.sequences[-1:, int((real[-1] == 0).sum()) : -1]
    length, kept = alone.shape[1], None
    if mask is not None and length <= 8192:
        kept = mask(length, length).to_dense().tril().to(ids.device)[None, None]
    expected = (stock if length <= 8192 else ours)(alone, attention_mask=kept, logits_to_keep=1).logits[0, -1].float()
    error = float((out.logits[-1][-1] - expected).norm() / expected.norm())
    if not error < _TOLERANCE[ours.dtype]:
        raise AssertionError(f"the logits are off by {error}")


def _row(case: str, stock: Any, mask: Any, lengths: list[int], is_static: bool, target: float) -> Row:
    """With a static cache, which transformers compiles into CUDA graphs, only the steps after the prompt count."""
    ours, device = sparsa.hf.enable(copy.deepcopy(stock), mask), stock.device
    ids = torch.randint(1, stock.config.vocab_size, (len(lengths), max(lengths)), device=device)
    real = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long().to(device)
    settings = {
        "max_new_tokens": _NEW_TOKENS,
        "do_sample": False,
        "cache_implementation": "static" if is_static else None,
    }
    times: dict[str, list[float]] = {"sparsa": [], "sdpa": []}
    for _ in range(1 + _ROUNDS):
        for model, own in zip((ours, stock), times.values(), strict=True):
            clock, start = _Clock(), time.perf_counter()
            model.generate(ids, attention_mask=real, streamer=clock, **settings)
            own.append((clock.times[-1] - (clock.times[1] if is_static else start)) * 1e3)
    _check(ours, stock, mask, ids, real, settings)
    return Row(case, statistics.median(times["sparsa"][1:]), {"sdpa": statistics.median(times["sdpa"][1:])}, target)


def run(options: Options) -> Iterator[Row]:
    is_gpu, shrink = options.device.type == "cuda", 128 if options.toy else 1
    cases = {
        "generate": (None, [4000], False, 1),
        "generate, padded, window": (window_with_sinks, [2000, 700, 1100, 1500], False, 1),
        "generate, static, window": (window_with_sinks, [65536], True, 2),
    }
    for case, (mask, lengths, is_static, target) in cases.items():
        if options.wants(case) and (is_gpu or options.toy or not is_static):
            stock = _llama(options.device, *((64, 1) if options.toy else (2048 if is_gpu else 256, 8)))
            yield _row(case, stock, mask, [n // shrink for n in lengths], is_static, target)
