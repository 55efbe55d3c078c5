"""`kv_lengths` and `page_table`: any step equals those rows of the full pass."""

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.oracle import dense_attention
from tests.support.accuracy import assert_accurate

LENGTH, PAGE = 40, 8
IDS = torch.arange(LENGTH) // 13
FAMILIES = {
    "none": lambda: None,
    "window and sinks": lambda: masks.sliding_window(LENGTH, 5) | masks.global_tokens(LENGTH, [0, 1]),
    "dilated": lambda: masks.dilated(LENGTH, 20, step=3),
    "documents": lambda: masks.documents([[7, 33], [30, 10], [40, 0]], causal=True),
    "segments": lambda: masks.segments(IDS),
    "padding": lambda: masks.padding([3, 40, 20], LENGTH),
    "prefix": lambda: masks.prefix_lm(LENGTH, 9),
    "blocks": lambda: masks.random_blocks(LENGTH, 0.5, block_size=4, heads=4),
    "grid": lambda: masks.neighborhood((5, 8), (3, 3)),
    "lines": lambda: masks.vertical_slash(LENGTH, [2, 17], [0, 1, 9]),
    "function": lambda: masks.from_function(lambda b, h, i, j: IDS[i] >= IDS[j] + j % 2, (LENGTH, LENGTH)),
    "selected": lambda: masks.selected(torch.randint(-1, 10, (3, 2, LENGTH, 3)), LENGTH, block_size=4),
    "pattern": lambda: masks.causal(LENGTH).pattern,
    "dense": lambda: torch.rand(3, 1, LENGTH, LENGTH) < 0.5,
}


def _sequences(device):
    return [torch.randn(3, heads, LENGTH, 32, device=device) for heads in (4, 2, 2)]


def _unfilled(x, lengths):
    return x.masked_fill((torch.arange(LENGTH, device=x.device) >= lengths[:, None])[:, None, :, None], torch.nan)


def _paged(k, v, lengths):
    """Shuffled pages in FlashAttention's layout, with NaN in unused slots and a wild number in each unused entry."""
    table = torch.randperm(20, device=k.device)[:15].view(3, 5)
    caches = [x.new_full((20, PAGE, 2, 32), torch.nan) for x in (k, v)]
    for cache, x in zip(caches, (k, v), strict=True):
        cache[table] = _unfilled(x, lengths).transpose(1, 2).unflatten(1, (5, PAGE))
    unused = torch.arange(0, LENGTH, PAGE, device=k.device) >= lengths[:, None]
    return *(x.transpose(1, 2) for x in caches), table.masked_fill(unused, 10**9).int()


def _rows(x, lengths, count):
    """Each item's last `count` rows before its length, and which of them are at negative positions."""
    positions = lengths[:, None] - count + torch.arange(count, device=x.device)
    return torch.stack([own[:, at.clamp(min=0)] for own, at in zip(x, positions, strict=True)]), positions < 0


