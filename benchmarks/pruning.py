"""A pretrained model's perplexity after its decoder's linear layers are pruned, as a multiple of the dense one's.

It is calibrated, tuned and judged on different parts of Python's language reference. It downloads the model, and takes
about half an hour on two cores.
"""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import sparsa
from benchmarks.harness import Options, Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH, _JUDGED, _CALIBRATING, _TUNING = 256, 8, 32, 40  # tokens in a sequence, then sequences


@torch.no_grad()
def _perplexity(model: nn.Module, sequences: Tensor) -> float:
    return math.exp(sum(model.eval()(x, labels=x).loss.item() for x in sequences) / len(sequences))


def _tune(model: nn.Module, sequences: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-4, fused=True)
    for x in sequences:
        model(x, labels=x).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cases = {f"block {size}, {share:.0%}": (size, share) for size, share in itertools.product((1, 8, 32), (0.2, 0.5))}
    if not any(map(options.wants, cases)):
        return
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device)
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    sequences = tokens.unfold(0, _LENGTH, _LENGTH)[:, None].to(options.device)
    # Topics repeat passages, so the judged text is the last quarter's, and the rest comes from the first half.
    judged = sequences[-len(sequences) // 4 :: len(sequences) // (4 * _JUDGED)][:_JUDGED]
    learned = sequences[torch.randperm(len(sequences) // 2)]
    before = _perplexity(dense, judged)
    for case, (size, share) in cases.items():
        if options.wants(case):
            sparsa.prune(model := copy.deepcopy(dense), share, size, "model.layers.*")
            extra: dict[str, float | str] = {
                "dense perplexity": before,
                "by magnitude": _perplexity(model, judged) / before,
            }
            model, start = copy.deepcopy(dense), time.perf_counter()
            sparsa.prune(model, share, size, "model.layers.*", calibration=list(learned[:_CALIBRATING]))
            extra["seconds"], calibrated = time.perf_counter() - start, _perplexity(model, judged) / before
            _tune(model, learned[_CALIBRATING:][:_TUNING])
            yield Row(case, calibrated, unit="x", extra=extra | {"then tuned": _perplexity(model, judged) / before})
