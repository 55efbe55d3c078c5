"""Prunes a pretrained language model's MLPs, fine-tunes it briefly, saves it and loads it into a fresh model."""

import tempfile
from pathlib import Path

import torch
from language import evaluate, make_parser, read_sequences
from safetensors.torch import load_file, save_model
from torch import nn
from transformers import AutoModelForCausalLM

import sparsa


def main() -> None:
    parser = make_parser(__doc__, length=256)
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    torch.manual_seed(0)
    sequences = read_sequences(options, options.sequences + options.steps)
    held_out, training = sequences[: options.sequences], sequences[options.sequences :]
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)

    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(folder, "model.safetensors"), []

        def save_and_measure(stage: str, model: nn.Module) -> None:
            save_model(model, str(path))
            perplexity, milliseconds = evaluate(model, held_out)
            rows.append(f"{stage:<12}{perplexity:>12.2f}{path.stat().st_size / 1e6:>10.1f}{milliseconds:>10.1f}")

        save_and_measure("dense", model)
        print(sparsa.prune(model, options.sparsity, options.block_size, include="*.mlp.*"))
        save_and_measure("pruned", model)

        optimizer = torch.optim.AdamW(model.train().parameters(), 2e-4)
        for tokens in training:
            model(tokens[None], labels=tokens[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        save_and_measure("fine-tuned", model)

        fresh = AutoModelForCausalLM.from_config(model.config).to(options.device)
        sparsa.load_state_dict(fresh, load_file(path))
        save_and_measure("reloaded", fresh)
    print(f"\n{'':<12}{'perplexity':>12}{'MB':>10}{'ms':>10}", *rows, sep="\n")


if __name__ == "__main__":
    main()
