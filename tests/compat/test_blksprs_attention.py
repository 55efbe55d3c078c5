"""The attention functions and causal builders of blksprs 2.6, against dense float64."""

import pytest
import torch

import sparsa.compat.blksprs as bs
from sparsa.compat.blksprs import _attention
from tests.support.accuracy import assert_accurate

SIZE, LENGTH, LENGTHS = 16, 64, [64, 37, 0, 48]


def _kept(window=LENGTH, device="cpu"):
    i, lengths = torch.arange(LENGTH, device=device)[:, None], torch.tensor(LENGTHS, device=device)[:, None, None]
    return (i >= i.T) & (i - i.T < window) & (i < lengths)


def _tiles(x):
    return x.unflatten(2, (-1, SIZE)).unflatten(1, (-1, SIZE)).transpose(2, 3).flatten(3)


@pytest.mark.parametrize("window", [None, 1, 2, 16, 17, 18, 31, 32, 33, 100])
def test_causal_layouts_and_masks_keep_exactly_the_window(window, device):
    kept, lengths = _kept(window or LENGTH, device), torch.tensor(LENGTHS, device=device)
    if window is None:
        layout = bs.layouting.build_causal_self_attention_layout(lengths, SIZE)
        hidden, partial = bs.layouting.build_causal_self_attention_mask(LENGTHS, layout, SIZE)
    else:
        layout = bs.layouting.build_causal_window_self_attention_layout(lengths, SIZE, window)
        hidden, partial = bs.layouting.build_causal_window_self_attention_mask(LENGTHS, layout, SIZE, window)
    assert torch.equal(layout, _tiles(kept).any(3)) and torch.equal(partial, layout & ~_tiles(kept).all(3))
    assert torch.equal(hidden.flatten(1), ~_tiles(kept)[partial])


def test_causal_builders_check_their_input():
    build, layout = bs.layouting, bs.layouting.build_causal_self_attention_layout([48], SIZE)
    assert build.build_causal_self_attention_layout([0, 0], SIZE).shape == (2, 0, 0)
    for error, phrase, call in [
        (ValueError, "non-negative", lambda: build.build_causal_self_attention_layout([-1], SIZE)),
        (TypeError, "integer", lambda: build.build_causal_self_attention_layout([1.5], SIZE)),
        (ValueError, "positive", lambda: build.build_causal_window_self_attention_layout([1], SIZE, 0)),
        (ValueError, r"\(1, 2, 2\)", lambda: build.build_causal_self_attention_mask([20], layout, SIZE)),
        (ValueError, "outside", lambda: build.build_causal_self_attention_mask([48], layout.mT, SIZE)),
        (ValueError, "window", lambda: build.build_causal_window_self_attention_mask([48], layout, SIZE, 4)),
    ]:
        with pytest.raises(error, match=phrase):
            call()


@pytest.mark.parametrize(("terms", "window"), [(0, LENGTH), (0, 20), (1, LENGTH), (2, 20)])
def test_causal_and_relative_attention_equal_dense(terms, window, device):
    torch.manual_seed(0)
    bounds, kept = [(-3, 5), (0, 2)][:terms], _kept(window, device)
    q, k, v, grad = (torch.randn(4, LENGTH, width, device=device) for width in (16, 16, 32, 32))
    tables = torch.randn(4, sum(hi - lo + 1 for lo, hi in bounds), 16, device=device) / 4
    # With two terms, the middle entries share their coordinates and the others do not.
    places = torch.randint(12, (2, terms, 3, LENGTH), device=device)[:, :, [0, 1, 1, 2] if terms == 2 else [0] * 4]
    valid = (places > 1) | (terms < 2)

    def dense(q, k, v, tables):
        scores = q @ k.mT / 4
        for n, ((lo, hi), first) in enumerate(zip(bounds, (0, 9), strict=False)):
            rows = (places[0, n, :, :, None] - places[1, n, :, None]).clamp(lo, hi) - lo + first
            scores = scores + (q @ tables.mT).gather(2, rows) * (valid[0, n, :, :, None] & valid[1, n, :, None])
        return (scores.masked_fill(~kept, -1e30).softmax(-1) * kept) @ v

    def compressed(q, k, v, tables):
        lengths, arguments = torch.tensor(LENGTHS, device=device), []
        for x in (q, k, v):
            layout = bs.layouting.build_sparsity_layout_full(x, SIZE)
            arguments += bs.ops.to_sparse(x.where(kept.any(2, keepdim=True), torch.nan), layout, SIZE), layout
        layout = bs.layouting.build_causal_window_self_attention_layout(lengths, SIZE, window)
        arguments, keywords = (*arguments, layout, SIZE), {"causal_lengths": lengths, "layout_cache": {}}
        if window < LENGTH:
            mask = bs.layouting.build_causal_window_self_attention_mask(lengths, layout, SIZE, window)
            keywords["attention_mask"], keywords["sparsity_layout_mask"] = mask
        if terms == 0:
            out = bs.ops.flash_attention(*arguments, **keywords)
        elif terms == 1:
            out = bs.ops.flash_attention_relative_embedding(*arguments, *places[:, 0], tables, *bounds[0], **keywords)
        else:
            keywords["query_relation_validity"], keywords["key_relation_validity"] = valid
            out = bs.ops.flash_attention_relative_embeddings(*arguments, *places, tables, bounds, **keywords)
        assert len(out) == 2 * (4 + 3 + 0 + 3)  # only the rows of blocks that attend to something
        return bs.ops.to_dense(out, keywords["layout_cache"]["sparsity_layout_o"], SIZE)

    results = []
    for function, dtype in ((compressed, torch.float32), (dense, torch.float64), (dense, torch.float32)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v, tables)]
        out = function(*leaves)
        results.append((out, *torch.autograd.grad(out, leaves[: 3 + bool(terms)], grad.to(dtype))))
    for found, exact, plain in zip(*results, strict=True):
        assert_accurate(found, exact, plain)


def test_attention_checks_lengths_and_relations():
    layout, places = torch.ones(1, 1, 1), torch.zeros(1, SIZE, dtype=torch.int64)
    arguments = (*(torch.ones(1, SIZE, SIZE), layout) * 3, layout, SIZE)
    for lengths in ([17], [3, 3]):
        with pytest.raises(ValueError, match="between zero and 16"):
            bs.ops.flash_attention(*arguments, causal_lengths=torch.tensor(lengths))
    with pytest.raises(ValueError, match=r"\(1, 3, D\)"):
        bs.ops.flash_attention_relative_embedding(*arguments, places, places, torch.ones(1, 2, SIZE), 0, 2)


@pytest.mark.parametrize("extra", [{"relation_bounds": [(0, 3)]}, {"attention_bias": True}])
def test_warming_up_runs_both_passes_and_draws_no_numbers(extra, device, monkeypatch):
    calls, attention, state = [], _attention.attention, torch.get_rng_state()

    def watched(q, *arguments, **keywords):
        out = attention(q, *arguments, **keywords)
        out.register_hook(lambda grad: calls.append((q.shape, grad.shape)))
        return out

    monkeypatch.setattr(_attention, "attention", watched)
    bs.ops.flash_attention_warm_up(
        SIZE, 16, torch.float32, [(2, 20)], value_dimension=32, attention_mask=torch.bool, device=device, **extra
    )
    assert calls == [((1, 2, 32, 16), (1, 2, 32, 32))] and torch.equal(state, torch.get_rng_state())
