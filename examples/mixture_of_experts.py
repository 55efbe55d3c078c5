"""A dropless mixture of experts: two sparse products serve every token, on a pattern that changes each step."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, chosen: int = 2, block_size: int = 64) -> None:
        super().__init__()
        if hidden % block_size:
            raise ValueError(f"hidden must be a multiple of {block_size}, got {hidden}")
        self.experts, self.hidden, self.chosen, self.block_size = experts, hidden, chosen, block_size
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(width, experts * hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts * hidden, width) / hidden**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, `(tokens, chosen)`."""
        return self.router(x).softmax(-1).topk(self.chosen)

    def forward(self, x: Tensor) -> Tensor:
        gates, choices = self.route(x)
        # Tokens are sorted by expert, and each expert's run is padded to whole blocks.
        experts, order = choices.flatten().sort()
        counts = experts.bincount(minlength=self.experts)
        blocks = -(-counts // self.block_size)
        padding = blocks * self.block_size - counts
        rows = torch.arange(len(order), device=x.device) + (padding.cumsum(0) - padding)[experts]
        tokens = order // self.chosen

        owners = torch.arange(self.experts, device=x.device)
        layout = owners.repeat_interleave(blocks)[:, None] == owners.repeat_interleave(self.hidden // self.block_size)
        pattern = sparsa.Pattern.from_layout(layout, self.block_size)
        grouped = x.new_zeros(pattern.shape[0], x.shape[1]).index_copy(0, rows, x[tokens])
        results = F.gelu(sparsa.masked_matmul(grouped, self.up, pattern)) @ self.down
        return torch.zeros_like(x).index_add(0, tokens, results[rows] * gates.flatten()[order, None])

    def every_expert(self, x: Tensor) -> Tensor:
        """The same result from dense products, which run each expert on each token."""
        gates, choices = self.route(x)
        weights = x.new_zeros(len(x), self.experts).scatter(1, choices, gates)
        return (F.gelu(x @ self.up) * weights.repeat_interleave(self.hidden, 1)) @ self.down


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    layer = MixtureOfExperts(width=64, hidden=128, experts=16).to(options.device)
    teacher = torch.randn(64, 64, device=options.device) / 8
    optimizer = torch.optim.AdamW(layer.parameters(), 5e-3)
    for step in range(options.steps + 1):
        x = torch.randn(2048, 64, device=options.device)
        out = layer(x)
        loss = F.mse_loss(out, torch.sin(x @ teacher))
        if step % 20 == 0:
            torch.testing.assert_close(out, layer.every_expert(x))
            loads = layer.route(x)[1].flatten().bincount(minlength=layer.experts)
            print(f"step {step:>4}  loss {loss:.4f}  tokens per expert {loads.min()} to {loads.max()}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
