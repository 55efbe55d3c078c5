"""A video transformer's attention layer under a sliding-tile mask, with text tokens after the video's.

python examples/video_attention.py
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa


class Attention(nn.Module):
    """An ordinary layer: only the mask that it is given is sparse."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(size)
        self.to_qkv, self.to_out = nn.Linear(heads * size, 3 * heads * size), nn.Linear(heads * size, heads * size)

    def forward(self, x: Tensor, mask: Tensor | None = None, queries: slice = slice(None)) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, self.heads, -1)).transpose(1, 3).unbind(2)
        out = F.scaled_dot_product_attention(self.norm(q[:, :, queries]), self.norm(k), v, attn_mask=mask)
        return self.to_out(out.transpose(1, 2).flatten(2))


def milliseconds(call: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()[0, 0, 0].item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return 1e3 * sorted(times[1:])[1]


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, nargs=3, default=(24, 32, 48) if on_gpu else (12, 24, 32))
    parser.add_argument("--tile", type=int, nargs=3, default=(4, 4, 8) if on_gpu else (2, 4, 4))
    parser.add_argument("--text", type=int, default=77)
    options = parser.parse_args()
    device, dtype, heads, size = ("cuda", torch.bfloat16, 12, 128) if on_gpu else ("cpu", torch.float32, 2, 64)

    # Tokens stay in row order: frame, row, column. Each tile sees the 3 x 3 x 3 tiles around it, and the text.
    window = [3 * side for side in options.tile]
    mask = sparsa.masks.neighborhood(options.grid, window, stride=options.tile, device=device)
    mask = F.pad(mask, (0, options.text, 0, options.text), value=True)

    layer = Attention(heads, size).to(device, dtype)
    x = torch.randn(1, math.prod(options.grid) + options.text, heads * size, device=device, dtype=dtype)
    out, sample = layer(x, mask), slice(None, None, x.shape[1] // 256 + 1)
    sparse, dense = milliseconds(lambda: layer(x, mask)), milliseconds(lambda: layer(x))
    expected = layer.double()(x.double(), mask[sample].to_dense(), sample)
    error = ((out[:, sample] - expected).norm() / expected.norm()).item()
    assert error < (2e-2 if on_gpu else 1e-5), error
    print(f"{x.shape[1]} tokens, density {mask.density:.3f}, error {error:.1e} against a dense mask in float64")
    print(f"sparse {sparse:.2f} ms, dense {dense:.2f} ms, speed-up {dense / sparse:.1f}")


if __name__ == "__main__":
    main()
