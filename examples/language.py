"""What the language-model examples share: their arguments, the text and the measurements."""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer


def make_parser(description: str, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file; by default, Python's own language reference")
    parser.add_argument("--length", type=int, default=length, help="tokens in a sequence")
    parser.add_argument("--sequences", type=int, default=4, help="sequences to evaluate on")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def read_sequences(options: argparse.Namespace, count: int) -> Tensor:
    """`count` sequences from shuffled places in the text, `(count, length)`."""
    text = options.text.read_text() if options.text else " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {count * options.length} are needed")
    sequences = tokens.unfold(0, options.length, options.length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order[:count]].to(options.device)


@torch.no_grad()
def evaluate(model: nn.Module, sequences: Tensor) -> tuple[float, float]:
    """The perplexity, and the milliseconds that the layers before the output head take for one sequence."""
    model.eval()
    losses = [model(tokens[None], labels=tokens[None]).loss.item() for tokens in sequences]
    start = time.perf_counter()
    for tokens in sequences:
        model.base_model(tokens[None]).last_hidden_state.sum().item()
    return math.exp(sum(losses) / len(losses)), (time.perf_counter() - start) * 1e3 / len(sequences)
