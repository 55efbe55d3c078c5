"""A dropless mixture of experts: two sparse products serve every token, on a pattern that changes each step.

Every shape is known in advance, however the tokens are routed. Copy `MixtureOfExperts` in place of a transformer's MLP,
and add a little of its second result to the loss.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, chosen: int = 2, block_size: int = 128) -> None:
        super().__init__()
        if hidden % block_size:
            raise ValueError(f"hidden must be a multiple of {block_size}, got {hidden}")
        self.experts, self.hidden, self.chosen, self.block_size = experts, hidden, chosen, block_size
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(width, experts * hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts * hidden, width) / hidden**0.5)
        self.register_buffer(
            "expert_of_block", torch.arange(0, experts * hidden, block_size) // hidden, persistent=False
        )

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's weights and experts, `(tokens, chosen)`, and each expert's mean probability."""
        probabilities = self.router(x).softmax(-1, dtype=torch.float32)
        gates, choices = probabilities.topk(self.chosen)
        return gates.to(x.dtype), choices, probabilities.mean(0)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The output, shaped like `inputs`, and the routing's imbalance, which is 1 if all experts are equally busy."""
        x, size = inputs.flatten(0, -2), self.block_size
        if not len(x):
            return inputs, inputs.new_ones(())
        gates, choices, popularity = self.route(x)
        # Each expert gets whole blocks of consecutive rows, which its choices fill from the end.
        ranks = (choices.flatten() == torch.arange(self.experts, device=x.device)[:, None]).cumsum(1)
        counts = ranks[:, -1]
        ends = ((counts + (size - 1)) & -size).cumsum(0)
        rows = (ends[:, None] - ranks).gather(0, choices.view(1, -1)).view_as(choices)

        # There is room for the worst routing. Rows that it leaves over have no expert, and so no blocks.
        tops = torch.arange(0, choices.numel() + self.experts * (size - 1), size, device=x.device)
        layout = torch.searchsorted(ends, tops, right=True)[:, None] == self.expert_of_block
        pattern = sparsa.Pattern.from_layout(layout, size)

        grouped = x.new_zeros(pattern.shape[0], x.shape[1]).index_put_((rows,), x[:, None])
        results = F.gelu(sparsa.masked_matmul(grouped, self.up, pattern)) @ self.down
        out = (results.index_select(0, rows.flatten()).view(*rows.shape, -1) * gates[..., None]).sum(1)
        return out.view_as(inputs), (popularity * counts).sum() * (self.experts / choices.numel())

    def every_expert(self, x: Tensor) -> Tensor:
        """The same output from dense products, which run each expert on each token."""
        gates, choices, _ = self.route(x)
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
        out, imbalance = layer(x)
        loss = F.mse_loss(out, torch.sin(x @ teacher))
        if step % 20 == 0:
            torch.testing.assert_close(out, layer.every_expert(x))
            loads = layer.route(x)[1].flatten().bincount(minlength=layer.experts)
            print(f"step {step:>4}  loss {loss:.4f}  tokens per expert {loads.min()} to {loads.max()}")
        (loss + 0.01 * imbalance).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
