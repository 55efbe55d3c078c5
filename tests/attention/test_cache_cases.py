"""Random steps over a cache, with features in combination. `SPARSA_TEST_CASES` sets their number."""

import os
import random

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.oracle import dense_attention
from tests.support.accuracy import assert_accurate


def _mask(draw, lead, rows, capacity, device):
    """Of `rows` by `capacity`."""

    def chosen():
        size = draw.choice([1, 3, 16, 64])
        indices = torch.randint(-1, capacity // size + 2, (*lead, rows, draw.choice([1, 4, 70])), device=device)
        return masks.selected(indices, capacity, block_size=size, causal=draw.random() < 0.5)

    def window():
        return masks.sliding_window(rows, draw.randrange(100), draw.choice([0, 3]), kv_len=capacity, device=device)

    def blocks():
        size = draw.choice([1, 16, 64])
        return masks.random_blocks(rows, 0.4, block_size=size, kv_len=capacity, device=device)

    ids = torch.randint(3, (capacity,), device=device).sort().values
    kinds = [
        chosen,
        window,
        blocks,
        lambda: chosen() | window() | masks.global_tokens(rows, [0], kv_len=capacity, device=device),
        lambda: (chosen() & ~window()) | blocks() | chosen(),
        lambda: ~chosen() & masks.segments(ids[:rows] if rows <= capacity else ids[:1].repeat(rows), kv_ids=ids),
        lambda: torch.rand(*lead, draw.choice([1, rows]), capacity, device=device) < 0.3,
    ]
    return draw.choice(kinds)()


def _as_pages(x, table, size):
    """NaN in every page that is not in the table."""
    pool = x.new_full((table.numel() + 2, size, x.shape[1], x.shape[3]), torch.nan)
    pool[table] = x.transpose(1, 2).unflatten(1, (-1, size))
    return pool.transpose(1, 2)


def _options(draw, batch, heads, capacity, device):
    gate = torch.randn(batch, capacity, device=device)
    known = {
        "scale": 0.3,
        "softcap": 4.0,
        "out_scale": 0.5,
        "sinks": torch.randn(heads, device=device),
        "alibi_slopes": torch.rand(batch, heads, device=device) / 16,
        "bias": torch.randn(heads, draw.choice([1, capacity]), capacity, device=device),
        "score_mod": lambda s, b, h, i, j: s + gate[b, j] * ((i + h) % 3) - gate[b, i],
    }
    return {name: x for name, x in known.items() if draw.random() < 0.2}


def _expected(q, k, v, allowed, lengths, options, dtype):
    """Each item's queries are placed at their positions in a full pass."""
    (batch, heads, q_len, _), capacity = q.shape, k.shape[2]
    positions = lengths[:, None] - q_len + torch.arange(q_len, device=q.device)
    places, items = positions.where(positions >= 0, capacity), torch.arange(batch, device=q.device)[:, None]
    full = q.new_zeros(batch, heads, capacity + 1, q.shape[3])
    full[items, :, places] = q.transpose(1, 2)
    allowed = allowed.repeat_interleave(heads // allowed.shape[1], 1).expand(batch, -1, -1, -1)
    if allowed.shape[2] != capacity:
        rows, allowed = allowed.expand(-1, -1, q_len, -1), allowed.new_zeros(batch, heads, capacity + 1, capacity)
        allowed[items, :, places] = rows.transpose(1, 2)
    allowed = allowed[:, :, :capacity] & (torch.arange(capacity, device=q.device) < lengths.view(-1, 1, 1, 1))
    options = {name: x.to(dtype) if torch.is_tensor(x) else x for name, x in options.items()}
    for name in options.keys() & {"sinks", "alibi_slopes"}:
        options[name] = options[name][..., None, None].expand(batch, heads, capacity, 1)
    out, lse = dense_attention(full[:, :, :capacity].to(dtype), k.to(dtype), v.to(dtype), allowed, **options)
    of_nothing = options["sinks"][:, :, :1, 0] if "sinks" in options else lse[:, :, :1] * 0 - torch.inf
    out, lse = (
        torch.cat([out, 0 * out[:, :, :1]], 2),
        torch.cat([lse, of_nothing.nan_to_num(-torch.inf, None, -torch.inf)], 2),
    )
    return out[items, :, places].transpose(1, 2), lse[items, :, places].transpose(1, 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSA_TEST_CASES", 8))))
def test_a_random_step_equals_those_rows_of_the_full_pass(seed, target):
    draw, device = random.Random(seed), target.device
    torch.manual_seed(seed)
    dtype, batch, key_heads = draw.choice(target.dtypes), draw.choice([1, 2, 3]), draw.choice([1, 2])
    heads, page = key_heads * draw.choice([1, 3, 4]), draw.choice([1, 7, 16, 100])
    capacity = page * -(-draw.choice([20, 130, 400]) // page)
    q_len = draw.choice([1, 1, 2, 5, 9 if target.interpreted else 70])
    size, v_size, is_latent = draw.choice([(32, 32, False), (40, 32, True), (32, 32, True), (80, 24, False)])
    q = torch.randn(batch, q_len, heads, size, device=device, dtype=dtype).transpose(1, 2)
    k = torch.randn(batch, key_heads, capacity, size, device=device, dtype=dtype)
    v = k[..., :v_size] if is_latent else torch.randn_like(k[..., :v_size])
    given = [draw.choice([draw.randrange(capacity), draw.randrange(4), capacity + 3, -1]) for _ in range(batch)]
    given = torch.tensor(given, device=device, dtype=draw.choice([torch.int32, torch.int64]))
    lengths, lead = given.clamp(0, capacity), (draw.choice([1, batch]), draw.choice([1, key_heads, heads]))
    mask = draw.choice([None, "causal", *[draw.choice([q_len, capacity])] * 6])
    allowed = torch.ones(capacity, capacity, dtype=torch.bool, device=device).tril(0 if mask else capacity)
    if isinstance(mask, int):
        allowed = (mask := _mask(draw, lead, mask, capacity, device)).to_dense()

    is_unused = (torch.arange(capacity, device=device) >= lengths[:, None])[:, None, :, None]
    caches, table = [x.masked_fill(is_unused, torch.nan) for x in (k, v)], None
    if draw.random() < 0.6:
        table = torch.randperm(batch * capacity // page, device=device).view(-1, batch).T
        caches = [_as_pages(x, table, page) for x in caches]
        table = table.masked_fill(is_unused[:, 0, ::page, 0], -(2**31)).to(given.dtype)
    caches[1] = caches[0][..., :v_size] if is_latent else caches[1]
    options = _options(draw, batch, heads, capacity, device)
    actual = sparsa.attention(q, *caches, mask, kv_lengths=given, page_table=table, return_lse=True, **options)
    allowed = allowed[(None,) * (4 - allowed.dim())]
    exact, plain = (_expected(q, k, v, allowed, lengths, options, x) for x in (torch.float64, dtype))
    for results in zip(actual, exact, plain, strict=True):
        assert_accurate(*results)
