"""Generation from a paged cache, where each step reads only the pages whose mean key best matches its query."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsa

PAGE, HEADS, KEY_HEADS, SIZE, VOCABULARY = 16, 8, 2, 64, 256


class PagedCache:
    """A pool of pages in FlashAttention's layout, which sequences take as they grow."""

    def __init__(self, batch: int, pages_each: int) -> None:
        self.pool = torch.full((2, batch * pages_each, PAGE, KEY_HEADS, SIZE), torch.nan)
        self.key_sums = torch.zeros(batch * pages_each, KEY_HEADS, SIZE)
        self.table, self.lengths = torch.full((batch, pages_each), -1), torch.zeros(batch, dtype=torch.int64)
        self.free = torch.randperm(batch * pages_each).tolist()

    def append(self, item: int, k: Tensor, v: Tensor) -> None:
        positions = self.lengths[item] + torch.arange(len(k))
        for place in (positions[positions % PAGE == 0] // PAGE).tolist():
            self.table[item, place] = self.free.pop()
        pages = self.table[item, positions // PAGE]
        self.pool[:, pages, positions % PAGE] = torch.stack([k, v])
        self.key_sums.index_add_(0, pages, k)
        self.lengths[item] += len(k)

    def best_pages(self, q: Tensor, keep: int) -> Tensor:
        """`(B, key heads, 1, keep)` places in the table: the last page, and the best full ones."""
        last = ((self.lengths - 1) // PAGE).view(-1, 1, 1)
        scores = torch.einsum("bhgd,bphd->bhp", q.view(len(q), KEY_HEADS, -1, SIZE), self.key_sums[self.table])
        places = torch.arange(self.table.shape[1])
        scores = scores.masked_fill(places > last, -torch.inf).masked_fill(places == last, torch.inf)
        return scores.topk(min(keep, len(places))).indices[:, :, None]


def dense_step(q: Tensor, cache: PagedCache, chosen: Tensor) -> Tensor:
    k, v = cache.pool[:, cache.table].flatten(2, 3).transpose(2, 3).nan_to_num()
    keys = torch.arange(k.shape[2])
    kept = (chosen[..., None] == keys // PAGE).any(3) & (keys < cache.lengths.view(-1, 1, 1, 1))
    return F.scaled_dot_product_attention(q, k, v, kept.repeat_interleave(HEADS // KEY_HEADS, 1), enable_gqa=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[1000, 37, 400], help="their lengths")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--keep", type=int, default=8, help="pages for each key head")
    options = parser.parse_args()
    torch.manual_seed(0)
    embed, head = nn.Embedding(VOCABULARY, (HEADS + 2 * KEY_HEADS) * SIZE), nn.Linear(HEADS * SIZE, VOCABULARY)

    def project(tokens: Tensor) -> tuple[Tensor, ...]:
        return embed(tokens).unflatten(1, (-1, SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], 1)

    pages_each = (max(options.prompts) + options.steps) // PAGE + 1
    cache, error = PagedCache(len(options.prompts), pages_each), 0.0
    for item, length in enumerate(options.prompts):
        cache.append(item, *project(torch.randint(VOCABULARY, (length,)))[1:])
    tokens = torch.randint(VOCABULARY, (len(options.prompts),))
    for _ in range(options.steps):
        q, k, v = project(tokens)
        for item in range(len(tokens)):
            cache.append(item, k[item, None], v[item, None])
        q, chosen = q[:, :, None], cache.best_pages(q, options.keep)
        mask = sparsa.masks.selected(chosen, pages_each * PAGE, block_size=PAGE)
        out = sparsa.attention(q, *cache.pool.transpose(2, 3), mask, kv_lengths=cache.lengths, page_table=cache.table)
        error = max((out - dense_step(q, cache, chosen)).abs().nan_to_num(torch.inf).max().item(), error)
        tokens = head(out.flatten(1)).argmax(1)
    print(f"lengths {cache.lengths.tolist()}, greatest error {error:.1e} against dense attention")


if __name__ == "__main__":
    main()