def _expected(inputs, allowed, lengths, count, **options):
    """The rows of the full pass, in float64 and in float32."""
    allowed = allowed & (torch.arange(LENGTH, device=lengths.device) < lengths.view(3, 1, 1, 1))
    for dtype in torch.float64, torch.float32:
        out, _ = dense_attention(*(x.to(dtype) for x in inputs), allowed, **options)
        rows, early = _rows(out, lengths, count)
        yield rows.masked_fill(early[:, None, :, None], 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_equal_the_full_pass(family, target):
    device = target.device
    (q, k, v), mask = _sequences(device), FAMILIES[family]()
    allowed = torch.ones(LENGTH, LENGTH, dtype=torch.bool) if mask is None else mask.to_dense()
    steps = (1, [2, 18, 0]), (11, [9, 24, 40]), (1, [1, 17, 40]), (3, [2, 9, 9]), (LENGTH, [40, 7, 33])
    for count, lengths in steps[:2] if target.interpreted else steps:
        lengths = torch.tensor(lengths, device=device)
        queries, (*pages, table) = _rows(q, lengths, count)[0], _paged(k, v, lengths)
        expected = list(_expected((q, k, v), allowed.to(device), lengths, count))
        caches = [(pages, table), ((_unfilled(k, lengths), _unfilled(v, lengths)), None)]
        for cache, table in [caches[count > 1]] if target.interpreted else caches:
            assert_accurate(sparsa.attention(queries, *cache, mask, kv_lengths=lengths, page_table=table), *expected)


def test_scores_see_positions_and_get_gradients(device):
    inputs, lengths = _sequences(device), torch.tensor([2, 31, 40], device=device)
    gate, bias = torch.randn(3, LENGTH, device=device), torch.randn(3, 1, LENGTH, LENGTH, device=device)
    leaves, slopes = [x.requires_grad_() for x in (*inputs, gate, bias)], torch.rand(3, 4, device=device) / 4
    options = {"bias": bias, "softcap": 5.0, "score_mod": lambda s, b, h, i, j: s + gate[b, j] * (i % 3)}
    q, k, v = inputs
    out = sparsa.attention(
        _rows(q, lengths, 4)[0], _unfilled(k, lengths), _unfilled(v, lengths), "causal", kv_lengths=lengths,
        alibi_slopes=slopes, **options,
    )  # fmt: skip
    causal, grad = masks.causal(LENGTH, device=device).to_dense(), torch.randn_like(out)
    expected = _expected(inputs, causal, lengths, 4, alibi_slopes=slopes[..., None, None], **options)
    for results in zip(*((x, *torch.autograd.grad(x, leaves, grad.to(x))) for x in (out, *expected)), strict=True):
        assert_accurate(*results)


def test_a_mask_for_the_queries_alone_and_lengths_out_of_range(device):
    (q, k, v), lengths = _sequences(device), torch.tensor([-4, 99, 20], device=device)
    chosen = masks.selected(torch.randint(LENGTH, (3, 1, 2, 9), device=device), LENGTH)
    out, lse = sparsa.attention(q[:, :, :2], k, v, chosen, kv_lengths=lengths, return_lse=True)
    allowed = chosen.to_dense() & (torch.arange(LENGTH, device=device) < lengths.view(3, 1, 1, 1))
    exact, plain = (dense_attention(q[:, :, :2].to(x), k.to(x), v.to(x), allowed) for x in (torch.float64, q.dtype))
    assert_accurate(out, exact[0], plain[0])
    assert_accurate(lse, exact[1], plain[1])


def test_a_page_out_of_range_is_clamped_and_pages_have_no_gradient(device):
    q, pages = torch.randn(1, 2, 1, 32, device=device, requires_grad=True), torch.randn(3, 2, 4, 32, device=device)
    bad, good = (
        sparsa.attention(q, pages, pages, kv_lengths=q.new_tensor([7]).int(), page_table=q.new_tensor([table]).int())
        for table in ([-5, 77], [0, 2])
    )
    assert torch.equal(bad, good)
    with pytest.raises(NotImplementedError, match="no gradients"):
        good.sum().backward()


class _Step(torch.nn.Module):
    """It chooses pages at each step, beside a window that was built once."""

    def __init__(self, device):
        super().__init__()
        self.window, self.gate = (
            masks.sliding_window(1, 3, kv_len=LENGTH, device=device),
            torch.randn(LENGTH).to(device),
        )
        self.whole = masks.sliding_window(LENGTH, 3, device=device)

    def forward(self, q, k, v, table, lengths, chosen):
        cache = {"kv_lengths": lengths, "page_table": table}
        first = sparsa.attention(2 * q, k, v, self.whole, score_mod=lambda s, b, h, i, j: s + self.gate[j], **cache)
        return first + sparsa.attention(q, k, v, masks.selected(chosen, LENGTH, block_size=PAGE) | self.window, **cache)


def _steps(device):
    for lengths in [5, 9, 40], [40, 0, 17], [1, 33, 8]:
        (q, k, v), lengths = _sequences(device), torch.tensor(lengths, device=device)
        yield q[:, :, :1].clone(), *_paged(k, v, lengths), lengths, torch.randint(-1, 5, (3, 2, 1, 2), device=device)


def test_one_compiled_or_exported_graph_serves_every_step(device):
    step, inputs = _Step(device), list(_steps(device))
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for graph in compiled, torch.export.export(step, inputs[0]).module():
            for now in inputs:
                torch.testing.assert_close(graph(*now), step(*now))


@pytest.mark.gpu
def test_one_cuda_graph_serves_every_step():
    step, (held, *later), graph = _Step("cuda"), _steps("cuda"), torch.cuda.CUDAGraph()
    step(*held)
    with torch.cuda.graph(graph):
        out = step(*held)
    for now in later:
        torch._foreach_copy_(list(held), list(now))
        graph.replay()
        torch.testing.assert_close(out, step(*now))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"kv_lengths": torch.ones(3)}, TypeError, "float32"),
        ({"kv_lengths": [1, 2, 3]}, TypeError, "list"),
        ({"kv_lengths": torch.ones(2).int()}, ValueError, r"batch of 3, got shape \(2,\)"),
        ({"kv_lengths": None, "page_table": torch.ones(3, 1).int()}, ValueError, "needs kv_lengths"),
        ({"page_table": torch.ones(3).int()}, ValueError, r"\(B, pages\)"),
        ({"mask": masks.causal(39)}, ValueError, r"got shape \(39, 39\)"),
        ({"bias": torch.zeros(2, 1, 1, LENGTH)}, ValueError, "batch of 3"),
    ],
)
def test_bad_arguments(keywords, error, message):
    q, k, v = _sequences("cpu")
    with pytest.raises(error, match=message):
        sparsa.attention(q[:, :, :2], k, v, **{"kv_lengths": torch.ones(3).int()} | keywords)
