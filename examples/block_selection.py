"""A small model learns to copy a sequence, with each query attending to its own block and a few that it chooses."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa

VOCABULARY, HEADS, SIZE, BLOCK, KEEP = 32, 2, 32, 8, 3


class Model(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        width = HEADS * SIZE
        self.embed, self.positions = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.randn(length, width))
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor, as_dense: bool = False) -> Tensor:
        q, k, v = self.qkv(self.embed(tokens) + self.positions).unflatten(2, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        # No later token affects a query's choice, so the model cannot learn to read ahead.
        mask = sparsa.masks.top_blocks(q, k, KEEP, block_size=BLOCK, causal=True, per_query=True)
        out = F.scaled_dot_product_attention(q, k, v, mask.to_dense() if as_dense else mask)
        return self.head(out.transpose(1, 2).flatten(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", type=int, default=32, help="the length of the sequence that is copied")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, half = Model(2 * options.half).to(options.device), options.half
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def loss_of(tokens: Tensor, as_dense: bool = False) -> Tensor:
        return F.cross_entropy(model(tokens, as_dense)[:, half:-1].mT, tokens[:, half + 1 :])

    for step in range(options.steps + 1):
        tokens = torch.randint(VOCABULARY, (16, half), device=options.device).repeat(1, 2)
        optimizer.zero_grad()
        (loss := loss_of(tokens)).backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}, loss {loss.item():.3f}")
    sparse, dense = (torch.autograd.grad(loss_of(tokens, x), model.qkv.weight)[0] for x in (False, True))
    print(f"gradient error {(sparse - dense).norm() / dense.norm():.1e} against dense attention")


if __name__ == "__main__":
    main()
